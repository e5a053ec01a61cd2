"""No silent loss: a stop or a takeover reads a socket to its end, unless its peer will resend."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.apps import app_with_login, echo, one_way
from support.peer import UPLOAD, Peer, lines, numbered, uploading
from support.waiting import eventually, stays


@pytest.fixture(params=["stop", "takeover"])
def end(request):
    """end(server) has the server begin to close the connection of the device `meter`."""

    def stop(server):
        server.request_stop()
        eventually(server.refuses_connections)

    return stop if request.param == "stop" else lambda server: server.log_in("meter")


def test_an_upload_that_is_still_in_the_senders_hands_is_handled_whole(serve, gate, end):
    app = app_with_login()
    handled = one_way(app, gate)
    server = serve(app, device_backlog=8)
    with uploading(server.log_in("meter"), [b"wait", *UPLOAD]):
        server.expect(paused_connections=1)
        end(server)
        gate.open()
    server.close()
    assert handled == [b"wait", *UPLOAD]
    assert server.statistics().discarded_bytes == 0


def test_a_new_logins_frames_follow_the_whole_of_the_old_upload(serve, gate):
    app = app_with_login()
    handled = one_way(app, gate)
    server = serve(app, device_backlog=8)
    with uploading(server.log_in("meter"), [b"wait", *UPLOAD]):
        server.expect(paused_connections=1)
        server.log_in("meter").send_lines(b"new")
        gate.open()
    server.expect(frames=len(UPLOAD) + 2)
    assert handled == [b"wait", *UPLOAD, b"new"]


@pytest.mark.parametrize("resends", [True, False], ids=["one got no reply", "the app says so"])
def test_replies_to_some_frames_do_not_show_that_a_peer_resends(serve, gate, end, resends):
    app = app_with_login(resends=resends)
    handled = []

    @app.message
    def message(device, frame):
        if frame == b"wait":
            gate.wait()
        handled.append(frame)
        return None if resends and frame == b"position" else b""

    server = serve(app, device_backlog=8)
    frames = [b"heartbeat", b"position", b"wait", *UPLOAD]
    with uploading(server.log_in("meter"), frames):
        gate.expect()
        end(server)
        gate.open()
    server.expect(frames=len(frames))
    assert handled == frames


def test_a_peer_that_will_resend_is_cut_short_and_the_stop_is_clean(serve, gate):
    app = app_with_login()
    handled = []

    @app.message
    def message(device, frame):
        if frame == b"wait":
            gate.wait()
        handled.append(frame)
        return b"OK"

    server = serve(app, device_backlog=8)
    peer = server.log_in("meter")
    assert peer.ask(b"first") == b"OK"
    with uploading(peer, [b"wait", *UPLOAD]):
        server.expect(paused_connections=1)
        server.request_stop()
        eventually(server.refuses_connections)
        assert peer.hears_nothing()
        gate.open()
    assert server.wait()
    assert 2 < len(handled) < len(UPLOAD)
    assert peer.read_to_end() == b"OK\n" * (len(handled) - 1)


def test_a_stop_that_runs_out_of_time_for_an_upload_is_not_clean(serve, caplog):
    app = app_with_login()
    app.message(lambda device, frame: time.sleep(0.001))
    server = serve(app, drain_timeout=0.05)
    server.log_in("meter").send_in_background(lines(numbered(30_000, size=100)))
    eventually(lambda: server.statistics().paused_connections)
    server.request_stop()
    assert not server.wait()
    assert "'meter'" in caplog.text


@pytest.mark.slow
def test_a_takeover_that_runs_out_of_time_spoils_the_stop_that_it_falls_in(serve, gate, caplog):
    app = app_with_login()
    handled = one_way(app, gate)
    server = serve(app, device_backlog=8, drain_timeout=2)
    server.log_in("meter").send_in_background(lines([b"wait", *UPLOAD]))
    server.expect(paused_connections=1)
    server.log_in("meter").send_lines(b"new")
    time.sleep(2.1)
    server.request_stop()
    eventually(server.refuses_connections)
    gate.open()
    assert not server.wait()
    assert handled[-1] == b"new"
    assert "discarded input of 1 connections" in caplog.text


@pytest.mark.lone_server  # A node reads nothing behind a login until the device is free.
def test_a_silent_socket_stays_open_for_its_first_reply_and_holds_up_no_login(serve, gate):
    app = app_with_login()
    handled = echo(app, gate)
    server = serve(app)
    old = server.log_in("meter")
    old.send_lines(b"wait")
    gate.expect()
    server.log_in("meter").send_lines(b"new")
    eventually(lambda: server.server.device("meter").waiting == 2)
    assert stays(lambda: handled == [])
    gate.open()
    assert old.read_to_end() == b"wait\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pace", "work"), [(0.01, 0), (0.002, 0.02), (0.4, 1)], ids=["idle", "never idle", "sparse"]
)
def test_a_steady_sender_loses_only_the_line_that_it_writes_after_the_close(serve, end, pace, work):
    app = app_with_login()
    handled, written = [], []
    app.message(batch=100)(lambda device, frames: handled.extend(frames) or time.sleep(work))
    server = serve(app)
    peer = server.log_in("meter")
    is_done = threading.Event()

    def send():
        with contextlib.suppress(OSError):
            for number in itertools.count():
                if is_done.wait(pace) or (work == 1 and number == 4):
                    return
                peer.send_lines(b"%d" % number)
                written.append(b"%d" % number)

    with ThreadPoolExecutor() as pool:
        sender = pool.submit(send)
        try:
            eventually(lambda: handled)
            end(server)
            eventually(sender.done)
        finally:
            is_done.set()
    server.close()
    assert handled in (written, written[:-1])


def trickle(peer, pieces):
    """Send a piece every 10 ms. If the machine stalls, the server is right to hear silence."""
    sent_at = time.monotonic()
    for piece in pieces:
        time.sleep(0.01)
        previous, sent_at = sent_at, time.monotonic()
        try:
            Peer.send(peer, piece)
        finally:
            if (pause := time.monotonic() - previous) > 0.2:
                pytest.skip(f"the sender itself was held up for {pause:.2f} s")


@pytest.mark.slow
def test_a_long_frame_on_a_slow_link_is_not_cut(serve, transport):
    app = app_with_login()
    handled = one_way(app)
    server = serve(app)
    peer = server.log_in("meter")

    def pieces():
        yield encrypt(b"first\n.")
        server.request_stop()
        yield from map(encrypt, [b"."] * 260 + [b"\n"])

    encrypt = peer.encrypt if transport == "tls" else bytes
    trickle(peer, pieces())
    assert server.wait()
    assert handled == [b"first", b"." * 261]


@pytest.mark.slow
@pytest.mark.parametrize("paradigm", ["thread-pool"])
def test_an_upload_on_a_slow_link_does_not_pass_for_a_steady_sender(serve, end, transport):
    app = app_with_login()
    handled = one_way(app)
    server = serve(app)
    peer = server.log_in("meter")
    frames = numbered(3000, size=100)
    wire = peer.encrypt(lines(frames)) if transport == "tls" else lines(frames)

    def pieces(pool):
        for start in range(0, len(wire), 1000):  # For 3 s.
            yield wire[start : start + 1000]
            if not start:
                ending = pool.submit(end, server)  # The sender must not wait for it.
        ending.result()

    with ThreadPoolExecutor(1) as pool:
        trickle(peer, pieces(pool))
    server.expect(frames=len(frames), discarded_bytes=0)
    assert handled == frames
