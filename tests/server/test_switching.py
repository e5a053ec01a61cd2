"""Changing the paradigm and the strategy of a running server."""

import itertools
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from bucketwheel.fastcore.turn import current_turn
from bucketwheel.paradigms import ThreadPool
from bucketwheel.paradigms.strategies import STRATEGIES, RoundRobin
from bucketwheel.server import Accept, App, Stage, executor
from bucketwheel.server.errors import SettingError
from support.apps import echo_app
from support.harness import PARADIGMS, server_threads
from support.waiting import PATIENCE, eventually, stays


@pytest.fixture(autouse=True)
def patient_changes(monkeypatch):
    """Tests hold turns open during a change, for longer on a busy machine."""
    monkeypatch.setattr(executor, "MAX_PAUSE_SECONDS", PATIENCE)


class Fleet:
    """Devices that send numbered frames without a pause, and the app that checks them.

    Some stay connected. The others log in afresh for each burst, under a new id.
    """

    def __init__(self, pipeline):
        self.handled = defaultdict(list)
        self.sent = {}
        self.farewells = Counter()
        self.bursts = dict.fromkeys(["stays-1", "stays-2", "stays-3", "visits-1", "visits-2"], 0)
        self.app = App()
        self.app.login(self._login)
        self.app.disconnect(lambda device, reason: self.farewells.update([device.id]))
        if pipeline:
            self.app.pipeline(self._handle, Stage(lambda device, items: items, batch=4))
        else:
            self.app.message(self._handle)

    @contextmanager
    def running(self, server):
        self._done = False
        with ThreadPoolExecutor(len(self.bursts)) as pool:
            self._devices = [pool.submit(self._send, server, name) for name in self.bursts]
            try:
                yield
            finally:
                self._done = True
        for device in self._devices:
            device.result()
        server.expect(connections=0, errors=0, table_depth=0, buffered_bytes=0, discarded_bytes=0)
        assert self.handled == {id: list(range(count)) for id, count in self.sent.items()}
        assert self.farewells == dict.fromkeys(self.sent, 1)

    def make_progress(self):
        """Return once every device has finished another burst."""
        before = dict(self.bursts)
        eventually(
            lambda: (
                all(self.bursts[name] > count for name, count in before.items())
                or [device.result() for device in self._devices if device.done()]
            )
        )

    def _login(self, connection, frame):
        name = frame.decode()
        return Accept(name, b"OK", group=name[0], priority=len(name) % 2, deadline=len(name))

    def _handle(self, device, frame):
        assert not device.state.get("running")
        device.state["running"] = True
        time.sleep(0)
        self.handled[device.id].append(int(frame))
        device.state["running"] = False
        return frame

    def _send(self, server, name):
        while not self._done:
            id = f"{name}/{self.bursts[name]}"
            peer = server.log_in(id)
            for start in itertools.count(0, 8):
                frames = [b"%d" % number for number in range(start, start + 8)]
                peer.send_lines(*frames)
                self.sent[id] = start + 8
                assert peer.read_lines(8) == frames
                self.bursts[name] += 1
                time.sleep(0.001)  # Leaves room for devices that a strategy ranks lower.
                if self._done or name.startswith("visits"):
                    break
            assert peer.finish() == b""
            peer.close()


def workers():
    return {thread for thread in server_threads() if "worker" in thread.name}


@pytest.mark.parametrize("pipeline", [False, True], ids=["message", "pipeline"])
def test_every_ordered_pair_of_paradigms_under_load(serve, pipeline):
    before = server_threads()
    fleet = Fleet(pipeline)
    server = serve(fleet.app, paradigm=PARADIGMS[-1])
    strategies = itertools.cycle(STRATEGIES)
    with fleet.running(server):
        for paradigm in itertools.chain(*itertools.permutations(PARADIGMS, 2)):
            old = workers() - before if paradigm != server.server.paradigm_name else set()
            server.server.change(paradigm=paradigm, strategy=next(strategies))
            assert not old & workers()
            fleet.make_progress()
    server.close()
    assert server_threads() <= before


@pytest.mark.parametrize("pipeline", [False, True], ids=["message", "pipeline"])
@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_every_strategy_under_every_paradigm_under_load(serve, caplog, paradigm, pipeline):
    fleet = Fleet(pipeline)
    threads = None if paradigm == "thread-per-connection" else 2  # So that devices compete.
    server = serve(fleet.app, paradigm=paradigm, threads=threads, max_wait="5ms")
    with fleet.running(server):
        for strategy in [*STRATEGIES, "round-robin"]:
            server.server.change(strategy=strategy)
            assert server.server.strategy_name == strategy
            fleet.make_progress()
            fleet.make_progress()
    assert "the strategy failed" not in caplog.text


@contextmanager
def changing(server, **changes):
    """Yield the future of a change that has stopped new turns, and waits for the running ones."""
    with ThreadPoolExecutor(1) as pool:
        change = pool.submit(server.server.change, **changes)
        eventually(server.server._runtime.changing.locked)
        yield change


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(PARADIGMS, 2)))
def test_two_paradigms_never_run_at_once(serve, gate, old, new):
    server = serve(echo_app(gate), paradigm=old)
    slow, other = server.connect(), server.connect()
    slow.send_lines(b"wait")
    gate.expect()
    with changing(server, paradigm=new) as change:
        pending = server.connect()
        server.expect(connections=3)
        for peer in (other, pending):
            peer.send_lines(b"hello")
        held_back = other.hears_nothing() and not change.done()
        gate.open()
        change.result()
    assert held_back
    assert [peer.read_line() for peer in (slow, other, pending)] == [b"wait", b"hello", b"hello"]
    assert server.server.paradigm_name == new


