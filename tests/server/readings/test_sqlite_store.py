"""readings.db: its format, its migration, its source, and when it is made."""

import random
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from bucketwheel.server import BadRecord, Reading, Server, SettingError, StartupError
from bucketwheel.server.readings import sqlite_store
from bucketwheel.server.readings.search import Selection, SqliteSearch
from bucketwheel.server.readings.sqlite_store import SqliteReader
from support.collector import stored
from support.readings import execute, lines, opened, storing_app

FORMAT_1_DUMP = Path(__file__).parents[1] / "stored/format-1/readings.sql"


@pytest.fixture
def path(tmp_path):
    folder = tmp_path / "odd ?#%41 name"
    folder.mkdir()
    return folder / "readings.db"


@pytest.fixture
def store(path):
    with opened(path) as store:
        yield store


def make_format_1(path, more_rows=0):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(FORMAT_1_DUMP.read_text())
        with database:
            rows = [(f"m-{n}", n, "x" * 100) for n in range(more_rows)]
            database.executemany("INSERT INTO readings VALUES (NULL, ?, ?, ?)", rows)
        database.execute("PRAGMA journal_mode = WAL")
        return database.execute("SELECT * FROM readings").fetchall()


def everything(path):
    with closing(SqliteSearch(path, Selection())) as search:
        return [(x.id, x.device, x.received_at, x.payload) for x in search.unread()]


def sources(path):
    with closing(SqliteReader(path)) as reader:
        return reader.sources()


def test_the_pragmas_hold_on_a_new_file_and_on_an_old_one(path):
    wanted = {
        "journal_mode": "wal",
        "synchronous": 2,  # FULL
        "fullfsync": 1,
        "journal_size_limit": 64 * 2**20,
        "user_version": 2,
    }
    for _ in range(2):
        with opened(path) as store, store.writing() as database:
            assert {n: database.execute(f"PRAGMA {n}").fetchone()[0] for n in wanted} == wanted


def test_a_newer_format_is_refused_and_left_alone(path):
    execute(path, "PRAGMA user_version = 3")
    before = path.read_bytes()
    for use in opened, everything:
        with pytest.raises(StartupError, match=r"has format 3.*Upgrade"):
            use(path)
    assert path.read_bytes() == before


def test_a_file_that_is_no_database_is_refused_and_left_alone(path):
    path.write_text("device,value\n" * 100)
    with pytest.raises(StartupError, match="not a database"):
        opened(path)
    assert path.read_text() == "device,value\n" * 100


def test_a_row_has_its_time_and_an_id_never_used_before(path, store):
    store.write(lines("m", b"1"))
    execute(path, "DELETE FROM readings")
    before = time.time()
    store.write(lines("m", b"2"))
    [(id, device, received_at, payload, *unset)] = execute(path, "SELECT * FROM readings")
    assert (id, device, payload, unset) == (2, "m", "2", [None] * 6)
    assert received_at == pytest.approx(before, abs=60)


def test_a_batch_of_any_length_is_stored_in_order_and_without_its_padding(path, store):
    payloads = []
    for length in 1, 2, 3, 1000, 2048, 2049, 5000:
        payloads += (batch := [str(len(payloads) + n) for n in range(length)])
        store.write(lines("m", *batch))
    assert execute(path, "SELECT id, payload FROM readings") == list(enumerate(payloads, 1))


def test_a_batch_that_fails_in_its_last_statement_leaves_nothing(path, store):
    execute(
        path,
        "CREATE TRIGGER t AFTER INSERT ON readings WHEN new.payload = 'bad' "
        "BEGIN SELECT RAISE(ABORT, 'refused'); END",
    )
    with pytest.raises(BadRecord, match="refused"):
        store.write(lines("m", *[b"good"] * 3000, b"bad"))
    assert stored(path.parent) == []


def test_a_batch_may_be_larger_than_the_room_that_was_allocated(path, store):
    store.write(lines("m", bytes(2**20)) * 20)
    assert execute(path, "SELECT sum(length(payload)) FROM readings") == [(20 * 2**20,)]


def test_data_that_another_program_spoilt_is_named(path, store):
    store.write(lines("m", b"1"))
    execute(path, "UPDATE readings SET data = 'speed=5'")
    with pytest.raises(StartupError, match=r"Reading 1 in .* is malformed"):
        everything(path)


def test_numbers_and_text_are_read_back_exactly(path, store):
    chance = random.Random(1)
    text = "".join(map(chr, [*range(1, 200), 0x2028, 0x1F600]))
    put = [
        Reading(
            f"\0{text}",
            text,
            time=chance.uniform(0, 2e9),
            latitude=chance.randrange(-(9 * 10**8), 9 * 10**8) / 1e7,
            longitude=chance.uniform(-180, 180),
            id=n + 1,
        )
        for n in range(2000)
    ]
    store.write(put)
    with closing(SqliteReader(path)) as reader:
        assert reader.after(0, 1500) + reader.after(1500, 1500) == put


