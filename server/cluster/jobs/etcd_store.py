"""Jobs in etcd. The leader's SQLite store is only an index, which it builds from the journal.

A change counts once it is in the journal. If the two may have come apart, for whatever reason,
LeadershipLost is raised and the index is thrown away. An ended job's log is read only when needed.

    jobs/records/ID          its record, as of its last change of state
    jobs/results/ID/N        its combined result, in pieces, which count once the record names them
    jobs/logs/ID/N           what happened to its partitions, in order, compressed

A sweep is one entry in the log, however many partitions it moves, and is written with the record.
A slow job writes many small keys, so each run of those is folded into one. No prefix that is read
holds more than a few large values, since etcd could not send them in time.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from bucketwheel.server.cluster.jobs.journal import Journal, Step
from bucketwheel.server.cluster.store import Delete, Entry, Put
from bucketwheel.server.jobs.messages import batches
from bucketwheel.server.jobs.model import Job, LeadershipLost, State, Unavailable
from bucketwheel.server.jobs.store import MovedRow, NewRow, Store, decode_job, encode_job
from bucketwheel.server.logs import log

RECORDS = "jobs/records/"
RESULTS = "jobs/results/"
LOGS = "jobs/logs/"
VALUE_BYTES = 512 * 1024  # Before compression.
FOLD_KEYS = 64
FOLD_BYTES = 128 * 1024
KEYS_A_READ = 10  # Those that differ in their last digit.
IDS_A_READ = 100  # Records that differ in their last two digits.
# If that many jobs have no more than this between them, one read gets all their logs.
SMALL_LOG_BYTES = 2**20
SMALL_LOG_PARTITIONS = 400
# A quarter of etcd's usual quota. A full etcd would stop the claims of devices too.
MAX_STORED_BYTES = 512 * 2**20


class _Event(Struct, array_like=True, gc=False):
    pass


class Added(_Event, tag=0):
    number: int
    key: str  # JSON, as are result and error.
    parameters: bytes


class Moved(_Event, tag=1):
    number: int
    state: State
    attempts: int
    result: str | None
    error: str
    lease: int


class Swept(_Event, tag=2):
    old: State
    new: State


Event = Added | Moved | Swept


class JobRecord(Struct):
    job: str = ""  # Without its result. A draft has none.
    pieces: int = 0
    size: int = 0  # Bytes in its log.


_events = msgspec.msgpack.Decoder(list[Event])


@dataclass(slots=True)
class JobLayout:
    """The keys of one job. Its methods return steps, and assume that the caller writes them."""

    id: int
    size: int = 0  # Bytes in its log.
    result_size: int = 0
    length: int | None = 0  # Keys in its log. None until that has been read.
    _loose: list[tuple[list[msgspec.Raw], int]] = field(default_factory=list)  # The last keys.
    _loose_bytes: int = 0

    @property
    def unread(self) -> str:
        """The prefix of the next few keys, while the log is being read."""
        return self._key(self.length or 0).removesuffix("0")

    def draft(self) -> Step:
        return [Put(self._record_key, _compressed(JobRecord()))]

    def delete(self) -> Step:
        prefixes = _folder(RESULTS, self.id), _folder(LOGS, self.id)
        return [Delete(self._record_key), *(Delete(prefix, True) for prefix in prefixes)]

    def append(self, events: Iterable[Event]) -> Iterator[Step]:
        packed = (msgspec.Raw(msgspec.msgpack.encode(each)) for each in events)
        return map(self._append, batches(packed, len, VALUE_BYTES))

    def change(self, job: Job, sweeps: Sequence[Swept]) -> Iterator[Step]:
        """The steps that store a changed job. The change takes effect with the last one."""
        result = b"" if job.result == "null" else zlib.compress(job.result.encode(), 1)
        starts = range(0, len(result), VALUE_BYTES)
        for index, start in enumerate(starts):
            piece = result[start : start + VALUE_BYTES]
            yield [Put(f"{_folder(RESULTS, self.id)}{index:03}", piece)]
        self.result_size = len(result)
        swept = [change for step in self.append(sweeps) for change in step]
        record = JobRecord(encode_job(replace(job, result="null")), len(starts), self.size)
        yield [*swept, Put(self._record_key, _compressed(record))]

    def forget_loose(self) -> None:
        """Its last keys will stay as they are."""
        self._loose, self._loose_bytes = [], 0

    def take_in(self, entry: Entry) -> list[Event]:
        """The next key of the log."""
        self.size = (self.size if self.length else 0) + len(entry.value)
        self.length = (self.length or 0) + 1
        return _events.decode(zlib.decompress(entry.value))

    @property
    def _record_key(self) -> str:
        return f"{RECORDS}{self.id:019}"

    def _key(self, index: int) -> str:
        return f"{_folder(LOGS, self.id)}{index:010}"

    def _append(self, events: list[msgspec.Raw]) -> Step:
        assert self.length is not None
        step: Step = []
        self._loose_bytes += sum(map(len, events))
        if is_folding := len(self._loose) == FOLD_KEYS and self._loose_bytes < FOLD_BYTES:
            events = [each for some, _ in self._loose for each in some] + events
            self.size -= sum(size for _, size in self._loose)
            self.length -= FOLD_KEYS
            step += [Delete(self._key(self.length + n)) for n in range(1, FOLD_KEYS)]
        value = _compressed(events)
        step.append(Put(self._key(self.length), value))
        self.length += 1
        self.size += len(value)
        self._loose.append((events, len(value)))
        if is_folding or self._loose_bytes >= FOLD_BYTES:
            self.forget_loose()
        return step


def read_records(
    read: Callable[[str], list[Entry]], digits: str
) -> Iterator[tuple[JobLayout, Job | None]]:
    """Those whose ids start so. read(prefix) gives its keys in order. A draft has no Job."""
    for entry in read(RECORDS + digits):
        id = int(entry.key.removeprefix(RECORDS))
        record = msgspec.msgpack.decode(zlib.decompress(entry.value), type=JobRecord)
        pieces = read(_folder(RESULTS, id))[: record.pieces] if record.pieces else []
        result = b"".join(each.value for each in pieces)
        job = decode_job(record.job) if record.job else None
        if job and result:
            job.result = zlib.decompress(result).decode()
        yield JobLayout(id, record.size, len(result), length=None), job


def _have_small_logs(records: Sequence[tuple[JobLayout, Job | None]]) -> bool:
    """A record has its log's size as of its last change, so it is exact only for an ended job."""
    unended = [job.total if job else math.inf for _, job in records if not (job and job.ended_at)]
    size = sum(layout.size for layout, _ in records)
    return len(unended) > 1 and sum(unended) <= SMALL_LOG_PARTITIONS and size <= SMALL_LOG_BYTES


