"""The SQLite files of a data folder: who may open them, and the numbers that they give out."""

import os
import re
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest

from bucketwheel import server
from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.sqlite_store import FORMAT_1
from bucketwheel.server.storage import claim, open_durable, reserve_numbers, write_lock

FILES = ["readings.db", "readings.db-lock", "readings.db-shm", "readings.db-wal"]


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def open_for_writing(path):
    return open_durable(path, FORMAT_1, 1, "readings")


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def test_a_new_database_and_the_files_beside_it_are_for_their_owner_only(tmp_path):
    path = tmp_path / "readings.db"
    with write_lock(path, is_shared=True), closing(open_for_writing(path)):
        assert modes(tmp_path) == dict.fromkeys(FILES, 0o600)


def test_files_that_others_could_read_are_made_private_and_keep_their_rows(tmp_path):
    path = tmp_path / "readings.db"
    with write_lock(path, is_shared=True), closing(open_for_writing(path)) as earlier:
        earlier.execute("INSERT INTO readings VALUES (1, 'meter', 0, 'only in the WAL')")
        for each in tmp_path.iterdir():
            each.chmod(0o644)
        with closing(open_for_writing(path)) as database:
            assert modes(tmp_path) == dict.fromkeys(FILES, 0o600)
            assert database.execute("SELECT count(*) FROM readings").fetchone() == (1,)


def test_a_database_behind_a_symbolic_link_is_private_too(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (tmp_path / "readings.db").symlink_to(disk / "kept.db")
    with closing(open_for_writing(tmp_path / "readings.db")):
        assert modes(disk) == dict.fromkeys(["kept.db", "kept.db-shm", "kept.db-wal"], 0o600)


def test_a_start_makes_private_the_databases_that_it_does_not_open_but_no_others(tmp_path):
    sources = "".join(path.read_text() for path in Path(server.__file__).parent.rglob("*.py"))
    databases = set(re.findall(r'_FILE = "(\w+\.db)"', sources))
    assert len(databases) >= 4
    ours = ["lock", *(name + end for name in databases for end in ("", "-wal", "-shm", "-lock"))]
    for name in [*ours, "the-apps.db"]:
        (tmp_path / name).touch(0o644)
    with claim(tmp_path):
        assert modes(tmp_path) == dict.fromkeys(ours, 0o600) | {"the-apps.db": 0o644}


def test_numbers_are_never_given_out_twice(tmp_path):
    path = tmp_path / "numbers.db"
    assert reserve_numbers(path, 10) == range(1, 11)
    assert reserve_numbers(path, 5, above=3) == range(11, 16)
    assert reserve_numbers(path, 5, above=100) == range(101, 106)


def test_a_failed_write_of_numbers_names_the_file_and_uses_none(tmp_path):
    path = tmp_path / "numbers.db"
    reserve_numbers(path, 10)
    with closing(sqlite3.connect(path)) as other:
        other.execute("CREATE TRIGGER t AFTER UPDATE ON used BEGIN SELECT RAISE(FAIL, 'full'); END")
        with pytest.raises(StartupError, match=r"numbers\.db: full"):
            reserve_numbers(path, 10)
        other.execute("DROP TRIGGER t")
    assert reserve_numbers(path, 10) == range(11, 21)


def test_no_sql_is_newer_than_sqlite_3_34():
    """RHEL 9 has that release. These are what later ones added to the language."""
    newer = re.compile(
        r"\b(RETURNING|MATERIALIZED|STRICT|DROP COLUMN|DISTINCT FROM|(RIGHT|FULL)( OUTER)? JOIN)\b"
        r"|->>|\b(unixepoch|timediff|octet_length|unhex|concat|string_agg|jsonb\w*)\("
    )
    modules = Path(server.__file__).parent.rglob("*.py")
    sources = [path for path in modules if "postgres" not in path.name]
    assert [(path.name, m[0]) for path in sources for m in newer.finditer(path.read_text())] == []
