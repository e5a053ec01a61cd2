"""That the benchmark works and reports what it saw. Nothing here judges a speed."""

import shutil
import sys
from pathlib import Path

import pytest

from bucketwheel.loadtest.benchmarks import locks, page, queues, results, rounds, tables
from bucketwheel.loadtest.benchmarks.contenders import FLOOR, INLINE, POOL
from bucketwheel.loadtest.benchmarks.losses import losses
from bucketwheel.loadtest.benchmarks.results import Cell, Round, Section
from bucketwheel.loadtest.benchmarks.trials import Trial

PAGE = Path(__file__).parents[2] / "docs/performance.md"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(rounds, "TURN_SECONDS", 30)


def test_a_trial_reaches_the_page_and_a_second_rewrite_changes_nothing(tmp_path):
    trial = Trial("Smoke", 3, (POOL, INLINE, FLOOR), seconds=0.1)
    column = rounds.run_trial(trial, rounds.Pace(rounds=3, scale=1, deadline=0), tmp_path)
    for cell in column.values():
        [only] = cell.rounds  # The deadline had passed.
        assert only.rate > 0
        assert not only.errors

    results.write(tmp_path / "kept", {"connections": Section("A machine.", {"Smoke": column})})
    copy = Path(shutil.copy(PAGE, tmp_path))
    page.rewrite(copy, results.read(tmp_path / "kept"))
    text = copy.read_text()
    assert "<!-- hardware -->\n\nA machine.\n\n<!-- /hardware -->" in text
    assert "| Replies a second | Smoke |\n| --- | --: |\n| thread-pool | " in text
    assert "native floor" in (tmp_path / "images/performance-connections.svg").read_text()
    page.rewrite(copy, results.read(tmp_path / "kept"))
    assert copy.read_text() == text


def test_wrong_replies_are_flagged():
    shouting = (
        "from bucketwheel.loadtest.benchmarks import handlers\n"
        "handlers.HANDLERS['echo'] = lambda line: line.replace(b'meter', b'METER')\n"
        "import bucketwheel.loadtest.benchmarks.peers.with_socketserver"
    )
    cell = Cell()
    with rounds.started([sys.executable, "-c", shouting, "{port}", "echo"]) as server:
        rounds.take_turn(server, Trial("Wrong", 1, seconds=0.01), cell)
    [fault] = cell.faults
    assert "`wrong`" in fault
    assert cell.median() == 0


def test_a_server_that_never_answers_is_cut_off(monkeypatch):
    monkeypatch.setattr(rounds, "TURN_SECONDS", 0.1)
    mute = "import socket, time; s = socket.create_server(('127.0.0.1', {port})); time.sleep(60)"
    cell = Cell()
    with rounds.started([sys.executable, "-c", mute]) as server:
        rounds.take_turn(server, Trial("Mute", 1), cell)
    assert (cell.rounds, cell.faults) == ([], ["cut off"])


def test_only_peers_that_beat_the_pool_are_losses():
    rates = {
        "thread-pool": (90, 100, 110),
        "thread-per-object": (500,),
        "native floor": (900,),
        "trio": (50,),
        "gevent": (100, 105, 120),
        "uvloop inline": (200,),
    }
    column = {name: Cell([Round(rate) for rate in each]) for name, each in rates.items()}
    assert list(losses({"handlers": Section("", {"Echo": column})})) == [
        "**Echo**: uvloop inline is 2.00 times as fast; "
        "gevent is 1.05 times as fast (the rounds overlap)."
    ]


def test_the_sections_without_sockets_reach_the_page(tmp_path, monkeypatch):
    monkeypatch.setattr(queues, "THREAD_COUNTS", (2,))
    monkeypatch.setattr(page.charts, "draw", lambda *chart: None)
    pace = rounds.Pace(rounds=1, scale=0.01, deadline=0)
    found = {
        "table": Section("", queues.measure_queues(pace, (2,))),
        "locks": Section("", {locks.TITLE: locks.measure_locks(pace)}),
    }
    page.rewrite(copy := Path(shutil.copy(PAGE, tmp_path)), found)
    text = copy.read_text()
    assert f"| {queues.IN_BATCHES} | " in text
    assert "| CPU for each use, µs | A free lock |" in text
    assert not any(tables.faults(each.columns) for each in found.values())
