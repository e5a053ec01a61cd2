"""Feed a BatchWriter from readings.db, and save how far it has got.

Readings can settle out of order, since other devices' go on while one is a suspect. The position
stays below the oldest that has not settled, so a crash can repeat readings but never skip one.

New readings are found by polling, since any worker may have stored them. Only interrupt() may be
called from another thread.
"""

import threading
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable

from msgspec.structs import astuple

from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.readings.forwarding.positions import (
    Positions,
    SavedTarget,
    SetAside,
    TargetProgress,
)
from bucketwheel.server.readings.forwarding.target import ForwardedReading, encoded
from bucketwheel.server.readings.sqlite_store import SqliteReader

SHORTEST_POLL_SECONDS = 0.01  # It doubles while nothing comes,
LONGEST_POLL_SECONDS = 0.05  # up to this.
IDLE_SECONDS = 1.0


class ReadingCursor:
    def __init__(
        self,
        target: SavedTarget,
        reader: SqliteReader,
        positions: Positions,
        describe: Callable[[BaseException], str],
        when_idle: Callable[[], None],
    ) -> None:
        """It and take() raise StartupError if a database cannot be read."""
        self._target = target
        self._reader = reader
        self._positions = positions
        self._describe = describe
        self._when_idle = when_idle
        self._highest_set_aside = positions.highest_set_aside(target.name)
        self._last_taken = target.position
        self._unsettled: OrderedDict[int, None] = OrderedDict()  # Their ids, oldest first.
        self._progress = TargetProgress(target.position, target.delivered)
        self._is_saved = True
        self._interrupted = threading.Event()

    def take(self, most: int, timeout: float | None) -> list[ForwardedReading]:
        start = last_idle_call = time.monotonic()
        pause = SHORTEST_POLL_SECONDS
        while not (page := self._reader.after(self._last_taken, most)):
            now = time.monotonic()
            if now - last_idle_call >= IDLE_SECONDS:
                last_idle_call = now
                self.save()
                self._when_idle()
            if (timeout is not None and now - start >= timeout) or self._interrupted.wait(pause):
                self._interrupted.clear()
                return []
            pause = min(2 * pause, LONGEST_POLL_SECONDS)
        sources = self._reader.sources()  # After the page: a worker that starts may add one.
        names, last_ids = list(sources), list(sources.values())
        readings = [
            ForwardedReading(*fields, id=id, source=names[bisect_left(last_ids, id)])
            for *fields, id in map(astuple, page)
        ]
        self._unsettled.update((each.id, None) for each in readings)
        self._last_taken = readings[-1].id
        return readings

    def interrupt(self) -> None:
        self._interrupted.set()

    def records(self, readings: list[ForwardedReading]) -> list[ForwardedReading]:
        return readings.copy()

    def settle(self, readings: list[ForwardedReading], error: BaseException | None = None) -> None:
        progress = self._progress
        for reading in readings:
            del self._unsettled[reading.id]
            if error is not None:
                progress.set_aside.append(self._set_aside(reading, self._describe(error)))
            elif reading.id <= self._highest_set_aside:
                progress.recovered.append((reading.id, reading.source))
        if error is None:
            progress.delivered = max(progress.delivered, readings[-1].id)
        progress.position = next(iter(self._unsettled), self._last_taken + 1) - 1
        self._is_saved = False
        self.save()

    def save(self) -> None:
        """On a full disk forwarding goes on, and what could not be saved joins the next try."""
        if self._is_saved:
            return
        try:
            self._positions.save_progress(self._target, self._progress)
        except StartupError as error:
            log.error("the position of %s was not saved: %s", self._target.name, error)
        else:
            self._progress = TargetProgress(self._progress.position, self._progress.delivered)
            self._is_saved = True

    def _set_aside(self, reading: ForwardedReading, cause: str) -> SetAside:
        log.error(
            "forwarding to %s set aside reading %d of %s: %s",
            *(self._target.name, reading.id, reading.device, cause),
        )
        return SetAside(reading.id, reading.source, time.time(), cause, encoded(reading).decode())
