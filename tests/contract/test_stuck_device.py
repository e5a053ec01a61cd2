"""A device that reconnects behind its stuck handler holds few sockets, and loses no frame."""

import pytest

from bucketwheel.fastcore.dispatcher import Desk
from bucketwheel.paradigms import ThreadPerConnection
from bucketwheel.server import App
from bucketwheel.server.devices import socket_limit
from support.apps import app_with_login, echo, one_way
from support.peer import numbered, uploading
from support.waiting import eventually, stays

MOST = 8


def stuck(serve, gate, **settings):
    app = app_with_login()
    handled = one_way(app, gate)
    server = serve(app, **settings)
    server.log_in("meter").send_lines(b"wait")
    gate.expect()
    return server, handled


@pytest.mark.parametrize("leave", ["close", "stay"])
def test_its_oldest_sockets_close_and_their_frames_still_run_in_order(serve, gate, leave):
    # Under thread-per-connection, threads for all of them would leave none for the other device.
    server, handled = stuck(serve, gate, device_backlog=4, threads=12)
    frames = numbered(40)
    for start in range(0, len(frames), 2):
        peer = server.log_in("meter")
        peer.send_lines(*frames[start : start + 2])
        if leave == "close":
            peer.close()
        eventually(lambda: server.statistics().connections <= MOST)
    server.log_in("other").send_lines(b"other")
    eventually(lambda: handled == [b"other"])
    gate.open()
    server.close()
    assert handled == [b"other", b"wait", *frames]
    server.expect(connections=0, buffered_bytes=0, discarded_bytes=0)


@pytest.mark.parametrize(("limit", "value"), [("CONNECTIONS", 1), ("BYTES", 1)])
def test_a_login_is_refused_once_too_much_waits(serve, gate, monkeypatch, caplog, limit, value):
    monkeypatch.setattr(socket_limit, f"MAX_BACKLOG_{limit}", value)
    server, handled = stuck(serve, gate)
    for frame in numbered(MOST):
        server.log_in("meter").send_lines(frame)
    server.expect(connections=MOST)
    refused = server.connect()
    refused.send_lines(b"meter")
    assert refused.read_to_end() == b""
    assert "refused a login as 'meter'" in caplog.text
    gate.open()
    eventually(lambda: handled == [b"wait", *numbered(MOST)])
    eventually(lambda: server.statistics().connections == 1)
    assert server.statistics().closes["device-busy"] == 1
    server.log_in("meter")


def test_under_identify_only_sockets_that_their_peers_have_closed_go(serve, gate, monkeypatch):
    monkeypatch.setattr(socket_limit, "STUCK_SECONDS", 0)
    app = App()
    app.identify(lambda connection, frame: "tank")
    handled = echo(app, gate)
    server = serve(app)
    live = server.connect()
    live.send_lines(b"wait")
    gate.expect()
    frames = numbered(12)
    for waiting, frame in enumerate(frames, start=2):
        peer = server.connect()
        peer.send_lines(frame)
        peer.close()
        eventually(lambda waiting=waiting: server.server.device("tank").waiting == waiting)
    server.expect(connections=MOST + 1)
    assert stays(lambda: server.statistics().connections == MOST + 1)
    gate.open()
    assert live.read_line() == b"wait"
    eventually(lambda: handled == [b"wait", *frames])


@pytest.mark.lone_server
@pytest.mark.parametrize("paradigm", ["thread-per-connection"])
def test_a_turn_on_its_way_to_the_thread_of_an_evicted_socket_still_runs(serve):
    unserved = Desk()

    class NeverArriving(ThreadPerConnection):
        def __init__(self, *args):
            super().__init__(*args)
            # As if its thread had come and gone. One that is still starting would be waited for.
            self.turns.close_desk(unserved)
            self.turns.serve(unserved, self._owner_of)

        def _owner_of(self, turn):
            has_thread = turn.connection in self._desks
            if has_thread and turn.device and turn.connection.peer == first.address:
                return unserved
            return super()._owner_of(turn)

    app = app_with_login()
    handled = one_way(app)
    server = serve(app, paradigm=NeverArriving)
    first = server.log_in("meter")
    first.send_lines(b"first")
    eventually(lambda: server.server.device("meter").waiting)
    for frame in numbered(MOST):
        server.log_in("meter").send_lines(frame)
    eventually(lambda: handled == [b"first", *numbered(MOST)])


@pytest.mark.slow
@pytest.mark.lone_server  # A node reads nothing behind a login until the device is free.
def test_an_evicted_upload_that_is_too_large_for_memory_keeps_its_socket(serve, gate):
    server, handled = stuck(serve, gate)
    frames = numbered(48, size=512 << 10)
    with uploading(server.log_in("meter"), frames):
        eventually(lambda: server.statistics().buffered_bytes >= 1 << 20)
        for _ in range(MOST):
            server.log_in("meter")
        eventually(lambda: server.statistics().buffered_bytes >= 16 << 20)
        gate.open()
    server.expect(frames=1 + len(frames), discarded_bytes=0)
    assert handled == [b"wait", *frames]
