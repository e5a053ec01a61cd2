"""Connections come and go from every side at once. `make sanitize` runs this under sanitizers."""

import collections
import contextlib
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.server import Accept, App, Reject
from bucketwheel.server.devices.hooks import HookRunner
from support.apps import echo_app
from support.waiting import eventually, stays

SECONDS = float(os.environ.get("STORM_SECONDS", "0.5"))
MOST_VISITS = 20_000  # For each of the peers' threads.


def app_with_every_hook(has_login, has_identify):
    app = App()
    connections, devices = collections.deque(maxlen=20), collections.deque(maxlen=20)

    @app.connect
    def connect(connection):
        connections.append(connection)
        return b"hello" if connection.peer[1] % 2 else None

    def login(connection, frame):
        return Reject(b"no") if frame == b"close" else Accept(connection.peer[1] % 3, b"OK")

    @app.message
    def message(device, frame):
        devices.append(device)
        if frame == b"compute":
            sum(number * number for number in range(20_000))
        elif frame == b"close":
            device.close()
        elif frame.startswith(b"fail"):
            raise ValueError(frame)
        return None if frame == b"one-way" else frame

    if has_login:
        app.login(login)
    if has_identify:
        app.identify(lambda connection, frame: f"sensor-{(connection.peer[1] + len(frame)) % 9}")
    app.error(lambda connection, frame, error: b"ERR" if frame == b"fail" else None)
    app.disconnect(lambda device, reason: devices.append(device))
    app.every(0.1)(lambda device: device.call(lambda: None))
    return app, connections, devices


def visit(server, choose):
    frames = [b"echo", b"one-way", b"compute", b"close", b"fail", b"fail for good"]
    peer = server.connect_plain() if choose.random() < 0.5 else server.connect()
    with contextlib.closing(peer):
        if choose.random() < 0.6:
            peer.send_lines(*choose.choices(frames, k=choose.randint(1, 4)))
            peer.send(choose.choice([b"", b"unfinished"]))
        choose.choice([peer.close, peer.reset, peer.half_close])()


def meddle(server, choose, connections, devices):
    time.sleep(0.001)
    if connections and devices:
        connection, device = choose.choice(connections.copy()), choose.choice(devices.copy())
        choose.choice(
            [
                connection.close,
                device.close,
                server.statistics,
                lambda: connection.send(b"pushed"),
                lambda: device.call(lambda: None),
                lambda: device.ask(b"question", timeout=0.002),
            ]
        )()


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(0.0002)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.slow
@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize(
    ("has_login", "has_identify"),
    [(False, False), (True, False), (True, True)],
    ids=["anonymous", "login", "identify"],
)
def test_a_storm_of_connects_resets_and_closes_leaves_nothing_behind(
    serve, has_login, has_identify
):
    app, connections, devices = app_with_every_hook(has_login, has_identify)
    limits = {"max_devices": 4, "max_offline_devices": 0, "device_backlog": 2}
    server = serve(app, max_connections=100, backlog=100, **limits)  # To keep the drain short.
    is_over = threading.Event()

    def repeat(step, seed, *args):
        choose = random.Random(seed)
        for _ in range(MOST_VISITS):
            if is_over.is_set():
                return
            with contextlib.suppress(OSError):
                step(server, choose, *args)

    with ThreadPoolExecutor(5) as pool:
        try:
            threads = [pool.submit(repeat, visit, seed) for seed in range(3)]
            threads += [pool.submit(repeat, meddle, seed, connections, devices) for seed in (3, 4)]
            eventually(lambda: server.statistics().frames > 10)
            time.sleep(SECONDS)
        finally:
            is_over.set()
    for thread in threads:
        thread.result()
    server.close()
    server.expect(connections=0, paused_connections=0, buffered_bytes=0, table_depth=0)


@pytest.mark.parametrize(("paradigm", "transport"), [("thread-pool", "tcp")])
def test_the_reader_closes_no_connection_before_it_is_given_it(serve, monkeypatch):
    """It would then be given one that is about to be freed."""
    app = echo_app()
    has_run, stayed_open = threading.Event(), []
    app.connect(lambda connection: connection.close() or has_run.set())
    connect = HookRunner.connect

    def connect_and_linger(hooks, connection):
        connect(hooks, connection)
        has_run.wait()
        stayed_open.append(stays(lambda: connection._outbound.can_receive))

    monkeypatch.setattr(HookRunner, "connect", connect_and_linger)
    server = serve(app)
    assert server.connect().finish() == b""
    server.expect(connections=0, closes={"closed": 1})
    assert stayed_open == [True]
