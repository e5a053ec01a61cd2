"""readings.db: its format, its writer, and a reader that works while other processes write.

Ids are committed in rising order and never used twice, so a reader can resume from the last it saw.
That no longer holds once an older copy of the file is put back. So the ids have a `source`, and a
file that was copied or restored gives the ids that it adds from then on a new one.
"""

import os
import secrets
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.inserts import Statement, Values, inserts, releases
from bucketwheel.server.readings.preallocation import Preallocation
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.readings.rows import COLUMNS, sqlite_readings, sqlite_values
from bucketwheel.server.storage import (
    DatabaseFiles,
    checked_version,
    explained,
    file_id,
    open_durable,
    open_private,
    write_lock,
)

DATABASE_FILE = "readings.db"
STAMP_SUFFIX = "-stamp"
SCHEMA_VERSION = 2
PAGE_BYTES = 2**20
LARGEST_ID = 2**63 - 1
PREPARED_STATEMENTS = 32
MOST_RETAINED_BYTES = 2**20  # By one of those, from its last run.

# AUTOINCREMENT: an id is never used twice, even after rows are deleted. payload has no type, so
# SQLite converts neither text nor blob.
FORMAT_1 = """
CREATE TABLE readings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    device TEXT NOT NULL,
    received_at REAL NOT NULL,
    payload NOT NULL
);
"""
# Adding a column changes only the schema, so this takes no longer for a large file. The last two
# tables are the index: see segments.py.
FORMAT_1_TO_2 = """
ALTER TABLE readings ADD COLUMN protocol TEXT;
ALTER TABLE readings ADD COLUMN kind TEXT;
ALTER TABLE readings ADD COLUMN time REAL;
ALTER TABLE readings ADD COLUMN latitude REAL;
ALTER TABLE readings ADD COLUMN longitude REAL;
ALTER TABLE readings ADD COLUMN data TEXT;
CREATE TABLE sources (
    number INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    after_id INTEGER NOT NULL,
    inode TEXT
);
CREATE TABLE segments (
    segment INTEGER PRIMARY KEY,
    earliest REAL,
    latest REAL
);
CREATE TABLE segment_devices (
    segment INTEGER NOT NULL,
    device TEXT NOT NULL,
    offsets TEXT NOT NULL,
    PRIMARY KEY (segment, device)
) WITHOUT ROWID;
"""
# A page comes as one row of JSON, since each row that is fetched gives up the GIL and queues for it
# again: beside a busy handler, that allows 400 readings a second.
# Numbers come as text, since SQLite's JSON would round them to 15 digits.
PAGE = """
SELECT json_group_array(json_array(
    id, device, typeof(payload) = 'blob',
    CASE typeof(payload) WHEN 'blob' THEN hex(payload) ELSE CAST(payload AS TEXT) END,
    protocol, kind,
    iif(time NOTNULL, printf('%!.18e', time), NULL),
    iif(latitude NOTNULL, printf('%!.18e', latitude), NULL),
    iif(longitude NOTNULL, printf('%!.18e', longitude), NULL),
    data, printf('%!.18e', received_at)
)) FROM (
    SELECT * FROM {table} WHERE {where} AND id <= coalesce((
        SELECT id FROM (
            SELECT id, sum(length(payload) + coalesce(length(data), 0))
                OVER (ORDER BY id ROWS UNBOUNDED PRECEDING) AS size
            FROM {table} WHERE {where} LIMIT {most}
        ) WHERE size >= {size} LIMIT 1
    ), {largest_id}) ORDER BY id LIMIT {most}
)
"""
# For a process with no busy thread, where fetching row by row is several times quicker.
PLAIN_PAGE = """
SELECT device, iif(typeof(payload) = 'blob', payload, CAST(payload AS TEXT)),
    protocol, kind, time, latitude, longitude, data, received_at, id
FROM {table} WHERE {where} ORDER BY id LIMIT {most}
"""
OPTIONAL_COLUMNS = ("protocol", "kind", "time", "latitude", "longitude", "data")
AS_FORMAT_2 = f"(SELECT *, {', '.join(f'NULL AS {x}' for x in OPTIONAL_COLUMNS)} FROM readings)"
LAST_ID_GIVEN = "SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'readings'"


