"""HTTP for the admin API: who is let in, how many, and what an error looks like."""

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from bucketwheel.server.admin.doors import Door
from bucketwheel.server.cluster.calls import Declined
from bucketwheel.server.devices.device import MAX_ID_LENGTH
from bucketwheel.server.logs import log

MAX_CONNECTIONS = 64  # At each door. One more closes the oldest, so idlers lock nobody out.
MAX_LINE_BYTES = 16 * MAX_ID_LENGTH  # A character can take 12 bytes in a URL.
LAST_ANSWERS_SECONDS = 0.25  # For requests that are under way when the server has drained.
# At doors that workers share, since there a client has no reason to expect a stop:
FIRST_WORDS_SECONDS = 0.25  # For a connection that was just accepted to make its request,
SHARED_LAST_ANSWERS_SECONDS = 2.0  # and for that to be answered.
POLL_SECONDS = 0.02
DISPENSABLE = web.AppKey("dispensable", set[asyncio.Task[Any]])

# Waits until this worker is stopping, then says whether another is there to serve the doors.
IsRelieved = Callable[[], Awaitable[bool]]


@asynccontextmanager
async def serving(
    doors: Sequence[Door], routes: Sequence[web.RouteDef], is_relieved: IsRelieved | None = None
) -> AsyncIterator[None]:
    patience = SHARED_LAST_ANSWERS_SECONDS if is_relieved else LAST_ANSWERS_SECONDS
    async with AsyncExitStack() as running:
        entrances = []
        for door in doors:
            guards = [] if door.token is None else [_bearers_of(door.token)]
            app = web.Application(middlewares=[*guards, _errors_as_json])
            app.add_routes(routes)
            app[DISPENSABLE] = set()
            app.on_shutdown.append(_hang_up_on_the_dispensable)
            runner = web.AppRunner(
                app,
                logger=log,
                access_log=None,
                max_line_size=MAX_LINE_BYTES,
                shutdown_timeout=patience,
            )
            await runner.setup()
            running.push_async_callback(runner.cleanup)
            assert runner.server is not None
            entrances.append(_Entrance(door.listener, runner.server))
        if is_relieved:
            running.push_async_callback(_hear_out, entrances)
        for entrance in entrances:
            await entrance.open()
            running.callback(entrance.close)
        if is_relieved:
            running.callback(asyncio.create_task(_make_way(entrances, is_relieved)).cancel)
        yield


@contextmanager
def dispensable(request: web.Request) -> Iterator[None]:
    """A server that has drained does not wait for this. Its devices cannot move until it leaves."""
    request.app[DISPENSABLE].add(request.task)
    try:
        yield
    finally:
        request.app[DISPENSABLE].discard(request.task)


async def _hang_up_on_the_dispensable(app: web.Application) -> None:
    for task in app[DISPENSABLE]:
        task.cancel()


class _Entrance:
    def __init__(self, listener: socket.socket, http: web.Server) -> None:
        self.http = http
        self._listener = listener
        self._accepting: asyncio.Server | None = None

    async def open(self) -> None:
        if self._accepting is None:
            # The loop closes the copy. Unlike create_unix_server, this never removes the file.
            loop = asyncio.get_running_loop()
            self._accepting = await loop.create_server(self._admit, sock=self._listener.dup())

    def close(self) -> None:
        if self._accepting is not None:
            self._accepting.close()
            self._accepting = None

    def _admit(self) -> asyncio.Protocol:
        for oldest in self.http.connections[: 1 - MAX_CONNECTIONS]:
            if oldest.transport is not None:
                oldest.transport.abort()
        return self.http()


async def _make_way(entrances: Sequence[_Entrance], is_relieved: IsRelieved) -> None:
    """A worker that drains leaves the doors to the others, unless they are all draining too."""
    while True:
        may_close = await is_relieved()
        for entrance in entrances:
            if may_close:
                entrance.close()
            else:
                await entrance.open()
        await asyncio.sleep(5 * POLL_SECONDS)


async def _hear_out(entrances: Sequence[_Entrance]) -> None:
    for _ in range(round(FIRST_WORDS_SECONDS / POLL_SECONDS)):
        await asyncio.sleep(POLL_SECONDS)
        if not any(entrance.http.connections for entrance in entrances):
            return


def _bearers_of(token: str) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        if matches and given.isascii() and scheme.lower() == "bearer":
            return await handler(request)
        log.warning("admin API: refused %s, which had no valid token", request.remote)
        message = "The admin token is missing or wrong. It is in the data folder, as admin.token."
        return web.json_response(
            {"error": message}, status=401, headers={"WWW-Authenticate": "Bearer"}
        )

    return check


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Declined as error:
        return web.json_response({"error": str(error)}, status=error.status)
    except web.HTTPError as error:
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return web.json_response({"error": error.text}, status=error.status, headers=headers)
    except (Exception, SystemExit) as error:  # Loading a module:Class runs a user's code.
        log.exception("admin API: %s %s failed", request.method, request.path)
        message = f"The server failed with {error!r}. Its log has the traceback."
        return web.json_response({"error": message}, status=500)
