"""The thread that forwards to one target, from its saved position until it is stopped.

A rewind or a drop stops it, and a rewind is followed by a new one. So its state needs no resetting.
Any thread may call it.
"""

import json
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from bucketwheel.fastcore.errors import BadRecord, Retry
from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.errors import MAX_ERROR_LENGTH, StartupError, summary
from bucketwheel.server.logs import log
from bucketwheel.server.readings.forwarding.cursor import ReadingCursor
from bucketwheel.server.readings.forwarding.destinations import Destination
from bucketwheel.server.readings.forwarding.positions import Positions, SavedTarget, TargetHealth
from bucketwheel.server.readings.forwarding.target import (
    ForwardedReading,
    ForwardTarget,
    LostReadings,
)
from bucketwheel.server.readings.sqlite_store import SqliteReader
from bucketwheel.server.sinks.batch_writer import BatchWriter
from bucketwheel.server.sinks.sink import SUSPECTS_SHOWN

RESTART_SECONDS = 1.0


class Forwarder:
    def __init__(
        self, destination: Destination, saved: SavedTarget, store: Path, positions: Positions
    ) -> None:
        self.epoch = saved.epoch
        self.thread = NamedThread("forward", self._run)
        self._destination = destination
        self._saved = saved
        self._store = store
        self._positions = positions
        self._last_error = saved.last_error, saved.last_error_at
        self._has_crashed = False
        self._abandoned = threading.Event()
        self._lock = threading.Lock()  # Guards the next two.
        self._stopped = threading.Event()
        self._batches: BatchWriter[ForwardedReading] | None = None

    @property
    def health(self) -> TargetHealth:
        batches = self._batches
        is_failing = self._has_crashed or (batches is not None and batches.error is not None)
        suspects = batches.suspects[:SUSPECTS_SHOWN] if batches else []
        shown = json.dumps([{"id": each.id, "device": each.device} for each in suspects])
        return TargetHealth(is_failing, *self._last_error, shown)

    def stop(self) -> None:
        """The thread ends once the call that is under way has."""
        with self._lock:
            self._stopped.set()
            if self._batches is not None:
                self._batches.stop()

    def abandon(self) -> None:
        """Stop, and have that call give up waiting, if the target's library allows it."""
        self.stop()
        self._abandoned.set()

    def skip(self) -> int:
        return self._batches.skip() if self._batches else 0

    def _run(self) -> None:
        try:
            with (
                closing(SqliteReader(self._store)) as reader,
                closing(self._destination.open(self._saved, reader, self._abandoned)) as target,
            ):
                self._forward(reader, target)
        except Exception as error:
            self._has_crashed = True
            self._last_error = (cause := self._describe(error)), time.time()
            log.error("forwarding to %s failed, and starts again: %s", self._saved.name, cause)
            self._stopped.wait(RESTART_SECONDS)

    def _forward(self, reader: SqliteReader, target: ForwardTarget) -> None:
        saved = self._saved
        cursor = ReadingCursor(saved, reader, self._positions, self._describe, target.keep_alive)
        with self._lock:
            if self._stopped.is_set():
                return
            self._batches = batches = BatchWriter[ForwardedReading](
                f"forwarding to {saved.name}",
                cursor,
                lambda readings: self._send(target, readings),
                batch=target.batch,
                infers=target.infers,
            )
        batches.run()
        cursor.save()

    def _send(self, target: ForwardTarget, readings: list[ForwardedReading]) -> None:
        try:
            target.send(readings)
        except BaseException as error:
            self._last_error = (cause := self._describe(error)), time.time()
            if isinstance(error, LostReadings):
                with suppress(StartupError):  # The next try finds the loss again.
                    position = max(error.position, self._saved.start)
                    self._positions.rewind(self._saved.name, position, is_unconfirmed=True)
                    self.stop()
            if target.infers or isinstance(error, Retry | BadRecord):
                raise
            raise ConnectionError(cause) from None  # The library's own may quote a password.

    def _describe(self, error: BaseException) -> str:
        if self._destination.url is None:
            text = summary(error)
        else:
            parts = [*getattr(error, "__notes__", ()), str(error) or type(error).__name__]
            text = self._destination.url.scrub("; ".join(parts))[:MAX_ERROR_LENGTH]
        return text.encode(errors="backslashreplace").decode()  # SQLite takes no lone surrogate.
