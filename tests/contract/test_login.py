"""The login hook, and what a second login with the same id does."""

import pytest

from bucketwheel.server import Accept, App, Framer, Reject
from support.apps import app_with_login, echo, echo_app, note_disconnects, note_errors
from support.peer import lines, numbered
from support.waiting import eventually, stays


def test_accept_names_the_device_and_its_connection(serve):
    app = App()
    before = []

    @app.login
    def login(connection, frame):
        before.append(connection.id)
        return Accept(frame.decode().upper(), reply=b"welcome")

    app.message(lambda device, frame: f"{device.id} {device.connection.id}".encode())
    peer = serve(app).connect()
    peer.send_lines(b"meter", b"who am I")
    assert peer.finish() == b"welcome\nMETER METER\n"
    assert before == [None]


@pytest.mark.parametrize(
    ("verdict", "wire"),
    [
        (Accept("meter"), b"next\n"),
        (Accept("meter", handle=True), b"first\nnext\n"),
        (Accept("meter", reply=b"OK", handle=True), b"OK\nfirst\nnext\n"),
    ],
    ids=["silent", "handle", "reply-and-handle"],
)
def test_accept_may_reply_and_may_pass_its_frame_on(serve, verdict, wire):
    app = echo_app()
    app.login(lambda connection, frame: verdict)
    peer = serve(app).connect()
    peer.send_lines(b"first", b"next")
    assert peer.finish() == wire


def test_none_waits_for_another_frame(serve):
    app = echo_app()

    @app.login
    def login(connection, frame):
        if "name" not in connection.state:
            connection.state["name"] = frame
            return None
        return Accept("meter", reply=connection.state["name"] + b":" + frame)

    peer = serve(app).connect()
    peer.send_lines(b"meter", b"secret", b"reading")
    assert peer.finish() == b"meter:secret\nreading\n"


@pytest.mark.parametrize(("reply", "wire"), [(b"NO", b"NO\n"), (None, b"")])
def test_reject_replies_closes_and_accounts_for_what_came_behind(serve, caplog, reply, wire):
    app = App()
    handled = echo(app)
    disconnects = note_disconnects(app)
    app.login(lambda connection, frame: Reject(reply=reply))
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"stranger", b"one", b"two")
    assert peer.read_to_end() == wire
    peer.close()
    server.expect(connections=0, devices=0, discarded_bytes=len(b"one\ntwo\n"))
    eventually(lambda: server.statistics().closes.get("rejected") == 1)
    eventually(lambda: "rejected" in caplog.text)
    assert handled == disconnects == []


def test_a_blocked_login_holds_its_own_frames_and_nobody_else(serve, gate):
    app = App()
    handled = echo(app)

    @app.login
    def login(connection, frame):
        if frame == b"slow":
            gate.wait()
        return Accept(frame.decode(), reply=b"OK")

    server = serve(app)
    slow = server.connect()
    slow.send_lines(b"slow", b"behind")
    gate.expect()
    assert server.log_in("quick").ask(b"hello") == b"hello"
    assert handled == [b"hello"]
    gate.open()
    assert slow.finish() == b"OK\nbehind\n"


class FourBytes(Framer):
    def split(self, data, eof):
        return (data[:4], 4) if len(data) >= 4 else (None, 0)


def test_the_login_frame_may_have_its_own_framing(serve):
    app = echo_app()
    app.login(framing=FourBytes())(lambda connection, frame: Accept("meter", reply=frame))
    peer = serve(app).connect()
    peer.send(b"\n\r\n\x01first line\nsecond line\n")
    assert peer.finish() == b"\n\r\n\x01first line\nsecond line\n"


def test_after_a_login_error_that_is_answered_the_device_may_try_again(serve):
    app = app_with_login()
    echo(app)
    errors = note_errors(app)
    peer = serve(app).connect()
    peer.send_lines(b"\xff", b"meter", b"reading")
    assert peer.finish() == b"ERR\nOK\nreading\n"
    assert [(frame, type(error)) for frame, error in errors] == [(b"\xff", UnicodeDecodeError)]


@pytest.mark.parametrize("verdict", [True, "meter", b"OK"])
def test_a_login_that_returns_no_verdict_lets_nobody_in(serve, verdict):
    app = App()
    handled = echo(app)
    errors = note_errors(app)
    app.login(lambda connection, frame: verdict)
    peer = serve(app).connect()
    peer.send_lines(b"meter", b"reading")
    assert peer.finish() == b"ERR\nERR\n"
    assert "Accept" in str(errors[0][1])
    assert handled == []


def test_a_second_login_wins_and_the_old_closing_does_not_supersede_it(serve):
    app = app_with_login()
    app.message(lambda device, frame: device.send(b"pushed"))
    disconnects = note_disconnects(app)
    server = serve(app)
    old = server.log_in("meter")
    new = server.log_in("meter")
    assert old.read_to_end() == b""
    old.close()
    server.expect(connections=1, devices=1, offline_devices=0, closes={"superseded": 1})
    assert new.ask(b"push") == b"pushed"
    assert disconnects == []
    new.close()
    assert eventually(lambda: disconnects) == [("meter", "eof")]


def test_what_the_old_socket_still_holds_is_handled_first(serve, gate):
    app = app_with_login()
    handled = echo(app, gate)
    server = serve(app, device_backlog=2)
    old = server.log_in("meter")
    read, unread = [b"wait", b"a", b"b", b"c"], numbered(50, size=100)
    old.send_lines(*read)
    server.expect(paused_connections=1)
    old.send_lines(*unread)
    new = server.log_in("meter")
    new.send_lines(b"new")
    assert stays(lambda: handled == [])
    gate.open()
    assert new.read_line() == b"new"
    assert handled == [*read, *unread, b"new"]
    assert old.read_to_end() == lines(read + unread)


def test_of_many_racing_logins_exactly_one_stays(serve):
    app = app_with_login()
    handled = echo(app)
    server = serve(app)
    frames = numbered(12)
    for frame in frames:
        server.connect().send_lines(b"meter", frame)
    server.expect(connections=1, devices=1, closes={"superseded": len(frames) - 1})
    eventually(lambda: sorted(handled) == sorted(frames))
    assert server.statistics().offline_devices == 0


def test_an_older_login_that_finishes_late_does_not_supersede_the_newer(serve, gate):
    app = App()
    handled = echo(app)

    @app.login
    def login(connection, frame):
        if frame == b"slow":
            gate.wait()
        return Accept("meter", reply=b"OK")

    server = serve(app)
    old = server.connect()
    old.send_lines(b"slow", b"old reading")
    gate.expect()
    old.close()  # The device has given up on this attempt.
    new = server.log_in("quick")
    gate.open()
    eventually(lambda: handled == [b"old reading"])
    assert new.ask(b"new reading") == b"new reading"
    server.expect(connections=1, offline_devices=0)
