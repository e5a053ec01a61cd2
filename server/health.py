"""Find the faults that keep a running server from serving devices.

The loop's tick compares counters with those of the tick before, so a frame pays nothing for it.
Any thread may read the result. A fault names at most a sink or an app: it is shown with no token,
and the text of an error can quote a device or a password.
"""

import asyncio
import inspect
import math
import shutil
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any

from bucketwheel.fastcore.turn import Turn
from bucketwheel.paradigms.os_threads import NamedThread, running_thread
from bucketwheel.server.app_loop import AppLoop
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.engine import Engine
from bucketwheel.server.errors import summary
from bucketwheel.server.logs import log

STALL_SECONDS = 10.0
LEAST_FREE_BYTES = 2**20  # Below this, a single commit may not fit.
DISK_PERIOD_SECONDS = 1.0
HOOK_PERIOD_SECONDS = 1.0
HOOK_TIMEOUT_SECONDS = 5.0
JOIN_SECONDS = 1.0
STORE_SINKS = ("readings", "failed")  # App.sink() gives these names to none of an app's own.


class Cause(StrEnum):
    """Why a server is not ready. A line of /readyz starts with one."""

    STARTING = "starting"
    DRAINING = "draining"
    IN_DOUBT = "in-doubt"
    FRAMES_STALLED = "frames-stalled"
    LOGINS_STALLED = "logins-stalled"
    SINK_FAILING = "sink-failing"
    STORE_FAILING = "store-failing"
    DISK_FULL = "disk-full"
    APP_UNHEALTHY = "app-unhealthy"


class HealthMonitor:
    def __init__(self, apps: Sequence[Handlers], data_dir: Path | None) -> None:
        self.data_dir = data_dir and data_dir.absolute()  # The app may change the current folder.
        self._hooks = [_HealthHook(app.name, app.hooks.health) for app in apps if app.hooks.health]
        self._frames, self._logins, self._queue = _Progress(), _Progress(), _Progress()
        self._sinks: dict[str, _SinkWatch] = {}
        self._found: list[str] = []  # By the last tick, which replaces the list.
        self._is_disk_full = False

    def faults(self) -> list[str]:
        faults = self._found + [fault for hook in self._hooks if (fault := hook.fault)]
        return [*faults, Cause.DISK_FULL.value] if self._is_disk_full else faults

    @contextmanager
    def calling_hooks(self, app_loop: AppLoop) -> Iterator[None]:
        """Inside the lifespans, whose resources a hook may check."""
        with ExitStack() as running:
            for hook in self._hooks:
                running.enter_context(hook.running(app_loop))
            if self.data_dir:
                running.enter_context(self._watching_disk(self.data_dir))
            yield

    @contextmanager
    def _watching_disk(self, folder: Path) -> Iterator[None]:
        """On a thread, since a network file system can take any time to answer."""

        def watch() -> None:
            while not is_stopping.wait(DISK_PERIOD_SECONDS):
                self._is_disk_full = _is_full(folder)

        is_stopping, self._is_disk_full = threading.Event(), _is_full(folder)
        with running_thread("disk", watch, is_stopping, JOIN_SECONDS):
            yield

    def tick(self, engine: Engine) -> None:
        now = time.monotonic()
        self._found = [*self._stalls(engine, now), *self._failing_sinks(engine, now)]

    def _stalls(self, engine: Engine, now: float) -> Iterator[str]:
        work = engine.workload()
        self._frames.note(work.frames_finished, now)
        self._logins.note(work.logins_finished, now)
        finished = work.frames_finished + work.logins_finished
        self._queue.note(finished, now, is_idle=not work.has_queue)

        on_threads = [turn for turn in engine.running_turns() if turn.seconds > STALL_SECONDS]
        stuck = engine.slow_handlers.longer_than(STALL_SECONDS)
        if (
            len(on_threads) >= work.threads
            or self._queue.is_stalled(now)
            or self._frames.holds_up_several([x for x in stuck if x.device is not None], now)
        ):
            yield Cause.FRAMES_STALLED.value
        has_no_slot = sum(turn.device is None for turn in on_threads) >= work.login_slots
        if has_no_slot or self._logins.holds_up_several(
            [turn for turn in stuck if turn.device is None], now
        ):
            yield Cause.LOGINS_STALLED.value

    def _failing_sinks(self, engine: Engine, now: float) -> Iterator[str]:
        for sink in engine.sinks.figures():
            name = sink["name"]
            if self._sinks.setdefault(name, _SinkWatch()).is_failing(sink, now):
                is_store = name.partition("#")[0] in STORE_SINKS
                yield f"{Cause.STORE_FAILING if is_store else Cause.SINK_FAILING} {name}"


