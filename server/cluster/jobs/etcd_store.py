"""Jobs in etcd. The leader's SQLite store is only an index, which it builds from the journal.

A change counts once it is in the journal. If the two may have come apart, for whatever reason,
LeadershipLost is raised and the index is thrown away. An ended job's log is read only when needed.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from bucketwheel.server.cluster.jobs.etcd_layout import (
    KEYS_A_READ,
    Added,
    Event,
    JobLayout,
    Moved,
    Swept,
    read_records,
)
from bucketwheel.server.cluster.jobs.journal import Journal
from bucketwheel.server.jobs.errors import LeadershipLost, Unavailable
from bucketwheel.server.jobs.model import Job, State
from bucketwheel.server.jobs.store import MovedRow, NewRow, Store
from bucketwheel.server.logs import log

# A quarter of etcd's usual quota. A full etcd would stop the claims of devices too.
MAX_STORED_BYTES = 512 * 2**20


class EtcdJobStore(Store):
    def __init__(self, journal: Journal, *, may_spill: bool) -> None:
        super().__init__(None, may_spill=may_spill)
        self._journal = journal
        self._layouts: dict[int, JobLayout] = {}
        self._sweeps: list[Swept] = []  # Of the change under way.
        try:
            journal.write([[]])  # From here on, no earlier write can land.
            for layout, job in read_records(journal.read):
                self._layouts[layout.id] = layout
                self._index(layout.id, job)
        except BaseException:
            self.close()
            raise

    def add_draft(self) -> int:
        self._journal.last_job += 1
        id = self._journal.last_job
        layout = self._layouts[id] = JobLayout(id)
        self._journal.write([layout.draft()])
        self._index(id, None)
        return id

    def delete(self, id: int) -> None:
        self._journal.write([self._layouts.pop(id).delete()])
        super().delete(id)

    def make_room(self) -> None:
        while (
            sum(each.size + each.result_size for each in self._layouts.values()) > MAX_STORED_BYTES
        ):
            if not (ended := self._ids("ended_at IS NOT NULL")):
                raise Unavailable(
                    f"The jobs that have not ended take all the {MAX_STORED_BYTES:,} bytes that "
                    "jobs may have in etcd. Cancel one, and keep large results elsewhere."
                )
            log.warning("job %d is deleted early, to make room in etcd", ended[0])
            self.delete(ended[0])

    def change(self, job: Job, sweep: Mapping[State, State], /, **fields: Any) -> None:
        if sweep:
            self._replay(job.id)
        super().change(job, sweep, **fields)

    def describe(self, id: int, first: int, state: State | None = None) -> list[list[Any]]:
        self._replay(id)
        return super().describe(id, first, state)

    def insert_rows(self, rows: Sequence[NewRow]) -> None:
        layout = self._layouts[rows[0][0]]
        self._journal.write(layout.append(Added(*row[1:]) for row in rows))
        super().insert_rows(rows)

    def update_rows(self, rows: Sequence[MovedRow]) -> None:
        """Each move stands by itself, so they need not all go in one transaction."""
        moves: defaultdict[int, list[Moved]] = defaultdict(list)
        for row in rows:
            moves[row[0]].append(Moved(*row[1:], self._jobs[row[0]].running_on.get(row[1], 0)))
        self._journal.write(
            step for id, events in moves.items() for step in self._layouts[id].append(events)
        )
        super().update_rows(rows)

    def sweep_rows(self, id: int, old: State, new: State) -> None:
        self._sweeps.append(Swept(old, new))
        super().sweep_rows(id, old, new)

    def save_changed(self, job: Job) -> None:
        sweeps, self._sweeps = self._sweeps, []
        self._journal.write(self._layouts[job.id].change(job, sweeps))
        super().save_changed(job)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with super().transaction():
                yield
        except Unavailable as error:
            raise LeadershipLost(f"cannot keep the index of the jobs: {error}") from None

    # From the journal into the index

    def _index(self, id: int, job: Job | None) -> None:
        with self.transaction():
            self._db.execute("INSERT INTO jobs (id, state, record) VALUES (?, 'draft', '')", [id])
        if job is None:
            return
        if job.ended_at is None:  # Its partitions have moved since its record was written.
            job.running_on = self._replay(id)
            query = "SELECT state, count(*) FROM partitions WHERE job = ? GROUP BY state"
            counts = dict(self._db.execute(query, [id]).fetchall())
            job.counts = {state: counts.get(state, 0) for state in State}
        with self.transaction():
            self._save(job)

    def _replay(self, id: int) -> dict[int, int]:
        """Load the job's log into the index, once. Returns the leases of running partitions."""
        layout = self._layouts[id]
        running_on: dict[int, int] = {}
        has_more = layout.length is None
        while has_more:
            entries = self._journal.read(layout.unread)
            with self.transaction():
                for entry in entries:
                    self._apply(id, layout.take_in(entry), running_on)
            has_more = len(entries) == KEYS_A_READ
        return running_on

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