def test_a_closed_store_refuses_and_does_not_open_again(path, store):
    store.close()
    with pytest.raises(ConnectionError):
        store.write(lines("m", b"late"))


@pytest.mark.parametrize("shares_gil", [True, False])
def test_a_reader_holds_one_page_and_no_transaction(monkeypatch, path, store, shares_gil):
    monkeypatch.setattr(sqlite_store, "PAGE_BYTES", 2)
    store.write(lines("m", b"a", b"b", b"c", b"d", b"e"))
    with closing(SqliteSearch(path, Selection(), shares_gil=shares_gil)) as search:
        unread = search.unread()
        assert next(unread).payload == "a"
        execute(path, "UPDATE readings SET payload = upper(payload)")
        assert execute(path, "PRAGMA wal_checkpoint(TRUNCATE)") == [(0, 0, 0)]
        store.write(lines("m", b"f"))
        assert [reading.payload for reading in unread] == ["b", "C", "D", "E"]
        assert [reading.payload for reading in search.unread()] == ["f"]


def test_a_reader_may_start_before_the_table_exists(path):
    path.touch()
    with closing(SqliteSearch(path, Selection("m*"))) as search:
        assert list(search.unread()) == []
        with opened(path) as store:
            store.write(lines("m", b"a"))
        assert [reading.payload for reading in search.unread()] == ["a"]


def test_format_1_is_read_as_it_is(path):
    rows = make_format_1(path)
    before = path.read_bytes()
    assert everything(path) == rows
    with closing(SqliteSearch(path, Selection(kind="line", needs_position=True))) as search:
        assert list(search.unread()) == []
    assert path.read_bytes() == before


def test_the_migration_rewrites_no_page_of_rows(path):
    rows = make_format_1(path, more_rows=2000)
    before = path.read_bytes()
    with opened(path):
        pass
    assert path.read_bytes()[4096 : len(before)] == before[4096:]  # The first holds the schema.
    assert execute(path, "PRAGMA user_version") == [(2,)]
    assert everything(path) == rows


KILLED_AT_A_STATEMENT = """
import itertools, os, shutil, sqlite3, sys
from pathlib import Path
from bucketwheel.server.readings.sqlite_store import SqliteStore

def connect(*arguments, real=sqlite3.connect, **options):
    database = real(*arguments, **options)
    database.execute("PRAGMA cache_size = 1")  # So that uncommitted pages reach the log.
    counter = itertools.count()
    database.set_trace_callback(lambda _: next(counter) == fatal and os.kill(os.getpid(), 9))
    return database

sqlite3.connect = connect
for fatal in itertools.count():
    shutil.copy(sys.argv[1], f"{fatal}.db")
    if os.fork() == 0:
        SqliteStore(Path(f"{fatal}.db")).open()
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


def test_the_migration_survives_kill_9_before_each_of_its_statements(path, tmp_path):
    rows = make_format_1(path, more_rows=100)
    subprocess.run([sys.executable, "-c", KILLED_AT_A_STATEMENT, path], cwd=tmp_path, check=True)
    versions = []
    for left in tmp_path.glob("*.db"):
        assert everything(left) == rows
        versions += execute(left, "PRAGMA user_version")[0]
        with opened(left) as store:
            store.write(lines("m", b"new", kind="line"))
        assert everything(left)[:-1] == rows
        assert execute(left, "PRAGMA integrity_check") == [("ok",)]
        assert len(sources(left)) == 1
    assert versions.count(1) > 10 and versions.count(2) > 2


def test_a_store_keeps_its_source_and_a_fresh_one_has_another(path):
    found = []
    for is_fresh in True, False, True:
        if is_fresh:
            path.unlink(missing_ok=True)
        with opened(path):
            found += sources(path)
    assert found[0] == found[1] != found[2]


def test_a_copy_gives_its_new_readings_a_new_source(path, tmp_path):
    with opened(path) as store:
        store.write(lines("m", b"1", b"2"))
    [first] = sources(path)
    shutil.copy(path, copy := tmp_path / "copy.db")
    with opened(copy), closing(SqliteReader(copy)) as reader:
        assert reader.sources()[first] == 2
        assert first == reader.source_of(2) != reader.source_of(3) == reader.source


def test_an_app_has_no_file_until_it_puts_a_reading(serve, tmp_path):
    peer = serve(storing_app(), data_dir=tmp_path).connect()
    assert not list(tmp_path.glob("readings*"))
    assert peer.ask(b"1") == b"OK"
    assert stored(tmp_path) == [("m", "1")]


def test_a_file_that_is_there_is_checked_at_the_start(tmp_path):
    (tmp_path / "readings.db").write_text("not a database, " * 100)
    with pytest.raises(StartupError, match="not a database"):
        Server(storing_app(), data_dir=tmp_path, port=0).start()


def test_keep_needs_a_store():
    with pytest.raises(SettingError, match="keep needs a data_dir"):
        Server(storing_app(), keep="1d", port=0).start()
