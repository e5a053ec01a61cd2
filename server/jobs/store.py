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
from typing import Any, NamedTuple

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
SCHEMA_VERSION = 2
PAGE = 200  # Partitions that are read or written at once.
JOBS_A_PAGE = 50
PAGE_BYTES = 2 * 2**20  # Of results, so that a page fits in a call between nodes.
KEEP_SECONDS = 30 * 86400  # From the end of a job.
PRUNED_AT_ONCE = 20  # Each submission makes room for more than itself, and none waits long.

# record, key, result and error hold JSON, which can spell any id. parameters is MessagePack.
FORMAT_1 = """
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
# Format 2 copies from a job's record what it is looked up by, so that a waiting job need not be in
# memory. The index `queues` is each device's queue.
TO_FORMAT_2 = """
ALTER TABLE jobs ADD position INTEGER;
ALTER TABLE jobs ADD expires_at REAL;
ALTER TABLE jobs ADD waiting INTEGER;
ALTER TABLE jobs ADD running INTEGER;
ALTER TABLE jobs ADD is_per_device INTEGER;
ALTER TABLE jobs ADD request TEXT;
ALTER TABLE jobs ADD idempotency_key TEXT;
ALTER TABLE jobs ADD is_unreported INTEGER;
ALTER TABLE partitions ADD position INTEGER;
UPDATE jobs SET
    position = id,
    expires_at = json_extract(record, '$.expires_at'),
    waiting = json_extract(record, '$.counts.waiting'),
    running = json_extract(record, '$.counts.running'),
    is_per_device = json_extract(record, '$.is_per_device'),
    request = json_extract(record, '$.requests[0]')
    WHERE state != 'draft';
UPDATE partitions SET position = job WHERE state IN ('waiting', 'running')
    AND job IN (SELECT id FROM jobs WHERE state = 'running' AND is_per_device);
CREATE INDEX queues ON partitions (key, position) WHERE state = 'waiting' AND position NOT NULL;
CREATE INDEX jobs_by_position ON jobs (position);
CREATE INDEX jobs_by_end ON jobs (ended_at) WHERE ended_at NOT NULL;
CREATE INDEX jobs_by_expiry ON jobs (expires_at) WHERE state = 'running';
CREATE INDEX jobs_by_request ON jobs (request);
CREATE INDEX jobs_by_key ON jobs (idempotency_key) WHERE idempotency_key NOT NULL;
CREATE INDEX unreported_jobs ON jobs (ended_at) WHERE is_unreported;
CREATE INDEX unended_jobs ON jobs (id, state, waiting, running, is_per_device, ended_at)
    WHERE ended_at IS NULL;