def test_the_new_paradigm_is_the_one_that_runs(serve):
    app = App()
    app.message(lambda device, frame: b"%d" % current_turn().thread)
    server = serve(app, threads=1)
    peers = [server.connect(), server.connect()]
    assert len({peer.ask(b"?") for peer in peers}) == 1
    server.server.change(paradigm="thread-per-connection", threads=2)
    assert len({peer.ask(b"?") for peer in peers}) == 2
    server.server.change(paradigm="thread-per-object", threads=1)
    assert len({peer.ask(b"?") for peer in peers}) == 1


@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_a_switch_beside_a_stuck_handler_is_given_up_and_names_it(
    serve, gate, paradigm, monkeypatch
):
    monkeypatch.setattr(executor, "MAX_PAUSE_SECONDS", 0.05)
    server = serve(echo_app(gate), paradigm=paradigm, strategy="fair", drain_timeout=3600)
    slow = server.connect()
    slow.send_lines(b"wait")
    gate.expect()
    with pytest.raises(SettingError, match=r"handler of 'connection-1' is still .* in wait"):
        server.server.change(paradigm=PARADIGMS[PARADIGMS.index(paradigm) - 1], strategy="chain")
    assert (server.server.paradigm_name, server.server.strategy_name) == (paradigm, "fair")
    other = server.connect()
    assert other.ask(b"hello") == b"hello"
    gate.open()
    assert (slow.finish(), other.finish()) == (b"wait\n", b"")
    server.expect(connections=0)


@pytest.mark.parametrize("paradigm", ["thread-pool", "thread-per-request", "thread-per-connection"])
def test_more_threads_and_a_new_strategy_do_not_wait_for_a_stuck_handler(serve, gate, paradigm):
    server = serve(echo_app(gate), paradigm=paradigm, threads=1)
    server.connect().send_lines(b"wait")
    gate.expect()
    other = server.connect()
    other.send_lines(b"hello")
    assert other.hears_nothing()
    server.server.change(threads=2, strategy="priority")
    assert other.read_line() == b"hello"


def test_fewer_threads_take_effect(serve, gate):
    server = serve(echo_app(gate), threads=8)
    server.server.change(threads=2)
    for _ in range(4):
        server.connect().send_lines(b"wait")
    gate.expect(2)
    assert stays(lambda: gate.arrivals == 2)


@pytest.mark.parametrize("paradigm", ["thread-pool", "thread-per-connection"])
def test_a_per_connection_limit_below_the_open_connections_is_refused(serve, paradigm):
    server = serve(echo_app(), paradigm=paradigm)
    peers = [server.connect() for _ in range(3)]
    server.expect(connections=3)
    settings = server.server.settings
    with pytest.raises(SettingError, match=r"3 connections are open.*threads=3 or more"):
        server.server.change(paradigm="thread-per-connection", threads=2)
    assert server.server.settings == settings
    assert [peer.ask(b"a") for peer in peers] == [b"a"] * 3
    server.server.change(paradigm="thread-per-connection", threads=3)
    assert [peer.ask(b"b") for peer in peers] == [b"b"] * 3


def test_only_a_limit_that_was_never_set_follows_the_paradigm(serve):
    server = serve(echo_app()).server
    server.change(paradigm="thread-per-object")
    assert server.threads == 1000
    server.change(threads="32")
    server.change(paradigm="thread-per-request")
    assert server.threads == 32


class Unmakeable(RoundRobin):
    def __init__(self, tuning):
        raise OSError("no such table")


class UnmakeablePool(ThreadPool):
    def __init__(self, *_):
        raise OSError("no such pool")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strategy": "fare"}, "Did you mean fair"),
        ({"strategy": "no_such_module:Mine"}, "no module"),
        ({"strategy": Unmakeable}, "no such table"),
        ({"paradigm": UnmakeablePool}, "no such pool"),
        ({"paradigm": "fibres"}, "unknown paradigm"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 2, "min_threads": 3}, "above threads"),
        ({"max_wait": "soon"}, "max_wait must be"),
        ({"ageing": -1}, "ageing must be"),
        ({"port": 1}, "cannot be set on a running server"),
    ],
)
def test_a_bad_value_changes_nothing(serve, changes, message):
    server = serve(echo_app())
    settings = server.server.settings
    with pytest.raises(SettingError, match=message):
        server.server.change(**{"paradigm": "thread-per-object", "strategy": "chain", **changes})
    assert server.server.settings == settings
    assert server.server.paradigm_name == "thread-pool"
    assert server.connect().ask(b"hello") == b"hello"


def test_a_hook_cannot_wait_for_itself(serve):
    app = App()
    app.message(lambda device, frame: server.server.change(threads=1))
    app.error(lambda connection, frame, error: str(error).encode())
    server = serve(app)
    assert b"A hook cannot change" in server.connect().ask(b"x")


@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_a_stop_during_a_switch_gives_it_up_and_drains(serve, gate, paradigm):
    before = set(threading.enumerate())
    server = serve(echo_app(gate), paradigm=paradigm, strategy="fair")
    peer = server.connect()
    peer.send_lines(b"wait", b"more")
    gate.expect()
    with changing(server, paradigm=PARADIGMS[PARADIGMS.index(paradigm) - 1]) as change:
        server.request_stop()
        with pytest.raises(SettingError, match="stopping"):
            change.result()
    gate.open()
    assert peer.finish() == b"wait\nmore\n"
    assert server.wait()
    assert server_threads() <= before
    with pytest.raises(SettingError, match="not running"):
        server.server.change(threads=1)