class SqliteStore:
    """The writing side. Any thread may call it, and other processes may write too."""

    def __init__(self, path: Path, *, is_shared: bool = False) -> None:
        """It touches no file until open() or write(). `is_shared`: other processes write too."""
        self.path = path
        self.is_shared = is_shared
        self._lock = threading.Lock()  # Guards the rest.
        self._opened = ExitStack()
        self._database: sqlite3.Connection | None = None
        self._is_closed = False

    @property
    def is_open(self) -> bool:
        return self._database is not None

    def open(self) -> None:
        """Make or migrate the file. Raises StartupError."""
        with self._lock:
            self._open()

    def close(self) -> None:
        with self._lock, self._opened:
            self._is_closed = True
            if self._database is not None:
                with self._write_lock:
                    self._files.checkpoint_if_moved()
                    self._database.close()
                self._database = None

    def write(self, readings: list[Reading]) -> None:
        """Return once they are all on disk, in this order. Only BadRecord blames the data."""
        try:
            values, size = sqlite_values(readings)
            statements = list(inserts("INSERT INTO readings", COLUMNS, values))
            if size > MOST_RETAINED_BYTES:
                statements += releases(statements)
            self.commit(*statements)
        except (UnicodeError, sqlite3.DataError, sqlite3.IntegrityError) as error:
            raise BadRecord(str(error)) from None

    def commit(self, *statements: Statement) -> None:
        """Run them as one transaction. If it lacks room, make what room there is and try again."""

        def transaction() -> None:
            if len(statements) > 1:  # A lone statement is a transaction already.
                database.execute("BEGIN IMMEDIATE")
            for statement, values in statements:
                database.execute(statement, values)

        with self.writing() as database:
            self._preallocation.commit(transaction)

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """With every other writer kept out. Raises FileMoved."""
        with self._lock:
            database = self._open()
            with self._write_lock:
                self._files.check()
                yield database

    def check_files(self) -> None:
        """Raises FileMoved, once it has saved what it can. An idle store needs this called."""
        with self.writing():
            pass

    def renew_source(self) -> None:
        """For whoever finds that this file is an older copy: a position is past its newest id."""
        with explained(self.path), self.writing() as database:
            self._preallocation.commit(lambda: _add_source(database, self.path))

    def _open(self) -> sqlite3.Connection:
        if self._database is not None:
            return self._database
        if self._is_closed:
            raise ConnectionError("the server has stopped")
        with ExitStack() as opened:
            self._write_lock = opened.enter_context(write_lock(self.path, self.is_shared))
            with self._write_lock, explained(self.path):
                database = open_durable(
                    self.path,
                    FORMAT_1 + FORMAT_1_TO_2,
                    SCHEMA_VERSION,
                    "readings",
                    upgrades={1: FORMAT_1_TO_2},
                    cached_statements=PREPARED_STATEMENTS,
                )
                opened.callback(database.close)
                # Some builds overwrite each freed page, so a deletion would need room in the log.
                database.execute("PRAGMA secure_delete = FAST").fetchall()
                latest = database.execute("SELECT inode FROM sources ORDER BY number DESC LIMIT 1")
                if latest.fetchall() != [(_identity(self.path),)]:
                    _add_source(database, self.path)
                self._files = DatabaseFiles(database, self.path)
                self._preallocation = Preallocation(database, self.path)
                opened.callback(self._preallocation.close)
            self._opened, self._database = opened.pop_all(), database
        return database


def _identity(path: Path) -> str:
    """What no copy of the file shares with it. Not the disk's number, which can change at a boot.

    The inode is not enough: `cp` writes into the file that is there, and a file system gives a
    freed number out again. So an empty file lies beside it, and is never written. Putting a copy of
    the folder back changes that file's ctime, which no program can set.
    """
    stamp = f"{path}{STAMP_SUFFIX}"
    with suppress(FileExistsError):
        open(stamp, "xb", opener=open_private).close()
    return f"{os.stat(path).st_ino}:{os.stat(stamp).st_ctime_ns}"