"""
SCHEMA = FORMAT_1 + TO_FORMAT_2
QUEUED = "partitions INDEXED BY queues WHERE state = 'waiting' AND position NOT NULL"
UNENDED = "jobs INDEXED BY unended_jobs WHERE ended_at IS NULL"

NewRow = tuple[int, int, str, bytes]  # Job, number, key and parameters.
MovedRow = tuple[int, int, State, int, str | None, str]  # Then state, attempts, result and error.


class QueueHead(NamedTuple):
    """The first partition in a device's queue."""

    job: int
    number: int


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
            path, upgrades = folder / DATABASE_FILE, {1: TO_FORMAT_2}
            self._db = open_durable(path, SCHEMA, SCHEMA_VERSION, "jobs", upgrades=upgrades)
            self._files = DatabaseFiles(self._db, path)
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
        for id in self._column(f"SELECT id FROM {UNENDED} AND state = 'draft'"):
            self.delete(id)

    def prune(self, now: float) -> None:
        self.flush()
        for id in self._ended_before(now - KEEP_SECONDS, PRUNED_AT_ONCE):
            self.delete(id)

    def set_aside(self, id: int) -> None:
        """The job will not change for a while, so keep as little of it in memory as may be."""

    def leave_queue(self, id: int, number: int) -> None:
        """The partition can never run, so none should wait behind it."""
        with self.transaction():
            query = "UPDATE partitions SET position = NULL WHERE job = ? AND number = ?"
            self._db.execute(query, [id, number])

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
            if changed.queue_position != job.queue_position:
                self._enqueue(changed)
            self.save_changed(changed)
        vars(job).update(vars(changed))

    # Reading, which sees only what has been flushed

    def jobs(self, after: int, last: int | None = None) -> list[Job]:
        """The next page. With `last`, it begins no earlier than so many from the end."""
        if last is not None:
            query = "SELECT id FROM jobs WHERE state != ? ORDER BY id DESC LIMIT 1 OFFSET ?"
            after = max([after, *self._column(query, JobState.DRAFT, last)])
        jobs = self._jobs_where("id > ?", after, most=JOBS_A_PAGE)
        return next(batches(jobs, lambda job: len(job.result), PAGE_BYTES), [])

    def job_of_request(self, request: str) -> Job | None:
        """The one that it submitted."""
        return next(self._jobs_where("request = ?", request), None)

    def job_of_key(self, idempotency_key: str) -> Job | None:
        return next(self._jobs_where("idempotency_key = ?", idempotency_key), None)

    def unended(self, after: int, most: int) -> list[int]:
        query = f"SELECT id FROM {UNENDED} AND state != 'draft' AND id > ? ORDER BY id LIMIT ?"
        return sorted(self._column(query, after, most))

    def under_way(self) -> list[int]:
        """The jobs that have running partitions."""
        return sorted(self._column(f"SELECT id FROM {UNENDED} AND running"))

    def needing_no_device(self) -> list[int]:
        """The jobs that can go on, or end, though no device comes."""
        where = "(NOT waiting OR state = 'running' AND NOT is_per_device)"
        return sorted(self._column(f"SELECT id FROM {UNENDED} AND {where}"))

    def expiries(self, after: tuple[float, int], most: int) -> list[tuple[float, int]]:
        """The next times at which running jobs expire, each with its job."""
        query = (
            "SELECT expires_at, id FROM jobs INDEXED BY jobs_by_expiry WHERE state = 'running' "
            "AND (expires_at, id) > (?, ?) ORDER BY expires_at, id LIMIT ?"
        )
        with _explained():  # Not as JSON, which would round the times.
            return self._db.execute(query, [*after, most]).fetchall()

    def unreported(self, but: Collection[int]) -> Job | None:
        """The one that ended first."""
        query = (
            "SELECT id FROM jobs INDEXED BY unreported_jobs WHERE is_unreported "
            "AND id NOT IN (SELECT value FROM json_each(?)) ORDER BY ended_at LIMIT 1"
        )
        return next(map(self.job, self._column(query, json.dumps(list(but)))), None)

    def totals(self) -> dict[str, dict[str, int]]:
        sums = "total(state = 'running'), total(state = 'stopped'), total(waiting), total(running)"
        with _explained():
            row = self._db.execute(f"SELECT {sums} FROM {UNENDED}").fetchone()
        running_jobs, stopped_jobs, waiting, running = map(int, row)
        return {
            "jobs": {"running": running_jobs, "stopped": stopped_jobs},
            "partitions": {"waiting": waiting, "running": running},
        }

    def next_position(self) -> int:
        """The back of every queue."""
        return int(self._column("SELECT coalesce(max(position), 0) + 1 AS id FROM jobs")[0])

    def heads(self, keys: Collection[Key]) -> dict[Key, QueueHead]:
        """Of those devices that have a queue."""
        first = f"SELECT json_array(job, number) FROM {QUEUED} AND key = wanted.value"
        query = (
            f"SELECT json_group_array(json_array(wanted.value, json(({first} "
            "ORDER BY position LIMIT 1)))) FROM json_each(?) AS wanted"
        )
        with _explained():
            (rows,) = self._db.execute(query, [_as_keys(keys)]).fetchone()
        return {json.loads(key): QueueHead(*head) for key, head in json.loads(rows) if head}

    def queued_keys(self, job: int | None, after: Key | None) -> list[Key]:
        """The next page of a job's devices, or with None of all that have a queue."""
        among = QUEUED if job is None else f"partitions WHERE job = {job:d}"
        query = f"SELECT DISTINCT key AS id FROM {among} AND key > ? ORDER BY key LIMIT {PAGE}"
        keys = self._column(query, "" if after is None else json.dumps(after))
        return [json.loads(key) for key in sorted(keys)]

    def late_jobs_at(self, keys: Collection[Key], now: float) -> list[int]:
        """Those in these devices' queues that are past --expires."""
        queued = f"SELECT job FROM {QUEUED} AND key IN (SELECT value FROM json_each(?))"
        query = f"SELECT id FROM jobs WHERE id IN ({queued}) AND expires_at <= ?"
        return self._column(query, _as_keys(keys), now)

    def job(self, id: int) -> Job | None:
        return self._jobs.get(id) or next(self._jobs_where("id = ?", id), None)

    def keys_from(self, id: int, first: int) -> list[tuple[int, Key]]:
        """The number and key of those that wait, among a page of partitions."""
        where = "number BETWEEN ? AND ? AND state = 'waiting'"
        rows = self._read(id, "json(key)", where, first, first + PAGE - 1)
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

    def _ended_before(self, time: float, most: int) -> list[int]:
        query = "SELECT id FROM jobs WHERE ended_at < ? ORDER BY ended_at LIMIT ?"
        return self._column(query, time, most)

    def _column(self, query: str, *values: object) -> list[Any]:
        """The values of a query's column `id`."""
        with _explained():
            found = self._db.execute(f"SELECT json_group_array(id) FROM ({query})", values)
            return list(json.loads(found.fetchone()[0]))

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

    def _enqueue(self, job: Job) -> None:
        """A running partition gets the position too, since it may have to wait again."""
        if job.counts[State.WAITING] or job.counts[State.RUNNING]:
            self._db.execute(
                "UPDATE partitions SET position = ? "
                "WHERE job = ? AND state IN ('waiting', 'running')",
                [job.queue_position, job.id],
            )

    def _save(self, job: Job) -> None:
        columns = {
            "state": job.state,
            "ended_at": job.ended_at,
            "record": encode_job(job),
            "position": job.position or job.id,
            "expires_at": job.expires_at,
            "waiting": job.counts[State.WAITING],
            "running": job.counts[State.RUNNING],
            "is_per_device": job.is_per_device,
            "request": job.requests[0] if job.requests else None,
            "idempotency_key": job.idempotency_key,
            "is_unreported": job.is_unreported,
        }
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self._db.execute(f"UPDATE jobs SET {assignments} WHERE id = ?", [*columns.values(), job.id])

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


def _as_keys(keys: Collection[Key]) -> str:
    return json.dumps([json.dumps(key) for key in keys])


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
