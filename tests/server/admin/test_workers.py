"""Any worker of a supervisor answers for all. Most here are threads that share their listeners."""

import asyncio
import itertools
import re
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bucketwheel.clients.admin import AdminClient, HungUp, Refused
from bucketwheel.clients.trends import Sample, Trends, percentiles
from bucketwheel.loadtest.plan.observing import between
from bucketwheel.paradigms import ThreadPool
from bucketwheel.server.admin import trace_parts
from bucketwheel.server.admin.listeners import open_admin_listeners
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.cli.status import set as set_command
from bucketwheel.server.cli.status import status
from bucketwheel.server.cli.top import top
from bucketwheel.server.cluster import admin_handlers
from bucketwheel.server.errors import RequestError
from bucketwheel.server.supervisor.accept_balancer import (
    AcceptBalancer,
    Phase,
    WorkerSlot,
    new_balancer_file,
)
from bucketwheel.server.supervisor.trace import PAGE
from support.admin import fetch
from support.apps import echo_app
from support.process import serving
from support.traces import tracing
from support.waiting import PATIENCE, Gate, eventually
from support.workers import device, supervised


class Family:
    def __init__(self, cluster, folder, admin_listeners):
        self.gate = Gate()
        self.admin = AdminClient(folder)
        self.target = Target(data_dir=str(folder))
        self.living = []
        self._cluster, self._admin_listeners = cluster, admin_listeners
        self._numbers = itertools.count(1)

    def add(self, frames=0, slot=None, has_listeners=True):
        """Start a worker, and have it handle so many frames from its `peer`."""
        worker = self._cluster.add(
            echo_app(self.gate),
            f"s/{next(self._numbers)}",
            "s",
            admin_listeners=self._admin_listeners if has_listeners else [],
            slot=slot,
            processes=2,
            data_dir=None,
            admin_port=None,
            threads=4,
            drain_timeout=60,
        )
        worker.peer = worker.connect()
        for _ in range(frames):
            assert worker.peer.ask(b"x") == b"x"
        worker.expect(connections=1, frames=frames)
        self.living.append(worker)
        eventually(lambda: all(worker.node.name in each.node.nodes.rows for each in self.living))
        return worker

    def end(self, worker):
        self.living.remove(worker)
        worker.close()

    def fetch(self, path):
        server = self.living[0].server
        token = self._admin_listeners[-1].tokens["admin.token"]
        return fetch(server, path, authorization=f"Bearer {token}")

    def sample(self):
        return Sample(self.admin.status(), self.admin.histograms(), [])

    def series(self, name):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {each.labels["worker"]: each.value for each in samples if each.name == name}


@pytest.fixture
def new_family(cluster, tmp_path):
    """Each call stands for a life of the supervisor named s."""
    with ExitStack() as opened:

        def new_family(name="first"):
            (folder := tmp_path / name).mkdir()
            admin_listeners = opened.enter_context(open_admin_listeners(folder, "127.0.0.1", 0))
            family = Family(cluster, folder, admin_listeners)
            opened.callback(family.gate.open)
            return family

        yield new_family


@pytest.fixture
def family(new_family):
    return new_family()


def test_figures_add_up_and_leave_out_other_servers(cluster, family, capsys):
    family.add(3), family.add(4)
    assert cluster.add(echo_app(), "stranger").connect().ask(b"x") == b"x"
    eventually(lambda: family.admin.status()["handler_calls"] == 7)
    figures, histograms = family.admin.status(), family.admin.histograms()
    assert [figures[name] for name in ("frames", "threads", "total_threads")] == [7, 4, 8]
    assert figures["most_threads"] == 4
    assert [(each["node"], each["frames"]) for each in figures["workers"]] == [
        ("s/1", 3),
        ("s/2", 4),
    ]
    assert sum(histograms["handler_time"]) == 7
    assert figures["handler_time"] == percentiles(histograms["handler_time"], histograms["bounds"])
    status(target=family.target)
    top(interval=0.1, target=family.target)
    shown = capsys.readouterr().out
    assert "7 handled" in shown
    assert len(re.findall(r"^s/[12] .*running", shown, re.MULTILINE)) == 4


def test_the_busiest_devices_are_of_every_worker(family):
    for waiting, worker in enumerate([family.add(), family.add()], 1):
        worker.peer.send_lines(b"wait")
        family.gate.expect(waiting)
        worker.peer.send_lines(*[b"x"] * waiting)

    def busiest(limit):
        return [row["node"] for row in family.admin.busiest(seconds=0.001, limit=limit)]

    eventually(lambda: busiest(5) == ["s/2", "s/1"])
    assert busiest(1) == ["s/2"]


