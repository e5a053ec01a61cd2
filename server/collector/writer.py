"""Group commit: handlers on any thread hand over lines, and block until those are on disk.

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
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from pathlib import Path

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.collector.database import open_for_writing
from bucketwheel.server.database import DatabaseFiles, write_lock

# A commit takes no further handler's lines once it has this many. With one more batch on top,
# that stays well inside SQLite's 32,766 parameters to a statement.
FULL_COMMIT_ROWS = 4096
# How soon a writer with nothing to commit notices that its file has moved.
IDLE_CHECK_SECONDS = 1.0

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
