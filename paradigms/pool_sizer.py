"""How many threads a pool should have, found by trying. It has no clock and starts no thread.

A trial measures the rate, changes the limit, and measures again. More threads stay if they raise
the rate, and fewer stay if they do not lower it. Frames that fail are left out of the rate, and
while they take most of the time it is zero. So a database that is down draws no more threads.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import TypeVar, cast

# A trial's change, as a share of the limit. It grows while the rate keeps up with the threads.
FIRST_STEP, LARGEST_STEP = 0.25, 3.0
KEEPS_UP = 0.6  # The share of the added threads that must show in the rate.
NOISE = 0.1  # A rate may differ by this much with no change.
MOSTLY_FAILING = 0.5  # Of the time in calls.

# Threads that start together finish in waves, so a measurement spans several calls of each.
MEASURED_CALLS = 3
SHORTEST_MEASUREMENT_SECONDS = 0.05
SHORTEST_REST_SECONDS, LONGEST_REST_SECONDS = 1.0, 16.0  # After a trial that changed nothing.
SHRINKING_SHARE = 0.1  # Of the time. Trying fewer threads costs rate if they were needed.
STARVED = 0.5  # Such a trial ends at once if calls end at under this share of their usual rate.
# After that or a stall, threads whose calls do not end count as hung for so long. Otherwise they
# may only be losing the race for a connection, and would end if there were fewer.
HUNG_SECONDS = 300.0

STALL_SECONDS = 0.25
SPARE_THREADS = 8
# Spare threads may answer a few heartbeats before they hang too. So each stall doubles the wait for
# the next ones, unless so long has passed since the last stall, or so many frames have, without
# most of the time going to failures.
RECOVERED_SECONDS, RECOVERED_FRAMES = 2.0, 1000

BUSY_SAMPLE_SECONDS, QUIET_SAMPLE_SECONDS = 0.003, 0.05
LONGEST_GAP_SECONDS = 1.0  # Between the samples of one trial.

T = TypeVar("T")
Steps = Generator[None, None, T]  # Each yield waits for the next sample.


@dataclass(frozen=True)
class PoolSample:
    time: float
    # The next four are totals, of the calls that have ended.
    calls: int
    call_seconds: float
    failed_seconds: float  # In calls that raised.
    frames: int  # Without those that failed.
    waiting: int  # Turns that have no thread.
    threads: int

    def mostly_failed_since(self, start: "PoolSample") -> bool:
        in_calls = self.call_seconds - start.call_seconds
        return self.failed_seconds - start.failed_seconds > MOSTLY_FAILING * in_calls


@dataclass(frozen=True)
class Measurement:
    rate: float  # Good frames a second.
    call_rate: float
    working: float  # The mean number of threads in calls that ended: neither hung nor idle.


class PoolSizer:
    def __init__(self, least: int, most: int, limit: int, first: PoolSample) -> None:
        self.least, self.most, self.limit = least, most, limit
        self._now = self._last_call = first
        self._progress_at = first.time  # When a call last ended, or no turn had to wait.
        self._stall_seconds = STALL_SECONDS
        self._last_spares = replace(first, frames=-1)  # So that the first stall gets some.
        self._stalled_at = self._may_add_spares_at = first.time
        self._wait_for_spares = STALL_SECONDS
        self._has_hung_until = first.time
        self._trials = self._try_for_ever()

    @property
    def sample_seconds(self) -> float:
        is_busy = self._now.time - self._last_call.time < STALL_SECONDS
        return BUSY_SAMPLE_SECONDS if is_busy else QUIET_SAMPLE_SECONDS

    def update(self, sample: PoolSample) -> int:
        """Return the limit. Call this every sample_seconds while the pool is full or has grown."""
        previous, self._now = self._now, sample
        self._note_progress()
        without_idle = max(sample.threads + SPARE_THREADS, self.least)  # Idle workers have ended.
        # A pool that keeps up at its smallest has nothing to learn, and its next load may differ.
        keeps_up = self.limit == self.least and not sample.waiting
        is_late = sample.time - previous.time > LONGEST_GAP_SECONDS
        if keeps_up or is_late or without_idle < self.limit:
            self.limit = min(self.limit, without_idle)
            self._start_again()
        else:
            next(self._trials)  # First, since a trial that caused a stall ends it by going back.
            if self._is_stalled:
                self._add_spares()
        return self.limit

    def _add_spares(self) -> None:
        now = self._now
        self._has_hung_until = now.time + HUNG_SECONDS
        frames = now.frames - self._last_spares.frames
        if frames > RECOVERED_FRAMES and not now.mostly_failed_since(self._last_spares):
            self._note_recovery()
        # If the last threads that were added finished nothing, more would only hang too.
        if frames > 0 and now.time >= self._may_add_spares_at:
            self._last_spares = now
            self._wait_for_spares *= 2
            self._may_add_spares_at = now.time + self._wait_for_spares
            # A trial may have lowered the limit below the number of threads that hang.
            self.limit = min(max(self.limit, now.threads) + SPARE_THREADS, self.most)
            self._start_again()

    def _note_recovery(self) -> None:
        self._may_add_spares_at, self._wait_for_spares = self._now.time, STALL_SECONDS

    def _start_again(self) -> None:
        self._progress_at, self._trials = self._now.time, self._try_for_ever()

    def _note_progress(self) -> None:
        now, last = self._now, self._last_call
        if calls := now.calls - last.calls:
            # A slow handler is silent between its waves, and that is no stall.
            mean = (now.call_seconds - last.call_seconds) / calls
            self._stall_seconds = max(STALL_SECONDS, 2 * mean)
            self._last_call = now
        if calls or not self._is_full:
            self._progress_at = now.time
        elif now.time - self._progress_at > STALL_SECONDS:
            if now.time - self._stalled_at > RECOVERED_SECONDS:
                self._note_recovery()
            # Calls that time out are silent for longer than a recovery takes, and are none.
            if self._is_stalled or now.mostly_failed_since(self._last_spares):
                self._stalled_at = now.time

    @property
    def _is_stalled(self) -> bool:
        return self._is_full and self._now.time - self._progress_at > self._stall_seconds

    @property
    def _is_full(self) -> bool:
        return self._now.waiting > 0 and self._now.threads >= self.limit

    def _try_for_ever(self) -> Steps[None]:
        rest, may_shrink_at = SHORTEST_REST_SECONDS, 0.0
        while True:
            while not (self._is_full or self.limit > self.least):
                yield
            if (yield from self._try_more()):
                rest = SHORTEST_REST_SECONDS
                continue
            rested_at = self._now.time + rest
            while self._now.time < rested_at:
                yield
            rest = min(2 * rest, LONGEST_REST_SECONDS)
            if (began := self._now.time) < may_shrink_at:
                continue
            if (yield from self._try_fewer()):
                rest = SHORTEST_REST_SECONDS
            else:
                may_shrink_at = began + (self._now.time - began) / SHRINKING_SHARE

    def _try_more(self) -> Steps[bool]:
        before, step = self.limit, FIRST_STEP
        rate = (yield from self._measure()).rate if self._is_full else 0
        while rate and self._is_full and self.limit < self.most:
            old = self.limit
            self.limit = min(old + min(int(old * step) + 1, self._now.waiting), self.most)
            added = self.limit / old - 1
            gain = (yield from self._measure()).rate / rate - 1
            if gain < KEEPS_UP * added:
                # Keep the threads that the gain accounts for.
                useful = int(old * (1 + gain + NOISE)) if gain > NOISE else old
                self.limit = min(self.limit, useful)
                break
            rate *= 1 + gain
            step = min(4 * step, LARGEST_STEP) if added > NOISE else FIRST_STEP
        return self.limit > before

    def _try_fewer(self) -> Steps[bool]:
        if (before := self.limit) == self.least:
            return False
        usual = last = yield from self._measure()
        while True:
            old = working = self.limit
            if self._now.time < self._has_hung_until:
                # Only working threads can end, so a share of the whole limit could take them all.
                working = min(round(last.working), old)
            count = int(min(working * FIRST_STEP, working - SPARE_THREADS, old - self.least))
            if count <= 0:
                break
            self.limit -= count
            lowest_rate = usual.rate * (1 - NOISE * count / working / FIRST_STEP)
            trial = yield from self._measure_unless_starved(usual)
            if trial is None or trial.rate < lowest_rate:
                self.limit = old
                break
            last = trial
        return self.limit < before

    def _measure_unless_starved(self, usual: Measurement) -> Steps[Measurement | None]:
        """Give up if slow calls are left with all the threads: it would then take minutes."""
        steps = self._measure()
        since, patience = self._now, max(STALL_SECONDS, 2 * usual.working / usual.call_rate)
        while not self._is_stalled:
            if not self._is_full:
                since = self._now
            elif (seconds := self._now.time - since.time) > patience:
                if self._now.calls - since.calls < STARVED * usual.call_rate * seconds:
                    break
                since = self._now
            try:
                yield next(steps)
            except StopIteration as end:
                return cast(Measurement, end.value)
        self._has_hung_until = self._now.time + HUNG_SECONDS
        return None

    def _measure(self) -> Steps[Measurement]:
        """It begins once the calls that began under the last limit have ended."""
        yield from self._wait_for(self.limit, 0)
        start = self._now
        yield from self._wait_for(MEASURED_CALLS * self.limit, SHORTEST_MEASUREMENT_SECONDS)
        now, seconds = self._now, self._now.time - start.time
        frames, in_calls = now.frames - start.frames, now.call_seconds - start.call_seconds
        if now.mostly_failed_since(start):
            frames = 0  # Or heartbeats, which queue behind the failing calls, would draw threads.
        calls = now.calls - start.calls
        return Measurement(frames / seconds, calls / seconds, in_calls / seconds)

    def _wait_for(self, calls: int, seconds: float) -> Steps[None]:
        start = self._now
        while self._now.calls - start.calls < calls or self._now.time - start.time < seconds:
            yield
