"""What a store needs done in the background: its index, and the deletions of --keep.

The work is cut into small steps, each a transaction, and a thread of its own rests between them.
So a commit of new readings waits for one step at most.
"""

import fcntl
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from bucketwheel.paradigms.os_threads import running_thread
from bucketwheel.server.errors import summary
from bucketwheel.server.forks import withhold
from bucketwheel.server.logs import log
from bucketwheel.server.readings import segments
from bucketwheel.server.readings.sqlite_store import LARGEST_ID, SqliteReader, SqliteStore
from bucketwheel.server.storage import FileMoved, open_private

ROUND_SECONDS = 1.0  # Also how soon an idle store notices that its file has moved.
REST_SECONDS = 0.005  # Between two steps.
JOIN_SECONDS = 5.0
LONGEST_EXPIRY_PERIOD_SECONDS = 60.0
STEP_SECONDS = 0.002  # Of processor time, which follows the rows' size and not the disk's syncs.
FIRST_STEP_ROWS = 16
MOST_STEP_ROWS = 4096
LOCK_FILE = "upkeep-lock"

Steps = Iterator[None]


@contextmanager
def running(one_round: Callable[[], Steps]) -> Iterator[None]:
    """Do a round every second. One that fails is logged, and the next begins afresh."""
    is_stopping = threading.Event()

    def run() -> None:
        last_failure = None
        while not is_stopping.is_set():
            try:
                for _ in one_round():
                    last_failure = None
                    if is_stopping.wait(REST_SECONDS):
                        return
            except Exception as error:
                if last_failure != (last_failure := summary(error)):
                    log.error("the upkeep of readings failed, and is tried again: %s", last_failure)
            is_stopping.wait(ROUND_SECONDS)

    with running_thread("upkeep", run, is_stopping, JOIN_SECONDS):
        yield


class Expiry:
    """Says when to look for old readings, and how old they must be."""

    def __init__(self, keep: float, delete_before: Callable[[float], Steps]) -> None:
        self._keep = keep
        self._delete_before = delete_before
        self._due = 0.0

    def one_round(self) -> Steps:
        if time.monotonic() >= self._due:
            yield from self._delete_before(time.time() - self._keep)
            self._due = time.monotonic() + min(self._keep / 100, LONGEST_EXPIRY_PERIOD_SECONDS)


class SqliteUpkeep:
    def __init__(
        self,
        store: SqliteStore,
        keep: float | None,
        lowest_unforwarded: Callable[[], int | None] = lambda: None,
    ) -> None:
        """No reading from the id that `lowest_unforwarded` returns is deleted.

        Only one process does the upkeep, and it need not be the one that forwards.
        """
        self._store = store
        self._expiry = None if keep is None else Expiry(keep, self.delete_before)
        self._lowest_unforwarded = lowest_unforwarded
        self._rows = FIRST_STEP_ROWS
        self._held = ExitStack()
        self._is_ours = not store.is_shared

    def close(self) -> None:
        self._held.close()

    def one_round(self) -> Steps:
        if not self._store.is_open:
            return
        with suppress(FileMoved):  # The store has logged it.
            self._store.check_files()
            if not self._take_over():
                return
            if self._expiry is not None:  # First, since the index may need the room.
                yield from self._expiry.one_round()
            while segment := segments.next_to_index(self._store):
                with closing(SqliteReader(self._store.path)) as reader:
                    segments.index(self._store, reader, segment)
                yield

    def delete_before(self, cutoff: float) -> Steps:
        with closing(SqliteReader(self._store.path)) as reader:
            # In this order: with nothing unforwarded now, a reading that comes next still is.
            newest = reader.newest_id()
            for segment in segments.segments(reader, until=cutoff):
                first = segment.first_id
                while True:
                    unforwarded = self._lowest_unforwarded()
                    limit = LARGEST_ID if unforwarded is None else unforwarded - 1
                    [(low, high)] = reader.rows(
                        "SELECT min(id), max(id) FROM (SELECT id FROM readings "
                        "WHERE id BETWEEN ? AND ? AND received_at < ? ORDER BY id LIMIT ?)",
                        [first, min(segment.last_id, newest, limit), cutoff, self._rows],
                    )
                    if low is None:
                        break
                    if self._delete(low, high, cutoff):
                        first = high + 1
                    yield
                segments.forget_if_empty(self._store, reader, segment)

    def _delete(self, low: int, high: int, cutoff: float) -> bool:
        """Returns whether it did. It sizes the next step by how this one went."""
        statement = "DELETE FROM readings WHERE id BETWEEN ? AND ? AND received_at < ?"
        began = time.thread_time()
        try:
            self._store.commit((statement, [low, high, cutoff]))
        except sqlite3.OperationalError:
            if self._rows == 1:
                raise
            self._rows = 1  # On a full disk, the log may have room for no more.
            return False
        if time.thread_time() - began > STEP_SECONDS:
            self._rows = max(self._rows // 2, FIRST_STEP_ROWS)
        elif high - low + 1 >= self._rows:
            self._rows = min(self._rows * 2, MOST_STEP_ROWS)
        return True

    def _take_over(self) -> bool:
        """Whether the upkeep is this process's. It stays so until the process ends."""
        if not self._is_ours:
            with ExitStack() as opened, suppress(BlockingIOError):
                path = self._store.path.with_name(LOCK_FILE)
                lock = withhold(opened.enter_context(open(path, "ab", opener=open_private)))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._held, self._is_ours = opened.pop_all(), True
        return self._is_ours
