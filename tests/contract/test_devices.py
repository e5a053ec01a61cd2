"""A device's life: the connect and disconnect hooks, send, close, discard, state, forgetting."""

import threading

import pytest

from bucketwheel.server import App
from support.apps import app_with_login, echo, echo_app, note_disconnects
from support.peer import numbered
from support.waiting import eventually, stays


def count_frames(app):
    @app.message
    def message(device, frame):
        device.state["count"] = device.state.get("count", 0) + 1
        return b"%d" % device.state["count"]

    return app


@pytest.mark.parametrize(
    "greet", [lambda link: b"hello", lambda link: link.send(b"hello")], ids=["return", "send"]
)
def test_the_connect_hook_may_speak_first(serve, greet):
    app = echo_app()
    app.connect(greet)
    peer = serve(app).connect()
    assert peer.read_line() == b"hello"
    assert peer.ask(b"reading") == b"reading"


@pytest.mark.parametrize("ordered", [True, False])
def test_the_connect_hook_finishes_before_the_first_frame_runs(serve, gate, ordered):
    app = App(ordered=ordered)
    handled = echo(app)
    app.connect(lambda connection: gate.wait() or b"hello")
    peer = serve(app).connect()
    peer.send_lines(b"reading")
    gate.expect()
    assert stays(lambda: handled == [])
    gate.open()
    assert peer.finish() == b"hello\nreading\n"


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize(("leave", "reason"), [("half_close", "eof"), ("reset", "reset")])
def test_the_disconnect_hook_runs_once_after_the_last_frame(serve, gate, leave, reason, ordered):
    app = app_with_login(ordered=ordered)
    handled = echo(app, gate)
    disconnects = []
    app.disconnect(lambda device, why: disconnects.append((device.id, why, len(handled))))
    server = serve(app)
    peer = server.log_in("meter")
    peer.send_lines(b"wait", b"last")
    gate.expect()
    getattr(peer, leave)()
    assert stays(lambda: disconnects == [])
    gate.open()
    eventually(lambda: disconnects)
    server.close()
    assert disconnects == [("meter", reason, 2)]


def test_a_connection_that_never_logged_in_was_never_a_device(serve):
    app = app_with_login()
    echo(app)
    disconnects = note_disconnects(app)
    server = serve(app)
    assert server.connect().finish() == b""
    server.expect(connections=0, devices=0)
    server.close()
    assert disconnects == []


def test_a_device_knows_its_peer(serve):
    app = App()
    app.message(lambda device, frame: repr(device.connection.peer).encode())
    peer = serve(app).connect()
    assert peer.ask(b"where") == repr(peer.address).encode()


def test_send_leaves_at_once_while_the_handler_still_runs(serve, gate):
    app = App()
    app.message(lambda device, frame: device.send(b"working") or gate.wait() or b"done")
    peer = serve(app).connect()
    assert peer.ask(b"start") == b"working"
    gate.open()
    assert peer.read_line() == b"done"


def test_sends_from_another_thread_fall_between_whole_replies(serve):
    app = App()
    devices = []
    app.message(lambda device, frame: devices.append(device) or frame * 2000)
    peer = serve(app).connect()
    assert peer.ask(b"") == b""
    frames, pushes = numbered(40, size=4), [b"push " + number for number in numbered(40, 4000)]
    pusher = threading.Thread(target=lambda: [devices[0].send(push) for push in pushes])
    pusher.start()
    peer.send_lines(*frames)
    received = peer.read_lines(len(frames + pushes))
    pusher.join()
    assert [line for line in received if line.startswith(b"push")] == pushes
    assert [line for line in received if line not in pushes] == [frame * 2000 for frame in frames]


def test_send_fails_while_offline_and_follows_the_device_to_its_next_connection(serve):
    app = app_with_login()
    devices = []
    app.message(lambda device, frame: devices.append(device) or frame)
    server = serve(app)
    peer = server.log_in("meter")
    peer.ask(b"reading")
    peer.close()
    server.expect(offline_devices=1)
    with pytest.raises(ConnectionError):
        devices[0].send(b"nobody there")
    peer = server.log_in("meter")
    devices[0].send(b"welcome back")
    assert peer.read_line() == b"welcome back"


