"""Schedule the partitions of one job that has not ended.

Only the scheduler's thread calls. A partition is read from the store into a queue, and offered to a
site (a server's job runner). It begins when a thread there has claimed it. Until then it counts as
waiting, so a stop, a cancel or a lost device can withdraw it.

A partition that is behind another job's at its device is left in the store, until its turn comes.
"""

import time
from array import array
from collections import Counter, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from bucketwheel.server.errors import summary
from bucketwheel.server.jobs.device_queues import DeviceQueues
from bucketwheel.server.jobs.messages import COMBINE, Obstacle, Traits
from bucketwheel.server.jobs.model import (
    OPEN,
    Job,
    JobState,
    Key,
    Outcome,
    Partition,
    State,
    Unavailable,
)
from bucketwheel.server.jobs.placement import ANYWHERE, Place, Placement, Places, Site, dispatched
from bucketwheel.server.jobs.store import PAGE, Store
from bucketwheel.server.logs import log

# The default concurrency for a template with partitions=. These may compute, and so compete with
# the handlers, whereas a device's partition mostly waits.
OWN_PARTITIONS_AT_ONCE = 64
RETRY_PAUSE_SECONDS = 0.25
HANDOVER_PAUSE_SECONDS = 0.05  # For a device that is between two nodes.
BURST_SECONDS = 0.05  # Under --rate, starts that were missed for this long are made up for.


@dataclass(eq=False, slots=True)
class Attempt:
    """A partition from its offer to its end."""

    run: "ActiveJob"
    partition: Partition
    site: int
    thread: int | None = None  # Where it must run, and once begun where it does.
    home: int | None = None  # Its key's digest, if the key is to stay where this runs.
    token: int = 0  # 0 for an attempt of an earlier scheduler, until adopt() takes it over.
    has_news: bool = False  # Its device has arrived somewhere since the offer.

    @property
    def has_begun(self) -> bool:
        return self.partition.state is State.RUNNING


