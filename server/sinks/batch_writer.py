"""Give records to a function in batches, retry it, and find the records that it can never take.

Sinks and forwarding both use this. It works on units: a unit is the records of one frame, which
stand or fall together. Each device's units are written in order. What the function raises decides:

    Retry           wait as long as it says, and try the same batch again
    BadRecord       halve the batch until one unit is left, and set that aside
    anything else   back off and try again, for as long as it takes

With `infers`, any other error halves the batch too. A unit that fails alone is then a suspect: its
device's later units wait, and other devices' units are tried one at a time, to tell a bad record
from an outage. It is bad once it has failed three times with a success between each two.

Once a device has had a bad unit, its next ones get calls of their own, in turn with the other
devices' batches. So one that sends nothing else does not have every batch halved.

One thread calls run(). Any thread may call the other methods.
"""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from bucketwheel.fastcore.errors import BadRecord, Retry
from bucketwheel.server.errors import summary
from bucketwheel.server.logs import log

FAILURES_OF_A_BAD_UNIT = 3
FIRST_PAUSE_SECONDS = 0.02  # It doubles while nothing succeeds,
LONGEST_PAUSE_SECONDS = 1.0  # up to this.
MAX_UNITS_BEHIND_SUSPECTS = 100_000  # Past this, no more are taken in search of another device's.
RECENT_CALLS = 20  # The batch size that is shown follows roughly this many.


class Unit(Protocol):
    @property
    def device(self) -> Hashable: ...


U = TypeVar("U", bound=Unit)


class UnitSource(Protocol[U]):
    def take(self, most: int, timeout: float | None) -> list[U]:
        """The next units, with up to `most` records. Waits for one until the time-out."""

    def interrupt(self) -> None:
        """Make take() return, now or at its next call."""

    def records(self, units: list[U], /) -> list[Any]:
        """In a new list, without those that are no longer wanted."""

    def settle(self, units: list[U], error: BaseException | None = None, /) -> object:
        """They are written or, with an error, set aside."""


@dataclass(eq=False)
class _Suspect(Generic[U]):
    unit: U
    error: BaseException
    successes_at_last_try: int
    failures: int = 1


@dataclass(eq=False)
class _Isolated(Generic[U]):
    """The units of a device that has had a bad one."""

    units: list[U] = field(default_factory=list)
    most: int = 1  # In a call. It doubles with each success.


