"""The pool's limit, against a simulated pool with a clock of its own, and then on a real server."""

import heapq
import itertools
import math
from collections import deque

import pytest

from bucketwheel.paradigms import ThreadPool, pool_sizer
from bucketwheel.paradigms.pool_sizer import PoolSample, PoolSizer
from bucketwheel.server import App, Retry
from support.apps import echo_app
from support.waiting import eventually, settled


class Pool:
    """Each device has one frame in flight. A call needs one of the database's connections."""

    def __init__(self, devices, seconds, connections=math.inf):
        self.seconds, self.connections = seconds, connections
        self.fails_every = math.inf  # One call in so many.
        self.heartbeats = 0  # Before each call. They take no time, and never fail.
        self.hanging = 0  # So many of the next calls never return.
        self.is_fair = True  # Or the newest call gets a connection, as with a Semaphore.
        self.limits = []
        self._waiting, self._hung = devices, 0
        self._queued, self._running = [], []  # For a connection, and with one.
        self._time = self._calls = self._call_seconds = self.frames = self._failed = 0
        self._beats = 0
        self._sizer = PoolSizer(64, 1024, 64, self._sample())

    @property
    def limit(self):
        return self._sizer.limit

    def add_devices(self, count):
        self._waiting += count

    def run(self, seconds):
        """Returns the frames a second."""
        end, frames = self._time + seconds, self.frames
        self.limits = []
        while self._time < end:
            sample_at = self._time + self._sizer.sample_seconds
            self._start_calls()
            while self._running and self._running[0][0] <= sample_at:
                self._time, began = heapq.heappop(self._running)
                self._calls += 1
                self._call_seconds += self._time - began
                has_failed = self._calls % self.fails_every == 0
                self._failed += has_failed * (self._time - began)
                self.frames += not has_failed
                self._waiting += 1
                self._start_calls()
            self._time = sample_at
            self.limits.append(self._sizer.update(self._sample()))
        return (self.frames - frames) / seconds

    @property
    def _busy(self):
        return len(self._queued) + len(self._running) + self._hung

    def _start_calls(self):
        while self._waiting > 0 and self._busy < self.limit:
            self._waiting -= 1
            self._beats += self.heartbeats
            self.frames += self.heartbeats
            if self.hanging:
                self.hanging -= 1
                self._hung += 1
            else:
                self._queued.append(self._time)
        while self._queued and len(self._running) < self.connections:
            began = self._queued.pop(0 if self.is_fair else -1)
            heapq.heappush(self._running, (self._time + self.seconds, began))

    def _sample(self):
        totals = self._calls + self._beats, self._call_seconds, self._failed, self.frames
        return PoolSample(self._time, *totals, max(self._waiting, 0), self._busy)


@pytest.mark.parametrize("seconds", [0.02, 2])
def test_it_grows_to_a_thread_for_each_waiting_device(seconds):
    pool = Pool(600, seconds)
    pool.run(40 * seconds)
    assert max(pool.limits) == 600
    assert pool.run(100 * seconds) > 0.95 * 600 / seconds


def test_a_burst_that_ends_during_a_trial_does_not_put_off_the_next():
    pool = Pool(100, 0.02)
    pool.run(0.05)
    pool.add_devices(-50)
    pool.run(0.2)
    pool.add_devices(550)
    pool.run(0.6)
    assert max(pool.limits) == 600


def test_it_stops_at_the_most():
    pool = Pool(5000, 0.05)
    pool.run(3)
    assert max(pool.limits) == 1024


@pytest.mark.parametrize(("seconds", "connections"), [(0.005, 1), (0.02, 10), (0.1, 50), (1, 10)])
def test_a_handler_that_is_bound_by_its_database_stays_near_64(seconds, connections):
    pool = Pool(1000, seconds, connections)
    pool.run(4000 * seconds / connections)
    assert max(pool.limits) <= 96
    assert pool.limits.count(64) > len(pool.limits) / 8


def test_it_finds_the_size_of_a_larger_database():
    pool = Pool(1000, 0.1, 200)
    pool.run(10)
    assert pool.run(10) > 0.95 * 200 / 0.1
    assert max(pool.limits) < 320


