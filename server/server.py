"""Run an App on threads of its own, inside any program.

    with Server(app, paradigm="thread-pool", port=0) as server:
        ...  # connect to server.port

It installs no signal handler, and writes to the disk only if given data_dir.

An exception on its loop stops it as a signal would: it drains, and only then ends the lifespan.
"""

import asyncio
import inspect
import socket
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from functools import partial
from typing import Any, Self, Unpack, cast

import uvloop

from bucketwheel.clients.descriptors import raise_descriptor_limit
from bucketwheel.fastcore.turn import current_turn
from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server import forks
from bucketwheel.server.admin.listeners import AdminListener, url_of
from bucketwheel.server.app import App
from bucketwheel.server.app_loop import AppLoop
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.filters import Filters
from bucketwheel.server.devices.listener import BoundListener, Listener
from bucketwheel.server.engine import DRAIN_POLL_SECONDS, Engine
from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.jobs.polling import Poller
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.jobs.service import Jobs
from bucketwheel.server.jobs.templates import AppJobs, TemplateCatalogue
from bucketwheel.server.locks import LockProvider
from bucketwheel.server.log_queue import flush_logs, queued_server_log
from bucketwheel.server.logs import RateLimit, log
from bucketwheel.server.net.listeners import format_address, is_loopback, listen
from bucketwheel.server.readings.service import start_readings, store_folder
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.settings import AllSettings, ChangeableSettings, Settings
from bucketwheel.server.sinks.failed import FailedFrames
from bucketwheel.server.sinks.sink import SinkWriters
from bucketwheel.server.statistics import Statistics
from bucketwheel.server.wiring import Wiring

TICK_SECONDS = 0.25
# Abandoned handlers may hold what the lifespan wants to close, so it is not waited for long.
HURRIED_CLOSE_SECONDS = 2.0
LEAST_CLOSING_SECONDS = 5.0  # So that a short drain time-out does not cut an ordinary close short.
JOBS_SHARE_OF_DRAIN = 0.8  # So that a stuck job leaves time for the frames that have arrived.
# Settings that only an app's setup hook can act on, and what to say if none would.
FOR_SETUP_HOOKS = {
    "device_secret_file": "This app would ignore --device-secret-file, which is the collector's. "
    "Check tokens in its own @app.login hook.",
    "allow_devices": "This app would ignore --allow-devices, which is the built-in protocols'. "
    "Check ids in its own @app.login hook, or give the collector --device-secret-file.",
}


