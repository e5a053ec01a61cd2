"""The paradigm and the strategy at work: changing them, on the loop, and finding slow hooks."""

import asyncio
import logging
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from bucketwheel.fastcore.reader import Reader
from bucketwheel.fastcore.schedule import Schedule
from bucketwheel.fastcore.stages import Step
from bucketwheel.fastcore.tasks import AsyncTurn, TaskQueue
from bucketwheel.fastcore.turn import Runner, Turn
from bucketwheel.fastcore.waking import prepare_for_threads
from bucketwheel.paradigms import Options, Paradigm, Threads, Turns, names
from bucketwheel.paradigms.strategies import Strategy, Tuning
from bucketwheel.paradigms.strategies.ready_set import ReadySet
from bucketwheel.paradigms.strategies.round_robin import RoundRobin
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import DeviceObserver
from bucketwheel.server.errors import SettingError
from bucketwheel.server.logs import log
from bucketwheel.server.settings import Settings

POLL_SECONDS = 0.002
JOIN_SECONDS = 5.0
# No turn begins while a change waits for the running ones, so every device waits this long.
MAX_PAUSE_SECONDS = 0.75

T = TypeVar("T")


@dataclass(frozen=True)
class ExecutorConfig:
    """What the settings ask for, with names resolved and defaults filled in."""

    paradigm: type[Paradigm]
    threads: int
    most_threads: int  # Above `threads` if the paradigm sizes itself.
    options: Options
    strategy: type[Strategy]
    ageing: float
    max_wait: float

    @classmethod
    def of(cls, settings: Settings) -> Self:
        try:
            paradigm = names.paradigms.load(settings.paradigm)
            strategy = names.strategies.load(settings.strategy)
        except names.UnknownName as error:
            raise SettingError(str(error)) from None
        threads = most = settings.threads or paradigm.default_threads
        if not settings.threads and paradigm.most_threads:
            threads = max(threads, settings.min_threads)
            most = max(threads, paradigm.most_threads)
        return cls(
            paradigm,
            threads,
            most,
            Options(settings.min_threads, settings.objects_per_thread),
            strategy,
            settings.ageing,
            settings.max_wait,
        )


