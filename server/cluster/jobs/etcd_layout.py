"""How one job is laid out in etcd. It does no I/O of its own.

    jobs/records/ID          its record, as of its last change of state
    jobs/results/ID/N        its combined result, in pieces, which count once the record names them
    jobs/logs/ID/N           what happened to its partitions, in order, compressed

A sweep is one entry in the log, however many partitions it moves, and is written with the record.
A slow job writes many small keys, so each run of those is folded into one. No prefix that is read
holds more than a few large values, since etcd could not send them in time.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec
from msgspec import Struct

from bucketwheel.server.cluster.jobs.journal import Step
from bucketwheel.server.cluster.store.base import Delete, Entry, Put
from bucketwheel.server.jobs.batches import batches
from bucketwheel.server.jobs.model import Job, State
from bucketwheel.server.jobs.store import decode_job, encode_job

RECORDS = "jobs/records/"
RESULTS = "jobs/results/"
LOGS = "jobs/logs/"
VALUE_BYTES = 512 * 1024  # Before compression.
FOLD_KEYS = 64
FOLD_BYTES = 128 * 1024
KEYS_A_READ = 10  # Those that differ in their last digit.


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


@dataclass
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
            self._loose, self._loose_bytes = [], 0
        return step


def read_records(read: Callable[[str], list[Entry]]) -> Iterator[tuple[JobLayout, Job | None]]:
    """read(prefix) gives its keys in order. A draft has no Job."""
    for entry in read(RECORDS):
        id = int(entry.key.removeprefix(RECORDS))
        record = msgspec.msgpack.decode(zlib.decompress(entry.value), type=JobRecord)
        pieces = read(_folder(RESULTS, id))[: record.pieces] if record.pieces else []
        result = b"".join(each.value for each in pieces)
        job = decode_job(record.job) if record.job else None
        if job and result:
            job.result = zlib.decompress(result).decode()
        yield JobLayout(id, record.size, len(result), length=None), job


def _folder(prefix: str, id: int) -> str:
    return f"{prefix}{id:019}/"


def _compressed(value: object) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)
