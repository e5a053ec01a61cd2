"""A database's files are moved, removed or replaced under a running server."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.collector import app, collector
from bucketwheel.server.jobs.model import Unavailable
from bucketwheel.server.readings import upkeep
from bucketwheel.server.readings.search import Selection, SqliteSearch
from bucketwheel.server.storage import FileMoved
from support.collector import converse, stored
from support.jobs import counts
from support.process import serving
from support.readings import lines, opened
from support.waiting import eventually


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def away(tmp_path):
    (tmp_path / "away").mkdir()
    return tmp_path / "away"


def started(serve, data):
    harness = serve(collector(data), data_dir=data)
    peer = harness.log_in("HELLO m")
    assert peer.ask(b"before") == b"OK"
    return harness, peer


def refusal(harness, peer):
    """Without the usual wait for the store to come back."""
    readings = harness.server.app.readings
    readings.timeout = 0.1
    reply = peer.ask(b"refused").decode()
    readings.timeout = app.STORE_SECONDS
    return reply


@pytest.mark.parametrize("name", ["readings.db", "readings.db-wal", "readings.db-shm", ""])
def test_lines_are_refused_until_what_was_moved_is_back(serve, data, away, name):
    harness, peer = started(serve, data)
    (data / name).rename(away / "moved")
    reply = refusal(harness, peer)
    assert reply.startswith(f"ERR not stored: {name or 'readings.db'} was moved")
    (away / "moved").rename(data / name)
    assert peer.ask(b"after") == b"OK"
    harness.close()
    assert stored(data) == [("m", "before"), ("m", "after")]


@pytest.mark.parametrize("name", ["readings.db", "readings.db-wal", ""])
def test_lines_are_refused_after_a_removal(serve, data, name):
    harness, peer = started(serve, data)
    (data / name).unlink() if name else shutil.rmtree(data)
    assert refusal(harness, peer).startswith("ERR not stored")
    if name.endswith("-wal"):
        assert stored(data) == [("m", "before")]
    harness.close()


def test_a_moved_database_gets_its_recent_lines_at_a_stop(serve, data, away):
    harness, _ = started(serve, data)
    (data / "readings.db").rename(away / "readings.db")
    harness.close()
    assert stored(away) == [("m", "before")]


def test_an_idle_collector_notices_a_move(serve, data, away, monkeypatch, caplog):
    monkeypatch.setattr(upkeep, "ROUND_SECONDS", 0.01)
    started(serve, data)
    (data / "readings.db").rename(away / "readings.db")
    eventually(lambda: "were moved" in caplog.text)
    eventually(lambda: b"before" in (away / "readings.db").read_bytes())


def test_the_wal_is_kept_for_a_database_that_was_moved_to_another_disk(serve, data, away):
    harness, _ = started(serve, data)
    shutil.copy(data / "readings.db", away)
    (data / "readings.db").unlink()
    harness.close()
    shutil.copy(data / "readings.db-wal", away)
    assert stored(away) == [("m", "before")]


def test_a_backup_that_replaces_the_database_is_not_damaged(serve, data, away):
    with opened(away / "readings.db") as store:
        store.write(lines("backup", b"kept"))
    harness, peer = started(serve, data)
    (away / "readings.db").rename(data / "readings.db")
    assert refusal(harness, peer).startswith("ERR not stored")
    harness.close()
    assert stored(data) == [("backup", "kept")]


def test_a_database_may_be_a_symlink(data, away):
    (data / "readings.db").symlink_to(away / "readings.db")
    with opened(data / "readings.db") as store:
        store.write(lines("m", b"1"))
        (away / "readings.db-wal").unlink()
        with pytest.raises(FileMoved, match="-wal"):
            store.write(lines("m", b"2"))


def test_a_follower_says_that_its_file_has_gone(serve, data, away):
    started(serve, data)
    with closing(SqliteSearch(data / "readings.db", Selection())) as reader:
        assert len(list(reader.unread())) == 1
        (data / "readings.db").rename(away / "readings.db")
        with pytest.raises(StartupError, match="was moved"):
            list(reader.unread())


def test_jobs_pause_until_their_database_is_back(serve, data, away):
    harness, _ = started(serve, data)
    jobs = harness.server.jobs
    id = jobs.submit("command", {"text": "x"}, ids=["late"])["id"]
    (data / "jobs.db").rename(away / "jobs.db")
    with pytest.raises(Unavailable, match=r"jobs\.db was moved"):
        jobs.submit("command", {"text": "y"}, ids=["late"])
    late = harness.log_in("HELLO late")
    assert late.hears_nothing()
    assert counts(jobs.get(id)) == {"waiting": 1}
    (away / "jobs.db").rename(data / "jobs.db")
    assert late.read_line() == b"CMD 1 x"
    late.send_lines(b"ACK 1")


def test_a_moved_jobs_database_gets_its_recent_jobs_at_a_stop(serve, data, away):
    harness, _ = started(serve, data)
    harness.server.jobs.submit("command", {"text": "x"}, ids=["late"])
    (data / "jobs.db").rename(away / "jobs.db")
    harness.close()
    with closing(sqlite3.connect(away / "jobs.db")) as database:
        assert database.execute("SELECT state FROM jobs").fetchall() == [("running",)]


def test_command_numbers_go_on_rising_after_their_file_is_removed(data, monkeypatch):
    monkeypatch.setattr(app, "NUMBERS_AT_ONCE", 2)
    commander = app.Commander(data / "commands.db")
    numbers = [commander._next_number()]
    (data / "commands.db").unlink()
    numbers += [commander._next_number() for _ in range(3)]
    assert numbers == [1, 2, 3, 4]


@pytest.mark.slow
def test_no_worker_acknowledges_a_line_after_a_move(tmp_path, away):
    with serving("--processes", 2, cwd=tmp_path) as server:

        def replies():
            with ThreadPoolExecutor(10) as pool:
                sent = [b"HELLO m%d\n1\n" % n for n in range(10)]
                return list(pool.map(lambda each: converse(server.port, each)[1][:3], sent))

        assert replies() == [b"OK"] * 10
        (tmp_path / "bucketwheel-data/readings.db").rename(away / "readings.db")
        assert replies() == [b"ERR"] * 10
        assert server.stop() == 0
    assert len(stored(away)) == 10
