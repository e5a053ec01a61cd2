"""The known devices of one server: those in its registry, and those in its devices.db.

A thread writes what the tracker has collected, in batches. Any thread but an event loop's may call
the methods that answer questions. They block, see every change made before the call, and raise
RequestError. With no data folder, only the registry's devices are known.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

from bucketwheel.paradigms.os_threads import running_thread
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.devices.registry import DeviceObserver, Registry
from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.known import seeding
from bucketwheel.server.known.records import (
    HISTORY,
    DeviceQuery,
    DeviceRecord,
    RefusedLogin,
    merged_history,
)
from bucketwheel.server.known.store import DATABASE_FILE, PAGE_ROWS, DeviceStore
from bucketwheel.server.known.tracker import DeviceTracker
from bucketwheel.server.logs import log
from bucketwheel.server.readings import sqlite_store
from bucketwheel.server.settings import Settings

WRITE_SECONDS = 2.0
# Work that grows with the fleet is followed by a rest this many times as long as its CPU time.
SWEEP_REST = 50
COUNT_REST = 200
SEEDING_WAIT_SECONDS = 3.0  # Less than a node waits for another's answer.
JOIN_SECONDS = 5.0

# Whether another server holds the device with this id, which then is not silent for having moved.
IsElsewhere = Callable[[str], bool]


class KnownDevices:
    def __init__(self, apps: Sequence[Handlers], settings: Settings) -> None:
        self.counts = {"known_devices": 0, "silent_devices": 0}  # Replaced whole.
        self._settings = settings
        self._apps = list(dict.fromkeys(app.name for app in apps if app.has_lasting_ids))
        self._folder = settings.data_dir and settings.data_dir.absolute()
        self._needs_seeding = False
        self._is_seeded = threading.Event()
        self._stopping = threading.Event()
        self._tracker = DeviceTracker()
        self._tracking = threading.Lock()  # Guards the tracker, and is held until it is written.
        self._opening = threading.Lock()  # Guards the next two.
        self._store: DeviceStore | None = None
        self._is_open = False

    @property
    def is_stored(self) -> bool:
        return self._folder is not None

    @property
    def outlast_the_server(self) -> bool:
        return self.is_stored and bool(self._apps)

    @property
    def observers(self) -> list[DeviceObserver]:
        return [self._tracker] if self.is_stored else []

    # For the server, in this order

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Before readings.db is made. Raises StartupError if devices.db cannot be used.

        A new file is made only when it is needed, so that the start does not wait for the disk.
        """
        self._is_open = True
        if self._folder is not None:
            has_readings = (self._folder / sqlite_store.DATABASE_FILE).exists()
            self._needs_seeding = has_readings and bool(self._apps)
            if (self._folder / DATABASE_FILE).exists():
                self._needs_seeding = bool(self._opened_store().left_to_seed(1))
        if not self._needs_seeding:
            self._is_seeded.set()
        try:
            yield
        finally:
            with self._opening:
                self._is_open = False
            if self._store is not None:
                self._store.close()

    @contextmanager
    def recording(self, is_elsewhere: IsElsewhere | None) -> Iterator[None]:
        if not self.is_stored:
            yield
            return
        running = partial(running_thread, is_stopping=self._stopping, join_seconds=JOIN_SECONDS)
        with (
            running("known-devices", lambda: self._keep_writing(is_elsewhere)),
            running("known-seeding", self._seed) if self._needs_seeding else nullcontext(),
        ):
            yield

    # Questions

    def refresh(self) -> None:
        """Call before histories() or page(), so that they know who has just spoken."""
        if self.is_stored:
            self._write(None)

    def histories(self, devices: Sequence[Device]) -> list[dict[str, Any]]:
        """For each of the registry's devices, the fields of HISTORY."""
        if not self.is_stored:
            return [dict.fromkeys(HISTORY) for _ in devices]
        with self._tracking:
            recent = list(map(self._tracker.record_of, devices))
        with self._reading(whole=False) as store:
            found = store.find([each.id for each in devices]) if store else []
        stored = {each.id: each.history() for each in found}
        return [
            merged_history(stored.get(device.id, {}), record.history() if record else {})
            for device, record in zip(devices, recent, strict=True)
        ]

    def history(self, device: Device) -> dict[str, Any]:
        if self.is_stored:
            self._write([device])
        return self.histories([device])[0]

    def find(self, ids: Sequence[str]) -> list[DeviceRecord]:
        """Those that are on disk."""
        if self.is_stored:
            self._write(())
        with self._reading() as store:
            return store.find(ids) if store else []

    def page(self, query: DeviceQuery, after: str) -> tuple[list[DeviceRecord], str | None]:
        """As DeviceStore.page(). The first is after ""."""
        with self._reading() as store:
            return store.page(query, after) if store else ([], None)

    def records(self, query: DeviceQuery) -> Iterator[DeviceRecord]:
        after: str | None = ""
        while after is not None:
            records, after = self.page(query, after)
            yield from records

    def missing(self, ids: Sequence[str]) -> list[str]:
        """Those that are not on disk."""
        pages = (ids[start : start + PAGE_ROWS] for start in range(0, len(ids), PAGE_ROWS))
        found = {record.id for page in pages for record in self.find(page)}
        return [id for id in ids if id not in found]

    def refusals(self) -> list[RefusedLogin]:
        if self.is_stored:
            self._write(())
        with self._reading(whole=False) as store:
            return store.refusals() if store else []

    def forget(self, id: str, registry: Registry | None) -> bool:
        """Returns whether it was known."""
        with self._reading():  # Or seeding would bring it back.
            pass
        with self._tracking:
            device = registry and registry.find(id)
            if registry and device and not registry.forget(device):
                raise still_connected(id)
            self._write_changes(())
            was_unwritten = self._tracker.forget(id)
            with self._reading() as store:
                return bool(store and store.delete(id)) or was_unwritten or bool(device)

    @contextmanager
    def _reading(self, *, whole: bool = True) -> Iterator[DeviceStore | None]:
        """With `whole`, refuse rather than answer for only some of the devices."""
        if whole and not self._is_seeded.wait(SEEDING_WAIT_SECONDS):
            raise RequestError(
                "The known devices are still being read from readings.db, which is done once. "
                "Try again soon.",
                503,
            )
        try:
            # Another worker may have made the file.
            exists = self._store or (self._folder and (self._folder / DATABASE_FILE).exists())
            yield self._opened_store() if exists else None
        except StartupError as error:
            raise RequestError(str(error), 503) from None

    def _opened_store(self) -> DeviceStore:
        assert self._folder is not None
        with self._opening:
            if not self._is_open:
                raise StartupError("The server has stopped.")
            if self._store is None:
                self._store = DeviceStore(
                    self._folder / DATABASE_FILE,
                    is_shared=self._settings.processes is not None,
                    needs_seeding=self._needs_seeding,
                )
            return self._store

    # Writing

    def _keep_writing(self, is_elsewhere: IsElsewhere | None) -> None:
        sweep = _Paced(lambda: self._write(None), SWEEP_REST)
        count = _Paced(lambda: self._count(is_elsewhere), COUNT_REST)
        while not self._stopping.wait(WRITE_SECONDS):
            self._write(())
            sweep.run_if_due()
            count.run_if_due()
        self._write(None)

    def _write(self, swept: Iterable[Device] | None) -> None:
        with self._tracking:
            self._write_changes(swept)

    def _write_changes(self, swept: Iterable[Device] | None) -> None:
        """What cannot be written is kept for the next call."""
        spoken, seen_at = self._tracker.collect(swept)
        unwritten = self._tracker.unwritten
        if not (spoken or unwritten.records or unwritten.refusals):
            return
        try:
            store = self._opened_store()
            if spoken and not store.touch([each.id for each in spoken], seen_at):
                self._tracker.add_unwritten(spoken)
            if unwritten.records:
                store.write(list(unwritten.records.values()))
                unwritten.records.clear()
            if refusals := _take_all(unwritten.refusals):
                store.add_refusals(refusals)
        except StartupError as error:
            self._tracker.add_unwritten(spoken)
            log.error("the known devices were not saved: %s", error)

    def _count(self, is_elsewhere: IsElsewhere | None) -> None:
        most, silent = self._settings.max_known_devices, 0
        query = DeviceQuery.silent_for(self._settings.silent_after)
        if not self._is_seeded.is_set():
            return
        try:
            with self._reading() as store:
                if store is None:
                    return
                if dropped := store.trim(most):
                    log.warning(
                        "forgot the %d devices that were silent longest, since "
                        "--max-known-devices is %d",
                        dropped,
                        most,
                    )
                if is_elsewhere is None:
                    silent = store.count(query.seen_before)
                else:
                    silent = sum(not is_elsewhere(each.id) for each in self.records(query))
                self.counts = {"known_devices": store.count(), "silent_devices": silent}
        except RequestError as error:
            log.error("the known devices were not counted: %s", error)

    def _seed(self) -> None:
        assert self._folder is not None
        readings = self._folder / sqlite_store.DATABASE_FILE
        try:
            with closing(seeding.seed(self._opened_store(), readings, self._apps)) as steps:
                for _ in steps:
                    if self._stopping.is_set():
                        return
        except StartupError as error:
            log.error("devices that only %s has are not known: %s", readings.name, error)
        self._is_seeded.set()


class _Paced:
    """Runs a function so seldom that it takes a bounded share of one core."""

    def __init__(self, function: Callable[[], None], rest: float) -> None:
        self._function = function
        self._rest = rest
        self._due_at = 0.0

    def run_if_due(self) -> None:
        if time.monotonic() >= self._due_at:
            started = time.thread_time()
            self._function()
            self._due_at = time.monotonic() + (time.thread_time() - started) * self._rest


def _take_all(refusals: deque[RefusedLogin]) -> list[RefusedLogin]:
    return [refusals.popleft() for _ in range(len(refusals))]


def still_connected(id: str) -> RequestError:
    return RequestError(
        f"The device {id!r} is connected, or its frames are still being handled. "
        "Use `bucketwheel disconnect` first.",
        409,
    )