@pytest.mark.parametrize("is_fair", [True, False])
def test_it_shrinks_when_the_threads_no_longer_help(is_fair):
    pool = Pool(500, 0.05)
    pool.run(3)
    assert max(pool.limits) == 500
    pool.connections, pool.is_fair = 40, is_fair
    pool.run(25)
    assert min(pool.limits) == 64


@pytest.mark.parametrize(("seconds", "heartbeats"), [(1, 0), (0.2, 1), (0.2, 50)])
def test_calls_that_fail_draw_no_threads(seconds, heartbeats):
    pool = Pool(1000, seconds)
    pool.fails_every, pool.heartbeats = 1, heartbeats
    pool.run(20 * seconds)
    assert max(pool.limits) <= 72


def test_a_few_failures_do_not_keep_it_small():
    pool = Pool(600, 0.02)
    pool.fails_every = 10
    pool.run(1)
    assert max(pool.limits) == 600


def test_when_every_call_hangs_it_adds_eight_once():
    pool = Pool(1000, 0.02, 10)
    pool.hanging = 1000
    pool.run(60)
    assert max(pool.limits) == pool.limit == 72


@pytest.mark.parametrize("timeout", [5, 30, math.inf])
def test_heartbeats_between_calls_that_hang_draw_few_threads(timeout):
    pool = Pool(1000, timeout)
    pool.fails_every = pool.heartbeats = 1
    pool.run(600)
    assert max(pool.limits) <= 160


@pytest.mark.parametrize(("timeout", "heartbeats"), [(5, 10), (5, 50), (15, 10), (30, 10)])
def test_many_heartbeats_between_calls_that_time_out_are_no_recovery(timeout, heartbeats):
    pool = Pool(1000, timeout)
    pool.fails_every, pool.heartbeats = 1, heartbeats
    pool.run(300)
    assert max(pool.limits) <= 160


@pytest.mark.parametrize(
    ("calm_seconds", "calm_frames", "has_recovered"),
    [(1, 10, False), (3, 10, True), (1, 2000, True)],
)
def test_only_a_stall_after_a_recovery_gets_its_threads_at_once(
    calm_seconds, calm_frames, has_recovered
):
    sizer = PoolSizer(64, 1024, 64, PoolSample(0, 0, 0, 0, 0, 1, 64))
    ticks, total = itertools.count(1), 0

    def run(seconds, frames, waiting):
        nonlocal total
        total += frames
        for tick in itertools.islice(ticks, 10 * seconds):
            sizer.update(PoolSample(tick / 10, total, 0, 0, total, waiting, sizer.limit))

    while sizer.limit < 120:
        run(1, frames=1, waiting=1)
    run(calm_seconds, calm_frames, waiting=0)
    run(1, frames=0, waiting=1)
    assert sizer.limit == (128 if has_recovered else 120)


def test_hung_calls_do_not_stall_the_rest_and_its_threads_stay():
    pool = Pool(100, 0.02, 4)
    pool.hanging = 64
    pool.run(1)
    assert pool.run(40) > 0.95 * 4 / 0.02
    assert min(pool.limits) == 72


def test_slow_calls_do_not_pass_for_hung_ones_that_have_returned():
    pool = Pool(100, 0.2, 4)
    pool.hanging = 64
    pool.run(10)
    pool.run(200)
    assert min(pool.limits) == 72


def test_trying_fewer_threads_than_have_hung_does_not_stall_the_rest():
    pool = Pool(600, 0.02)
    pool.run(1)
    pool.hanging = 500
    pool.run(30)
    assert pool.run(30) > 0.9 * 100 / 0.02


class MixedPool:
    """Each device has one frame in flight, and its calls take a time of its own."""

    def __init__(self, devices):
        self._waiting = deque((0, seconds) for seconds in devices)
        self._running = []
        self._time = self._calls = self._call_seconds = 0
        self._sizer = PoolSizer(64, 1024, 64, self._sample())

    def add(self, seconds):
        self._waiting.append((self._time, seconds))

    def run(self, seconds):
        """Returns the longest that a frame waited for a thread."""
        end, longest = self._time + seconds, 0
        while self._time < end:
            self._time += 0.01
            while self._running and self._running[0][0] <= self._time:
                _, took = heapq.heappop(self._running)
                self._calls += 1
                self._call_seconds += took
                self.add(took)
            while self._waiting and len(self._running) < self._sizer.limit:
                _, takes = self._waiting.popleft()
                heapq.heappush(self._running, (self._time + takes, takes))
            if self._waiting:
                longest = max(longest, self._time - self._waiting[0][0])
            self._sizer.update(self._sample())
        return longest

    def _sample(self):
        totals = self._calls, self._call_seconds, 0, self._calls
        return PoolSample(self._time, *totals, len(self._waiting), len(self._running))


