"""HTTP for the admin API: who is let in, how many, and what an error looks like."""

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from bucketwheel.server.admin.doors import Door
from bucketwheel.server.devices.device import MAX_ID_LENGTH
from bucketwheel.server.logs import log

MAX_CONNECTIONS = 64  # At each door. One more closes the oldest, so idlers lock nobody out.
MAX_LINE_BYTES = 16 * MAX_ID_LENGTH  # A character can take 12 bytes in a URL.
LAST_ANSWERS_SECONDS = 0.25  # For requests that are under way when the server has drained.


@asynccontextmanager
async def serving(doors: Sequence[Door], routes: Sequence[web.RouteDef]) -> AsyncIterator[None]:
    async with AsyncExitStack() as running:
        for door in doors:
            guards = [] if door.token is None else [_bearers_of(door.token)]
            app = web.Application(middlewares=[*guards, _errors_as_json])
            app.add_routes(routes)
            runner = web.AppRunner(
                app,
                logger=log,
                access_log=None,
                max_line_size=MAX_LINE_BYTES,
                shutdown_timeout=LAST_ANSWERS_SECONDS,
            )
            await runner.setup()
            running.push_async_callback(runner.cleanup)
            assert runner.server is not None
            running.callback((await _accept(door.listener, runner.server)).close)
        yield


async def _accept(listener: socket.socket, http: web.Server) -> asyncio.Server:
    def admit() -> asyncio.Protocol:
        for oldest in http.connections[: 1 - MAX_CONNECTIONS]:
            if oldest.transport is not None:
                oldest.transport.abort()
        return http()

    loop = asyncio.get_running_loop()
    create = loop.create_unix_server if listener.family == socket.AF_UNIX else loop.create_server
    return await create(admit, sock=listener.dup())  # The loop closes the copy.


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
    except web.HTTPError as error:
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return web.json_response({"error": error.text}, status=error.status, headers=headers)
    except (Exception, SystemExit) as error:  # Loading a module:Class runs a user's code.
        log.exception("admin API: %s %s failed", request.method, request.path)
        message = f"The server failed with {error!r}. Its log has the traceback."
        return web.json_response({"error": message}, status=500)