class Server:
    """Serves an App on threads of its own. Use it in a `with` block, or call start() and stop()."""

    host: str  # These five are set by start(). The host and the port are the first listener's.
    port: int
    ports: list[int]
    """Each listener's, in their order."""
    addresses: list[tuple[str, int]]
    jobs: Jobs
    admin_url: str | None = None  # And this, given admin_port.
    _admin_listeners: Sequence[AdminListener]
    health_url: str | None = None  # Given health_port.
    _health_sockets: Sequence[socket.socket]

    def __init__(
        self,
        app: App | Sequence[Listener],
        settings: Settings | None = None,
        /,
        *,
        sockets: Sequence[socket.socket] = (),
        wiring: Callable[[Runtime], Wiring] | None = None,
        **overrides: Unpack[AllSettings],
    ) -> None:
        """Each other keyword is a field of Settings. Listeners take the place of its port.

        Listening `sockets` take the place of host and port, or each serves the Listener with its
        port. They stay the caller's, and a stop leaves them open, with their queues, for the next
        server.
        """
        self._sockets = sockets
        settings = (settings or Settings()).updated(overrides)
        self._has_listeners = isinstance(app, Sequence)
        self._listeners = _listeners_of(app, settings)
        served = dict.fromkeys(app for each in self._listeners for app in each.apps)
        self._apps = cast(list[App], list(served))
        self.app = self._apps[0]
        if settings.admin_port is not None and settings.data_dir is None:
            raise SettingError("admin_port needs a data_dir, to keep its token in.")
        self._runtime = Runtime(self._apps, settings)
        self.wiring = (wiring or _default_wiring)(self._runtime)
        if settings.processes is not None and not self.wiring.is_supervised:
            raise SettingError(
                "A Server runs in this one process, so it cannot take processes. "
                "Use the command: bucketwheel serve MODULE:APP --processes N."
            )
        self._thread = NamedThread("loop", self._serve)
        self._started: Future[None] = Future()
        self._rate_limit = RateLimit()
        self._app_loop = AppLoop()
        self._failed: FailedFrames | None = None
        self._pool = Pool(self.settings.job_threads)
        self._failure: BaseException | None = None  # The first that was raised on the loop.
        self._closing_deadline = float("inf")  # For the lifespan, once the drain has ended.
        self._stopped_cleanly: bool | None = None  # None until all is closed.

    @property
    def paradigm_name(self) -> str:
        return self._runtime.paradigm_name

    @property
    def strategy_name(self) -> str:
        return self._runtime.strategy_name

    @property
    def threads(self) -> int:
        """The limit in force."""
        engine = self._runtime.engine
        return engine.thread_limit if engine else self._runtime.executor_config.threads

    @property
    def most_threads(self) -> int:
        """The highest that `threads` can become, which is more if the pool sizes itself."""
        return self._runtime.executor_config.most_threads

    @property
    def settings(self) -> Settings:
        """Those in force, which change() replaces."""
        return self._runtime.settings

    @property
    def address(self) -> str:
        return self._runtime.address

    @property
    def is_stopping(self) -> bool:
        return self._runtime.is_stopping

    @property
    def is_hurried(self) -> bool:
        """Whether a second request has given the drain up."""
        return self._runtime.is_hurried

    @property
    def closing_seconds(self) -> float:
        """How long the app may take to close, after the drain."""
        return max(self.settings.drain_timeout, LEAST_CLOSING_SECONDS)

    def statistics(self) -> Statistics:
        """A snapshot of the counters, from any thread."""
        return self._engine.statistics()

    def start(self) -> None:
        """Return once it is accepting. Raises StartupError, or whatever the lifespan raised."""
        for app in self._apps:
            app.check()
        for listener in self._listeners:
            listener.check()
        for name, problem in FOR_SETUP_HOOKS.items():
            if getattr(self.settings, name) and not any(
                app.hooks.setup and name not in app.ignored_settings for app in self._apps
            ):
                raise StartupError(problem)
        self._thread.start()
        while not futures.wait([self._started], TICK_SECONDS).done:
            pass  # In slices: a signal that comes just before an endless wait is never handled.
        if error := self._started.exception():
            self._thread.join()
            raise error

    def change(self, **changes: Unpack[ChangeableSettings]) -> None:
        """Change settings while it runs, or raise SettingError and change nothing.

        A new paradigm, or fewer threads, waits for running turns to end. So a hook may not call it.
        """
        if current_turn() is not None:
            raise SettingError("A hook cannot change the server: it would wait for itself.")
        stopped = SettingError("Nothing was changed: the server is not running.")
        self._runtime.loop_calls.run(lambda: self._runtime.change(changes), stopped)

    def device(self, id: str) -> Device | None:
        """The device with this id, if it is online or its `state` is still kept."""
        return self._engine.registry.find(id)

    def send(self, id: str, data: bytes) -> None:
        """Send at once, from any thread. Raises ConnectionError if the device is offline.

        In a cluster it may be on any node, and this waits for that node to take the frame.
        """
        self.wiring.send(id, data)

    def request_stop(self) -> None:
        """Begin the drain, or on a second call give it up. Safe in a signal handler."""
        self._runtime.request_stop()

    def wait(self) -> bool:
        """Block until it has stopped. False if it failed or abandoned anything, which it logs."""
        while self._thread.is_alive() and time.monotonic() < self._closing_deadline:
            if self.is_hurried:
                self._close_within(HURRIED_CLOSE_SECONDS)
            self._thread.join(TICK_SECONDS)  # In slices, so that signal handlers get to run.
        if self._thread.is_alive():
            if self._stopped_cleanly is None:
                log.error("abandoned the stop: the app's lifespan had not ended")
            flush_logs()
        return bool(self._stopped_cleanly)

    def stop(self) -> bool:
        """Stop accepting, and drain every connection. Harmless a second time."""
        if not self.is_stopping:
            self.request_stop()
        return self.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def _engine(self) -> Engine:
        return self._runtime.running_engine

    def _close_within(self, seconds: float) -> None:
        self._closing_deadline = min(self._closing_deadline, time.monotonic() + seconds)

    def _fail(self, error: BaseException) -> None:
        if self._started.done():
            log.error("the server has failed, so it stops", exc_info=error)
        self._failure = self._failure or error
        self._runtime.crash()

    @contextmanager
    def _failing_safely(self) -> Iterator[None]:
        """An exception in the block stops the server, and skips no later step of the stop."""
        try:
            yield
        except BaseException as error:
            self._fail(error)

    def _serve(self) -> None:
        with ExitStack() as logging:
            is_drained = False
            with self._failing_safely():
                logging.enter_context(queued_server_log())
                log.addFilter(self._rate_limit)
                logging.callback(log.removeFilter, self._rate_limit)
                logging.callback(self._rate_limit.summarise)
                is_drained = self._open_and_run()
            self._stopped_cleanly = is_drained and not self._runtime.has_crashed
        if not self._started.done():
            self._started.set_exception(self._failure)

    def _open_and_run(self) -> bool:
        """Returns whether nothing was abandoned."""
        with ExitStack() as resources:
            raise_descriptor_limit()
            folder = self.settings.data_dir
            self._admin_listeners = self.wiring.open_folder(resources)
            self.admin_url = self._admin_listeners[-1].url if self._admin_listeners else None
            self._health_sockets = self.wiring.open_health_port(resources)
            self.health_url = url_of(self._health_sockets)
            resources.enter_context(self._runtime.known.opened())
            catalogue = TemplateCatalogue(
                [AppJobs(x, x.jobs, x.job_dispatch, x.on_job_done) for x in self._apps]
            )
            self._scheduler = self.wiring.scheduler_client(catalogue, self._pool)
            self.jobs = Jobs(catalogue, self._scheduler)
            self._runtime.job_totals = self.jobs._totals if catalogue.templates else None
            resources.enter_context(self._scheduler.opened(folder))
            filters = Filters(self.settings)
            listeners = self._listen(resources)
            for app in self._apps:
                self._set_up(app, listeners)
            self.wiring.join_cluster(resources)
            locks = resources.enter_context(closing(LockProvider(self.wiring.node, folder)))
            for app in self._apps:
                resources.enter_context(app.locks.served_by(locks))
            resources.callback(self._app_loop.close)
            self._start_sinks(resources)  # Around the lifespans, which may put to them.
            for app in self._apps:
                self._begin_lifespan(app, resources)
            is_drained = False
            with self._failing_safely(), ExitStack() as serving:
                serving.enter_context(self._runtime.known.recording(self.wiring.is_elsewhere()))
                if forwarding := self._runtime.forwarding:  # A function may need the lifespan.
                    serving.enter_context(forwarding.running(lambda: self.is_hurried))
                serving.enter_context(self._runtime.health.calling_hooks(self._app_loop))
                is_drained = self._run_loop(self._run(listeners, filters))
            self._close_within(self.closing_seconds if is_drained else HURRIED_CLOSE_SECONDS)
            if not is_drained:
                self.wiring.note_abandoned_work()
            return is_drained

    def _listen(self, resources: ExitStack) -> list[BoundListener]:
        endpoints = [each.endpoint(self.settings.host) for each in self._listeners]
        ports = resources.enter_context(
            listen(self.settings, self._sockets, endpoints if self._has_listeners else None)
        )
        sockets = [each for port in ports for each in port.sockets]
        sockets += [admin_listener.listener for admin_listener in self._admin_listeners]
        sockets += self._health_sockets
        resources.callback(forks.guard(sockets, spared=self._sockets))
        self.host, self.port = ports[0].address
        self.ports = [port.address[1] for port in ports]
        self.addresses = [port.address for port in ports]
        self._runtime.address = format_address(self.host, self.port)
        return list(map(BoundListener, self._listeners, ports))

    def _set_up(self, app: App, listeners: list[BoundListener]) -> None:
        """Its hook is told of --tls-client-ca only if that guards each of its public listeners."""
        if app.hooks.setup is None:
            return
        own = [each for each in listeners if app in each.listener.apps]
        plain = [each for each in own if each.transport != "tls"]
        settings = self.settings
        if plain == own or not all(is_loopback(host) for each in plain for host in each.hosts):
            settings = settings.updated({"tls_client_ca": None})
        app.hooks.setup(settings, list(dict.fromkeys(host for each in own for host in each.hosts)))

    def _begin_lifespan(self, app: App, resources: ExitStack) -> None:
        if inspect.isasyncgenfunction(lifespan := app.hooks.lifespan):
            manager = asynccontextmanager(lifespan)()
            resources.enter_context(self._app_loop.entered(manager, self._fail))
        elif lifespan is not None:
            resources.enter_context(contextmanager(lifespan)())

    def _start_sinks(self, resources: ExitStack) -> None:
        settings = self.settings
        self._sinks = SinkWriters(self._app_loop, resources)
        for sink in dict.fromkeys(sink for app in self._apps for sink in app.sinks):
            self._sinks.start_own(sink)
        readings = [app.readings for app in self._apps]
        self._runtime.forwarding = start_readings(
            readings, settings, self._sinks, self._app_loop, resources
        )
        if (folder := store_folder(readings, settings)) is not None:
            self._runtime.readings_folder = folder.absolute()  # The app may change the current one.
        if settings.data_dir is not None:
            self._failed = FailedFrames(settings.data_dir, settings.max_failed)
            resources.callback(self._failed.close)
            self._sinks.start(self._failed.writer)

    def _run_loop(self, main: Coroutine[Any, Any, bool]) -> bool:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            loop = runner.get_loop()
            loop.set_exception_handler(self._on_loop_error)
            task = loop.create_task(main)
            while not task.done():
                # SystemExit in any callback or task stops the loop, which the drain still needs.
                with self._failing_safely():
                    loop.run_until_complete(task)
            return not task.cancelled() and task.exception() is None and task.result()

    def _on_loop_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """An exception in one of our callbacks stops the server. One in a library's is logged."""
        error = context.get("exception")
        frames = traceback.walk_tb(error and error.__traceback__)
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        if error and "handle" in context and any(m.startswith("bucketwheel.") for m in modules):
            self._fail(error)
        else:
            log.error("on the server's loop: %s", context["message"], exc_info=error)

    async def _run(self, listeners: list[BoundListener], filters: Filters) -> bool:
        runtime = self._runtime
        self.wiring.prepare_start()
        pollers = [
            Poller(poll, partial(self._is_of_app, app), self._pool)
            for app in self._apps
            for poll in app.polls
        ]
        runtime.engine = Engine(
            runtime.settings,
            runtime.executor_config,
            listeners,
            filters,
            runtime.loop_calls,
            runtime.crash,
            ownership=self.wiring.ownership(),
            accept_policy=self.wiring.accept_policy(),
            observers=[self._scheduler, *runtime.known.observers, *pollers],
            app_loop=self._app_loop,
            events=runtime.events,
            other_nodes=self.wiring.other_nodes(),
            sinks=self._sinks,
            failed=self._failed,
        )
        with self._runtime.loop_calls.serving():
            async with AsyncExitStack() as admin_api:
                with self._failing_safely():
                    self._scheduler.start(self._engine.registry)
                    await admin_api.enter_async_context(
                        self.wiring.admin_api(self._admin_listeners, self.jobs)
                    )
                    await admin_api.enter_async_context(
                        self.wiring.health_api(self._health_sockets)
                    )
                    await self._run_engine(filters, pollers)
                return await self._drain()

    async def _run_engine(self, filters: Filters, pollers: list[Poller]) -> None:
        self._engine.start()
        with ExitStack() as polling:
            for poller in pollers:
                polling.enter_context(poller.running())
            if self._failure is not None:  # In a callback, during the start.
                return
            self.wiring.announce("running")
            self._started.set_result(None)
            while not self.is_stopping:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._runtime.stop_requested.wait(), TICK_SECONDS)
                self._engine.tick()
                self._runtime.health.tick(self._engine)
                self._rate_limit.tick()
                filters.tick()

    def _is_of_app(self, app: App, device: Device) -> bool:
        return len(self._apps) == 1 or device._current._app is app

    async def _drain(self) -> bool:
        """Returns whether nothing was abandoned."""
        jobs_ended = drained = False
        async with self._runtime.changing:
            deadline = time.monotonic() + self.settings.drain_timeout
            with self._failing_safely():
                jobs_ended = await self._end_jobs()
            with self._failing_safely():
                # Only after the jobs end: this node may have to lead, to store their outcomes.
                self.wiring.announce("draining")
            with self._failing_safely():
                # After a failed start there may be no worker to wait for.
                drained = await self._engine.stop(
                    deadline, give_up=lambda: self.is_hurried or not self._started.done()
                )
        return jobs_ended and drained

    async def _end_jobs(self) -> bool:
        """Before any connection closes, since what is running may wait for a device's answer."""
        deadline = time.monotonic() + self.settings.drain_timeout * JOBS_SHARE_OF_DRAIN
        self._pool.close()
        with self._failing_safely():
            self._scheduler.drain()
        while (
            self._pool.running
            or self._scheduler.has_unstored_outcomes
            or self.wiring.has_commands_to_finish
        ):
            if time.monotonic() >= deadline or self.is_hurried:
                break
            await asyncio.sleep(DRAIN_POLL_SECONDS)
        running, is_owed = self._pool.running, self._scheduler.has_unstored_outcomes
        self._scheduler.close()
        if running:
            log.error("abandoned %d partitions or polls that were still running", running)
        elif is_owed:
            log.error("abandoned the outcomes of partitions, which no leader said it had stored")
        return not (running or is_owed)


def _listeners_of(served: App | Sequence[Listener], settings: Settings) -> list[Listener]:
    """Raises SettingError."""
    if not isinstance(served, Sequence):
        if settings.listen:
            raise SettingError(
                "listen is for the command. Give Server a list: Server([Listener(app, port), ...])."
            )
        return [Listener(served, settings.port, transport="tls" if settings.tls_cert else "tcp")]
    if not served or not all(isinstance(each, Listener) for each in served):
        raise SettingError(f"A Server takes an App or a list of Listeners, not {served!r:.80}.")
    has_tls = any(each.transport == "tls" for each in served)
    if has_tls and not settings.tls_cert:
        raise SettingError("A listener with /tls needs --tls-cert.")
    if settings.tls_cert and not has_tls:
        raise SettingError(
            "--tls-cert needs a listener with /tls, such as --listen syslog=6514/tls, "
            "or nothing would be encrypted."
        )
    return list(served)


def _default_wiring(runtime: Runtime) -> Wiring:
    if not runtime.settings.etcd:
        return Wiring(runtime)
    from bucketwheel.server.cluster_wiring import ClusterWiring  # Only a cluster pays for it.

    return ClusterWiring(runtime)
