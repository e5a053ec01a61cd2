"""By thread identity, each paradigm is what its name says.

Threads are compared as objects, since the system reuses the number of a thread that has ended.
"""

import collections
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bucketwheel.server import App
from support.apps import app_with_login
from support.harness import PARADIGMS
from support.waiting import Gate, eventually, stays


def note_threads(app, gate=None):
    """Make app echo, and return the threads that ran each distinct frame."""
    threads = collections.defaultdict(list)

    @app.message
    def message(device, frame):
        threads[frame].append(threading.current_thread())
        if frame.startswith(b"wait"):
            gate.wait()
        return frame

    return threads


def repeat(peer, frame):
    """Send a frame both one at a time and pipelined."""
    assert [peer.ask(frame) for _ in range(3)] == [frame] * 3
    peer.send_lines(*[frame] * 20)
    assert peer.read_lines(20) == [frame] * 20


def only(threads):
    [thread] = set(threads)
    return thread


@pytest.mark.parametrize(
    ("paradigm", "limit"), list(zip(PARADIGMS, [64, 10_000, 1_000, 256], strict=True))
)
def test_workers_are_named_daemons_with_the_documented_limit(serve, paradigm, limit):
    app = App()
    threads = note_threads(app)
    server = serve(app, paradigm=paradigm)
    server.connect().ask(b"a")
    assert only(threads[b"a"]).daemon
    if paradigm != "thread-per-request":  # Its threads are bare, and Python names them.
        assert only(threads[b"a"]).name.startswith("bucketwheel")
    assert server.server.threads == limit


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("paradigm", "in_python", "in_top"),
    [
        ("thread-pool", r"bucketwheel-worker-\d+", r"worker-\d+"),
        ("thread-per-connection", r"bucketwheel-connection-127.0.0.1:PORT", r"conn~[.\d]+:PORT"),
        ("thread-per-object", r"bucketwheel-device-\\x1b\[2Jmeter-000017", r"devi~ter-000017"),
        ("thread-per-request", r"Dummy-\d+", "request"),
    ],
)
def test_a_threads_name_says_what_it_owns(serve, paradigm, in_python, in_top):
    app = app_with_login()

    @app.message
    def names(device, frame):
        comm = Path("/proc/thread-self/comm").read_text().strip()
        return f"{threading.current_thread().name} {comm}".encode()

    peer = serve(app, paradigm=paradigm).log_in("\x1b[2Jmeter-000017")
    expected = f"{in_python} {in_top}".replace("PORT", str(peer.address[1]))
    assert re.fullmatch(expected, peer.ask(b"?").decode())


def test_per_connection_gives_each_connection_one_thread_that_ends_with_it(serve):
    app = App()
    threads = note_threads(app)
    server = serve(app, paradigm="thread-per-connection")
    peers = {name: server.connect() for name in (b"a", b"b", b"c")}
    for name, peer in [*peers.items()] * 2:
        repeat(peer, name)
    a, b, c = (only(threads[name]) for name in peers)
    assert len({a, b, c}) == 3
    peers[b"a"].close()
    eventually(lambda: not a.is_alive())
    assert b.is_alive()
    assert c.is_alive()


def test_per_connection_runs_a_devices_frames_on_the_connection_that_carried_them(serve, gate):
    app = app_with_login()
    threads = note_threads(app, gate)
    server = serve(app, paradigm="thread-per-connection")
    old = server.log_in("meter")
    old.send_lines(b"wait", b"old")
    gate.expect()
    old.close()
    new = server.log_in("meter")
    new.send_lines(b"new")
    gate.open()
    assert new.read_line() == b"new"
    assert only(threads[b"wait"]) is only(threads[b"old"]) is not only(threads[b"new"])
    eventually(lambda: not only(threads[b"old"]).is_alive())


def test_per_connection_follows_the_socket_when_identify_names_the_device(serve):
    app = App()
    app.identify(lambda connection, frame: frame.split()[1].decode())
    threads = note_threads(app)
    server = serve(app, paradigm="thread-per-connection")
    left, right = server.connect(), server.connect()
    left.send_lines(*[b"left x", b"left y"] * 20)
    right.send_lines(*[b"right x", b"right y"] * 20)
    left.read_lines(40)
    right.read_lines(40)
    left_thread = only(threads[b"left x"] + threads[b"left y"])
    assert left_thread is not only(threads[b"right x"] + threads[b"right y"])


