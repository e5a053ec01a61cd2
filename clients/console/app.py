"""Put the screens at their addresses, behind the guard, and serve them until a signal.

NiceGUI keeps its pages in globals, so a process serves one console.
"""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import nicegui
import uvicorn
from fastapi import FastAPI
from nicegui import ui
from starlette.requests import Request
from starlette.responses import Response

from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.console.device import CSV_PATH, DeviceScreen, download_csv
from bucketwheel.clients.console.devices import Devices
from bucketwheel.clients.console.failed import FailedFrames
from bucketwheel.clients.console.guard import Guard
from bucketwheel.clients.console.job import JobScreen
from bucketwheel.clients.console.jobs import JobsScreen
from bucketwheel.clients.console.monitor import SAMPLE_SECONDS, Monitor
from bucketwheel.clients.console.overview import Overview
from bucketwheel.clients.console.scheduler import Scheduler
from bucketwheel.clients.console.tracing import Tracing

STOP_SECONDS = 2
# NiceGUI allows 2 s. A busy browser or a slow tunnel would reload the page, and lose what is typed.
PONG_SECONDS = 30
ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32"><circle cx="16" cy="16" r="11" '
    'fill="none" stroke="#2f81d6" stroke-width="8" stroke-dasharray="6.6 2.04"/></svg>'
)


def serve(
    connect: Callable[[], AdminClient],
    listener: socket.socket,
    map_tiles: str | None,
    announce: Callable[[str], None],
) -> None:
    """`announce` is given the address, with its token, once the console can answer."""
    monitor = Monitor(connect)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        nicegui.core.sio.eio.ping_timeout = PONG_SECONDS
        await monitor.sample()
        nicegui.app.timer(SAMPLE_SECONDS, monitor.sample, immediate=False)
        announce(guard.address)
        yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    guard = Guard(app, listener.getsockname()[1], map_tiles)

    @app.get(CSV_PATH)
    async def csv(request: Request) -> Response:
        return await download_csv(monitor, request)

    _add_screens(monitor, map_tiles)
    ui.run_with(
        app,
        favicon=ICON,
        dark=None,  # As the system has it.
        language="en-US",
        tailwind=False,  # It compiles its styles in the browser, at each load.
        gzip_middleware_factory=None,
        show_welcome_message=False,
        cache_control_directives="private, max-age=31536000, immutable",
    )
    config = uvicorn.Config(
        guard,
        log_level="warning",
        access_log=False,  # It would show the token.
        proxy_headers=False,
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=STOP_SECONDS,
    )
    uvicorn.Server(config).run([listener])


def _add_screens(monitor: Monitor, map_tiles: str | None) -> None:
    tracing = Tracing(monitor)

    @ui.page("/")
    def overview() -> None:
        Overview(monitor)

    @ui.page("/scheduler")
    def scheduler() -> None:
        Scheduler(monitor, tracing)

    @ui.page("/devices")
    def devices() -> None:
        Devices(monitor)

    @ui.page("/device")
    def device() -> None:
        DeviceScreen(monitor, map_tiles)

    @ui.page("/jobs")
    def jobs() -> None:
        JobsScreen(monitor)

    @ui.page("/jobs/{id:int}")
    def job(id: int) -> None:
        JobScreen(monitor, id)

    @ui.page("/failed")
    def failed() -> None:
        FailedFrames(monitor)