class BatchWriter(Generic[U]):
    def __init__(
        self,
        name: str,
        source: UnitSource[U],
        write: Callable[[list[Any]], object],
        *,
        batch: int,
        infers: bool,
        may_reorder_devices: bool = False,
    ) -> None:
        """`name` begins each line of the log, as in "the sink store".

        Without `infers` or `may_reorder_devices`, all units are settled in the order of take().
        """
        self.calls = self.records = self.failures = self.set_aside = 0
        self.recent_batch = 0.0
        self.error: str | None = None  # Of the last call, if that failed.
        self._name = name
        self._source = source
        self._write = write
        self._batch = batch
        self._infers = infers
        self._may_reorder_devices = may_reorder_devices
        self._pending: list[U] = []  # Taken, and not yet written.
        self._failing = 0  # How many of the first of those are known to fail together.
        self._suspects: dict[Hashable, _Suspect[U]] = {}  # By device, least lately tried first.
        self._behind: list[U] = []  # Their devices' later units, oldest first.
        self._isolated: dict[Hashable, _Isolated[U]] = {}  # Likewise. None while any is suspect.
        self._most = batch  # Units in a call: 1 after a bad one, and doubled by each success.
        self._written_of: dict[
            int, int
        ] = {}  # Records of a unit that takes several calls, by id().
        self._pause = 0.0
        self._is_stopping = self._must_skip = False
        self._woken = threading.Event()

    @property
    def suspects(self) -> list[U]:
        return [suspect.unit for suspect in self._suspects.copy().values()]

    def run(self) -> None:
        """Return after stop(), once the call that is under way has."""
        while not self._is_stopping:
            if self._must_skip:
                self._must_skip = False
                self._drop_suspects(list(self._suspects.values()), are_bad=True)
            elif self._suspects:
                self._investigate()
            else:
                self._write_next()

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()

    def skip(self) -> int:
        """Set the suspects aside. Returns how many there are."""
        if count := len(self._suspects):
            self._must_skip = True
            self._wake()
        return count

    def _write_next(self) -> None:
        if not self._pending:
            taken = self._source.take(self._batch, 0 if self._isolated else None)
            self._pending = self._of_other_devices(taken) if self._isolated else taken
        if self._pending:
            self._try_pending(max(self._failing // 2, 1) if self._failing else self._most)
        if self._isolated and not (self._failing or self._is_stopping):
            self._try_isolated()

    def _try_isolated(self) -> None:
        device = next(iter(self._isolated))
        isolated = self._isolated.pop(device)
        units = isolated.units[: isolated.most]
        error = self._attempt(units)
        if error is not None and not isinstance(error, BadRecord):
            self._pending[:0] = isolated.units
            if isinstance(error, Retry):
                self._sleep(error.after)
            return
        if error is None or len(units) == 1:
            del isolated.units[: len(units)]
            if error is not None:
                self._set_aside(units[0], error)
        isolated.most = 1 if error else min(2 * isolated.most, self._batch)
        if isolated.units:
            self._isolated[device] = isolated

    def _isolate(self, device: Hashable) -> None:
        if not self._may_reorder_devices or self._suspects:
            self._most = 1
            return
        self._isolated[device] = _Isolated()
        self._pending = self._of_other_devices(self._pending)
        if not self._isolated[device].units:
            del self._isolated[device]

    def _try_pending(self, count: int) -> None:
        units = self._pending[:count]
        if (error := self._attempt(units)) is None:
            del self._pending[: len(units)]
            self._failing = max(self._failing - len(units), 0)
            self._most = min(2 * self._most, self._batch)
        elif isinstance(error, Retry) or not (self._infers or isinstance(error, BadRecord)):
            self._sleep(error.after if isinstance(error, Retry) else self._next_pause())
        elif len(units) > 1:
            self._failing = len(units)
        else:
            del self._pending[0]
            self._failing = 0
            if isinstance(error, BadRecord):
                self._set_aside(units[0], error)
                self._isolate(units[0].device)
            else:
                self._suspect(units[0], error)

    def _suspect(self, unit: U, error: BaseException) -> None:
        self._suspects[unit.device] = _Suspect(unit, error, self.calls)
        while self._isolated:  # A suspect may wait for good, and they would wait with it.
            self._pending += self._isolated.popitem()[1].units
        self._pending = self._of_other_devices(self._pending)
        if len(self._suspects) > 1:  # Two in a row look like an outage.
            self._sleep(self._next_pause())

    def _investigate(self) -> None:
        """Try a suspect after each success, and another device's unit to get that success."""
        suspect = next(iter(self._suspects.values()))
        is_compared = suspect.successes_at_last_try < self.calls
        if not is_compared and self._wait_for_another_device():
            self._try_pending(1)
            return
        if self._is_stopping or self._must_skip:
            return

        error = self._attempt([suspect.unit])
        if error is None:  # It was an outage, so the others that were never compared go back too.
            del self._suspects[suspect.unit.device]
            others = [each for each in self._suspects.values() if each.failures == 1]
            self._drop_suspects(others, are_bad=False)
        elif isinstance(error, Retry):
            self._sleep(error.after)
        else:
            suspect.error, suspect.successes_at_last_try = error, self.calls
            suspect.failures += is_compared
            self._suspects[suspect.unit.device] = self._suspects.pop(suspect.unit.device)
            if isinstance(error, BadRecord) or suspect.failures == FAILURES_OF_A_BAD_UNIT:
                self._drop_suspects([suspect], are_bad=True)

    def _wait_for_another_device(self) -> bool:
        """For one pause at most. Returns whether a unit is pending."""
        deadline = time.monotonic() + (0 if self._pending else self._next_pause())
        while not (self._pending or self._is_stopping or self._must_skip):
            if (left := deadline - time.monotonic()) <= 0:
                break
            if len(self._behind) >= MAX_UNITS_BEHIND_SUSPECTS:
                self._sleep(left)
            else:
                self._pending = self._of_other_devices(self._source.take(self._batch, left))
        return bool(self._pending)

    def _of_other_devices(self, units: list[U]) -> list[U]:
        """Put those of a suspect or isolated device with its others, and return the rest."""
        others: list[U] = []
        for unit in units:
            if isolated := self._isolated.get(unit.device):
                isolated.units.append(unit)
            else:
                (self._behind if unit.device in self._suspects else others).append(unit)
        return others

    def _drop_suspects(self, suspects: list[_Suspect[U]], *, are_bad: bool) -> None:
        """Set them aside, or make them pending again. What waited behind them goes on."""
        for suspect in suspects:
            del self._suspects[suspect.unit.device]
            if are_bad:
                self._set_aside(suspect.unit, suspect.error)
        behind, self._behind = self._behind, []
        again = [] if are_bad else [suspect.unit for suspect in suspects]
        self._pending[:0] = again + self._of_other_devices(behind)

    def _set_aside(self, unit: U, error: BaseException) -> None:
        self.set_aside += 1
        self.error, self._pause = None, 0
        self._written_of.pop(id(unit), None)
        self._source.settle([unit], error)

    def _attempt(self, units: list[U]) -> BaseException | None:
        """Cut the list down to one batch. Write and settle those, or return what was raised."""
        while len(records := self._source.records(units)) > self._batch and len(units) > 1:
            del units[max(len(units) * self._batch // len(records), 1) :]
        count = len(records)
        try:
            if count > self._batch:  # One frame can put more than a batch.
                for start in range(self._written_of.get(id(units[0]), 0), count, self._batch):
                    self._written_of[id(units[0])] = start
                    self._write(records[start : start + self._batch])
            elif count:
                self._write(records)
        except BaseException as error:
            self._note_failure(error)
            return error
        if count:
            self._note_success(count)
        if self._written_of:
            for unit in units:
                self._written_of.pop(id(unit), None)
        self._source.settle(units)
        return None

    def _note_failure(self, error: BaseException) -> None:
        self.failures += 1
        cause = summary(error)
        if self.error != cause and not isinstance(error, BadRecord):
            # Only a user's function has a traceback worth reading.
            trace = error if self._infers and not isinstance(error, Retry) else None
            log.error("%s failed, and is tried again: %s", self._name, cause, exc_info=trace)
        self.error = cause

    def _note_success(self, records: int) -> None:
        if self._pause:
            log.info("%s works again", self._name)
        self.error, self._pause = None, 0
        self.calls += 1
        self.records += records
        self.recent_batch += (records - self.recent_batch) / min(self.calls, RECENT_CALLS)

    def _next_pause(self) -> float:
        self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)
        return self._pause

    def _sleep(self, seconds: float) -> None:
        if self._woken.wait(min(seconds, threading.TIMEOUT_MAX)):
            self._woken.clear()

    def _wake(self) -> None:
        self._woken.set()
        self._source.interrupt()
