"""Jobs in SQLite. One thread at a time may call, and a failure raises Unavailable.

Changes are noted, then written together by flush(). If that fails they stay noted, for the next.
sqlite3 lets go of the GIL for each row, which is slow to get back beside a computing job. So rows
are written many to a statement, and read as one JSON array.
"""

import json
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from bucketwheel.server.errors import StartupError
from bucketwheel.server.jobs.messages import batches
from bucketwheel.server.jobs.model import (
    Job,
    JobState,
    Key,
    LeadershipLost,
    Partition,
    State,
    Unavailable,
)
from bucketwheel.server.storage import (
    DatabaseFiles,
    FileMoved,
    checked_version,
    explained,
    open_durable,
)

DATABASE_FILE = "jobs.db"
SCHEMA_VERSION = 1
PAGE = 200  # Partitions that are read or written at once.
JOBS_A_PAGE = 50
PAGE_BYTES = 2 * 2**20  # Of results, so that a page fits in a call between nodes.
KEEP_JOBS = 200  # An ended job goes when this many have ended after it,
KEEP_SECONDS = 30 * 86400  # or when it ended this long ago.

# record, key, result and error hold JSON, which can spell any id. parameters is MessagePack.
SCHEMA = """
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    state TEXT NOT NULL,
    ended_at REAL,
    record TEXT NOT NULL
);
CREATE TABLE partitions (
    job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number INTEGER NOT NULL,
    key TEXT NOT NULL,
    parameters BLOB NOT NULL,
    state TEXT NOT NULL DEFAULT 'waiting',
    attempts INTEGER NOT NULL DEFAULT 0,
    result TEXT,
    error TEXT,
    PRIMARY KEY (job, number)
) WITHOUT ROWID;
CREATE INDEX partitions_by_key ON partitions (job, key);
"""

NewRow = tuple[int, int, str, bytes]  # Job, number, key and parameters.
MovedRow = tuple[int, int, State, int, str | None, str]  # Then state, attempts, result and error.