class ActiveJob:
    def __init__(self, job: Job, store: Store, placement: Placement, queues: DeviceQueues) -> None:
        self.job = job
        self.attempts: dict[int, Attempt] = {}  # By number. Begun or not.
        self.traits: Traits | None = None  # Known once a site can run it.
        self.refusals: dict[int, str] = {}  # By site.
        self.combined: Outcome | None = None
        self.was_down_too_long = False
        self._store = store
        self._placement = placement
        self._queues = queues
        self._sites: dict[int, Site] = {}  # Those that are open, and have not refused it.
        self._places = Places([])
        self._backlog = Backlog(job.total)
        self._allowance, self._allowance_at = 1.0, time.monotonic()
        for partition in store.running(job.id) if job.counts[State.RUNNING] else ():
            site = job.running_on.get(partition.number, -1)
            self.attempts[partition.number] = Attempt(self, partition, site)
            self._hold(partition)
        self.replan()

    @property
    def obstacle(self) -> str | None:
        """Why it can never go on, if every site that is open has refused it."""
        sites = self._placement.sites
        if self._sites or any(each.site in sites for each in self.attempts.values()):
            return None
        refusals = (why for id, why in self.refusals.items() if id in sites and sites[id].is_open)
        return next(refusals, None)

    @property
    def is_idle(self) -> bool:
        """Whether nothing can become due by the mere passing of time."""
        return self.job.state is JobState.STOPPED and not self._has_all_results()

    @property
    def is_dormant(self) -> bool:
        """Whether only a device, its turn at one, --expires or a request can give it work."""
        if self.attempts or self.traits is None or self._has_all_results():
            return False
        if self.job.state is not JobState.RUNNING:
            return self.job.state is JobState.STOPPED
        if not self._backlog.is_drained or (self._backlog.parked and self._is_late()):
            return False
        return self._most(1) > 0  # Or it would forget what --rate still owes.

    def replan(self) -> None:
        """The sites have changed, so what waits is given a place afresh."""
        self._sites = {
            id: site
            for id, site in self._placement.sites.items()
            if site.is_open and id not in self.refusals
        }
        self._places = Places(list(self._sites.values()))
        self._backlog.start_over(self.attempts.keys() - {COMBINE})

    def note_fit(self, site: int, answer: Traits | str) -> None:
        """Record whether a site can run the job. If sites differ in its traits, use the safer."""
        if isinstance(answer, str):
            self.refusals[site] = answer
            self.replan()
        else:
            known = self.traits or answer
            idempotent = known.idempotent and answer.idempotent
            self.traits = Traits(idempotent, known.combines or answer.combines)

    def scan_again(self) -> None:
        self._backlog.scanned = 0

    def skip_scan(self) -> None:
        """It was dormant, so it will be told of each partition that may start."""
        self._backlog.scanned = self.job.total

    def sweep(self, sweep: Mapping[State, State], **fields: object) -> None:
        """End all its waiting partitions, and let those behind them go."""
        if self.job.counts[State.WAITING]:
            self._queues.look_behind(self.job)
        self._store.change(self.job, sweep, **fields)

    def offer(self) -> tuple[list[Attempt], bool]:
        """What may start now, and whether to ask again at once. The store must be flushed."""
        if self.job.state is not JobState.RUNNING or not self._can_place():
            return [], False
        used = Counter(each.site for each in self.attempts.values())
        room = {id: max(at.threads - used[id], 0) for id, at in self._sites.items() if at.is_ready}
        if (most := self._most(sum(room.values()))) <= 0:
            return [], False
        for number, key in self._backlog.each_due(time.monotonic()):
            self._route(number, key)
        busy = {(each.site, each.thread) for each in self.attempts.values()}
        taken = self._backlog.take(most, busy, room)
        is_short = len(taken) < most and self._scan()
        if not taken:
            return [], is_short
        try:
            partitions = self._store.load(self.job.id, taken)
            ahead = self._queues.ahead_of(self.job, [each.key for each in partitions])
        except Unavailable:
            for number, place in taken.items():
                self._backlog.enqueue(number, place)
            raise
        attempts = []
        for each in partitions:
            if each.key in ahead:
                self._wait_for_turn(each.number, each.key)
            elif attempt := self._attempt(each, taken[each.number], room):
                attempts.append(attempt)
        return attempts, is_short or len(attempts) < len(partitions)

    def offer_to_combine(self) -> Attempt | None:
        if not self._has_all_results() or COMBINE in self.attempts or self.traits is None:
            return None
        ready = [site for site in self._sites.values() if site.is_ready]
        if not (ready and self._all_have_greeted()):  # One of them may be combining already.
            return None
        return self._add(Partition(COMBINE), _least_loaded(ready))

    def adopt(self, site: int, number: int) -> Attempt | None:
        """The attempt that a site holds from an earlier scheduler, if that still counts."""
        if number == COMBINE and self._has_all_results() and number not in self.attempts:
            return self._add(Partition(COMBINE, state=State.RUNNING), self._placement.sites[site])
        attempt = self.attempts.get(number)
        if attempt is None or attempt.site != site or attempt.token:
            return None
        self._placement.sites[site].load += 1
        return attempt

    def begin(self, attempt: Attempt, thread: int) -> bool:
        """A thread has claimed it. If True, it may run once the store has been flushed."""
        partition = attempt.partition
        if partition.number == COMBINE:
            partition.state = State.RUNNING
            return self.job.state in OPEN
        if self.job.state is not JobState.RUNNING:
            return False
        if attempt.home is not None:
            place = self._placement.sites[attempt.site].place(thread)
            if self._home(attempt.home) not in (None, place):
                # Another partition has bound this key to a different thread meanwhile.
                return False
            self._placement.homes.settle(attempt.home, place)
        attempt.thread = thread
        self._allowance -= 1
        partition.attempts += 1
        self._store.move(self.job, partition, State.RUNNING, attempt.site)
        return True

    def withdraw(self, attempt: Attempt, obstacle: Obstacle | None = None) -> None:
        """Take back an attempt whose function was never called."""
        partition = attempt.partition
        number, key = partition.number, partition.key
        has_left = attempt.has_news or self._has_moved(attempt)
        is_offline = obstacle is Obstacle.OFFLINE and not has_left
        self._remove(partition, is_offline=is_offline)
        if number == COMBINE:
            return
        if attempt.has_begun:
            partition.attempts -= 1
            if self.job.state not in OPEN:
                self._finish(partition, State.CANCELLED)
                return
            self._store.move(self.job, partition, State.WAITING)
        if obstacle is Obstacle.NOT_HELD:
            self._backlog.pause(number, key, time.monotonic() + HANDOVER_PAUSE_SECONDS)
        elif is_offline:
            self._backlog.park(number)
        else:
            self._route(number, key)

    def end(self, attempt: Attempt, outcome: Outcome) -> None:
        partition = attempt.partition
        self._remove(partition)
        if partition.number == COMBINE:
            self.combined = outcome
            return
        partition.result, partition.error = outcome.result, outcome.error
        has_retries = partition.attempts <= self.job.options.retries and self.job.state in OPEN
        if outcome.is_unsent:
            self._end_unsent(partition)
        elif outcome.may_retry and has_retries:
            self._retry(partition)
        else:
            self._finish(partition, State.SUCCEEDED if outcome.succeeded else State.FAILED)

    def recover_orphans(self, *, may_repeat: bool) -> None:
        """Requeue or interrupt the partitions of sites that are gone. Their effects are unknown."""
        for attempt in [x for x in self.attempts.values() if x.site not in self._placement.sites]:
            partition = attempt.partition
            if partition.number == COMBINE or (may_repeat and self.job.state in OPEN):
                self.withdraw(attempt)
            else:
                self._remove(partition)
                self._finish(partition, State.INTERRUPTED)

    def expire(self) -> bool:
        """Past --expires, expire one page of partitions that await a device.

        True if any expired.
        """
        if not self._is_late():
            return False
        numbers = list(islice(self._backlog.each_parked(), PAGE))
        for partition in self._store.load(self.job.id, numbers) if numbers else ():
            partition.error = "the device was offline"
            self._finish(partition, State.EXPIRED)
        return bool(numbers)

    def note_arrival(self, key: Key) -> None:
        for attempt in self.attempts.values():
            attempt.has_news |= attempt.partition.key == key

    def take_turn(self, number: int, key: Key) -> None:
        """The partition is first in its device's queue, and the device may be online."""
        if self._backlog.awaits_turn(number, self._is_late()):
            self._route(number, key)

    def miss_turn(self, number: int) -> None:
        """Its device came only after --expires."""
        self._backlog.park(number)

    def _wait_for_turn(self, number: int, key: Key) -> None:
        if self._is_late() and self._queues.is_offline(key):
            self._backlog.park(number)
            return
        self._backlog.release(number)
        if self._is_late():
            self._queues.note_overdue(key)

    def _hold(self, partition: Partition) -> None:
        if self.job.is_per_device and partition.number != COMBINE:
            self._queues.hold(partition.key, self.job)

    def _remove(self, partition: Partition, *, is_offline: bool = False) -> None:
        """Its attempt is over, so the device is free for the next."""
        del self.attempts[partition.number]
        if self.job.is_per_device and partition.number != COMBINE:
            self._queues.release(partition.key, self.job)
            if is_offline:
                self._queues.note_offline(partition.key, is_claimed=True)
            else:
                self._queues.look_at([partition.key])

    def _end_unsent(self, partition: Partition) -> None:
        """The try does not count. If the device is still offline, the next offer will park it."""
        partition.attempts -= 1
        if self.job.state not in OPEN:
            self._finish(partition, State.CANCELLED)
        elif self._is_late():
            self._finish(partition, State.EXPIRED)
        else:
            self._retry(partition)

    def _retry(self, partition: Partition) -> None:
        self._store.move(self.job, partition, State.WAITING)
        self._backlog.pause(partition.number, partition.key, time.monotonic() + RETRY_PAUSE_SECONDS)

    def _has_all_results(self) -> bool:
        return self.job.counts[State.SUCCEEDED] == len(self._backlog.marks)

    def _is_late(self) -> bool:
        return self.job.state is JobState.RUNNING and time.time() >= self.job.expires_at

    def _can_place(self) -> bool:
        """Keyed partitions wait for every site's Hello, which lists the keys that it has run."""
        return self.traits is not None and (self.job.is_per_device or self._all_have_greeted())

    def _all_have_greeted(self) -> bool:
        return all(site.has_greeted for site in self._sites.values())

    def _most(self, free_threads: int) -> int:
        options = self.job.options
        limit = options.concurrency or (None if self.job.is_per_device else OWN_PARTITIONS_AT_ONCE)
        most = free_threads if limit is None else min(free_threads, limit - len(self.attempts))
        if options.rate is None:
            return most
        now = time.monotonic()
        earned = (now - self._allowance_at) * options.rate
        self._allowance = min(self._allowance + earned, 1 + options.rate * BURST_SECONDS)
        self._allowance_at = now
        not_begun = len(self.attempts) - self.job.counts[State.RUNNING]
        return min(most, int(self._allowance) - not_begun)

    def _scan(self) -> bool:
        """Queue the next page of stored partitions. False if there is none."""
        backlog = self._backlog
        if backlog.scanned >= len(backlog.marks):
            return False
        page = self._store.keys_from(self.job.id, backlog.scanned)
        page = [(number, key) for number, key in page if backlog.marks[number] == STORED]
        keys = [key for _, key in page] if self.job.is_per_device else []
        located = [key for key in keys if self._placement.locate(str(key)) in self._sites]
        ahead = self._queues.ahead_of(self.job, located)
        for number, key in page:
            if key in ahead:
                self._wait_for_turn(number, key)
            else:
                self._route(number, key)
        backlog.scanned += PAGE
        return True

    def _route(self, number: int, key: Key) -> None:
        place, site = ANYWHERE, None
        if self.job.is_per_device:
            id = self._placement.locate(str(key))
            if id is None or (site := self._sites.get(id)) is None:
                is_draining = id in self._placement.sites and self._placement.sites[id].is_closing
                self._backlog.park(number, is_detained=is_draining)
                if id is None:
                    self._queues.note_offline(key, is_claimed=False)
                elif id in self.refusals and self.job.lives:
                    # The id named a connection to an earlier server, and is now another device's.
                    self._store.leave_queue(self.job.id, number)
                    self._queues.look_at([key])
                return
            place = site.place(None)
        try:
            # With no site there is nothing to choose from. The next replan() routes it again.
            if (dispatch := self._placement.dispatch) and self._sites:
                places = Places([site]) if site else self._places
                place = dispatched(dispatch, self.job.name, key, places) or place
        except BaseException as error:
            if self.job.state in OPEN:
                failure = f"the dispatch hook failed: {summary(error)}"
                self._finish(Partition(number, key, error=failure), State.FAILED)
            else:
                self._backlog.release(number)  # It is cancelled already.
        else:
            self._backlog.enqueue(number, place)

    def _attempt(self, partition: Partition, place: Place, room: dict[int, int]) -> Attempt | None:
        """Returns None, and requeues the partition, if its device or key is now elsewhere."""
        named_key = self.job.name, partition.key
        digest = None if self.job.is_per_device else self._placement.digest(named_key)
        if place.site is not None:
            if digest is None and self._placement.locate(str(partition.key)) != place.site:
                self._route(partition.number, partition.key)
                return None
            is_at_home = digest is not None and self._home(digest) == place
            home = digest if is_at_home else None
            return self._add(partition, self._sites[place.site], place.thread, home)
        assert digest is not None
        if settled := self._home(digest):
            self._backlog.enqueue(partition.number, settled)
            return None
        site = _least_loaded([self._sites[id] for id, free in room.items() if free])
        room[site.id] -= 1
        return self._add(partition, site, home=digest)

    def _add(
        self, partition: Partition, site: Site, thread: int | None = None, home: int | None = None
    ) -> Attempt:
        site.load += 1
        attempt = self.attempts[partition.number] = Attempt(self, partition, site.id, thread, home)
        self._hold(partition)
        return attempt

    def _finish(self, partition: Partition, state: State) -> None:
        self._store.move(self.job, partition, state)
        self._backlog.release(partition.number)
        if self.job.is_per_device:
            self._queues.look_at([partition.key])

    def _home(self, digest: int) -> Place | None:
        home = self._placement.homes.get(digest)
        return home if home and home.site in self._sites else None

    def _has_moved(self, attempt: Attempt) -> bool:
        return self._placement.locate(str(attempt.partition.key)) != attempt.site


