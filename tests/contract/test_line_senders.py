"""What senders of lines really do: nc, a port probe, a pipelining benchmark, a shared gateway."""

import logging

from bucketwheel.server import App, Lines, Raw
from support.examples import converse


def echo(**options):
    app = App(framing=Lines(**options))
    app.message(lambda device, frame: frame)
    return app


def test_a_last_line_with_no_ending_is_delivered_if_asked_for(serve):
    assert converse(serve(echo(tail="deliver")), b"a\nb") == b"a\nb\n"


def test_a_cut_reading_is_counted_and_logged_but_is_no_frame(serve, caplog):
    server = serve(echo())
    assert converse(server, b"t=21.5\nt=2") == b"t=21.5\n"
    server.expect(frames=1, discarded_bytes=3)
    assert "unfinished" in caplog.text


def test_a_line_is_answered_at_its_cr(serve):
    peer = serve(echo()).connect()
    for line in b"a", b"b":
        peer.send(line + b"\r")
        assert peer.read_line() == line


def test_a_half_close_that_overtakes_the_handler_loses_no_reply(serve, gate):
    app = App()
    app.message(lambda device, frame: gate.wait() or frame)
    peer = serve(app).connect()
    peer.send(b"a\nb\n")
    peer.half_close()
    gate.expect()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_to_end() == b"a\nb\n"


def test_each_line_goes_to_the_device_that_it_names(serve):
    app = App()
    app.identify(lambda connection, frame: frame[:1].decode())

    @app.message
    def remember(device, frame):
        device.state["seen"] = device.state.get("seen", "") + frame[2:].decode()
        return f"{device.id} has {device.state['seen']}".encode()

    assert converse(serve(app), b"A,1\nB,1\nA,2\n") == b"A has 1\nB has 1\nA has 12\n"


def test_a_port_probe_leaves_no_device_and_no_warning(serve, caplog):
    server = serve(echo())
    assert converse(server) == b""
    server.expect(devices=0, frames=0, errors=0)
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_pipelined_crlf_requests_each_get_a_reply(serve):
    app = App()
    app.message(lambda device, frame: Raw(b"+PONG\r\n" if frame == b"PING" else b"-ERR\r\n"))
    assert converse(serve(app), *[b"PING\r\n" * 4] * 2) == b"+PONG\r\n" * 8