class Store:
    def __init__(
        self,
        folder: Path | None,
        *,
        may_spill: bool = False,
        is_leading: Callable[[], bool] | None = None,
    ) -> None:
        """With no folder, jobs are kept in memory, or a scratch file. Raises StartupError.

        Give is_leading where workers share the file. A write then raises LeadershipLost once
        another leader has opened it.
        """
        self._is_leading = is_leading
        self._data_version: int | None = None  # It changes when any other connection commits.
        self._files: DatabaseFiles | None = None
        if folder is None:
            name, temporaries = ("", "DEFAULT") if may_spill else (":memory:", "MEMORY")
            self._db = sqlite3.connect(name, isolation_level=None, check_same_thread=False)
            self._db.executescript(f"PRAGMA temp_store = {temporaries}; {SCHEMA}")
        else:
            self._db = open_durable(folder / DATABASE_FILE, SCHEMA, SCHEMA_VERSION, "jobs")
            self._files = DatabaseFiles(self._db, folder / DATABASE_FILE)
        self._db.execute("PRAGMA foreign_keys = ON")
        self._jobs: dict[int, Job] = {}
        self._partitions: dict[tuple[int, int], Partition] = {}
        if is_leading is not None:
            try:
                with self.transaction():
                    self._db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        if self._files is not None:
            self._files.checkpoint_if_moved()
        self._db.close()

    # Writing

    def add_draft(self) -> int:
        with self.transaction():
            added = self._db.execute("INSERT INTO jobs (state, record) VALUES ('draft', '')")
        assert added.lastrowid is not None
        return added.lastrowid

    def add_partitions(self, id: int, first: int, some: Sequence[tuple[Key, bytes]]) -> None:
        rows = [(id, n, json.dumps(key), packed) for n, (key, packed) in enumerate(some, first)]
        with self.transaction():
            self.insert_rows(rows)

    def delete(self, id: int) -> None:
        with self.transaction():
            self._db.execute("DELETE FROM jobs WHERE id = ?", [id])

    def delete_drafts(self) -> None:
        for id in self._ids("state = 'draft'"):
            self.delete(id)

    def prune(self, now: float) -> None:
        self.flush()
        old = (
            "ended_at < ? OR id IN (SELECT id FROM jobs "
            "WHERE ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT -1 OFFSET ?)"
        )
        for id in self._ids(old, now - KEEP_SECONDS, KEEP_JOBS):
            self.delete(id)

    def make_room(self) -> None:
        """Raises Unavailable if no more should be begun. A disk tells only once it is full."""

    def move(self, job: Job, partition: Partition, state: State, lease: int = 0) -> None:
        """Note a partition's new state, with its attempts, result, error and any node's lease."""
        job.running_on.pop(partition.number, None)
        if lease:
            job.running_on[partition.number] = lease
        job.counts[partition.state] -= 1
        job.counts[state] += 1
        partition.state = state
        self._jobs[job.id] = job
        self._partitions[job.id, partition.number] = partition

    def flush(self) -> None:
        if not self._jobs:
            return
        rows = [
            (*which, each.state, each.attempts, each.result, _as_json(each.error))
            for which, each in self._partitions.items()
        ]
        with self.transaction():
            self.update_rows(rows)
            for job in self._jobs.values():
                self._save(job)
        self._jobs, self._partitions = {}, {}

    def change(self, job: Job, sweep: Mapping[State, State], /, **fields: Any) -> None:
        """Set the job's fields, and move all its partitions by `sweep`: at once, or not at all."""
        self.flush()
        changed = replace(job, counts=dict(job.counts), **fields)
        with self.transaction():
            for old, new in sweep.items():
                if not changed.counts[old]:
                    continue
                self.sweep_rows(job.id, old, new)
                changed.counts[new] += changed.counts[old]
                changed.counts[old] = 0
            self.save_changed(changed)
        vars(job).update(vars(changed))

    # Reading, which sees only what has been flushed

    def jobs(self, after: int) -> list[Job]:
        """The next page."""
        jobs = self._jobs_where("id > ?", after, most=JOBS_A_PAGE)
        return next(batches(jobs, lambda job: len(job.result), PAGE_BYTES), [])

    def job_of_request(self, request: str) -> Job | None:
        """The one that it submitted."""
        found = self._jobs_where("instr(record, ?)", request)
        return next((job for job in found if request in job.requests), None)

    def unended_jobs(self) -> list[Job]:
        return list(self._jobs_where("ended_at IS NULL"))

    def job(self, id: int) -> Job | None:
        return next(self._jobs_where("id = ?", id), None)

    def keys_from(self, id: int, first: int) -> list[tuple[int, Key]]:
        """The number and key of those that wait, among a page of partitions."""
        where = "number BETWEEN ? AND ? AND state = 'waiting'"
        rows = self._read(id, "json(key)", where, first, first + PAGE - 1)
        return [(number, key) for number, key in rows]

    def keys_among(self, id: int, keys: Collection[str]) -> list[tuple[int, Key]]:
        where = "key IN (SELECT value FROM json_each(?))"
        wanted = json.dumps([json.dumps(key) for key in keys])
        rows = self._read(id, "json(key)", where, wanted, index="INDEXED BY partitions_by_key")
        return [(number, key) for number, key in rows]

    def load(self, id: int, numbers: Collection[int]) -> list[Partition]:
        """Partitions that are known to be waiting."""
        where = "number IN (SELECT value FROM json_each(?))"
        columns = "json(key), hex(parameters), attempts, json(error)"
        return [
            Partition(number, key, bytes.fromhex(packed), attempts=attempts, error=error)
            for number, key, packed, attempts, error in self._read(
                id, columns, where, json.dumps(list(numbers))
            )
        ]

    def running(self, id: int) -> list[Partition]:
        return [
            Partition(number, key, state=State.RUNNING, attempts=attempts)
            for number, key, attempts in self._read(id, "json(key), attempts", "state = 'running'")
        ]

    def describe(self, id: int, first: int, state: State | None = None) -> list[list[Any]]:
        """The next page of [number, key, state, result as JSON, error], of one state or all."""
        where = "number >= ? AND state = coalesce(?, state) ORDER BY number LIMIT ?"
        sizes = f"SELECT number, length(result) AS size FROM partitions WHERE job = ? AND {where}"
        sums = f"SELECT count(*) OVER so_far AS taken, sum(size) OVER so_far AS size FROM ({sizes})"
        # How many fill the page. SQLite stops there, so it reads no large result in vain.
        query = f"SELECT taken FROM ({sums} WINDOW so_far AS (ORDER BY number)) WHERE size >= ?"
        with _explained():
            full = self._db.execute(f"{query} LIMIT 1", [id, first, state, PAGE, PAGE_BYTES])
            (most,) = full.fetchone() or [PAGE]
        return self._read(id, "json(key), state, result, json(error)", where, first, state, most)

    def _read(
        self, id: int, columns: str, where: str, *values: object, index: str = ""
    ) -> list[list[Any]]:
        query = (
            f"SELECT json_group_array(json_array(number, {columns})) "
            f"FROM (SELECT * FROM partitions {index} WHERE job = ? AND {where})"
        )
        with _explained():
            return sorted(json.loads(self._db.execute(query, [id, *values]).fetchone()[0]))

    def _ids(self, where: str, *values: object) -> list[int]:
        query = f"SELECT id FROM jobs WHERE {where} ORDER BY ended_at"
        with _explained():
            return [id for (id,) in self._db.execute(query, values)]

    def _jobs_where(self, where: str, *values: object, most: int = -1) -> Iterator[Job]:
        """One at a time, since each may hold a large result."""
        query = f"SELECT record FROM jobs WHERE state != ? AND {where} ORDER BY id LIMIT {most}"
        with _explained():
            for (record,) in self._db.execute(query, [JobState.DRAFT, *values]):
                yield decode_job(record)

    # Within a transaction. EtcdJobStore extends these, to write each change to etcd first.

    def insert_rows(self, rows: Sequence[NewRow]) -> None:
        self._write("INSERT INTO partitions (job, number, key, parameters) VALUES {}", rows)

    def update_rows(self, rows: Sequence[MovedRow]) -> None:
        self._write(
            "UPDATE partitions SET (state, attempts, result, error) = "
            "(column3, column4, column5, column6) "
            "FROM (VALUES {}) WHERE job = column1 AND number = column2",
            rows,
        )

    def sweep_rows(self, id: int, old: State, new: State) -> None:
        afresh = ", attempts = 0, error = NULL" if new is State.WAITING else ""
        self._db.execute(
            f"UPDATE partitions SET state = ?{afresh} WHERE job = ? AND state = ?", [new, id, old]
        )

    def save_changed(self, job: Job) -> None:
        """More has changed than follows from its partitions' moves."""
        self._save(job)

    def _save(self, job: Job) -> None:
        self._db.execute(
            "UPDATE jobs SET state = ?, ended_at = ?, record = ? WHERE id = ?",
            [job.state, job.ended_at, encode_job(job), job.id],
        )

    def _write(self, statement: str, rows: Sequence[tuple[object, ...]]) -> None:
        for start in range(0, len(rows), PAGE):
            some = rows[start : start + PAGE]
            marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            self._db.execute(statement.format(marks), list(chain.from_iterable(some)))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with _explained(), self._db:
            if self._files is not None:
                self._files.check()
            self._db.execute("BEGIN IMMEDIATE")
            if self._is_leading is not None:
                self._check_leadership(self._is_leading)
            yield

    def _check_leadership(self, is_leading: Callable[[], bool]) -> None:
        """With the write lock held.

        A successor begins with a write. If ours has the lock first, it commits before the successor
        reads anything. If not, it sees that write, however long we were frozen.
        """
        (version,) = self._db.execute("PRAGMA data_version").fetchone()
        if self._data_version not in (None, version):
            raise LeadershipLost(f"another process has written to {DATABASE_FILE}")
        if not is_leading():
            raise LeadershipLost("this worker no longer leads")
        self._data_version = version


