"""Run an App on threads of its own, inside any program.

    with Server(app, paradigm="thread-pool", port=0) as server:
        ...  # connect to server.port

It installs no signal handler, and writes to the disk only if given data_dir.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import uvloop

from bucketwheel import paradigms
from bucketwheel.server import data_dir
from bucketwheel.server.app import App
from bucketwheel.server.devices.connection import format_address, unmapped
from bucketwheel.server.engine import Engine
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import RateLimit, log
from bucketwheel.server.net.filters import Filters
from bucketwheel.server.net.listening import listen, raise_descriptor_limit
from bucketwheel.server.settings import Settings
from bucketwheel.server.statistics import Statistics

TICK_SECONDS = 0.25
# Abandoned handlers may hold what the lifespan wants to close, so it is not waited for long.
LAST_WORDS_SECONDS = 2.0


class Server:
    host: str  # These three are set by start().
    port: int
    address: str
    _engine: Engine

    def __init__(
        self,
        app: App,
        settings: Settings | None = None,
        /,
        *,
        sockets: Sequence[socket.socket] = (),
        **overrides: Any,
    ) -> None:
        """Each other keyword is a field of Settings.

        Listening `sockets` take the place of host and port. They stay the caller's, and a stop
        leaves them open, with their queues, for the next server.
        """
        self._sockets = sockets
        self.app = app
        self.settings = (settings or Settings()).updated(overrides)
        try:
            self._paradigm = paradigms.load(self.settings.paradigm)
        except paradigms.UnknownParadigm as error:
            raise StartupError(str(error)) from None
        self._thread = threading.Thread(target=self._serve, name="bucketwheel-loop", daemon=True)
        self._started: Future[None] = Future()
        self._rate_limit = RateLimit()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_requested = asyncio.Event()
        self._stop_requests = 0
        self._abandoned = False
        self._stopped_cleanly = False

    @property
    def paradigm_name(self) -> str:
        names = {kind: name for name, kind in paradigms.PARADIGMS.items()}
        kind = self._paradigm
        return names.get(kind, f"{kind.__module__}:{kind.__qualname__}")

    @property
    def threads(self) -> int:
        """The limit in force."""
        return self.settings.threads or self._paradigm.default_threads

    def statistics(self) -> Statistics:
        return self._engine.statistics()

    def start(self) -> None:
        """Return once it is accepting. Raises StartupError, or whatever the lifespan raised."""
        if self.app.hooks.message is None:
            raise StartupError("The app has no handler. Decorate a function with @app.message.")
        if self.settings.device_secret_file and self.app.hooks.setup is None:
            raise StartupError(
                "This app would ignore --device-secret-file, which is the collector's. "
                "Check tokens in its own @app.login hook."
            )
        self._thread.start()
        if error := self._started.exception():
            self._thread.join()
            raise error

    def request_stop(self) -> None:
        """Begin the drain, or on a second call give it up. Safe in a signal handler."""
        self._stop_requests += 1
        if self._loop is not None:
            with suppress(RuntimeError):  # It has stopped already.
                self._loop.call_soon_threadsafe(self._stop_requested.set)

    def wait(self) -> bool:
        """Block until it has stopped. False if it abandoned anything, which it has then logged."""
        deadline = float("inf")
        while self._thread.is_alive() and time.monotonic() < deadline:
            if self._abandoned or self._stop_requests > 1:
                deadline = min(deadline, time.monotonic() + LAST_WORDS_SECONDS)
            self._thread.join(TICK_SECONDS)  # In slices, so that signal handlers get to run.
        return self._stopped_cleanly

    def stop(self) -> bool:
        """Stop accepting, handle what has arrived, flush and close. Harmless a second time."""
        if not self._stop_requests:
            self.request_stop()
        return self.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _serve(self) -> None:
        try:
            with ExitStack() as resources:
                log.addFilter(self._rate_limit)
                resources.callback(log.removeFilter, self._rate_limit)
                resources.callback(self._rate_limit.summarise)
                if self.settings.data_dir is not None:
                    resources.enter_context(data_dir.claim(self.settings.data_dir))
                raise_descriptor_limit()
                filters = Filters(self.settings)
                listeners = resources.enter_context(listen(self.settings, self._sockets))
                if self.app.hooks.setup is not None:
                    hosts = [unmapped(each.getsockname()[0]) for each in listeners]
                    self.app.hooks.setup(self.settings, hosts)
                if self.app.hooks.lifespan is not None:
                    resources.enter_context(contextmanager(self.app.hooks.lifespan)())
                self._abandoned = not uvloop.run(self._run(listeners, filters))
            self._stopped_cleanly = not self._abandoned
        except BaseException as error:
            if self._started.done():
                log.exception("the server failed to stop cleanly")
            else:
                self._started.set_exception(error)

    async def _run(self, listeners: list[socket.socket], filters: Filters) -> bool:
        self.host, self.port = listeners[0].getsockname()[:2]
        self.address = format_address(self.host, self.port)
        self._loop = asyncio.get_running_loop()
        self._engine = Engine(
            self.app,
            self.settings,
            self._paradigm,
            listeners,
            filters,
            self.request_stop,
            inherited=bool(self._sockets),
        )
        self._engine.start()
        self._started.set_result(None)
        while not self._stop_requests:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop_requested.wait(), TICK_SECONDS)
            self._engine.tick()
            self._rate_limit.tick()
            filters.tick()
        return await self._engine.stop(give_up=lambda: self._stop_requests > 1)