def _least_loaded(sites: list[Site]) -> Site:
    """Of equals, the one that has waited longest for an offer."""
    if len(sites) == 1:
        return sites[0]
    return min(sites, key=lambda site: (site.load / site.threads, site.last_token))


EXPIRE = {State.WAITING: State.EXPIRED}


def settle(run: ActiveJob, store: Store, *, is_reported: bool) -> bool:
    """Recover orphans, apply --abort-after, and end the job if it is done. True if it has ended."""
    job = run.job
    ended = {"ended_at": time.time(), "is_unreported": is_reported}
    if obstacle := run.obstacle:
        log.error("job %d (%s) cannot go on: %s", job.id, job.name, obstacle)
        run.recover_orphans(may_repeat=False)
        state = JobState.FAILED if job.state in OPEN else job.state
        run.sweep(EXPIRE, state=state, error=obstacle, **ended)
        return True
    if run.traits is not None:
        run.recover_orphans(may_repeat=run.traits.idempotent)
        if run.was_down_too_long and job.counts[State.WAITING]:
            run.sweep(EXPIRE, error="The server was down past --expires.")
            run.replan()
        run.was_down_too_long = False
    has_failed_enough = job.abort_at is not None and job.counts[State.FAILED] >= job.abort_at
    if job.state in OPEN and job.counts[State.WAITING] and has_failed_enough:
        error = f"--abort-after: {job.counts[State.FAILED]:,} failed"
        run.sweep({State.WAITING: State.CANCELLED}, state=JobState.ABORTED, error=error)
    if (ending := _ending(run)) is None:
        return False
    store.change(job, {}, **ended, **ending)
    log.info("job %d (%s): %s", job.id, job.name, job.state)
    return True