def _as_json(error: str | None) -> str:
    return "null" if error is None else json.dumps(error)  # Nearly all are None.


def encode_job(job: Job) -> str:
    return json.dumps(msgspec.to_builtins(job))


def decode_job(record: str | bytes) -> Job:
    return msgspec.convert(json.loads(record), Job, str_keys=True)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except FileMoved as error:
        raise Unavailable(f"{error}.") from None
    except sqlite3.Error as error:
        raise Unavailable(
            f"Cannot use {DATABASE_FILE}: {error}. Check the data folder and its free space."
        ) from None


def check_folder(folder: Path, *, is_left_behind: bool) -> None:
    """Raise StartupError for a newer format, or for unended jobs that nobody would go on with."""
    if not (path := folder / DATABASE_FILE).exists():
        return
    with explained(path), closing(sqlite3.connect(path)) as database:
        if not (checked_version(database, path, SCHEMA_VERSION) and is_left_behind):
            return
        query = "SELECT id FROM jobs WHERE ended_at IS NULL AND state != 'draft' ORDER BY id"
        ids = [str(id) for (id,) in database.execute(query)]
    if ids:
        raise StartupError(
            f"{path} has jobs that have not ended ({', '.join(ids[:10])}), and with --etcd jobs "
            "are kept in etcd. Serve without --etcd until they have ended or you have cancelled "
            "them, or move that file away to give them up."
        )
