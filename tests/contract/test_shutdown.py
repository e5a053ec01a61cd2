"""Stopping: the drain, abandonment, the lifespan hook, and giving back what was taken."""

import gc
import os
import weakref

import pytest

from bucketwheel.server import App
from support.apps import app_with_login, echo, echo_app, note_disconnects
from support.harness import server_threads
from support.peer import lines, numbered
from support.waiting import eventually, stays


def test_a_stop_refuses_newcomers_handles_what_has_arrived_and_flushes(serve, gate):
    app = app_with_login()
    echo(app, gate)
    disconnects = note_disconnects(app)
    server = serve(app)
    peer = server.log_in("meter")
    frames = [b"wait", *numbered(100)]
    peer.send_lines(*frames)
    gate.expect()
    server.request_stop()
    eventually(server.refuses_connections)
    gate.open()
    assert peer.read_to_end() == lines(frames)
    peer.close()
    assert server.wait()
    assert disconnects == [("meter", "shutdown")]


def test_a_stop_handles_what_has_arrived_on_a_paused_connection(serve, gate):
    server = serve(echo_app(gate), device_backlog=2)
    peer = server.connect()
    read, unread = [b"wait", b"a", b"b", b"c"], numbered(50, size=100)
    peer.send_lines(*read)
    server.expect(paused_connections=1)
    peer.send_lines(*unread)
    server.request_stop()
    eventually(server.refuses_connections)
    gate.open()
    assert peer.read_to_end() == lines(read + unread)
    peer.close()
    assert server.wait()


def test_a_stop_handles_frames_that_wait_behind_a_login(serve):
    app = app_with_login()
    handled = echo(app)
    server = serve(app)
    peers = [server.connect() for _ in range(10)]
    server.expect(connections=len(peers))
    for number, peer in enumerate(peers):
        peer.send_lines(b"meter-%d" % number, b"reading")
    server.request_stop()
    for peer in peers:
        assert peer.read_to_end() == b"OK\nreading\n"
        peer.close()
    assert server.wait()
    assert len(handled) == len(peers)


def test_an_idle_peer_that_stays_open_does_not_hold_up_a_stop(serve):
    server = serve(echo_app())
    peer = server.connect()
    assert peer.ask(b"hello") == b"hello"
    server.request_stop()
    assert server.wait()
    assert peer.read_to_end() == b""


@pytest.mark.parametrize("cause", ["time-out", "second request"])
def test_an_abandoned_drain_names_what_it_left_and_acknowledges_none_of_it(
    serve, gate, caplog, cause
):
    app = app_with_login()
    echo(app, gate)
    server = serve(app, drain_timeout=0.05 if cause == "time-out" else 3600)
    peer = server.log_in("stuck-meter")
    peer.send_lines(b"wait", b"second", b"third")
    gate.expect()
    server.request_stop()
    if cause == "second request":
        server.request_stop()
    assert not server.wait()
    assert "stuck-meter" in caplog.text
    assert server.statistics().discarded_frames >= 2
    gate.open()
    assert peer.read_to_end() == b""


def test_no_handler_starts_once_the_drain_is_abandoned(serve, gate, paradigm, transport):
    if (paradigm, transport) == ("thread-per-connection", "tls"):
        pytest.skip("the second peer waits in the OS queue, where it cannot shake hands")
    app = App()
    handled = echo(app, gate)
    threads = server_threads()
    server = serve(app, threads=1, drain_timeout=0.05)
    server.connect().send_lines(b"wait", b"same device")
    gate.expect()
    server.connect().send_lines(b"other device")
    server.request_stop()
    assert not server.wait()
    gate.open()  # By now the lifespan has closed what handlers need.
    server.expect(threads_alive=0)
    eventually(lambda: server_threads() <= threads)
    assert handled == [b"wait"]


def test_replies_that_were_never_read_make_the_drain_incomplete(serve, caplog):
    app = app_with_login()
    app.message(lambda device, frame: bytes(8 << 20))
    server = serve(app, drain_timeout=0.05)
    server.log_in("deaf-meter").send_lines(b"reading")
    server.expect(frames=1)
    server.request_stop()
    assert not server.wait()
    assert "deaf-meter" in caplog.text


def test_the_lifespan_opens_before_the_first_frame_and_closes_after_the_drain(serve, gate):
    app = App()
    events = echo(app, gate)
    app.disconnect(lambda device, reason: events.append("disconnect"))

    @app.lifespan
    def lifespan():
        events.append("open")
        yield
        events.append("close")

    server = serve(app)
    assert events == ["open"]
    peer = server.connect()
    peer.send_lines(b"wait")
    gate.expect()
    peer.close()
    server.request_stop()
    assert stays(lambda: events == ["open"])
    gate.open()
    assert server.wait()
    assert events == ["open", b"wait", "disconnect", "close"]


def open_descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


def test_descriptors_and_threads_are_given_back(serve):
    serve(echo_app()).close()  # The event loop's library keeps a few descriptors for good.
    descriptors, threads = open_descriptors(), server_threads()
    server = serve(echo_app())
    first = server.connect()
    assert first.finish() == b""
    first.close()
    server.expect(connections=0)
    while_idle = open_descriptors()
    for leave in ["close", "reset"] * 5:
        peer = server.connect()
        assert peer.ask(b"hello") == b"hello"
        peer.send(b"fail\ncut sho")
        getattr(peer, leave)()
    server.expect(connections=0, buffered_bytes=0)
    assert open_descriptors() <= while_idle
    server.close()
    assert server_threads() <= threads
    eventually(lambda: open_descriptors() <= descriptors)  # A cluster's store closes its end too.


def test_a_forgotten_device_releases_its_state(serve):
    class Cached:
        pass

    app = App()
    cached = weakref.WeakSet()

    @app.message
    def message(device, frame):
        device.state["cached"] = device.connection.state["cached"] = value = Cached()
        cached.add(value)
        return frame

    server = serve(app)
    peers = [server.connect() for _ in range(5)]
    assert [peer.ask(b"hello") for peer in peers] == [b"hello"] * 5
    assert len(cached) == 5
    for peer in peers:
        peer.close()
    server.expect(devices=0)
    eventually(lambda: gc.collect() >= 0 and not cached)
