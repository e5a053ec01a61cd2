"""Promise 4: no device holds up another for which a thread is free, and turns are bounded."""

import time

import pytest

from bucketwheel.server import App
from support.apps import echo_app
from support.peer import numbered
from support.waiting import eventually


def test_blocked_devices_do_not_hold_up_another(serve, gate):
    server = serve(echo_app(gate))
    for _ in range(10):
        server.connect().send_lines(b"wait")
    gate.expect(10)
    assert server.connect().ask(b"hello") == b"hello"


def test_a_computing_device_neither_holds_up_another_nor_is_interrupted(serve, gate):
    app = App()
    computing = []

    @app.message
    def message(device, frame):
        while frame == b"compute" and not gate.is_open:
            computing[:] = [True]
        return frame

    server = serve(app)
    hog = server.connect()
    hog.send_lines(b"compute")
    eventually(lambda: computing)
    assert server.connect().ask(b"hello") == b"hello"
    gate.open()
    assert hog.read_line() == b"compute"


@pytest.fixture
def one_thread(paradigm):
    """Settings that make two devices compete for one thread."""
    if paradigm == "thread-per-connection":
        return {"threads": 2}  # Connections never share a thread here.
    return {"threads": 1}


def test_a_device_that_never_reads_holds_no_thread(serve, one_thread):
    app = App()
    app.message(lambda device, frame: bytes(1 << 18) if frame == b"large" else frame)
    server = serve(app, **one_thread)
    server.connect().send_lines(*[b"large"] * 100)
    eventually(lambda: server.statistics().buffered_bytes >= 1 << 20)
    assert server.connect().ask(b"hello") == b"hello"


@pytest.mark.parametrize(("count", "seconds"), [(1000, 0), (15, 0.05)], ids=["frames", "time"])
def test_a_turn_is_bounded(serve, gate, paradigm, count, seconds):
    if paradigm == "thread-per-connection":
        pytest.skip("connections never share a thread")
    app = App()
    handled = []

    @app.message
    def message(device, frame):
        gate.wait()
        if seconds and frame != b"quiet" and b"quiet" not in handled:
            time.sleep(seconds)
        handled.append(frame)
        return frame

    server = serve(app, threads=1)
    busy, quiet = server.connect(), server.connect()
    server.expect(connections=2)
    busy.send_lines(*numbered(count))
    gate.expect()
    before = server.statistics().buffered_bytes
    quiet.send_lines(b"quiet")
    eventually(lambda: server.statistics().buffered_bytes > before)
    assert quiet.hears_nothing()
    gate.open()
    assert quiet.read_line() == b"quiet"
    assert handled.index(b"quiet") < count // 2
