"""device.ask, device.call and server.send."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.server import Accept, App, Delimited
from support.apps import app_with_login, echo, echo_app, note_errors
from support.peer import numbered
from support.waiting import GLANCE, PATIENCE, stays


def is_ack(frame):
    return b"ACK" in frame


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture
def ask(threads):
    """Begin an ask, and return its future once the peer has the command."""

    def ask(device, peer, match=is_ack):
        answer = threads.submit(device.ask, b"CMD", match=match, timeout=PATIENCE)
        assert peer.read_line() == b"CMD"
        return answer

    return ask


@pytest.fixture
def app(gate):
    app = app_with_login()
    app.handled = echo(app, gate)
    return app


def logged_in(server, name="d"):
    peer = server.log_in(name)
    assert peer.ask(b"up") == b"up"
    return server.server.device(name), peer


def test_only_the_first_match_is_taken_and_the_rest_are_answered(serve, app, ask):
    device, peer = logged_in(serve(app))
    answer = ask(device, peer)
    assert peer.ask(b"t1") == b"t1"
    peer.send_lines(b"t2", b"ACK 1", b"ACK 2")
    assert answer.result() == b"ACK 1"
    assert peer.finish() == b"t2\nACK 2\n"
    assert app.handled == [b"up", b"t1", b"t2", b"ACK 2"]


def test_a_blocked_handler_delays_no_answer_and_its_backlog_gives_none(serve, app, gate, ask):
    device, peer = logged_in(serve(app))
    peer.send_lines(b"wait", b"ACK early")
    gate.expect()
    answer = ask(device, peer)
    peer.send_lines(b"ACK")
    assert answer.result() == b"ACK"
    gate.open()
    assert peer.finish() == b"wait\nACK early\n"


def test_a_failed_ask_leaves_its_frames_to_the_handler(serve, app, ask):
    device, peer = logged_in(serve(app))
    with pytest.raises(TimeoutError, match="'d' did not answer"):
        device.ask(b"CMD", timeout=GLANCE)
    assert (peer.read_line(), peer.ask(b"ACK late")) == (b"CMD", b"ACK late")
    answer = ask(device, peer, match=int)
    assert peer.ask(b"no number") == b"no number"
    assert isinstance(answer.exception(), ValueError)


def test_one_ask_is_open_at_a_time(serve, app, ask, threads):
    device, peer = logged_in(serve(app))
    first = ask(device, peer)
    second = threads.submit(device.ask, b"second", timeout=PATIENCE)
    with pytest.raises(TimeoutError, match="nothing was sent"):
        device.ask(b"third", timeout=GLANCE)
    assert peer.hears_nothing()
    assert peer.ask(b"ACK") == b"second"
    peer.send_lines(b"anything")
    assert (first.result(), second.result()) == (b"ACK", b"anything")


@pytest.mark.parametrize("end", ["half_close", "reset", "second login", "stop"])
def test_an_ask_fails_when_input_ends_though_a_handler_is_busy(serve, app, gate, ask, end):
    server = serve(app)
    device, peer = logged_in(server)
    peer.send_lines(b"wait")
    gate.expect()
    answer = ask(device, peer)
    if end == "second login":
        server.connect().send_lines(b"d", b"ACK on another connection")
    else:
        server.request_stop() if end == "stop" else getattr(peer, end)()
    assert isinstance(answer.exception(), ConnectionError)
    if end != "second login":
        with pytest.raises(ConnectionError, match="cannot send"):
            device.ask(b"never sent")
    if end == "stop":
        gate.open()
        assert (peer.finish(), server.wait()) == (b"wait\n", True)


def test_an_answer_that_comes_with_the_close_counts(serve, app, ask):
    device, peer = logged_in(serve(app))
    answer = ask(device, peer)
    peer.send_lines(b"ACK")
    assert (peer.finish(), answer.result()) == (b"", b"ACK")


def test_an_offline_device_has_state_but_no_queue(serve, app):
    server = serve(app)
    device, peer = logged_in(server)
    assert device.online
    peer.finish()
    server.expect(connections=0)
    assert not device.online
    for send in device.ask, device.send, lambda data: server.server.send("unknown", data):
        with pytest.raises(ConnectionError, match="offline"):
            send(b"CMD")
    device.call(lambda device: device.state.update(kept=1))
    assert device.call(device.state.copy) == {"kept": 1}
    assert logged_in(server)[1].finish() == b""
    server.close()
    with pytest.raises(ConnectionError):
        device.call(lambda: None)


def test_under_identify_it_takes_that_devices_frame_on_that_connection(serve, ask):
    app = echo_app()
    app.identify(lambda connection, frame: frame[:1].decode())
    server = serve(app)
    other, peer = server.connect(), server.connect()
    assert (other.ask(b"a"), peer.ask(b"a"), peer.ask(b"b")) == (b"a", b"a", b"b")
    a, b = (ask(server.server.device(name), peer) for name in "ab")
    assert (other.ask(b"a ACK"), peer.ask(b"c ACK")) == (b"a ACK", b"c ACK")
    peer.send_lines(b"b ACK")
    assert (b.result(), peer.finish()) == (b"b ACK", b"")
    assert isinstance(a.exception(), ConnectionError)


def test_ask_and_call_under_a_pipeline(serve, ask):
    app = app_with_login()
    app.pipeline(lambda device, frame: frame.upper(), lambda device, item: item.lower())
    device, peer = logged_in(serve(app))
    answer = ask(device, peer)
    peer.send_lines(b"T1", b"ACK", b"T2")
    assert (answer.result(), device.call(lambda device: device.id)) == (b"ACK", "d")
    assert peer.finish() == b"t1\nt2\n"


def test_a_handler_may_call_its_own_device_but_not_ask(serve):
    app = app_with_login()
    errors = note_errors(app)
    app.message(lambda device, frame: device.call(lambda: frame) if frame else device.ask(b"CMD"))
    _, peer = logged_in(serve(app))
    assert peer.ask(b"") == b"ERR"
    assert isinstance(errors[0][1], RuntimeError)


def test_call_waits_its_turn_and_raises_to_its_caller(serve, app, gate, threads):
    device, peer = logged_in(serve(app))
    peer.send_lines(b"wait")
    gate.expect()
    seen = threads.submit(device.call, app.handled.copy)
    assert stays(lambda: not seen.done())
    gate.open()
    assert seen.result() == [b"up", b"wait"]
    with pytest.raises(KeyError):
        device.call(lambda device: device.state["missing"])
    assert (peer.read_line(), peer.ask(b"still")) == (b"wait", b"still")


def test_an_abandoned_drain_lets_go_of_a_call(serve, app, gate, threads):
    server = serve(app, drain_timeout=0.05)
    device, peer = logged_in(server)
    peer.send_lines(b"wait")
    gate.expect()
    called = threads.submit(device.call, lambda: None)
    server.request_stop()
    assert isinstance(called.exception(PATIENCE), ConnectionError)
    gate.open()
    assert not server.wait()


def test_a_command_never_lands_inside_a_reply(serve, app, threads):
    server = serve(app)
    _, peer = logged_in(server)
    frames, replies = numbered(20, 100_000), []
    peer.send_in_background(b"\n".join([*frames, b""]))
    for _ in frames:
        server.server.send("d", b"CMD")
        replies += peer.read_lines(2)
    assert [each for each in replies if each != b"CMD"] == frames


def test_a_command_right_after_a_login_has_the_apps_framing_and_leaves_the_login_frame(
    serve, gate, threads, monkeypatch
):
    app = App()
    app.login(framing=Delimited(b";"))(lambda _, frame: Accept("d", b"OK", handle=True))
    echo(app)
    server = serve(app)
    registry = server.server._engine.registry
    log_in = registry.log_in
    monkeypatch.setattr(registry, "log_in", lambda *who: (log_in(*who), gate.wait())[0])
    peer = server.connect()
    peer.send(b"login;")
    gate.expect()
    answer = threads.submit(server.server.device("d").ask, b"CMD", timeout=PATIENCE)
    assert peer.read(7) == b"OK;CMD\n"
    gate.open()
    assert peer.read_line() == b"login"
    peer.send_lines(b"ACK")
    assert answer.result() == b"ACK"