def test_sends_to_a_device_that_never_reads_are_refused_rather_than_piled_up(serve):
    app = App()
    devices = []
    app.message(lambda device, frame: devices.append(device) or frame)
    server = serve(app)
    server.connect().ask(b"reading")
    with pytest.raises(OSError):
        for _ in range(256):
            devices[0].send(bytes(1 << 18))
    assert server.statistics().buffered_bytes < 20 << 20


def test_close_handles_what_was_read_flushes_and_closes(serve):
    app = app_with_login()
    disconnects = note_disconnects(app)

    @app.message
    def message(device, frame):
        if frame == b"bye":
            device.close()
            device.close()
        return frame

    server = serve(app)
    peer = server.log_in("meter")
    peer.send_lines(b"first", b"bye", b"already read")
    assert peer.read_to_end() == b"first\nbye\nalready read\n"
    assert eventually(lambda: disconnects) == [("meter", "closed")]


def test_close_stops_reading_and_its_last_reply_survives_unread_input(serve, gate):
    app = App()
    handled = []

    @app.message
    def message(device, frame):
        handled.append(frame)
        device.close()
        gate.wait()
        return b"goodbye"

    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"bye")
    gate.expect()
    assert peer.hears_nothing()
    peer.send_lines(b"too late")
    gate.open()
    assert peer.read_to_end() == b"goodbye\n"
    assert handled == [b"bye"]


def test_discard_counts_and_logs_a_frame_as_plain_text(serve, caplog):
    app = app_with_login()
    app.message(lambda device, frame: device.discard(frame, "bad checksum") or b"NAK")
    server = serve(app)
    assert server.log_in("meter\x1b[2J").ask(b"\x1b[31mreading") == b"NAK"
    server.expect(discarded_frames=1)
    [message] = caplog.messages
    assert "bad checksum" in message
    assert "meter" in message
    assert message.isprintable()


def test_state_is_each_devices_own_and_outlives_its_connection(serve):
    server = serve(count_frames(app_with_login()))
    peer = server.log_in("meter")
    assert [peer.ask(b""), peer.ask(b"")] == [b"1", b"2"]
    peer.close()
    server.expect(connections=0, devices=1, offline_devices=1)
    assert server.log_in("other").ask(b"") == b"1"
    assert server.log_in("meter").ask(b"") == b"3"
    server.expect(devices=2, offline_devices=0)


def test_a_device_is_forgotten_after_being_offline_but_never_while_online(serve):
    server = serve(count_frames(app_with_login()), forget_after=0.02)
    staying, leaving = server.log_in("staying"), server.log_in("leaving")
    assert staying.ask(b"") == leaving.ask(b"") == b"1"
    leaving.close()
    server.expect(devices=1, offline_devices=0)
    assert server.log_in("leaving").ask(b"") == b"1"
    assert staying.ask(b"") == b"2"


def test_past_the_cap_the_device_that_has_been_offline_longest_is_forgotten(serve):
    app = count_frames(app_with_login())
    server = serve(app, max_offline_devices=2)
    for gone, name in enumerate("abcd", start=1):
        peer = server.log_in(name)
        assert peer.ask(b"") == b"1"
        peer.close()
        server.expect(connections=0, devices=min(gone, 2), offline_devices=min(gone, 2))
    assert [server.log_in(name).ask(b"") for name in "abcd"] == [b"1", b"1", b"2", b"2"]


def test_without_a_login_each_connection_is_its_own_device_until_it_closes(serve):
    app = count_frames(App())
    disconnects = note_disconnects(app)
    server = serve(app)
    first, second = server.connect(), server.connect()
    assert [first.ask(b""), second.ask(b""), first.ask(b"")] == [b"1", b"1", b"2"]
    server.expect(devices=2)
    first.close()
    second.close()
    server.expect(devices=0, offline_devices=0)
    eventually(lambda: len({name for name, _ in disconnects}) == 2)


@pytest.mark.lone_server  # A node reads nothing behind a login until the device is free.
@pytest.mark.parametrize("ordered", [True, False])
def test_the_disconnect_hook_waits_for_the_frames_of_a_superseded_connection(serve, gate, ordered):
    app = app_with_login(ordered=ordered)
    events = echo(app, gate)
    app.disconnect(lambda device, reason: events.append("disconnect"))
    server = serve(app)
    server.log_in("meter").send_lines(b"wait")
    gate.expect()
    assert server.log_in("meter").finish() == b""
    assert stays(lambda: events == [])
    gate.open()
    eventually(lambda: events == [b"wait", "disconnect"])
