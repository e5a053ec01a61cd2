"""What happens when a hook or a framer raises, with an error hook and without."""

import sys

import pytest

from bucketwheel.server import App, Framer, FramingError, Raw
from support.apps import app_with_login, echo, echo_app, note_disconnects, note_errors
from support.waiting import eventually


@pytest.mark.parametrize(("reply", "wire"), [(b"ERR", b"ERR\n"), (Raw(b""), b"")])
def test_the_error_hook_replies_in_the_failed_frames_place(serve, reply, wire):
    app = echo_app()
    seen = []

    @app.error
    def error(connection, frame, error):
        seen.append((connection.peer, frame, str(error)))
        return reply

    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"before", b"fail", b"after")
    assert peer.finish() == b"before\n" + wire + b"after\n"
    assert seen == [(peer.address, b"fail", "the handler failed")]
    server.expect(errors=1)


@pytest.mark.parametrize(
    "hook",
    [None, lambda *_: None, lambda *_: 1 / 0, lambda *_: "text"],
    ids=["no-hook", "returns-none", "raises", "returns-str"],
)
def test_an_unanswered_error_ends_the_replies_but_not_the_reading(serve, caplog, hook):
    app = App()
    handled = []

    @app.message
    def message(device, frame):
        if frame == b"fail":
            raise ValueError("the handler failed")
        handled.append(frame)
        return frame if frame in (b"before", b"hello") else None

    if hook:
        app.error(hook)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"before", b"fail", b"after")
    assert peer.read_to_end() == b"before\n"
    eventually(lambda: handled == [b"before", b"after"])
    peer.send_lines(b"fail", b"later still")
    eventually(lambda: handled == [b"before", b"after", b"later still"])
    assert "the handler failed" in caplog.text
    assert "Traceback" in caplog.text
    assert server.connect().ask(b"hello") == b"hello"
    server.expect(closes={})


@pytest.mark.parametrize("again", [b"reading", b"fail"])
def test_a_device_that_resends_past_the_half_close_is_closed(serve, again):
    app = app_with_login()
    echo(app)
    disconnects = note_disconnects(app)
    peer = serve(app).log_in("meter")
    peer.send_lines(b"reading", b"fail")
    assert peer.read_to_end() == b"reading\n"
    peer.send_lines(again)
    assert eventually(lambda: disconnects) == [("meter", "handler-error")]


def test_a_device_that_resends_a_failing_first_frame_is_closed(serve):
    server = serve(echo_app())
    peer = server.connect()
    peer.send_lines(b"fail")
    assert peer.read_to_end() == b""
    peer.send_lines(b"fail")
    server.expect(closes={"handler-error": 1})


def test_an_unordered_failure_still_lets_earlier_replies_out_and_no_later_one(serve, gate):
    peer = serve(echo_app(gate, ordered=False)).connect()
    peer.send_lines(b"wait", b"fail", b"after")
    gate.expect()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_to_end() == b"wait\n"


def test_after_an_unanswered_error_the_device_is_offline_by_every_measure(serve):
    app = App()
    devices = []
    app.message(lambda device, frame: devices.append(device) or 1 / 0)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"reading")
    assert peer.read_to_end() == b""
    assert not devices[0].online
    server.expect(connections=1, devices=1, offline_devices=1)
    with pytest.raises(ConnectionError):
        devices[0].send(b"too late")


@pytest.mark.parametrize("reply", ["OK", 7])
def test_a_reply_that_is_not_bytes_is_an_error_that_says_to_return_bytes(serve, reply):
    app = App()
    app.message(lambda device, frame: reply)
    errors = note_errors(app)
    assert serve(app).connect().ask(b"reading") == b"ERR"
    assert "bytes" in str(errors[0][1])


def test_a_handler_that_exits_fails_only_its_frame(serve):
    app = App()
    app.message(lambda device, frame: sys.exit(1) if frame == b"exit" else frame)
    note_errors(app)
    peer = serve(app, threads=1).connect()
    peer.send_lines(b"exit", b"after")
    assert peer.finish() == b"ERR\nafter\n"


def test_a_disconnect_hook_that_raises_is_logged_and_the_device_may_return(serve, caplog):
    app = app_with_login()
    echo(app)
    app.disconnect(lambda device, reason: 1 / 0)
    server = serve(app)
    server.log_in("meter").close()
    eventually(lambda: "ZeroDivisionError" in caplog.text)
    assert server.log_in("meter").ask(b"again") == b"again"


class Semicolons(Framer):
    """Frames end in a semicolon. Spaces between them are noise; ! and ? make the framer raise."""

    def split(self, data, eof):
        if data.startswith(b" "):
            return None, 1
        if data.startswith(b"!"):
            raise FramingError("a frame may not start with !")
        if data.startswith(b"?"):
            raise KeyError("a bug in the framer")
        end = data.find(b";")
        return (None, 0) if end < 0 else (data[:end], end + 1)

    def encode(self, reply):
        return reply + b";"


def test_noise_that_a_framer_skips_is_counted(serve):
    server = serve(echo_app(framing=Semicolons()))
    peer = server.connect()
    peer.send(b"a;   b;")
    assert peer.finish() == b"a;b;"
    server.expect(discarded_bytes=3)


@pytest.mark.parametrize(("bad", "kind"), [(b"!", FramingError), (b"?", KeyError)])
def test_a_framer_that_raises_closes_only_its_connection(serve, bad, kind):
    app = echo_app(framing=Semicolons())
    errors = note_errors(app)
    server = serve(app)
    bystander, peer = server.connect(), server.connect()
    bystander.send(b"hel")
    peer.send(b"good;" + bad + b";never;")
    assert peer.read_to_end() == b"good;ERR;"
    assert [type(error) for _, error in errors] == [kind]
    bystander.send(b"lo;")
    assert bystander.finish() == b"hello;"
    server.expect(discarded_bytes=len(b"!;never;"))
