"""Promise 5: buffers, lines and logs have limits, and overload pauses rather than drops."""

import logging

import pytest

from bucketwheel.server import App, FramingError, Lines
from support.apps import app_with_login, echo, echo_app, note_disconnects, note_errors
from support.peer import lines, numbered
from support.waiting import eventually, settled

KIB, MIB = 1 << 10, 1 << 20


def buffered(server):
    return settled(lambda: server.statistics().buffered_bytes)


def test_many_waiting_frames_pause_their_connection_alone(serve, gate):
    server = serve(echo_app(gate), device_backlog=8)
    peer = server.connect()
    frames = [b"wait", *numbered(200, size=8 * KIB)]
    peer.send_in_background(lines(frames))
    server.expect(paused_connections=1)
    assert buffered(server) < 512 * KIB
    assert server.connect().ask(b"hello") == b"hello"
    gate.open()
    assert peer.read_lines(len(frames)) == frames
    server.expect(paused_connections=0, buffered_bytes=0, discarded_frames=0)


def test_a_few_large_waiting_frames_pause_reading_too(serve, gate):
    server = serve(echo_app(gate))
    peer = server.connect()
    frames = [b"wait", *numbered(40, size=128 * KIB)]
    peer.send_in_background(lines(frames))
    server.expect(paused_connections=1)
    assert buffered(server) < 2 * MIB
    gate.open()
    assert peer.read_lines(len(frames)) == frames


def test_bytes_behind_an_unfinished_login_are_bounded(serve, gate):
    app = echo_app()
    app.login(lambda connection, frame: gate.wait())
    server = serve(app)
    server.connect().send_in_background(lines([b"meter", *numbered(40, size=128 * KIB)]))
    gate.expect()
    assert buffered(server) < 2 * MIB


@pytest.fixture
def amplifier():
    """An app whose replies are far larger than its requests, and the frames it has handled."""
    app = app_with_login()
    handled = []

    @app.message
    def message(device, frame):
        handled.append(frame)
        return frame.ljust(256 * KIB)

    return app, handled


def test_frames_wait_while_their_replies_are_not_read(serve, amplifier):
    app, handled = amplifier
    server = serve(app)
    peer = server.log_in("meter")
    frames = numbered(64)
    peer.send_lines(*frames)
    eventually(lambda: server.statistics().buffered_bytes >= MIB)
    assert buffered(server) < 2 * MIB
    assert len(handled) < len(frames)
    for frame in frames:
        assert peer.read_line() == frame.ljust(256 * KIB)
    server.expect(buffered_bytes=0, dropped_replies=0)


@pytest.mark.parametrize("ending", ["reset", "superseded"])
def test_frames_held_by_unread_replies_run_once_the_connection_is_over(serve, amplifier, ending):
    app, handled = amplifier
    server = serve(app)
    peer = server.log_in("meter")
    frames = numbered(64)
    peer.send_lines(*frames)
    eventually(lambda: server.statistics().buffered_bytes >= MIB)
    if ending == "reset":
        peer.reset()
    else:
        server.log_in("meter")
    eventually(lambda: handled == frames)
    eventually(lambda: server.statistics().dropped_replies)
    assert buffered(server) < 2 * MIB


def test_max_buffered_bounds_all_connections_together(serve, gate):
    app = App()
    app.message(lambda device, frame: gate.wait() or frame[:8])
    server = serve(app, max_buffered=2 * MIB)
    peers = [server.connect() for _ in range(12)]
    frames = numbered(24, size=32 * KIB)  # Each device stays below its own limit.
    for peer in peers:
        peer.send_in_background(lines(frames))
    eventually(lambda: server.statistics().paused_connections)
    assert buffered(server) < 3 * MIB
    gate.open()
    for peer in peers:
        assert peer.read_lines(len(frames)) == [frame[:8] for frame in frames]
    server.expect(paused_connections=0, buffered_bytes=0)


def test_unfinished_lines_that_fill_max_buffered_do_not_stall_the_server(serve):
    app = App()
    app.message(lambda device, frame: b"%d" % len(frame))
    server = serve(app, max_buffered=2 * MIB)
    peers = [server.connect() for _ in range(6)]
    for peer in peers:
        peer.send_in_background(bytes(500 * KIB))
    eventually(lambda: server.statistics().buffered_bytes >= 2 * MIB)
    for peer in peers:
        peer.send_in_background(bytes(400 * KIB) + b"\n")
    assert [peer.read_line() for peer in peers] == [b"%d" % (900 * KIB)] * len(peers)


def test_a_line_of_the_default_limit_is_handled(serve):
    assert serve(echo_app()).connect().ask(bytes(MIB)) == bytes(MIB)


@pytest.mark.parametrize(("options", "limit"), [({}, MIB), ({"framing": Lines(max_size=16)}, 16)])
def test_a_line_is_refused_as_soon_as_it_passes_the_limit(serve, options, limit):
    app = app_with_login(**options)
    echo(app)
    errors = note_errors(app)
    disconnects = note_disconnects(app)
    server = serve(app)
    peer = server.log_in("meter")
    peer.send(b"short\n" + bytes(limit + 1))
    assert peer.read_to_end() == b"short\nERR\n"
    [(_, error)] = errors
    assert isinstance(error, FramingError)
    assert str(limit) in str(error)
    peer.close()
    server.expect(discarded_bytes=limit + 1, connections=0)
    assert eventually(lambda: disconnects) == [("meter", "framing-error")]


def test_a_repeated_error_is_counted_each_time_but_does_not_crowd_the_log(serve, caplog):
    app = App()

    @app.message
    def message(device, frame):
        if frame == b"fail":
            raise ValueError("another kind of trouble")
        device.discard(frame, "bad checksum")

    server = serve(app)
    with caplog.at_level(logging.INFO, "bucketwheel"):
        server.connect().send_lines(*numbered(300), b"fail")
        server.expect(discarded_frames=300, errors=1)
        eventually(lambda: "another kind of trouble" in caplog.text)
    assert 1 <= caplog.text.count("bad checksum") <= 50