def _folder(prefix: str, id: int) -> str:
    return f"{prefix}{id:019}/"


def _compressed(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)


class EtcdJobStore(Store):
    def __init__(self, journal: Journal, *, may_spill: bool) -> None:
        super().__init__(None, may_spill=may_spill)
        self._journal = journal
        self._layouts: dict[int, JobLayout] = {}
        self._sweeps: list[Swept] = []  # Of the change under way.
        self._stored_bytes = 0
        try:
            journal.write([[]])  # From here on, no earlier write can land.
            for first in range(0, journal.last_job + 1, IDS_A_READ):
                self._index_some(f"{first:019}"[:-2])
        except BaseException:
            self.close()
            raise

    def add_draft(self) -> int:
        self._journal.last_job += 1
        id = self._journal.last_job
        layout = self._layouts[id] = JobLayout(id)
        self._journal.write([layout.draft()])
        with self.transaction():
            self._index(id, None, None)
        return id

    def delete(self, id: int) -> None:
        layout = self._layouts.pop(id)
        self._stored_bytes -= layout.size + layout.result_size
        self._journal.write([layout.delete()])
        super().delete(id)

    def set_aside(self, id: int) -> None:
        self._layouts[id].forget_loose()

    def make_room(self) -> None:
        while self._stored_bytes > MAX_STORED_BYTES:
            if not (ended := self._ended_before(math.inf, 1)):
                raise Unavailable(
                    f"The jobs that have not ended take all the {MAX_STORED_BYTES:,} bytes that "
                    "jobs may have in etcd. Cancel one, and keep large results elsewhere."
                )
            log.warning("job %d is deleted early, to make room in etcd", ended[0])
            self.delete(ended[0])

    def change(self, job: Job, sweep: Mapping[State, State], /, **fields: Any) -> None:
        if sweep:
            self._load_log(job.id)
        super().change(job, sweep, **fields)

    def describe(self, id: int, first: int, state: State | None = None) -> list[list[Any]]:
        self._load_log(id)
        return super().describe(id, first, state)

    def insert_rows(self, rows: Sequence[NewRow]) -> None:
        layout = self._layouts[rows[0][0]]
        with self._resizing([layout.id]):
            self._journal.write(layout.append(Added(*row[1:]) for row in rows))
        super().insert_rows(rows)

    def update_rows(self, rows: Sequence[MovedRow]) -> None:
        """Each move stands by itself, so they need not all go in one transaction."""
        moves: defaultdict[int, list[Moved]] = defaultdict(list)
        for row in rows:
            moves[row[0]].append(Moved(*row[1:], self._jobs[row[0]].running_on.get(row[1], 0)))
        with self._resizing(list(moves)):
            self._journal.write(
                step for id, events in moves.items() for step in self._layouts[id].append(events)
            )
        super().update_rows(rows)

    def sweep_rows(self, id: int, old: State, new: State) -> None:
        self._sweeps.append(Swept(old, new))
        super().sweep_rows(id, old, new)

    def save_changed(self, job: Job) -> None:
        sweeps, self._sweeps = self._sweeps, []
        with self._resizing([job.id]):
            self._journal.write(self._layouts[job.id].change(job, sweeps))
        super().save_changed(job)

    @contextmanager
    def _resizing(self, ids: Sequence[int]) -> Iterator[None]:
        layouts = [self._layouts[id] for id in ids]
        self._stored_bytes -= sum(each.size + each.result_size for each in layouts)
        yield
        self._stored_bytes += sum(each.size + each.result_size for each in layouts)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with super().transaction():
                yield
        except Unavailable as error:
            raise LeadershipLost(f"cannot keep the index of the jobs: {error}") from None

    # From the journal into the index

    def _index_some(self, digits: str) -> None:
        """The jobs whose ids start with these digits."""
        records = list(read_records(self._journal.read, digits))
        logs: defaultdict[int, list[Entry]] | None = None
        if _have_small_logs(records):
            logs = defaultdict(list)
            for entry in self._journal.read(LOGS + digits):
                logs[int(entry.key.split("/")[-2])].append(entry)
        with self.transaction():
            for layout, job in records:
                self._layouts[layout.id] = layout
                self._stored_bytes += layout.size + layout.result_size
                self._index(layout.id, job, None if logs is None else logs[layout.id])

    def _load_log(self, id: int) -> None:
        if self._layouts[id].length is None:
            with self.transaction():
                self._replay(id, None)

    # The rest are called within a transaction.

    def _index(self, id: int, job: Job | None, entries: list[Entry] | None) -> None:
        self._db.execute("INSERT INTO jobs (id, state, record) VALUES (?, 'draft', '')", [id])
        if job is None:
            return
        if job.ended_at is None:  # Its partitions have moved since its record was written.
            job.running_on = self._replay(id, entries)
            query = "SELECT state, count(*) FROM partitions WHERE job = ? GROUP BY state"
            counts = dict(self._db.execute(query, [id]).fetchall())
            job.counts = {state: counts.get(state, 0) for state in State}
            self._enqueue(job)
        self._save(job)

    def _replay(self, id: int, entries: list[Entry] | None) -> dict[int, int]:
        """Index the job's log, which is read unless given. Returns running partitions' leases."""
        layout = self._layouts[id]
        running_on: dict[int, int] = {}
        with self._resizing([id]):
            for entry in entries or self._each_entry(layout):
                self._apply(id, layout.take_in(entry), running_on)
        return running_on

    def _each_entry(self, layout: JobLayout) -> Iterator[Entry]:
        has_more = True
        while has_more:
            entries = self._journal.read(layout.unread)
            yield from entries
            has_more = len(entries) == KEYS_A_READ

    def _apply(self, id: int, events: list[Event], running_on: dict[int, int]) -> None:
        for _, alike in groupby(events, type):
            added: list[NewRow] = []
            moved: dict[int, MovedRow] = {}  # Only the last counts.
            for each in alike:
                match each:
                    case Added(number, key, parameters):
                        added.append((id, number, key, parameters))
                    case Moved(number, state, attempts, result, error, lease):
                        moved[number] = id, number, state, attempts, result, error
                        running_on.pop(number, None)
                        if lease:
                            running_on[number] = lease
                    case Swept(old, new):
                        super().sweep_rows(id, old, new)
            super().insert_rows(added)
            super().update_rows(list(moved.values()))
