"""The collector's stored format, reading it while a server writes, and the writer.

Group commit: handlers on any thread hand over lines, and block until those are on disk.

One thread owns the database. Whatever arrives during one commit goes into the next, so a lone
device never waits for company and a thousand devices share each sync. The queue holds at most
one entry for each blocked handler, so the server's thread limit bounds it.

Where several processes write, each commit, with the checkpoint that SQLite may add to it, is made
under a file lock.
"""

import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.errors import StartupError
from bucketwheel.server.storage import (
    DatabaseFiles,
    checked_version,
    explained,
    file_id,
    open_durable,
    write_lock,
)

PAGE_ROWS = 4096
PAGE_BYTES = 2**20
# A commit takes no further handler's lines once it has this many. With one more batch on top,
# that stays well inside SQLite's 32,766 parameters to a statement.
FULL_COMMIT_ROWS = 4096
# How soon a writer with nothing to commit notices that its file has moved.
IDLE_CHECK_SECONDS = 1.0


DATABASE_FILE = "readings.db"
SCHEMA_VERSION = 1

# AUTOINCREMENT: an id is never used twice, even after rows are deleted, so a reader can resume
# from the last id it saw. payload has no type, so SQLite converts neither text nor blob.
SCHEMA = """
CREATE TABLE readings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    device TEXT NOT NULL,
    received_at REAL NOT NULL,
    payload NOT NULL
);
"""


def open_for_writing(path: Path) -> sqlite3.Connection:
    return open_durable(path, SCHEMA, SCHEMA_VERSION, "readings")


def open_for_reading(path: Path) -> sqlite3.Connection:
    with explained(path):
        if not path.exists():
            raise StartupError(
                f"There is no {path}. Run bucketwheel serve first, "
                "or name its folder with --data-dir."
            )
        return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def schema_version(database: sqlite3.Connection, path: Path) -> int:
    return checked_version(database, path, SCHEMA_VERSION)


class Reading(NamedTuple):
    id: int
    device: str
    received_at: float
    payload: str | bytes


class ReadingsReader:
    """Reads a bounded page at a time, with no transaction open between pages.

    So a consumer that stalls, such as a pager, neither fills memory nor keeps SQLite's log from
    being reused.
    """

    def __init__(self, path: Path, device: str | None = None) -> None:
        self._path = path
        # As bytes, since an id typed in a shell need not be UTF-8.
        self._device = None if device is None else device.encode(errors="surrogateescape")
        self._database = open_for_reading(path)
        self._file_id = file_id(path)
        self._seen = 0  # Every id up to this one has been read or passed over.

    def unread(self) -> Iterator[Reading]:
        """Yield, oldest first, what was stored by now and not yielded by an earlier call."""
        if file_id(self._path) != self._file_id:
            raise StartupError(f"{self._path} was moved, removed or replaced while it was read.")
        with explained(self._path):
            if schema_version(self._database, self._path) == 0:
                return  # The server has made the file, and not yet the table.
            newest = self._database.execute("SELECT max(id) FROM readings").fetchone()[0] or 0
            while self._seen < newest:
                yield from self._next_page(newest)

    def close(self) -> None:
        self._database.close()

    def _next_page(self, newest: int) -> list[Reading]:
        page, size = [], 0
        rows = self._database.execute(
            "SELECT id, device, received_at, payload FROM readings "
            "WHERE id > :seen AND id <= :newest "
            "AND (:device IS NULL OR device = CAST(:device AS TEXT)) ORDER BY id",
            {"seen": self._seen, "newest": newest, "device": self._device},
        )
        with closing(rows):
            for reading in map(Reading._make, rows):
                page.append(reading)
                size += len(reading.payload)
                if len(page) == PAGE_ROWS or size >= PAGE_BYTES:
                    self._seen = reading.id
                    return page
        self._seen = newest
        return page


Row = tuple[str, float, str | bytes]


class NotStored(Exception):
    """The lines may not be on disk, so they must not be acknowledged."""


class _Entry:
    """One handler's rows. The writer sets `failure` and `wake_next` before `done` is released."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.failure: str | None = None
        self.wake_next: Callable[[], None] | None = None
        self.done = threading.Lock()  # Much cheaper than an Event, and there is one waiter.
        self.done.acquire()


class Writer:
    def __init__(self, path: Path) -> None:
        self.is_shared = False  # Whether other processes write to the file too.
        self._path = path
        self._changed = threading.Condition(threading.Lock())  # Guards the next two.
        self._waiting: deque[_Entry] = deque()
        self._open = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Open the database. On leaving, commit what still waits, then close it."""
        with write_lock(self._path, self.is_shared) as lock:
            with lock:
                database = open_for_writing(self._path)
                files = DatabaseFiles(database, self._path)
            thread = NamedThread("readings-writer", self._run, database, files, lock)
            self._open = True
            thread.start()
            try:
                yield
            finally:
                with self._changed:
                    self._open = False
                    self._changed.notify()
                thread.join()
                with lock:
                    files.checkpoint_if_moved()
                    database.close()

    def append(self, device: str, lines: Sequence[bytes]) -> None:
        """Return once all the lines are durable, in this order, or raise NotStored."""
        if not lines:
            return
        now = time.time()
        entry = _Entry([(device, now, _payload(line)) for line in lines])
        with self._changed:
            if not self._open:
                raise NotStored("the server is stopping")
            self._waiting.append(entry)
            self._changed.notify()
        entry.done.acquire()
        # Each handler wakes the next, so that one at a time heads for the GIL, not a whole group.
        if entry.wake_next is not None:
            entry.wake_next()
        if entry.failure is not None:
            raise NotStored(entry.failure)

    def _run(
        self, database: sqlite3.Connection, files: DatabaseFiles, lock: AbstractContextManager[None]
    ) -> None:
        while self._wait_for_entries():
            with lock:  # First, so that what arrives during the wait shares this commit.
                if not (group := self._next_group()):
                    files.checkpoint_if_moved()
                    continue
                _commit(database, files, group)
            _wake(group)
            del group  # Or an idle writer would keep its last payloads in memory.

    def _wait_for_entries(self) -> bool:
        """False only when the writer is closed and drained."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._open, IDLE_CHECK_SECONDS)
            return self._open or bool(self._waiting)

    def _next_group(self) -> list[_Entry]:
        group: list[_Entry] = []
        rows = 0
        with self._changed:
            while self._waiting and rows < FULL_COMMIT_ROWS:
                group.append(self._waiting.popleft())
                rows += len(group[-1].rows)
        return group


def _commit(database: sqlite3.Connection, files: DatabaseFiles, group: list[_Entry]) -> None:
    try:
        files.check()
        _insert(database, [row for entry in group for row in entry.rows])
    except Exception as error:  # Whatever it is, handlers wait to hear of it.
        for entry in group:
            entry.failure = str(error) or type(error).__name__


def _wake(group: list[_Entry]) -> None:
    for entry, following in pairwise(group):
        entry.wake_next = following.done.release
    group[0].done.release()


def _insert(database: sqlite3.Connection, rows: list[Row]) -> None:
    # One statement, which is also one transaction. executemany would give up the GIL and queue
    # for it again at every row.
    places = ",".join(["(?,?,?)"] * len(rows))
    database.execute(
        f"INSERT INTO readings (device, received_at, payload) VALUES {places}",
        [value for row in rows for value in row],
    )


def _payload(line: bytes) -> str | bytes:
    """Text where SQLite's own tools would show all of it, else a blob."""
    try:
        return line if b"\0" in line else line.decode()
    except UnicodeDecodeError:
        return line
