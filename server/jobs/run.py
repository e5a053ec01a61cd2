"""A job that has not ended: every step that one of its partitions takes.

Only the scheduler's thread calls. A partition is scanned from the store into a line, offered to the
pool, begun when a thread has taken the offer, and ended. Until it begins it is still waiting, so a
stop, a cancel or a lost device can turn it back.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import islice

from bucketwheel.server.devices.device import Device
from bucketwheel.server.jobs.backlog import PARKED, STORED, Backlog
from bucketwheel.server.jobs.errors import Unavailable
from bucketwheel.server.jobs.places import Place, Places
from bucketwheel.server.jobs.records import OPEN, Job, JobState, Partition, State
from bucketwheel.server.jobs.running import Outcome, summary
from bucketwheel.server.jobs.store import PAGE, Store
from bucketwheel.server.jobs.templates import Key, Template

# A device's partition mostly waits. These may compute, and each then competes with the handlers.
OWN_PARTITIONS_AT_ONCE = 64
RETRY_PAUSE_SECONDS = 0.25
BURST_SECONDS = 0.05  # Under --rate, starts that were missed for this long are made up for.

FindDevice = Callable[[str], Device | None]


@dataclass(eq=False, slots=True)
class Offer:
    partition: Partition
    place: Place  # Where it must run.
    taken_at: Place = None  # Where it does.
    device: Device | None = None


class Run:
    def __init__(
        self, job: Job, template: Template, store: Store, places: Places, find: FindDevice
    ) -> None:
        self.job = job
        self.template = template
        self.shared = template.arguments(job.parameters)
        self.is_combining = False
        self.combined: Outcome | None = None
        self._store = store
        self._places = places
        self._find = find
        self._backlog = Backlog(job.total)
        self._offers: set[Offer] = set()  # Begun or not.
        self._allowance, self._allowance_at = 1.0, time.monotonic()

    def scan_again(self) -> None:
        self._backlog.scanned = 0

    def offer(self, threads: int) -> tuple[list[Offer], bool]:
        """What may start now, and whether to ask again at once. The store must be flushed."""
        if self.job.state is not JobState.RUNNING or (room := self._room(threads)) <= 0:
            return [], False
        busy = {each.place if each.taken_at is None else each.taken_at for each in self._offers}
        taken = self._backlog.take(room, busy, time.monotonic())
        is_short = len(taken) < room and self._scan()
        if not taken:
            return [], is_short
        try:
            partitions = self._store.load(self.job.id, taken)
        except Unavailable:
            for number, place in taken.items():
                self._backlog.line_up(number, place)
            raise
        offers = []
        for partition in partitions:
            place = taken[partition.number]
            if place is None and (home := self._home(partition.key)) is not None:
                self._backlog.line_up(partition.number, home)
                is_short = True
            else:
                offers.append(Offer(partition, place))
        self._offers.update(offers)
        return offers, is_short

    def begin(self, offer: Offer, place: int) -> bool:
        """A thread has taken the offer. If True, it may run once the store has been flushed."""
        partition = offer.partition
        is_astray = offer.place is None and self._home(partition.key) not in (None, place)
        if self.job.state is not JobState.RUNNING or is_astray:
            self.withdraw(offer)
            return False
        if self.job.is_per_device:
            offer.device = self._online(partition.key)
            if offer.device is None:
                self._offers.remove(offer)
                self._backlog.park(partition.number)
                return False
        elif offer.place is None:
            self._places.settle(self.job.name, partition.key, place)
        offer.taken_at = place
        self._allowance -= 1
        partition.attempts += 1
        self._store.move(self.job, partition, State.RUNNING)
        return True

    def withdraw(self, offer: Offer) -> None:
        """Its function was not called."""
        self._offers.remove(offer)
        self._backlog.line_up(offer.partition.number, offer.place)
        if offer.partition.state is State.RUNNING:
            offer.partition.attempts -= 1
            self._store.move(self.job, offer.partition, State.WAITING)

    def end(self, offer: Offer, outcome: Outcome) -> None:
        self._offers.remove(offer)
        partition = offer.partition
        partition.result, partition.error = outcome.result, outcome.error
        has_retries = partition.attempts <= self.job.options.retries and self.job.state in OPEN
        if outcome.may_retry and has_retries:
            self._store.move(self.job, partition, State.WAITING)
            until = time.monotonic() + RETRY_PAUSE_SECONDS
            self._backlog.pause(partition.number, offer.place, until)
        else:
            self._finish(partition, State.SUCCEEDED if outcome.succeeded else State.FAILED)

    def expire(self) -> bool:
        """Give up on a page of those that wait for a device, if it is time. True if any did."""
        if not self._is_late():
            return False
        numbers = list(islice(self._backlog.each_parked(), PAGE))
        for number in numbers:
            self._finish(Partition(number, error="the device was offline"), State.EXPIRED)
        return bool(numbers)

    def devices_arrived(self, ids: Collection[str]) -> None:
        if self._backlog.parked and not self._is_late():
            for number, key in self._store.keys_among(self.job.id, ids):
                if self._backlog.marks[number] == PARKED:
                    self._route(number, key)

    def _is_late(self) -> bool:
        return self.job.state is JobState.RUNNING and time.time() >= self.job.expires_at

    def _room(self, threads: int) -> int:
        options = self.job.options
        usual = threads if self.job.is_per_device else OWN_PARTITIONS_AT_ONCE
        room = min(options.concurrency or usual, threads) - len(self._offers)
        if options.rate is None:
            return room
        now = time.monotonic()
        earned = (now - self._allowance_at) * options.rate
        self._allowance = min(self._allowance + earned, 1 + options.rate * BURST_SECONDS)
        self._allowance_at = now
        not_begun = len(self._offers) - self.job.counts[State.RUNNING]
        return min(room, int(self._allowance) - not_begun)

    def _scan(self) -> bool:
        """Take in the next page. False if there is none."""
        backlog = self._backlog
        if backlog.scanned >= len(backlog.marks):
            return False
        for number, key in self._store.keys_from(self.job.id, backlog.scanned):
            if backlog.marks[number] == STORED:
                self._route(number, key)
        backlog.scanned += PAGE
        return True

    def _route(self, number: int, key: Key) -> None:
        if self.job.is_per_device and self._online(key) is None:
            self._backlog.park(number)
            return
        try:
            self._backlog.line_up(number, self._places.dispatched(self.job.name, key))
        except BaseException as error:
            if self.job.state not in OPEN:
                self._backlog.release(number)  # It is cancelled already.
                return
            failure = f"the dispatch hook failed: {summary(error)}"
            self._finish(Partition(number, error=failure), State.FAILED)

    def _finish(self, partition: Partition, state: State) -> None:
        self._store.move(self.job, partition, state)
        self._backlog.release(partition.number)

    def _home(self, key: Key) -> Place:
        """A device's cache is its state, which every thread can reach."""
        return None if self.job.is_per_device else self._places.home(self.job.name, key)

    def _online(self, key: Key) -> Device | None:
        device = self._find(str(key))
        return device if device is not None and device.online else None
