"""Real processes under load: each acknowledged reading arrives, in its device's order, and once."""

import contextlib
import itertools
import os
import re
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.admin_files import TOKEN_FILE
from support.collector import logged_in, stored
from support.forwarding import by_device, caught_up, failing, figures, pairs, until
from support.postgres import PASSWORD, Postgres, query
from support.process import serving
from support.waiting import eventually
from support.workers import workers

pytestmark = pytest.mark.slow

OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", 1))
DEVICES, WINDOW = 20, 5


class Load:
    """Devices that send numbered lines, a few at a time, and reconnect when they are cut off."""

    def __init__(self, port):
        self.port = port
        self.acknowledged, self.cuts = [], []
        self.longest_wait = 0.0
        self._is_over = threading.Event()

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(DEVICES) as pool:
            devices = [pool.submit(self._run, f"meter-{number}") for number in range(DEVICES)]
            try:
                yield self
            finally:
                self._is_over.set()
            for each in devices:
                each.result()

    def goes_on(self, count=2000):
        goal = len(self.acknowledged) + count
        eventually(lambda: len(self.acknowledged) >= goal)

    def _run(self, name):
        numbers = map(str, itertools.count())
        while not self._is_over.wait(0.05):
            try:
                with logged_in(self.port, name) as (peer, replies):
                    while not self._is_over.wait(0.005):
                        sent, began = list(itertools.islice(numbers, WINDOW)), time.monotonic()
                        peer.sendall("\n".join([*sent, ""]).encode())
                        for number in sent:
                            assert replies.readline() == b"OK\n"
                            self.acknowledged.append((name, number))
                        self.longest_wait = max(self.longest_wait, time.monotonic() - began)
            except (OSError, AssertionError) as error:
                self.cuts.append(error)


def collecting(folder, *flags):
    return serving("--data-dir=.", *flags, cwd=folder)


def in_postgres(url):
    return query(url, "SELECT device, convert_from(payload, 'UTF8') FROM readings ORDER BY seq")


def assert_exactly_once(arrived, load, folder):
    assert arrived == stored(folder)
    assert set(load.acknowledged) <= set(arrived)
    for payloads in by_device(arrived).values():
        assert payloads == sorted(set(payloads), key=int)


def forwarding_workers(server):
    return [
        pid
        for pid in workers(server)
        if any(psutil.Process(x.id).name() == "forward" for x in psutil.Process(pid).threads())
    ]


def test_kill_9_of_the_server(postgres_url, endpoint, tmp_path):
    flags = "--forward", postgres_url, "--forward", endpoint.url
    with Load(0).running() as load:
        for _ in range(4):
            with collecting(tmp_path, *flags) as server:
                load.port = server.port
                load.goes_on()
                goal = len(load.acknowledged)
                until(tmp_path, lambda target, goal=goal: target["position"] >= goal)
            load.port = 0
    with collecting(tmp_path, *flags) as server:
        caught_up(tmp_path)
        assert server.stop() == 0
    assert PASSWORD not in server.output
    assert_exactly_once(in_postgres(postgres_url), load, tmp_path)
    without_repeats = {(each["source"], each["id"]): each for each in endpoint.readings}
    assert_exactly_once(pairs(without_repeats.values()), load, tmp_path)


def test_a_crash_of_postgresql(tmp_path):
    with Postgres() as postgres, collecting(tmp_path, "--forward", postgres.url) as server:
        process = psutil.Process(server.process.pid)
        with Load(server.port).running() as load:
            load.goes_on()
            until(tmp_path, lambda target: target["position"])
            postgres.crash()
            failing(tmp_path)
            before = process.num_threads(), process.memory_info().rss >> 20
            time.sleep(OUTAGE_SECONDS)
            load.goes_on()
            with logged_in(server.port, "newcomer"):
                after = process.num_threads(), process.memory_info().rss >> 20
            (behind,), began = figures(tmp_path), time.monotonic()
            postgres.start()
            until(tmp_path, lambda x: x["position"] > behind["position"] + behind["backlog"])
            recovery = time.monotonic() - began
        caught_up(tmp_path)
        server.expect("works again")
        assert server.stop() == 0
        print(f"{len(load.acknowledged)=} {behind=} {recovery=} {load.longest_wait=}")
        print(f"threads and MiB: {before=} {after=}")
        assert behind["backlog"] >= 2000 and not load.cuts
        assert_exactly_once(in_postgres(postgres.url), load, tmp_path)
    assert PASSWORD not in server.output


@pytest.mark.skipif(not psutil.LINUX, reason="it finds the worker by its thread's name")
def test_the_death_of_the_worker_that_forwards(postgres_url, tmp_path):
    with collecting(tmp_path, "--processes=2", "--forward", postgres_url) as server:
        with Load(server.port).running() as load:
            for _ in range(2):
                load.goes_on()
                (holder,) = eventually(lambda: forwarding_workers(server))
                os.kill(holder, signal.SIGKILL)
                eventually(lambda holder=holder: len(workers(server) - {holder}) == 2)
            load.goes_on()
        caught_up(tmp_path)
        assert server.stop() == 0
    assert_exactly_once(in_postgres(postgres_url), load, tmp_path)


def test_a_reload_and_a_stop_repeat_nothing_even_to_http(endpoint, tmp_path):
    flags = "--processes=2", "--forward", endpoint.url
    with collecting(tmp_path, *flags) as server, Load(server.port).running() as load:
        load.goes_on()
        old = workers(server)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: not old & workers(server))
        load.goes_on()
        assert server.stop() == 0
    with collecting(tmp_path, "--forward", endpoint.url):  # For what the stop had no time for.
        caught_up(tmp_path)
    assert_exactly_once(pairs(endpoint.readings), load, tmp_path)


def test_status_and_metrics_count_a_target_once_under_processes(endpoint, tmp_path):
    endpoint.answer = lambda _: 503
    flags = "--processes=2", "--admin-port=0", "--forward", f"{endpoint.url}?token=hunter2"
    with collecting(tmp_path, *flags) as server, logged_in(server.port, "a") as (peer, replies):
        peer.sendall(b"1\n2\n")
        assert replies.readline() + replies.readline() == b"OK\nOK\n"
        failing(tmp_path)
        status = AdminClient(tmp_path).status()
        token = (tmp_path / TOKEN_FILE).read_text().strip()
        request = urllib.request.Request(
            server.expect(r"admin API is at (\S+);")[1] + "/metrics",
            headers={"Authorization": f"Bearer {token}"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            metrics = answer.read().decode()
        assert server.stop() == 0
    (target,) = status["forward"]
    assert (target["target"], target["position"], target["backlog"]) == (endpoint.url, 0, 2)
    assert target["error"] == "HTTP 503 Service Unavailable" and target["lag"] > 0
    series = re.findall(r"^bucketwheel_forward_(backlog|failing)(.*)", metrics, re.MULTILINE)
    label = f'{{target="{endpoint.url}"}}'
    assert series == [("backlog", f"{label} 2.0"), ("failing", f"{label} 1.0")]
    assert "hunter2" not in f"{status}{metrics}{server.output}"
