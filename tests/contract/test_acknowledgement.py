"""Promise 2: a reply follows its handler's return, and goes only to the connection that asked."""

import pytest

from bucketwheel.server import App, Raw
from support.apps import app_with_login, echo, echo_app
from support.waiting import eventually


def test_no_reply_leaves_before_the_handler_returns(serve, gate):
    peer = serve(echo_app(gate)).connect()
    peer.send_lines(b"wait")
    gate.expect()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_line() == b"wait"


def test_a_finished_reply_does_not_wait_for_a_later_blocked_handler(serve, gate):
    peer = serve(echo_app(gate)).connect()
    peer.send_lines(b"quick", b"wait")
    assert peer.read_line() == b"quick"


def test_a_finished_reply_does_not_wait_for_a_later_computing_handler(serve, gate):
    app = App()

    @app.message
    def message(device, frame):
        while frame == b"compute" and not gate.is_open:
            pass
        return frame

    peer = serve(app).connect()
    peer.send_lines(b"quick", b"compute")
    assert peer.read_line() == b"quick"


def test_a_late_reply_does_not_reach_the_same_device_on_a_new_connection(serve, gate):
    app = app_with_login()
    echo(app, gate)
    server = serve(app)
    old = server.log_in("meter")
    old.send_lines(b"wait")
    gate.expect()
    old.reset()
    new = server.log_in("meter")
    new.send_lines(b"mine")
    gate.open()
    assert new.finish() == b"mine\n"
    server.expect(dropped_replies=1)


def test_a_late_reply_does_not_reach_a_stranger_who_got_the_same_descriptor(serve, gate):
    app = App()
    handled = echo(app, gate)
    server = serve(app)
    gone = server.connect()
    gone.send_lines(b"wait")
    gate.expect()
    gone.reset()
    strangers = []
    for _ in range(4):
        strangers.append(server.connect())
        assert strangers[-1].ask(b"hello") == b"hello"
    gate.open()
    eventually(lambda: b"wait" in handled)
    assert [stranger.finish() for stranger in strangers] == [b""] * 4


@pytest.mark.parametrize(
    ("reply", "wire"),
    [(None, b""), (b"", b"\n"), (b"OK", b"OK\n"), (Raw(b"\x06"), b"\x06"), (Raw(b""), b"")],
    ids=["none", "empty", "bytes", "raw", "empty-raw"],
)
def test_what_a_reply_puts_on_the_wire(serve, reply, wire):
    app = App()
    app.message(lambda device, frame: reply if frame == b"first" else b"next")
    peer = serve(app).connect()
    peer.send_lines(b"first", b"second")
    assert peer.finish() == wire + b"next\n"
