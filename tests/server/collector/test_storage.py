import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bucketwheel.server.collector import database as reader_module
from bucketwheel.server.collector import database as writer_module
from bucketwheel.server.collector.app import BATCH_LINES
from bucketwheel.server.collector.database import (
    NotStored,
    ReadingsReader,
    Writer,
    open_for_writing,
)
from bucketwheel.server.errors import StartupError
from support.collector import stored
from support.waiting import PATIENCE, eventually


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / "odd ?#%41 name"
    folder.mkdir()
    return folder / "readings.db"


@pytest.fixture
def writer(path):
    writer = Writer(path)
    with writer.running():
        yield writer


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def test_the_pragmas_hold_on_a_new_file_and_on_an_old_one(path):
    wanted = {
        "journal_mode": "wal",
        "synchronous": 2,  # FULL
        "fullfsync": 1,
        "journal_size_limit": 64 * 2**20,
        "user_version": 1,
    }
    for _ in range(2):
        with closing(open_for_writing(path)) as database:
            assert {n: database.execute(f"PRAGMA {n}").fetchone()[0] for n in wanted} == wanted


def test_a_newer_format_is_refused_and_left_alone(path):
    execute(path, "PRAGMA user_version = 2")
    before = path.read_bytes()
    with pytest.raises(StartupError, match=r"has format 2.*Upgrade"):
        open_for_writing(path)
    with closing(ReadingsReader(path)) as reader, pytest.raises(StartupError, match="has format 2"):
        list(reader.unread())
    assert path.read_bytes() == before


def test_a_file_that_is_no_database_is_refused_and_left_alone(path):
    path.write_text("device,value\n" * 100)
    with pytest.raises(StartupError, match="not a database"):
        open_for_writing(path)
    assert path.read_text() == "device,value\n" * 100


def test_a_row_has_its_time_and_an_id_never_used_before(path, writer):
    writer.append("m", [b"1"])
    execute(path, "DELETE FROM readings")
    before = time.time()
    writer.append("m", [b"2"])
    [(id, device, received_at, payload)] = execute(path, "SELECT * FROM readings")
    assert (id, device, payload) == (2, "m", "2")
    assert received_at == pytest.approx(before, abs=60)


@pytest.mark.parametrize(("lines", "sizes"), [(1, [1, 12]), (BATCH_LINES, [1, 5000, 5000, 2000])])
def test_those_who_arrive_during_a_commit_share_the_next(monkeypatch, path, writer, lines, sizes):
    commits, committing, go = [], threading.Event(), threading.Event()
    insert = writer_module._insert

    def held_insert(database, rows):
        commits.append(len(rows))
        committing.set()
        go.wait(PATIENCE)
        insert(database, rows)

    monkeypatch.setattr(writer_module, "_insert", held_insert)
    with ThreadPoolExecutor(13) as pool:
        appends = [pool.submit(writer.append, "first", [b"x"])]
        committing.wait(PATIENCE)
        appends += [pool.submit(writer.append, f"m{n}", [b"x"] * lines) for n in range(12)]
        eventually(lambda: len(writer._waiting) == 12)
        returned_early = any(append.done() for append in appends)
        go.set()
    assert not returned_early
    assert commits == sizes
    assert len(stored(path.parent)) == sum(sizes)


def test_a_closed_writer_refuses_instead_of_hanging(path):
    writer = Writer(path)
    with writer.running():
        pass
    with pytest.raises(NotStored):
        writer.append("m", [b"late"])


@pytest.mark.parametrize("limit", ["PAGE_ROWS", "PAGE_BYTES"])
def test_a_reader_holds_one_page_and_no_transaction(monkeypatch, path, writer, limit):
    monkeypatch.setattr(reader_module, limit, 2)
    writer.append("m", [b"a", b"b", b"c", b"d", b"e"])
    with closing(ReadingsReader(path)) as reader:
        unread = reader.unread()
        assert next(unread).payload == "a"
        execute(path, "UPDATE readings SET payload = upper(payload)")
        assert execute(path, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]
        writer.append("m", [b"f"])
        assert [reading.payload for reading in unread] == ["b", "C", "D", "E"]
        assert [reading.payload for reading in reader.unread()] == ["f"]


def test_a_reader_may_start_before_the_table_exists(path):
    path.touch()
    with closing(ReadingsReader(path)) as reader:
        assert list(reader.unread()) == []
        writer = Writer(path)
        with writer.running():
            writer.append("m", [b"a"])
        assert [reading.payload for reading in reader.unread()] == ["a"]