class Executor(DeviceObserver):
    def __init__(
        self,
        config: ExecutorConfig,
        runner: Runner,
        reader: Reader,
        steps: Sequence[Step],
        *,
        on_room: Callable[[], None],
        on_crash: Callable[[], None],
    ) -> None:
        self.config = config
        self._runner = runner
        self._reader = reader
        self._steps = steps
        self._on_room = on_room
        self._on_crash = on_crash
        self.paradigm = self._new_paradigm(config)
        self._schedule = self._new_schedule(config)

    def start(self) -> None:
        self._resume(self._schedule)
        self.paradigm.threads.start(
            self._guarded, self.paradigm.run, None, counted=False, name="paradigm"
        )

    def stop(self, *, wait: bool) -> None:
        self.paradigm.turns.pause()
        _dismiss(self.paradigm, JOIN_SECONDS if wait else 0)

    async def change(
        self,
        config: ExecutorConfig,
        connections: Callable[[], list[Connection]],
        give_up: Callable[[], bool],
    ) -> None:
        """Switch to another configuration, or raise SettingError and leave everything as it was."""
        old, schedule = self.config, self._new_schedule(config)
        same_threads = (config.paradigm, config.options) == (old.paradigm, old.options)
        if same_threads and self.paradigm.threads.try_set_range(
            config.threads, config.most_threads
        ):
            # No thread has to go, so this need not wait, and works while handlers are stuck.
            self.config = config
            self._resume(schedule)
            return

        successor = self._new_paradigm(config)
        _check_room(successor, len(connections()))
        fallback = self._new_schedule(old)
        self.paradigm.turns.pause()
        try:
            await self._wait_for_running_turns(give_up)
            # No turn runs and we do not yield, so no connection comes or goes from here on.
            _introduce(successor, connections())
        except BaseException:
            _dismiss(successor, JOIN_SECONDS)
            self._resume(fallback)
            raise
        _dismiss(self.paradigm, JOIN_SECONDS)
        self.paradigm, self.config, self._schedule = successor, config, schedule
        self.start()

    def room_for_connections(self) -> int:
        return self._guarded(self.paradigm.room_for_connections, 0)

    def connection_opened(self, connection: Connection) -> bool:
        return self._guarded(partial(self.paradigm.connection_opened, connection), True)

    def socket_closed(self, connection: Connection) -> None:
        self._guarded(partial(self.paradigm.socket_closed, connection), None)

    def connection_closed(self, connection: Connection) -> None:
        self._guarded(partial(self.paradigm.connection_closed, connection), None)

    def device_forgotten(self, device: Device) -> None:
        self._guarded(partial(self.paradigm.device_forgotten, device), None)

    def _new_paradigm(self, config: ExecutorConfig) -> Paradigm:
        kind = config.paradigm
        turns = Turns(
            self._runner,
            self._reader,
            one_call=kind.one_call_per_turn,
            one_connection=kind.one_connection_per_turn,
            overlap=kind.overlaps,
        )
        threads = Threads(config.threads, self._on_room, most=config.most_threads)
        with _making(f"paradigm {names.paradigms.name_of(kind)}"):
            return kind(turns, threads, config.options)

    def _new_schedule(self, config: ExecutorConfig) -> Schedule | None:
        kind, tuning = config.strategy, Tuning(config.ageing, self._steps)
        if kind is RoundRobin:
            return None  # The table's own order.
        with _making(f"strategy {names.strategies.name_of(kind)}"):
            kind(tuning)  # Refused now, rather than replaced by round robin later.
        return Schedule(
            self._runner,
            lambda: ReadySet(lambda: kind(tuning), config.max_wait),
            one_call=kind.one_call_per_turn,
            watches_growth=kind.grew is not Strategy.grew,
        )

    def _resume(self, schedule: Schedule | None) -> None:
        prepare_for_threads(self.config.threads)
        self._runner.limit_logins(self.paradigm.max_logins())
        self.paradigm.turns.resume(schedule)

    async def _wait_for_running_turns(self, give_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + MAX_PAUSE_SECONDS
        while running := self._runner.running_turns():
            if give_up():
                raise SettingError("Nothing was changed: the server is stopping.")
            if time.monotonic() > deadline:
                oldest = describe(running[0])
                others = f", and so are {len(running) - 1} more" if len(running) > 1 else ""
                raise SettingError(
                    f"Nothing was changed: {oldest.name} is still running after "
                    f"{oldest.seconds:.1f} s (at {oldest.where}){others}. Every device would have "
                    "to wait for it. Try again when it has returned."
                )
            await asyncio.sleep(POLL_SECONDS)

    def _guarded(self, method: Callable[[], T], fallback: T) -> T:
        """Call the paradigm, which may be a user's. What it raises stops the server in order."""
        try:
            return method()
        except BaseException:
            # Better to stop than to go on accepting frames that nobody may handle.
            log.exception("the paradigm failed, so the server is stopping")
            self._on_crash()
            return fallback


@contextmanager
def _making(what: str) -> Iterator[None]:
    """It may be a user's own class."""
    try:
        yield
    except Exception as error:
        raise SettingError(f"The {what} could not be made: {error!r}.") from error


def _check_room(paradigm: Paradigm, connections: int) -> None:
    if (room := paradigm.room_for_connections()) < connections:
        raise SettingError(
            f"Nothing was changed: {connections} connections are open, and "
            f"{names.paradigms.name_of(type(paradigm))} would have threads for only {room}. "
            f"Give threads={connections} or more."
        )


def _introduce(paradigm: Paradigm, connections: list[Connection]) -> None:
    _check_room(paradigm, len(connections))
    if not all(paradigm.connection_opened(each) for each in connections):
        raise SettingError(
            f"Nothing was changed: the system would not start {len(connections)} threads."
        )


def _dismiss(paradigm: Paradigm, timeout: float) -> None:
    paradigm.turns.close()
    paradigm.threads.close()
    paradigm.threads.join(timeout)


@dataclass(frozen=True)
class SlowHandler:
    device: str | None  # None before a login.
    connection: str
    seconds: float
    where: str  # The innermost line of the stack, in short.
    stack: str

    @property
    def name(self) -> str:
        return "a hook before login" if self.device is None else f"the handler of {self.device!r}"


class SlowHandlers:
    """Finds the hooks that have run for too long, and where they are. None is ever interrupted."""

    def __init__(self, runner: Runner, tasks: TaskQueue, limit_seconds: float) -> None:
        """With a limit of 0, none is slow."""
        self._runner = runner
        self._tasks = tasks
        self._limit = limit_seconds
        self._logged: set[Turn] = set()

    def longer_than(self, seconds: float) -> list[Turn]:
        """Oldest first, async hooks included. Any thread may call this."""
        # A turn starts no handler after its first 2 ms, so its age is as good as the handler's.
        turns = [*self._runner.running_turns(), *self._tasks.running_turns()]
        slow = [turn for turn in turns if turn.seconds > seconds]
        return sorted(slow, key=lambda turn: -turn.seconds)

    def log_new(self) -> None:
        """Log each one once. For the loop's thread."""
        turns = self.longer_than(self._limit) if self._limit else []
        for turn in turns:
            if turn not in self._logged and log.isEnabledFor(logging.WARNING):
                _log(describe(turn))
        self._logged = set(turns)


def _stack_of(turn: Turn) -> traceback.StackSummary:
    if not isinstance(turn, AsyncTurn) or getattr(turn.coroutine, "cr_running", False):
        frame = sys._current_frames().get(turn.thread)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()
    frames, coroutine = [], turn.coroutine
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        coroutine = coroutine.cr_await
    return traceback.StackSummary.extract(frames)


def describe(turn: Turn) -> SlowHandler:
    where = stack = ""
    if calls := _stack_of(turn):
        where = f"{Path(calls[-1].filename).name}:{calls[-1].lineno} in {calls[-1].name}"
        stack = "".join(calls.format())
    device = turn.device and turn.device.id
    return SlowHandler(device, str(turn.connection), turn.seconds, where, stack)


def _log(slow: SlowHandler) -> None:
    template = "%s: %s is still running after %.1f s"
    values = slow.connection, slow.name, slow.seconds
    # log.warning() can attach no stack but its own thread's.
    stack = f"Stack (most recent call last):\n{slow.stack.rstrip()}"
    log.handle(
        log.makeRecord(log.name, logging.WARNING, __file__, 0, template, values, None, sinfo=stack)
    )
