"""All the forwarding of one server: a Forwarder for each target, in one process at a time.

Workers compete for a lock on a file. It is the kernel's, so it passes to another worker when its
holder stops or dies. The holder watches forward.db for rewinds and drops, and reports there.
"""

import fcntl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.app_loop import AppLoop
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold
from bucketwheel.server.logs import log
from bucketwheel.server.readings import sqlite_store
from bucketwheel.server.readings.forwarding.destinations import destination
from bucketwheel.server.readings.forwarding.forwarder import Forwarder
from bucketwheel.server.readings.forwarding.positions import DATABASE_FILE, Positions
from bucketwheel.server.readings.forwarding.state import ForwardingState
from bucketwheel.server.readings.sqlite_store import SqliteStore
from bucketwheel.server.storage import explained, open_private
from bucketwheel.server.urls import ServiceUrl

LOCK_FILE = "forward-lock"
TICK_SECONDS = 0.2
# At a stop: the time to send what is stored, then for a call to end, then for it to give up.
CATCH_UP_SECONDS = 1.0
LAST_CALL_SECONDS = 2.0
ABANDON_SECONDS = 0.3
STOP_POLL_SECONDS = 0.005


def forget_targets(folder: Path) -> None:
    """For a server that names none. Raises StartupError if a saved one is behind."""
    if (folder / DATABASE_FILE).exists():
        with closing(SqliteStore(folder / sqlite_store.DATABASE_FILE, is_shared=True)) as store:
            store.open()
            with closing(ForwardingState(folder)) as state:
                state.register([], store)


class Forwarding:
    def __init__(
        self,
        targets: Sequence[ServiceUrl | str],
        store: SqliteStore,
        app_loop: AppLoop,
        resources: ExitStack,
    ) -> None:
        """Save each new target's position. Raises StartupError."""
        self._destinations = [destination(each, app_loop) for each in targets]
        store.open()
        self._store_path = store.path
        folder = store.path.parent
        # A connection of its own, so that `status` waits for no commit.
        self._state = resources.enter_context(closing(ForwardingState(folder)))
        self._state.register([each.name for each in self._destinations], store)
        self._positions = resources.enter_context(closing(Positions(folder)))
        with explained(path := folder / LOCK_FILE):
            self._lock_file = withhold(open(path, "ab", opener=open_private))  # noqa: SIM115
        resources.enter_context(self._lock_file)
        self._forwarders: dict[str, Forwarder] = {}  # Only the watching thread changes it.
        self._figures: list[dict[str, Any]] = []
        self._is_stopping = threading.Event()

    @contextmanager
    def running(self, is_hurried: Callable[[], bool]) -> Iterator[None]:
        watcher = NamedThread("forwarding", self._watch)
        watcher.start()
        try:
            yield
        finally:
            with suppress(StartupError):
                newest = self._state.newest_id()
                _wait(lambda: is_hurried() or self._has_caught_up(newest), CATCH_UP_SECONDS)
            self._is_stopping.set()
            watcher.join(LAST_CALL_SECONDS)
            self._stop_forwarders(is_hurried)
            self._lock_file.close()

    def figures(self) -> list[dict[str, Any]]:
        with suppress(StartupError):  # The forwarders log it.
            self._figures = self._state.figures()
        return self._figures

    def lowest_unforwarded(self) -> int | None:
        """Raises StartupError."""
        return self._state.lowest_unforwarded()

    def skip(self) -> int:
        """Set aside the readings that a function keeps failing on. Returns how many there are."""
        return sum(each.skip() for each in self._forwarders.copy().values())

    def _watch(self) -> None:
        while not self._take_lock():
            if self._is_stopping.wait(TICK_SECONDS):
                return
        while not self._is_stopping.is_set():
            try:
                self._follow_positions()
                self._save_health()
            except (StartupError, RuntimeError) as error:  # The second: no thread could start.
                log.error("forwarding is held up: %s", error)
            self._is_stopping.wait(TICK_SECONDS)

    def _take_lock(self) -> bool:
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _follow_positions(self) -> None:
        # Before the positions are read, so that they have all that these threads saved.
        for name in [name for name, x in self._forwarders.items() if not x.thread.is_alive()]:
            del self._forwarders[name]
        targets = self._positions.targets()
        for each in self._destinations:
            saved, forwarder = targets.get(each.name), self._forwarders.get(each.name)
            if forwarder is None and saved is not None:
                forwarder = Forwarder(each, saved, self._store_path, self._positions)
                forwarder.thread.start()
                self._forwarders[each.name] = forwarder
            elif forwarder is not None and (saved is None or saved.epoch != forwarder.epoch):
                forwarder.abandon()

    def _save_health(self) -> None:
        for name, saved in self._positions.targets().items():
            if (forwarder := self._forwarders.get(name)) and forwarder.health != saved.health:
                self._positions.save_health(name, forwarder.health)

    def _has_caught_up(self, newest: int) -> bool:
        """A target that is failing is not waited for."""
        return all(x.position >= newest or x.is_failing for x in self._positions.targets().values())

    def _stop_forwarders(self, is_hurried: Callable[[], bool]) -> None:
        """A call that ends in time has its position saved, so the next server repeats nothing."""
        forwarders = self._forwarders.copy()
        for each in forwarders.values():
            each.stop()

        def is_worth_waiting_for(each: Forwarder) -> bool:
            return each.thread.is_alive() and not each.health.is_failing and not is_hurried()

        _wait(lambda: not any(map(is_worth_waiting_for, forwarders.values())), LAST_CALL_SECONDS)
        with suppress(StartupError):
            self._save_health()
        for each in forwarders.values():
            each.abandon()
        _wait(lambda: not any(x.thread.is_alive() for x in forwarders.values()), ABANDON_SECONDS)
        for name, each in forwarders.items():
            if each.thread.is_alive():
                log.warning("left a call to %s unanswered: its readings will be sent again", name)


def _wait(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(STOP_POLL_SECONDS)