@pytest.mark.parametrize("ordered", [True, False])
def test_per_request_gives_each_frame_a_new_thread(serve, ordered):
    app = App(ordered=ordered)
    threads = note_threads(app)
    repeat(serve(app, paradigm="thread-per-request").connect(), b"a")
    assert len(set(threads[b"a"])) == 23
    eventually(lambda: not any(thread.is_alive() for thread in threads[b"a"]))


def test_the_pool_shares_its_workers_among_connections(serve):
    app = App()
    threads = note_threads(app)
    server = serve(app, paradigm="thread-pool", threads=2)
    for _ in range(10):
        repeat(server.connect(), b"a")
    assert len(set(threads[b"a"])) <= 2


def test_the_pool_runs_a_device_on_whichever_worker_is_free(serve, gate):
    app = App()
    threads = note_threads(app, gate)
    server = serve(app, paradigm="thread-pool", threads=3)
    peers = {name: server.connect() for name in (b"a", b"b", b"c", b"d", b"e", b"f")}
    for name, peer in peers.items():
        peer.ask(name)
    for _ in range(2):
        server.connect().send_lines(b"wait")
    gate.expect(2)
    for name, peer in peers.items():
        peer.ask(name)
    assert only(threads[name][-1] for name in peers) not in threads[b"wait"]


def test_per_object_keeps_each_device_on_its_own_thread_across_reconnects(serve):
    app = app_with_login()
    threads = note_threads(app)
    server = serve(app, paradigm="thread-per-object")
    for _ in range(3):
        for name in "abc":
            peer = server.log_in(name)
            repeat(peer, name.encode())
            peer.close()
        server.expect(offline_devices=3)
    owners = {only(threads[name]) for name in (b"a", b"b", b"c")}
    assert len(owners) == 3
    assert stays(lambda: all(owner.is_alive() for owner in owners))


def test_per_object_follows_the_device_when_identify_names_it(serve):
    app = App()
    app.identify(lambda connection, frame: frame.decode())
    threads = note_threads(app)
    server = serve(app, paradigm="thread-per-object")
    for peer in (server.connect(), server.connect()):
        repeat(peer, b"x")
        repeat(peer, b"y")
    assert only(threads[b"x"]) is not only(threads[b"y"])


def test_per_object_ends_a_thread_whose_device_is_forgotten(serve):
    app = app_with_login()
    threads = note_threads(app)
    peer = serve(app, paradigm="thread-per-object", forget_after=0.02).log_in("meter")
    peer.ask(b"a")
    peer.close()
    eventually(lambda: not only(threads[b"a"]).is_alive())


@pytest.mark.parametrize("has_disconnect_hook", [False, True])
def test_per_object_runs_a_call_that_outlasts_the_connection_on_the_devices_thread(
    serve, gate, has_disconnect_hook
):
    app = App()
    threads = note_threads(app)
    last = Gate()
    if has_disconnect_hook:
        app.disconnect(lambda device, reason: last.wait())
    server = serve(app, paradigm="thread-per-object")
    peer = server.connect()
    peer.ask(b"a")
    device = server.server.device("connection-1")
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(device.call, gate.wait)
            gate.expect()
            peer.close()
            server.expect(offline_devices=1, closes={"eof": 1})
            # Those figures change before the disconnect hook is queued, and this changes with it.
            eventually(lambda: server.server._engine.registry.presence(device)[0] == 0)
            waiting = device.waiting
            late = pool.submit(device.call, threading.current_thread)
            eventually(lambda: device.waiting > waiting or late.done())
        finally:
            gate.open()
            last.open()
    assert late.result() is only(threads[b"a"])
    server.expect(devices=0, threads_alive=0)


@pytest.mark.parametrize("login", [False, True], ids=["anonymous", "login"])
@pytest.mark.parametrize(
    ("settings", "loads"),
    [({"objects_per_thread": 3}, [3, 3, 1]), ({"threads": 3}, [3, 2, 2])],
    ids=["fills-each-thread", "shares-the-least-loaded"],
)
def test_how_per_object_shares_threads(serve, settings, loads, login):
    app = app_with_login() if login else App()
    threads = note_threads(app)
    server = serve(app, paradigm="thread-per-object", **settings)
    for name in "abcdefg":
        repeat(server.log_in(name) if login else server.connect(), name.encode())
    devices_per_thread = collections.Counter(map(only, threads.values()))
    assert sorted(devices_per_thread.values(), reverse=True) == loads
