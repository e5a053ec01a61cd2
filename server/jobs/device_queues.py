"""Whose turn it is at each device. Only the scheduler's thread calls.

A device's queue is an index in the store: its waiting partitions of running jobs, by the job's
position. So the order survives whatever the store does, and a queue takes no memory. The first
in a queue, its head, may start once nothing else has been offered for that device.

A job with --now has a position ahead of the rest, and waits only for others with --now.
"""

from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from bucketwheel.server.jobs.model import Job, Key
from bucketwheel.server.jobs.store import PAGE, QueueHead, Store


class DeviceQueues:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._holders: dict[Key, list[Job]] = {}  # Those with an attempt at it, begun or not.
        self._changed: dict[Key, None] = {}  # Devices whose head may be able to start now.
        self._sweeps: deque[tuple[int | None, Key | None]] = deque()  # A job or all; the last key.
        self._offline: set[Key] = set()  # By a runner's word. A node keeps its claim of those.
        self._overdue: set[Key] = set()  # Online, with a partition that is queued past --expires.
        self._lapsed: set[Key] = set()  # Those of them that have gone offline since.

    @property
    def has_changes(self) -> bool:
        return bool(self._changed or self._sweeps or self._lapsed)

    def holders(self, key: Key) -> list[Job]:
        return self._holders.get(key, [])

    def hold(self, key: Key, job: Job) -> None:
        self._holders.setdefault(key, []).append(job)

    def release(self, key: Key, job: Job) -> None:
        if others := [each for each in self._holders.pop(key) if each is not job]:
            self._holders[key] = others

    def ahead_of(self, job: Job, keys: Collection[Key]) -> dict[Key, int]:
        """For each of these devices at which the job must wait, the job that it waits behind."""
        if job.queue_position is None or not keys:
            return {}
        ahead = {key: head.job for key, head in self._store.heads(keys).items()}
        for key in keys:
            for holder in self.holders(key):
                if holder is job or holder.options.now or not job.options.now:
                    ahead[key] = holder.id
        return {key: id for key, id in ahead.items() if id != job.id}

    def look_at(self, keys: Iterable[Key]) -> None:
        self._changed.update(dict.fromkeys(keys))

    def look_behind(self, job: Job) -> None:
        """The job has left its position in every queue."""
        if job.is_per_device:
            self._sweeps.append((job.id, None))

    def look_at_all(self) -> None:
        """The sites have changed, so any device may be within reach now."""
        self._offline.clear()
        self._sweeps = deque([(None, None)])

    def note_arrival(self, key: Key) -> None:
        self._offline.discard(key)
        self._changed[key] = None

    def note_offline(self, key: Key, *, is_claimed: bool) -> None:
        if is_claimed:
            self._offline.add(key)
        if key in self._overdue:
            self._overdue.remove(key)
            self._lapsed.add(key)

    def is_offline(self, key: Key) -> bool:
        return key in self._offline

    def note_overdue(self, key: Key) -> None:
        self._overdue.add(key)

    def take_lapsed(self, now: float) -> list[int]:
        """The jobs with a partition that must expire, now that its device has gone."""
        jobs = self._store.late_jobs_at(self._lapsed, now) if self._lapsed else []
        self._lapsed.clear()
        return jobs

    def each_changed(self) -> Iterator[tuple[Key, QueueHead]]:
        """The heads of a page of the queues that have changed. The store must be flushed."""
        if self._sweeps and len(self._changed) < PAGE:
            job, after = self._sweeps[0]
            found = self._store.queued_keys(job, after)
            self.look_at(found)
            self._sweeps.popleft()
            if len(found) == PAGE:
                self._sweeps.append((job, found[-1]))
        keys = list(islice(self._changed, PAGE))
        heads = self._store.heads(keys) if keys else {}
        for key in keys:
            if key in heads:
                yield key, heads[key]
            else:
                self._offline.discard(key)
                self._overdue.discard(key)
            self._changed.pop(key, None)