def test_no_counter_or_rate_goes_back_when_a_worker_is_replaced(family):
    old, kept = family.add(50), family.add(1)
    eventually(lambda: family.admin.status()["handler_calls"] == 51)
    before = family.sample()
    assert family.series("bucketwheel_frames_total") == {"s/1": 50, "s/2": 1}
    family.add(0)
    family.end(old)
    assert kept.peer.ask(b"x") == b"x"
    eventually(lambda: family.admin.status()["handler_calls"] == 2)
    assert family.series("bucketwheel_frames_total") == {"s/2": 2, "s/3": 0}
    after = family.sample()
    seconds = after.status["workers"][0]["uptime_seconds"]
    seconds -= before.status["workers"][1]["uptime_seconds"]
    trends = Trends(before)
    trends.add(after)
    assert list(trends.series["frames"]) == [pytest.approx(1 / seconds)]
    assert trends.times["handler_time"]["p50"] > 0
    assert between(before.status, after.status).arrival_rate == pytest.approx(1 / seconds)


def test_a_worker_that_does_not_answer_is_named(family, monkeypatch, capsys):
    monkeypatch.setattr("bucketwheel.server.cluster.rpc.peers.LEAVING_SECONDS", 0)
    family.add(1)

    async def fail(_):
        raise RequestError("node s/2 is broken", 500)

    peers = family.add(2).server.wiring.peers
    for call in admin_handlers.STATISTICS, admin_handlers.METRICS, admin_handlers.BUSIEST:
        peers.answer(call, fail)
    assert family.admin.status()["missing"] == [{"node": "s/2", "error": "node s/2 is broken"}]
    assert family.series("bucketwheel_worker_up") == {"s/1": 1, "s/2": 0}
    status(target=family.target)
    top(interval=0.1, target=family.target)
    assert capsys.readouterr().out.lower().count("partial: node s/2 is broken") == 2


def test_commands_show_the_limits_of_pools_that_size_themselves(new_family, capsys, monkeypatch):
    monkeypatch.setattr(ThreadPool, "_resize", lambda self: None)
    family = new_family()
    grown, _ = family.add(), family.add()
    set_command("threads=default", target=family.target)
    assert "on up to 1,024 threads in each of 2 workers." in capsys.readouterr().out
    grown.server._engine._executor.paradigm.threads.move_limit(600)
    status(target=family.target)
    assert "limit 64 to 600 in each worker" in capsys.readouterr().out


def test_set_reaches_every_worker_and_later_ones_but_no_later_supervisor(new_family, capsys):
    family = new_family()
    workers = [family.add(), family.add()]
    set_command("threads=9", "strategy=fair", target=family.target)
    assert "fair, on up to 9 threads in each of 2 workers." in capsys.readouterr().out
    family.admin.change(strategy=None, ageing="2")
    for each in workers:
        family.end(each)
    for each in *workers, family.add():
        settings = each.server.settings
        assert (each.server.threads, settings.strategy, settings.ageing) == (9, "round-robin", 2)
    assert new_family("second").add().server.threads == 4


def test_a_change_that_no_worker_can_make_is_not_kept(family):
    for worker in family.add(), family.add():
        worker.connect()
        worker.expect(connections=2)
    for bad in {"threads": 0}, {"port": 1}, {"paradigm": "thread-per-connection", "threads": 1}:
        with pytest.raises(Refused) as raised:
            family.admin.change(**bad)
        assert raised.value.status == 400
    family.add()
    assert {(each.server.paradigm_name, each.server.threads) for each in family.living} == {
        ("thread-pool", 4)
    }


def test_set_says_which_worker_it_failed_on(family, monkeypatch):
    monkeypatch.setattr("bucketwheel.server.cluster.rpc.peers.LEAVING_SECONDS", 0)
    free, crowded = family.add(), family.add()
    crowded.connect()
    crowded.expect(connections=2)
    with pytest.raises(
        Refused, match=r"^Changed on s/1, and for workers that start later. Not on s/2"
    ):
        family.admin.change(paradigm="thread-per-connection", threads=1)
    assert (free.server.threads, crowded.server.threads) == (1, 4)