def _add_source(database: sqlite3.Connection, path: Path) -> None:
    database.execute(
        f"INSERT INTO sources (source, after_id, inode) VALUES (?, ({LAST_ID_GIVEN}), ?)",
        [secrets.token_hex(8), _identity(path)],
    )


def mark_as_backup(copy: sqlite3.Connection) -> None:
    """Each time this copy is restored it gets a new source, even if it lands on the same inode."""
    if copy.execute("PRAGMA user_version").fetchone()[0] >= 2:
        with copy:
            copy.execute("UPDATE sources SET inode = NULL")


class SqliteReader:
    """Reads a bounded page at a time, with no transaction open between calls.

    So a consumer that stalls neither fills memory nor keeps SQLite's log from being reused. One
    thread at a time may use it. Each method raises StartupError if the file cannot be read.
    """

    def __init__(self, path: Path, *, shares_gil: bool = True) -> None:
        """`shares_gil`: other threads of this process may be busy, as a server's are."""
        self.path = path
        self._shares_gil = shares_gil
        with explained(path):
            if not path.exists():
                raise StartupError(
                    f"There is no {path}. Run bucketwheel serve first, "
                    "or name its folder with --data-dir."
                )
            self._database = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode=ro", uri=True, check_same_thread=False
            )
        self._file_id = file_id(path)

    def close(self) -> None:
        self._database.close()

    @property
    def version(self) -> int:
        """0 while a server has made the file, and not yet its tables."""
        if file_id(self.path) != self._file_id:
            raise StartupError(f"{self.path} was moved, removed or replaced while it was read.")
        with explained(self.path):
            return checked_version(self._database, self.path, SCHEMA_VERSION)

    @property
    def source(self) -> str:
        """The store's id. It is empty until a server of this format has opened the file."""
        return self.source_of(LARGEST_ID)

    def source_of(self, id: int) -> str:
        """That of the store which gave the id. A restored reading keeps the one it had."""
        sources = self.sources()
        return next((x for x in sources if id <= sources[x]), "")

    def sources(self) -> dict[str, int]:
        """Each source that the store has had, oldest first, with the last id that it covers.

        A position P in one of them is min(P, that id) here. Under any other source it is 0.
        """
        if self.version < 2:
            return {}
        rows = self.rows("SELECT source, after_id FROM sources ORDER BY number")
        ends = [after_id for _, after_id in rows[1:]] + [LARGEST_ID]
        return dict(zip((source for source, _ in rows), ends, strict=False))

    def newest_id(self) -> int:
        """The last that was given, even if its reading has been deleted. 0 if none was."""
        return int(self.rows(LAST_ID_GIVEN)[0][0]) if self.version else 0

    def after(self, id: int, most: int) -> list[Reading]:
        """The next readings, oldest first: up to `most`, and little more than PAGE_BYTES."""
        return self.page(f"id > {id:d}", most)

    def page(self, where: str, most: int, values: Values = ()) -> list[Reading]:
        if not (version := self.version):
            return []
        table = "readings" if version >= 2 else AS_FORMAT_2
        if not self._shares_gil:
            query = PLAIN_PAGE.format(table=table, where=where, most=most)
            with explained(self.path), closing(self._database.execute(query, values)) as rows:
                return sqlite_readings(rows, PAGE_BYTES, self.path)
        query = PAGE.format(
            table=table, where=where, most=most, size=PAGE_BYTES, largest_id=LARGEST_ID
        )
        [(text,)] = self.rows(query, values)
        in_order = (
            (device, bytes.fromhex(payload) if is_blob else payload, *others, id)
            for id, device, is_blob, payload, *others in sorted(msgspec.json.decode(text))
        )
        return sqlite_readings(in_order, sys.maxsize, self.path)

    def define(self, name: str, function: Callable[[str], bool]) -> None:
        """Let queries call it."""
        self._database.create_function(name, 1, function, deterministic=True)

    def rows(self, query: str, values: Values = ()) -> list[Any]:
        with explained(self.path):
            return self._database.execute(query, values).fetchall()
