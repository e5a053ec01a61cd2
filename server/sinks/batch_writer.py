"""Give records to a function in batches, retry it, and find the records that it can never take.

Sinks and forwarding both use this. It works on units: a unit is the records of one frame, which
stand or fall together. Each device's units are written in order. What the function raises decides:

    Retry           wait as long as it says, and try the same batch again
    BadRecord       halve the batch until one unit is left, and set that aside
    anything else   back off and try again, for as long as it takes

With `infers`, any other error halves the batch too. A unit that fails alone is then a suspect: its
device's later units wait, and other devices' units are tried one at a time, to tell a bad record
from an outage. It is bad once it has failed three times with a success between each two.

One thread calls run(). Any thread may call the other methods.
"""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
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


class BatchWriter(Generic[U]):
    def __init__(
        self,
        name: str,
        source: UnitSource[U],
        write: Callable[[list[Any]], object],
        *,
        batch: int,
        infers: bool,
    ) -> None:
        """`name` begins each line of the log, as in "the sink store"."""
        self.calls = self.records = self.failures = self.set_aside = 0
        self.recent_batch = 0.0
        self.error: str | None = None  # Of the last call, if that failed.
        self._name = name
        self._source = source
        self._write = write
        self._batch = batch
        self._infers = infers
        self._pending: list[U] = []  # Taken, and not yet written.
        self._failing = 0  # How many of the first of those are known to fail together.
        self._suspects: dict[Hashable, _Suspect[U]] = {}  # By device, least lately tried first.
        self._behind: list[U] = []  # Their devices' later units, oldest first.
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
            elif self._pending:
                self._try_pending(max(self._failing // 2, 1) if self._failing else self._batch)
            else:
                self._pending = self._source.take(self._batch, None)

    def stop(self) -> None:
        self._is_stopping = True
        self._wake()

    def skip(self) -> int:
        """Set the suspects aside. Returns how many there are."""
        if count := len(self._suspects):
            self._must_skip = True
            self._wake()
        return count

    def _try_pending(self, count: int) -> None:
        units = self._pending[:count]
        if (error := self._attempt(units)) is None:
            del self._pending[:count]
            self._failing = max(self._failing - count, 0)
        elif isinstance(error, Retry) or not (self._infers or isinstance(error, BadRecord)):
            self._sleep(error.after if isinstance(error, Retry) else self._next_pause())
        elif len(units) > 1:
            self._failing = len(units)
        else:
            del self._pending[0]
            self._failing = 0
            if isinstance(error, BadRecord):
                self._set_aside(units[0], error)
            else:
                self._suspect(units[0], error)

    def _suspect(self, unit: U, error: BaseException) -> None:
        self._suspects[unit.device] = _Suspect(unit, error, self.calls)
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
        """Put those of a suspect's device behind it, and return the rest."""
        others: list[U] = []
        for unit in units:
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
        self._source.settle([unit], error)

    def _attempt(self, units: list[U]) -> BaseException | None:
        """Write them and settle them, or else return what was raised."""
        records = self._source.records(units)
        count = len(records)
        try:
            if count > self._batch:  # One frame can put more than a batch.
                for start in range(0, count, self._batch):
                    self._write(records[start : start + self._batch])
            elif count:
                self._write(records)
        except BaseException as error:
            self._note_failure(error)
            return error
        if count:
            self._note_success(count)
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