def test_health_holds_while_one_worker_drains_and_shows_when_all_do(family):
    workers = family.add(), family.add()
    for worker in workers:
        worker.peer.send_lines(b"wait")
    family.gate.expect(2)
    workers[0].request_stop()
    assert {family.fetch("/healthz") for _ in range(30)} == {(200, "ok\n")}
    eventually(lambda: {family.admin.cluster()["node"] for _ in range(20)} == {"s/2"})
    assert family.admin.change(strategy="fair")["state"] == "running"
    workers[1].request_stop()
    assert family.fetch("/healthz") == (503, "draining\n")
    assert family.admin.status()["state"] == "draining"


@pytest.mark.slow
def test_a_worker_that_is_replaced_waits_for_the_answer_to_a_command(tmp_path):
    with supervised(tmp_path, processes=1) as server, ThreadPoolExecutor() as threads:
        admin = AdminClient(tmp_path / "bucketwheel-data")
        with device(server.port, b"meter") as peer:
            answer = threads.submit(admin.send, "meter", "VERSION?", wait=PATIENCE, match="V")
            assert peer.read_line() == b"VERSION?"
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: "draining" in {each["state"] for each in admin.cluster()["nodes"]})
            assert peer.ask(b"hi")
            peer.send_lines(b"V2")
            assert answer.result() == b"V2"
        server.expect("replaced every worker")


def test_a_watch_does_not_keep_a_drained_worker_and_its_devices(family, monkeypatch):
    monkeypatch.setattr("bucketwheel.server.admin.http.SHARED_LAST_ANSWERS_SECONDS", 60)
    worker, watching = family.add(), threading.Event()

    async def watch(_):
        watching.set()
        await asyncio.Event().wait()

    worker.server.wiring.peers.answer(admin_handlers.BUSIEST, watch)
    with ThreadPoolExecutor() as threads:
        busiest = threads.submit(family.admin.busiest, seconds=60)
        assert watching.wait(PATIENCE)
        worker.peer.close()
        worker.request_stop()
        assert isinstance(busiest.exception(PATIENCE), HungUp)


def test_a_retired_worker_sees_through_a_command_that_it_passed_on(family):
    with new_balancer_file(1) as file, ThreadPoolExecutor() as threads:
        (balancer := AcceptBalancer(file.fileno())).enter(Phase.OPEN)
        old = family.add(slot=(slot := WorkerSlot(balancer, 0, 0, 1)))
        new = family.add(has_listeners=False)
        (id,) = (row["id"] for row in family.admin.devices() if row["node"] == "s/2")
        answer = threads.submit(family.admin.send, id, "VERSION?", wait=PATIENCE)
        assert new.peer.read_line() == b"VERSION?"
        slot.retire()
        old.request_stop()
        for _ in range(100):  # A drain would have closed it long before the last.
            assert old.peer.ask(b"x") == b"x"
        new.peer.send_lines(b"V2")
        assert answer.result() == b"V2"
        assert old.peer.finish() == b""


@pytest.mark.slow
def test_a_reload_fails_no_request_and_keeps_what_was_set(tmp_path):
    with serving("--processes", 2, "--data-dir", tmp_path, cwd=tmp_path) as server:
        admin = AdminClient(tmp_path)
        before = {each["pid"] for each in admin.change(threads=7)["workers"]}
        server.process.send_signal(signal.SIGHUP)
        while "replaced every worker" not in server.output:
            figures = admin.status()
            assert (figures["state"], figures["pid"]) == ("running", server.process.pid)
            assert {each["threads"] for each in figures["workers"]} == {7}
        assert not before & {each["pid"] for each in admin.status()["workers"]}
        assert server.stop() == 0


def test_a_trace_covers_every_worker_and_names_one_that_fails(family, monkeypatch):
    monkeypatch.setattr(trace_parts, "PAGE_ROWS", 1)
    first, second = family.add(), family.add(has_listeners=False)
    with tracing(family.admin, first, second) as [trace]:
        for worker in first, second, second:
            assert worker.peer.ask(b"x") == b"x"
    frames = Counter()
    for turn in trace["turns"]:
        frames[turn["thread"].rpartition("/")[0]] += turn["frames"]
    assert frames == {"s/1": 1, "s/2": 2} and "missing" not in trace
    status = family.admin.status()
    assert status["buckets"] == status["workers"][0]["buckets"]
    assert status["fetch_index"] == sum(each["fetch_index"] for each in status["workers"])

    async def fail(_):
        raise RequestError("it is broken", 500)

    second.server.wiring.peers.answer(PAGE, fail)
    assert family.admin.trace(seconds=0.001)["missing"] == [
        {"node": "s/2", "error": "it is broken"}
    ]
