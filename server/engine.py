"""The running parts of a server, put together on the loop's thread, and the order they stop in."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from bucketwheel.fastcore.hub import Hub
from bucketwheel.fastcore.reader import Reader
from bucketwheel.fastcore.stages import Pipeline, Step
from bucketwheel.fastcore.tasks import TaskQueue
from bucketwheel.fastcore.timeouts import Timeouts
from bucketwheel.fastcore.trace import Tracer
from bucketwheel.fastcore.turn import Handler, Runner, Turn
from bucketwheel.fastcore.watchdog import Watchdog
from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.acceptor import Acceptor, AcceptPolicy
from bucketwheel.server.app_loop import AppLoop
from bucketwheel.server.devices.announcer import OtherNodes
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.connections import Connections
from bucketwheel.server.devices.event_log import EventLog
from bucketwheel.server.devices.filters import Filters
from bucketwheel.server.devices.handlers import Handlers, Stage, name_of
from bucketwheel.server.devices.hooks import HookRunner
from bucketwheel.server.devices.listener import BoundListener
from bucketwheel.server.devices.registry import DeviceObserver, Registry, Replay
from bucketwheel.server.errors import RequestError
from bucketwheel.server.executor import Executor, ExecutorConfig, SlowHandlers
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import LoopCalls
from bucketwheel.server.net import signatures
from bucketwheel.server.net.listeners import default_max_connections, set_own_keepalive
from bucketwheel.server.ownership import EngineParts, Ownership
from bucketwheel.server.receiver import Receiver
from bucketwheel.server.setting_kinds import LONGEST_SECONDS
from bucketwheel.server.settings import Settings
from bucketwheel.server.sinks.failed import FailedFrame, FailedFrames
from bucketwheel.server.sinks.sink import SinkWriters
from bucketwheel.server.statistics import Counts, Statistics, Workload

DRAIN_POLL_SECONDS = 0.002
JOIN_SECONDS = 5.0
NAMES_SHOWN = 20
BUILT_IN_APPS = ("collector", *signatures.NAMES)
SENDER_SECONDS = 300.0  # How long a device is online after its last datagram.


class Engine:
    def __init__(
        self,
        settings: Settings,
        config: ExecutorConfig,
        listeners: list[BoundListener],
        filters: Filters,
        loop_calls: LoopCalls,
        on_crash: Callable[[], None],
        *,
        ownership: Ownership,
        accept_policy: AcceptPolicy,
        observers: Sequence[DeviceObserver],
        app_loop: AppLoop,
        events: EventLog,
        other_nodes: OtherNodes,
        sinks: SinkWriters,
        failed: FailedFrames | None,
    ) -> None:
        self._settings = settings
        self.listeners = listeners
        self._udp = [each for each in listeners if each.transport == "udp"]
        self._ownership = ownership
        self.sinks = sinks
        self.failed = failed
        self._loop = asyncio.get_running_loop()
        self._loop_calls = loop_calls
        self._counts = Counts()
        self._draining = self.has_stopped = False
        self.started_at = time.monotonic()
        self._hub = Hub(
            buckets=settings.buckets,
            max_buffered=settings.max_buffered,
            device_backlog=settings.device_backlog,
            drain_timeout=settings.drain_timeout,
        )
        self.tracer = Tracer(self._hub)
        self.table = self._hub.table
        self._timeouts = Timeouts(
            self._hub,
            login_timeout=settings.login_timeout or None,
            frame_timeout=settings.frame_timeout or None,
            write_timeout=settings.write_timeout or None,
            idle_timeout=settings.idle_timeout or None,
            sender_timeout=SENDER_SECONDS,
        )
        self._reader = Reader(self._hub, self._timeouts)
        apps = dict.fromkeys(app for each in listeners for app in each.listener.apps)
        self._handlers = {app: _handler(app, settings) for app in apps}
        pipelines = [each.steps for each in self._handlers.values() if isinstance(each, Pipeline)]
        self.steps = [step for steps in pipelines for step in steps]
        self._tasks = TaskQueue(
            settings.max_tasks, call_on_loop=app_loop.call, call_later=self._call_later
        )
        self._runner = Runner(
            self._hub,
            # The hooks need the registry, which needs this runner, so they are made below.
            on_login=lambda request: hooks.login(request),
            on_failure=lambda request, error: hooks.failure(request, error),
            check_frame=ownership.check_frame,
            queues=sinks.queues,
            new_async_turn=self._tasks.new_turn,
        )
        self._executor = Executor(
            config,
            self._runner,
            self._reader,
            max(pipelines, key=len, default=()),
            on_room=self._on_room,
            on_crash=on_crash,
        )
        self.registry = Registry(
            self._hub,
            settings,
            self._counts,
            [self._executor, ownership, *observers],
            events,
            other_nodes,
            ownership.node_name,
            ownership.is_authenticated,
            has_own_devices=not all(app.has_lasting_ids for app in apps),
        )
        hooks = HookRunner(self.registry, self._counts, ownership.admit, failed)
        self._hooks = hooks
        self.slow_handlers = SlowHandlers(self._runner, self._tasks, settings.slow_handler)
        self._max_connections = settings.max_connections or default_max_connections()
        self._watchdog = Watchdog(self._runner, self._reader)
        self._connections = Connections(
            self._handlers, self._hub, self._reader, self.registry, hooks, filters, on_crash
        )
        self.taps = self._connections.taps
        self._acceptor = Acceptor(
            [each for each in listeners if each.transport != "udp"],
            self._connections,
            self._counts,
            room=self._room,
            admit=self._admit,
            prepare_inherited=partial(set_own_keepalive, settings=settings),
            policy=accept_policy,
        )
        self._receiver = Receiver(
            self._udp,
            self._connections,
            filters,
            has_room=self._has_room_for_sender,
            admit=self._admit,
            policy=accept_policy,
        )
        self._threads = [
            NamedThread("reader", self._reader.run),
            NamedThread("watchdog", self._watchdog.run),
        ]

    def start(self) -> None:
        self._ownership.start(
            EngineParts(self._hub, self._runner, self.registry, self._connections, self._counts)
        )
        for thread in self._threads:
            thread.start()
        self._executor.start()
        self._loop.add_reader(self._hub.loop_wakeups.fd, self._take_reports)
        self._acceptor.resume()
        self._receiver.start()

    def tick(self) -> None:
        self._receiver.tick()
        self.registry.forget_overdue()
        self.sinks.tick()
        self.slow_handlers.log_new()
        self.registry.socket_limit.trim_identified()

    async def change(self, config: ExecutorConfig, give_up: Callable[[], bool]) -> None:
        await self._executor.change(config, self.registry.connections, give_up)
        self._acceptor.resume()

    async def stop(self, deadline: float, give_up: Callable[[], bool]) -> bool:
        """Drain, until done, the deadline or give_up(). Returns whether nothing was lost.

        Whatever it raises, no handler starts and no reply leaves once it has ended.
        """
        drained = False
        lost_before = self._connections.lost_input
        connections = self.registry.connections()
        try:
            drained = await self._drain(deadline, give_up)
        finally:
            self._stop_threads(wait=drained)
        if unread := [
            str(each) for each in connections if each._outbound.reason == CloseReason.WRITE_TIMEOUT
        ]:
            log.error("abandoned replies that were not being read, of %s", _first(unread))
        if lost := self._connections.lost_input - lost_before:
            log.error("discarded input of %d connections that will not send it again", lost)
        return drained and not (unread or lost)

    async def _drain(self, deadline: float, give_up: Callable[[], bool]) -> bool:
        self._draining = True
        self._acceptor.stop(self._settings.backlog)
        self._receiver.stop()
        # A peer that never reads must not use up the time that its own frames need.
        self._timeouts.shorten_write_timeout(max(deadline - time.monotonic(), 0) / 2)
        for connection in self.registry.connections():
            connection._outbound.drain(CloseReason.SHUTDOWN)

        async def wait_while(is_busy: Callable[[], bool]) -> bool:
            """Returns whether it is still busy."""
            while is_busy() and time.monotonic() < deadline and not give_up():
                self.sinks.tick()
                await asyncio.sleep(DRAIN_POLL_SECONDS)
            return is_busy()

        if await wait_while(self._has_connections) and self._report_abandoned():
            return False
        # What hooks put with no frame. The app's own threads may go on putting, so not for theirs.
        closed_at = time.monotonic()
        if await wait_while(lambda: self.sinks.lag > time.monotonic() - closed_at):
            log.error("abandoned records that their sink had not written")
            return False
        return True

    def _stop_threads(self, *, wait: bool) -> None:
        self.has_stopped = True
        with ExitStack() as steps:  # Last in, first out, and each runs even if one has raised.
            steps.callback(self._receiver.close)
            steps.callback(self.registry.close)
            steps.callback(self._hub.close)
            steps.callback(self._stop_reader)
            steps.callback(self._tasks.close)
            if not wait:
                steps.callback(self.sinks.close)
            steps.callback(self._executor.stop, wait=wait)
            steps.callback(self._ownership.stop)
            self._loop.remove_reader(self._hub.loop_wakeups.fd)

    def _stop_reader(self) -> None:
        while self._acceptor.waiting:
            self._connections.start(self._acceptor.waiting.popleft())  # For the reader to close.
        self._reader.stop()
        self._watchdog.stop()
        for thread in self._threads:
            if thread.is_alive():
                thread.join(JOIN_SECONDS)

    def replay(self, frames: Sequence[FailedFrame]) -> Replay:
        """Post failed frames to their devices. Raises RequestError if one has no app here."""
        apps = [self._app_of(each) for each in frames]
        return self.registry.replay(
            [(each, app, self._handlers[app]) for each, app in zip(frames, apps, strict=True)]
        )

    def _app_of(self, frame: FailedFrame) -> Handlers:
        served = [(app, each) for each in self.listeners for app in each.listener.apps]
        if named := [(app, each) for app, each in served if app.name == frame.app]:
            # Apps with one name may have different options, so prefer that of its own listener.
            place = frame.local[1], frame.transport
            return max(named, key=lambda pair: (pair[1].port, pair[1].transport) == place)[0]
        own = [app for app in self._handlers if app.name not in BUILT_IN_APPS]
        if len(own) == 1 and frame.app not in BUILT_IN_APPS:  # Its module has been renamed.
            return own[0]
        raise RequestError(
            f"Frame {frame.id} stays: its app, {frame.app!r:.100}, is not one of this server's.",
            409,
        )

    def running_turns(self) -> list[Turn]:
        return self._runner.running_turns()

    def unfinished_turns(self) -> list[Turn]:
        """Those on a worker, and the calls of async hooks."""
        return [*self._runner.running_turns(), *self._tasks.running_turns()]

    def workload(self) -> Workload:
        counters = self._hub.counters()
        return Workload(
            frames_finished=counters["frames"],
            logins_finished=self._hooks.logins_finished,
            has_queue=counters["table_depth"] > 0 or self._runner.has_waiting_turns(),
            threads=self._executor.config.threads,
            login_slots=self._executor.paradigm.max_logins(),
        )

    def histograms(self) -> dict[str, tuple[tuple[int, ...], float]]:
        return self._hub.histograms()

    def statistics(self) -> Statistics:
        native, counts = self._hub.counters(), self._counts.snapshot()
        native["discarded_bytes"] += counts["discarded_bytes"]
        return Statistics(
            **native,
            **self.registry.sizes(),
            threads_alive=self._executor.paradigm.threads.alive,
            tasks=len(self._tasks),
            errors=counts["errors"],
            discarded_frames=counts["discarded_frames"],
            accept_pauses=counts["accept_pauses"],
            id_conflicts=counts["id_conflicts"],
            claims=counts["claims"],
            handovers=counts["handovers"],
            superseded_frames=counts["superseded_frames"],
            closes=dict(self._connections.closes.snapshot()),
        )

    def _call_later(self, seconds: float, function: Callable[[], None]) -> None:
        def call() -> None:
            if not self.has_stopped:
                function()

        self._loop_calls.call(lambda: self._loop.call_later(min(seconds, LONGEST_SECONDS), call))

    def _take_reports(self) -> None:
        self._connections.take_reports()
        if self._acceptor.is_paused:
            self._acceptor.resume()  # A close makes room.

    def _room(self) -> int:
        taken = self.registry.socket_count - self._senders + len(self._acceptor.waiting)
        room = min(self._max_connections - taken, self._executor.room_for_connections())
        return max(room, 0)

    @property
    def _senders(self) -> int:
        return sum(each.connections for each in self._udp)

    def _has_room_for_sender(self) -> bool:
        """Senders have a limit of their own, so that a flood of them does not stop accepting."""
        senders = self._senders - len(self.registry.closing_senders)
        return senders < self._max_connections and self._executor.room_for_connections() > 0

    def _admit(self, connection: Connection) -> bool:
        if not self._executor.connection_opened(connection):
            return False
        if self._draining:
            self._loop.call_soon(connection._outbound.drain, CloseReason.SHUTDOWN)
        return True

    def _on_room(self) -> None:
        if self._acceptor.is_paused:
            self._loop_calls.call(self._acceptor.resume)

    def _has_connections(self) -> bool:
        return bool(self._acceptor.waiting) or not self.registry.is_empty

    def _report_abandoned(self) -> bool:
        """Name what is left undone. False if the only wait was for peers to finish closing."""
        connections = [*self.registry.connections(), *self._acceptor.waiting]
        undone = {each: each._outbound.pending for each in connections if each._outbound.has_work}
        running = self.unfinished_turns()
        if not (undone or running or self._hub.counters()["table_depth"]):
            return False
        self._counts.add("discarded_frames", sum(undone.values()))
        log.error(
            "abandoned %d unanswered frames, and any unread input or unsent replies, of %d "
            "connections: %s. Handlers still running: %s",
            sum(undone.values()),
            len(undone),
            _first([f"{name} ({frames} frames)" for name, frames in undone.items()]),
            _first([repr(turn.device.id) if turn.device else "a login" for turn in running]),
        )
        return True


def _handler(app: Handlers, settings: Settings) -> Handler:
    if app.stages:
        return Pipeline(_step(stage, settings) for stage in app.stages)
    return Handler(app.hooks.message, app.batch, app.ordered)


def _step(stage: Stage, settings: Settings) -> Step:
    capacity = stage.buffer or max(stage.batch or 1, settings.device_backlog)
    return Step(stage.name or name_of(stage.function), stage.function, stage.batch, capacity)


def _first(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return (", ".join(names[:NAMES_SHOWN]) or "none") + more
