"""The pipeline example stores a backlog's alarms in a few commits."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/alarms.py"


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runpy.run_path(str(EXAMPLE))["app"]


def stored():
    with closing(sqlite3.connect("alarms.db")) as database:
        return database.execute("SELECT * FROM alarms ORDER BY sequence").fetchall()


def test_a_backlog_is_stored_in_batches(app, serve):
    server = serve(app, strategy="min-cost", max_wait=60)  # So that slowness splits no batch.
    peer = server.log_in("freezer-7")
    peer.send_lines(*[b"%d %d" % (number, -3 if number % 2 else -20) for number in range(600)])
    assert peer.read_lines(600) == [b"OK"] * 600
    assert stored() == [("freezer-7", number, -3) for number in range(1, 600, 2)]
    assert server.server._engine.steps[-1].calls < 10


def test_a_bad_reading_fails_alone_and_a_repeat_is_stored_once(app, serve):
    peer = serve(app).log_in("freezer-7")
    peer.send_lines(b"1 5", b"warm", b"2 nan", b"%d 5" % 2**63, b"1 5")
    assert peer.read_lines(5) == [b"OK", b"ERR", b"ERR", b"ERR", b"OK"]
    assert stored() == [("freezer-7", 1, 5)]