def _ending(run: ActiveJob) -> dict[str, object] | None:
    job = run.job
    if job.counts[State.WAITING] or job.counts[State.RUNNING]:
        return None
    if job.state not in OPEN:
        return {}
    if job.counts[State.SUCCEEDED] < job.total:
        return {"state": JobState.FAILED}
    if outcome := run.combined:
        state = JobState.SUCCEEDED if outcome.succeeded else JobState.FAILED
        return {"state": state, "result": outcome.result or "null", "error": outcome.error}
    return {"state": JobState.SUCCEEDED} if run.traits and not run.traits.combines else None


# A PARKED partition waits for its device, and may expire. A DETAINED one's device is on a draining
# node, so it waits for the device to move, and does not expire.
STORED, QUEUED, PARKED, DETAINED = range(4)


class NumberQueue:
    """First in, first out."""

    def __init__(self) -> None:
        self._back, self._front = array("I"), array("I")  # The front one is reversed.

    def __bool__(self) -> bool:
        return bool(self._front or self._back)

    def add(self, number: int) -> None:
        self._back.append(number)

    def take(self) -> int:
        if not self._front:
            self._back.reverse()
            self._front, self._back = self._back, self._front
        return self._front.pop()


class Backlog:
    """The queues of a job's waiting partitions, and what each waits for.

    It holds only numbers: a byte for each partition, and four more for one that is queued.
    """

    def __init__(self, total: int) -> None:
        self.marks = bytearray(total)
        self.scanned = 0  # The store has been read up to this number.
        self.parked = 0  # Or detained.
        self._queues: dict[Place, NumberQueue] = {}  # The one served longest ago comes first.
        self._pausing: deque[tuple[float, int, Key]] = deque()

    @property
    def is_drained(self) -> bool:
        """Whether all that waits is parked, or is behind another job."""
        is_busy = self.scanned < len(self.marks) or self._queues or self._pausing
        return not (is_busy or DETAINED in self.marks)

    def start_over(self, offered: Iterable[int]) -> None:
        """Put back all but those offered or pausing, to be scanned and given a place again."""
        self.marks = bytearray(len(self.marks))
        self.scanned = self.parked = 0
        self._queues.clear()
        for number in *offered, *(number for _, number, _ in self._pausing):
            self.marks[number] = QUEUED

    def enqueue(self, number: int, place: Place) -> None:
        self._mark(number, QUEUED)
        if place not in self._queues:
            self._queues[place] = NumberQueue()
        self._queues[place].add(number)

    def pause(self, number: int, key: Key, until: float) -> None:
        self._pausing.append((until, number, key))

    def each_due(self, now: float) -> Iterator[tuple[int, Key]]:
        while self._pausing and self._pausing[0][0] <= now:
            yield self._pausing.popleft()[1:]

    def park(self, number: int, *, is_detained: bool = False) -> None:
        self._mark(number, DETAINED if is_detained else PARKED)

    def release(self, number: int) -> None:
        self._mark(number, STORED)

    def awaits_turn(self, number: int, is_late: bool) -> bool:
        """For one that is waiting. False if it is queued, expiring, or yet to be scanned."""
        if self.marks[number] == STORED:
            return number < self.scanned
        return self.marks[number] >= (DETAINED if is_late else PARKED)

    def each_parked(self) -> Iterator[int]:
        number = -1
        while self.parked and (number := self.marks.find(PARKED, number + 1)) >= 0:
            yield number

    def take(self, most: int, busy: Container[object], room: dict[int, int]) -> dict[int, Place]:
        """The next for each thread that is not busy, and any number that may run on any.

        Those bound for a site use up its `room`.
        """
        taken: dict[int, Place] = {}
        for place in list(self._queues):
            if (wanted := most - len(taken)) <= 0:
                break
            if place.site is not None:
                wanted = min(wanted, room.get(place.site, 0))
            if place.thread is not None:
                wanted = min(wanted, int(place not in busy))
            if wanted <= 0:
                continue
            line, before = self._queues.pop(place), len(taken)
            while line and len(taken) < before + wanted:
                taken[line.take()] = place
            if place.site is not None:
                room[place.site] -= len(taken) - before
            if line:
                self._queues[place] = line
        return taken

    def _mark(self, number: int, mark: int) -> None:
        self.parked += (mark >= PARKED) - (self.marks[number] >= PARKED)
        self.marks[number] = mark