def _is_full(folder: Path) -> bool:
    try:
        disk = shutil.disk_usage(folder)
    except OSError:  # If the folder has gone, the store says so.
        return False
    return disk.total > 0 and disk.free < LEAST_FREE_BYTES  # Some file systems report no size.


class _Progress:
    """When a count of finished work last changed, to within a tick."""

    def __init__(self) -> None:
        self._count = 0
        self._noted_at = self._changed_after = self._changed_by = time.monotonic()

    def note(self, count: int, now: float, *, is_idle: bool = False) -> bool:
        """Returns whether it has changed. Having nothing to do counts as a change."""
        if has_changed := count != self._count or is_idle:
            self._changed_after, self._changed_by = self._noted_at, now
        self._count, self._noted_at = count, now
        return has_changed

    def is_stalled(self, now: float) -> bool:
        return now - self._changed_by > STALL_SECONDS

    def holds_up_several(self, stuck: list[Turn], now: float) -> bool:
        """Whether calls of two devices or more have got stuck since anything last finished.

        One device's trouble is its own. Nor does a call count if later ones have finished, or two
        that hung long ago would take a server out of service whenever its devices fell quiet.
        """
        recent = [turn for turn in stuck if now - turn.seconds >= self._changed_after]
        return self.is_stalled(now) and len({x.device or x.connection for x in recent}) > 1


class _SinkWatch:
    def __init__(self) -> None:
        self._progress = _Progress()
        self._failures = 0
        self._failed_at = -math.inf  # Since its last success.

    def is_failing(self, sink: Mapping[str, Any], now: float) -> bool:
        """A sink with nothing left to try gets no call, and so can never show that it works.

        So its last failure counts only for a while. Otherwise a load balancer would keep away
        the very devices whose records could clear it.
        """
        failures = sink["failures"] + sink["timed_out"]
        has_failed, self._failures = failures != self._failures, failures
        if self._progress.note(sink["calls"] + sink["set_aside"], now):
            self._failed_at = -math.inf
            return False
        if has_failed or (sink["error"] and sink["backlog"]):
            self._failed_at = now
        hangs = sink["lag"] > STALL_SECONDS and self._progress.is_stalled(now)
        return hangs or now - self._failed_at < STALL_SECONDS


class _HealthHook:
    """Calls an @app.health hook on a thread of its own, one call at a time.

    A probe reads the last answer. So it never waits for the app, and cannot put load on it.
    """

    def __init__(self, app_name: str, function: Callable[[], object]) -> None:
        self._app_name = app_name
        self._function = function
        self._problem: str | None = "has not answered"
        self._deadline = math.inf  # Of the call under way.
        self._last_error: str | None = None
        self._is_stopping = threading.Event()

    @property
    def fault(self) -> str | None:
        problem = "has not answered" if time.monotonic() > self._deadline else self._problem
        return problem and f"{Cause.APP_UNHEALTHY} {self._app_name}: @app.health {problem}"

    @contextmanager
    def running(self, app_loop: AppLoop) -> Iterator[None]:
        thread = NamedThread("health", self._run, app_loop)
        thread.start()
        try:
            yield
        finally:
            self._is_stopping.set()
            thread.join(JOIN_SECONDS)  # Its call may never return.

    def _run(self, app_loop: AppLoop) -> None:
        while not self._is_stopping.is_set():
            self._deadline = time.monotonic() + HOOK_TIMEOUT_SECONDS
            self._problem = self._call(app_loop)
            self._deadline = math.inf
            self._is_stopping.wait(HOOK_PERIOD_SECONDS)

    def _call(self, app_loop: AppLoop) -> str | None:
        try:
            if inspect.isawaitable(answer := self._function()):
                answer = _await_in_time(answer, app_loop)
            problem = None if answer else "returned false"
        except BaseException as error:
            if self._last_error != summary(error) and not self._is_stopping.is_set():
                log.exception("the health hook of %s failed", self._app_name)
            self._last_error = summary(error)
            return "has not answered" if time.monotonic() > self._deadline else "raised"
        self._last_error = None
        return problem


def _await_in_time(call: Awaitable[object], app_loop: AppLoop) -> object:
    """Cancel a call that hangs, so that the next can find the app well again."""
    return app_loop.run(lambda: asyncio.wait_for(call, HOOK_TIMEOUT_SECONDS))
