"""compare, locust and the benchmarks, with simulated devices of the built-in protocols."""

import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest

from bucketwheel.clients.protocols import DEVICES
from bucketwheel.loadtest.benchmarks import ingest, page, postgres, protocols
from bucketwheel.loadtest.benchmarks.results import Section
from bucketwheel.loadtest.benchmarks.rounds import Pace
from bucketwheel.loadtest.compare.drivers import Native, OneWay
from bucketwheel.loadtest.compare.results import Contender
from bucketwheel.loadtest.compare.stage import BuiltIn, serving
from bucketwheel.loadtest.load import Load
from bucketwheel.server.protocols import teltonika
from support.locust_process import LOCUSTFILE, locust
from support.process import run
from support.protocols import Gateway, stored
from support.servers import require_server

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs/performance.md"
ONE_SHORT_ROUND = Pace(rounds=1, scale=0.02, deadline=0)
POOL = Contender("thread-pool")


def rewritten(tmp_path, name, columns):
    copy = Path(shutil.copy(PAGE, tmp_path))
    page.rewrite(copy, {name: Section("A machine.", columns)})
    return copy.read_text()


@pytest.mark.parametrize("name", DEVICES)
def test_compares_load_gets_right_replies_and_is_stored(name):
    kind = DEVICES[name]
    load = Load(devices=4, seconds=0.3, warmup=0).speaking(kind)
    with serving(BuiltIn(name), POOL) as server:
        trial = (Native if kind.is_answered else OneWay)(load).round(server)
        readings = [each for each in stored(server.scratch) if each.kind != "status"]
    assert (trial.errors, trial.first_error) == ({}, None)
    replies_to_a_report = 8 if name == "astm" else 1  # At the most.
    assert (
        0 < round(trial.replies_per_second * trial.seconds) <= replies_to_a_report * len(readings)
    )
    assert len({each.device for each in readings}) == 4
    assert "unknown" not in {each.kind for each in readings}


def test_compare_runs_a_built_in_protocol(tmp_path):
    flags = "--protocol", "gt06", "--devices", 2, "--seconds", 0.2, "--rounds", 1
    done = run("compare", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Recommended: --paradigm thread-" in done.stdout
    assert "leave out --send" in run("compare", *flags, "--send", "x", cwd=tmp_path).stderr


@pytest.mark.parametrize("name", ["jt808", "astm"])
def test_the_shipped_locustfile_speaks_a_protocol(tmp_path, name):
    flags = "--protocol", name, "--headless", "-u", 10, "-r", 100, "-t", 2, "--json"
    with serving(BuiltIn(name), POOL) as server:
        with locust(tmp_path, LOCUSTFILE, server.port, *flags) as process:
            stats, log = process.communicate()
        count = sum(each.kind != "status" for each in stored(server.scratch))
    rows = {row["name"]: row for row in json.loads(stats)}
    assert process.returncode == 0, log
    assert rows.keys() == {"login", "reading", "burst", "after reconnect"}
    assert count >= sum(row["num_requests"] for name, row in rows.items() if name != "login")


def test_locust_speaks_udp(tmp_path):
    with closing(Gateway(teltonika.app(), tmp_path, "udp")) as gateway:
        flags = "--protocol", "teltonika", "--headless", "-u", 2, "-t", 2, "--json", "Steady"
        host = "--host", f"udp://127.0.0.1:{gateway.server.port}"
        with locust(tmp_path, LOCUSTFILE, gateway.server.port, *host, *flags) as process:
            stats, log = process.communicate()
        [row] = [row for row in json.loads(stats) if row["name"] == "reading"]
        assert (process.returncode, row["method"]) == (0, "UDP"), log
        assert len(gateway.readings()) >= row["num_requests"] > 0


@pytest.mark.parametrize("store", ["SQLite", "PostgreSQL"])
def test_ingest_reaches_the_page(tmp_path, store):
    require_server(store == "SQLite" or postgres.programs(), postgres.MISSING)
    column = ingest.measure_ingest(ingest.IngestTrial(store, 5, trackers=3), ONE_SHORT_ROUND)
    assert [(cell.median() > 0, cell.faults) for cell in column.values()] == [(True, [])] * 2
    assert rewritten(tmp_path, "ingest", {store: column}).count("| **Ratio** | **") == 2


def test_ingest_flags_a_server_that_acknowledges_what_it_has_not_stored(monkeypatch):
    forgetful = (
        "import sys, uvloop\n"
        "from bucketwheel.loadtest.benchmarks import asyncio_gateway as gateway\n"
        "insert = gateway.Sqlite._insert\n"
        "gateway.Sqlite._insert = lambda self, rows: insert(self, rows[1:])\n"
        "uvloop.run(gateway.serve(*sys.argv[1:]))"
    )
    command = [sys.executable, "-c", forgetful, "{port}", "{scratch}"]
    monkeypatch.setattr(ingest, "_command", lambda *_: command)
    column = ingest.measure_ingest(ingest.IngestTrial("SQLite", 5, trackers=3), ONE_SHORT_ROUND)
    assert all(cell.rounds[0].errors.keys() == {"not stored"} for cell in column.values())


def test_the_cost_of_protocols_reaches_the_page(tmp_path):
    column = protocols.measure_protocols(ONE_SHORT_ROUND, ["teltonika", "relp", "syslog"])
    assert [(cell.median() > 0, cell.faults) for cell in column.values()] == [(True, [])] * 3
    assert " | 1.00 | " in rewritten(tmp_path, "protocols", {protocols.TITLE: column})