@pytest.mark.parametrize("slow_seconds", [1, 5])
def test_a_slow_device_beside_hung_ones_does_not_cost_the_rest_their_threads(slow_seconds):
    pool = MixedPool([math.inf] * 64 + [0.02] * 5 + [slow_seconds])
    pool.run(1)
    assert pool.run(60) < pool_sizer.STALL_SECONDS


def test_a_trial_ends_at_once_if_slow_calls_are_left_with_all_the_threads():
    pool = MixedPool([0.05] * 20)
    for _ in range(100):
        pool.add(30)
        pool.run(0.3)
    pool.run(30)
    assert pool.run(120) < 1


def test_handlers_that_hang_one_by_one_never_stall_the_rest_for_long():
    pool = MixedPool([0.1] * 3)
    for _ in range(200):
        pool.add(math.inf)
        assert pool.run(1) < 1


def block(server, count):
    for _ in range(count):
        server.connect().send_lines(b"wait")


@pytest.fixture
def quick_stall(monkeypatch):
    monkeypatch.setattr(pool_sizer, "STALL_SECONDS", 0.02)


def test_a_server_with_64_hung_handlers_serves_the_others(serve, gate, quick_stall):
    server = serve(echo_app(gate))
    block(server, 64)
    gate.expect(64)
    assert server.connect().ask(b"hello") == b"hello"
    assert server.server.threads == 72
    gate.open()


def test_threads_is_a_hard_limit_and_can_be_raised_while_handlers_hang(serve, gate, quick_stall):
    server = serve(echo_app(gate))
    block(server, 90)
    gate.expect(72)
    server.server.change(threads=80)
    gate.expect(80)
    assert settled(lambda: gate.arrivals) == server.server.threads == 80
    gate.open()


@pytest.mark.parametrize("error", [ConnectionError(), Retry(after=0.001)])
def test_a_call_that_raises_counts_as_a_call_and_as_failed_time(serve, error):
    app, errors = App(), [error]
    app.error(lambda *_: b"ERR")

    @app.message
    def once_failing(device, frame):
        if errors:
            raise errors.pop()
        return frame

    server = serve(app)
    progress = server.server._engine._executor.paradigm.turns.progress
    is_retried = isinstance(error, Retry)
    assert server.connect().ask(b"hello") == (b"hello" if is_retried else b"ERR")
    server.expect(frames=1)
    calls, seconds, failed_seconds, frames, _ = progress()
    assert (calls, frames) == ((2, 1) if is_retried else (1, 0))
    assert 0 < failed_seconds < seconds if is_retried else 0 < failed_seconds == seconds


class SmallPool(ThreadPool):
    default_threads = 3


class GrowingPool(SmallPool):
    default_threads, most_threads = 4, 9


class PlainPool(ThreadPool):
    pass


@pytest.mark.parametrize(
    ("name", "limits"), [("SmallPool", (3, 3)), ("GrowingPool", (4, 9)), ("PlainPool", (64, 1024))]
)
def test_a_subclass_keeps_the_limit_that_it_names(serve, name, limits):
    server = serve(echo_app(), paradigm=f"{__name__}:{name}")
    threads = server.server._engine._executor.paradigm.threads
    assert (threads.least, threads.most) == limits


def test_workers_above_a_lowered_limit_end(serve, gate, monkeypatch):
    limit = [80]
    monkeypatch.setattr(PoolSizer, "update", lambda self, sample: limit[0])
    server = serve(echo_app(gate))
    block(server, 80)
    gate.expect(80)
    limit[0] = 64
    eventually(lambda: server.server.threads == 64)
    gate.open()
    peer = server.connect()
    eventually(lambda: peer.ask(b"hello") and server.statistics().threads_alive <= 64)
