"""HTTP for the admin API: who is let in, how many, and what an error looks like.

A connection with a request in progress is never closed to make room, since the request may already
have acted. A request past the limit is refused before its route runs.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from bucketwheel.server.admin.access import token_guard
from bucketwheel.server.admin.backend import IsRelieved
from bucketwheel.server.admin.listeners import AdminListener
from bucketwheel.server.devices.device import MAX_ID_LENGTH
from bucketwheel.server.errors import RequestError
from bucketwheel.server.logs import log

# These three are for each listener. Requests can hold only half of its connections, so that a burst
# of new ones has room to be read.
MAX_CONNECTIONS = 512  # One more closes the oldest idle one, so idlers lock nobody out.
MAX_REQUESTS = 256  # In progress.
MAX_REQUESTS_OF_A_ROUTE = 192  # So that waiting commands leave room for /healthz and the rest.
MAX_LINE_BYTES = 16 * MAX_ID_LENGTH  # A character can take 12 bytes in a URL.
LAST_ANSWERS_SECONDS = 0.25  # For requests that are under way when the server has drained.
# On listeners that workers share, since there a client has no reason to expect a stop:
FIRST_BYTES_SECONDS = 0.25  # For a connection that was just accepted to make its request,
SHARED_LAST_ANSWERS_SECONDS = 2.0  # and for that to be answered.
POLL_SECONDS = 0.02

DISPENSABLE = web.AppKey("dispensable", set[asyncio.Task[Any]])


@asynccontextmanager
async def serving(
    admin_listeners: Sequence[AdminListener],
    routes: Sequence[web.RouteDef],
    is_relieved: IsRelieved | None = None,
) -> AsyncIterator[None]:
    max_wait = SHARED_LAST_ANSWERS_SECONDS if is_relieved else LAST_ANSWERS_SECONDS
    async with AsyncExitStack() as running:
        listeners = []
        for admin_listener in admin_listeners:
            guards = [] if admin_listener.tokens is None else [token_guard(admin_listener.tokens)]
            requests = _Requests(max_wait)
            app = web.Application(middlewares=[*guards, _errors_as_json, requests.admit])
            app.add_routes(routes)
            app[DISPENSABLE] = set()
            app.on_shutdown.append(_hang_up_on_the_dispensable)
            app.on_shutdown.append(requests.set_deadlines)
            runner = web.AppRunner(app, shutdown_timeout=max_wait)
            await runner.setup()
            running.push_async_callback(runner.cleanup)
            assert runner.server is not None
            listeners.append(_HttpListener(admin_listener.listener, runner.server, requests))
        if is_relieved:
            running.push_async_callback(_finish_requests, listeners)
        for listener in listeners:
            await listener.open()
            running.callback(listener.close)
        if is_relieved:
            running.callback(asyncio.create_task(_make_way(listeners, is_relieved)).cancel)
        yield


@contextmanager
def dispensable(request: web.Request) -> Iterator[None]:
    """A server that has drained cancels the request, rather than wait for this block."""
    request.app[DISPENSABLE].add(request.task)
    try:
        yield
    finally:
        request.app[DISPENSABLE].discard(request.task)


async def _hang_up_on_the_dispensable(app: web.Application) -> None:
    for task in app[DISPENSABLE]:
        task.cancel()


class _Requests:
    """The requests in progress at one listener, each until its answer has been written."""

    def __init__(self, seconds_after_stop: float) -> None:
        self._seconds_after_stop = seconds_after_stop
        self._running: dict[asyncio.Task[Any], web.Request] = {}
        self._evicted: set[web.RequestHandler] = set()
        self._deadlines: set[asyncio.Timeout] = set()

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        routes = [each.match_info.route for each in self._running.values()]
        if (
            request.protocol in self._evicted  # It had been read, and was about to start.
            or len(routes) >= MAX_REQUESTS
            or routes.count(request.match_info.route) >= MAX_REQUESTS_OF_A_ROUTE
        ):
            raise RequestError(
                "Nothing was done: too many requests are in progress. Try again.", 503
            )
        if request.transport is not None:
            request.transport.set_write_buffer_limits(0)  # The task then outlives the last write.
        task = asyncio.current_task()
        assert task is not None
        self._running[task] = request
        task.add_done_callback(self._running.pop)
        if request.method == "GET":  # It changes nothing, and its answer may have begun.
            return await handler(request)
        return await self._until_deadline(handler(request))

    def make_room(self, connections: list[web.RequestHandler]) -> None:
        """For one more. `connections` are oldest first, and may include some that have closed."""
        self._evicted.intersection_update(connections)
        live = {x: x.transport for x in connections if x.transport and x not in self._evicted}
        busy = {request.protocol for request in self._running.values()}
        idle = [each for each in live if each not in busy]
        for oldest in idle[: max(len(live) + 1 - MAX_CONNECTIONS, 0)]:
            self._evicted.add(oldest)
            live[oldest].abort()

    async def set_deadlines(self, _: web.Application) -> None:
        """At a stop. aiohttp waits twice as long, and would then close with no answer."""
        when = asyncio.get_running_loop().time() + self._seconds_after_stop
        for deadline in self._deadlines:
            deadline.reschedule(when)

    async def _until_deadline(self, answer: Awaitable[web.StreamResponse]) -> web.StreamResponse:
        deadline = asyncio.timeout(None)
        self._deadlines.add(deadline)
        try:
            async with deadline:
                return await answer
        except TimeoutError:
            if not deadline.expired():
                raise
            raise RequestError(
                "The server has stopped. The request may have taken effect.", 502
            ) from None
        finally:
            self._deadlines.remove(deadline)


class _HttpListener:
    def __init__(self, listener: socket.socket, http: web.Server, requests: _Requests) -> None:
        self.http = http
        self._requests = requests
        self._listener = listener
        self._accepting: asyncio.Server | None = None

    async def open(self) -> None:
        if self._accepting is None:
            # The loop closes the copy. Unlike create_unix_server, this never removes the file.
            loop = asyncio.get_running_loop()
            self._accepting = await loop.create_server(
                self._admit, sock=self._listener.dup(), backlog=MAX_CONNECTIONS
            )

    def close(self) -> None:
        if self._accepting is not None:
            self._accepting.close()
            self._accepting = None

    def _admit(self) -> asyncio.Protocol:
        self._requests.make_room(self.http.connections)
        return RedactingHandler(
            self.http,
            loop=asyncio.get_running_loop(),
            logger=log,
            access_log=None,  # type: ignore[arg-type]  # aiohttp documents None for no log.
            max_line_size=MAX_LINE_BYTES,
        )


async def _make_way(listeners: Sequence[_HttpListener], is_relieved: IsRelieved) -> None:
    """Stop accepting once this worker drains, unless all the others are draining too."""
    while True:
        may_close = await is_relieved()
        for listener in listeners:
            if may_close:
                listener.close()
            else:
                await listener.open()
        await asyncio.sleep(5 * POLL_SECONDS)


async def _finish_requests(listeners: Sequence[_HttpListener]) -> None:
    for _ in range(round(FIRST_BYTES_SECONDS / POLL_SECONDS)):
        await asyncio.sleep(POLL_SECONDS)
        if not any(listener.http.connections for listener in listeners):
            return


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return web.json_response({"error": str(error)}, status=error.status)
    except web.HTTPError as error:
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None
        return web.json_response({"error": error.text}, status=error.status, headers=headers)
    except PARSE_ERRORS as error:  # In the body.
        return refuse_malformed(request, error)
    except (Exception, SystemExit) as error:  # Loading a module:Class runs a user's code.
        log.exception("admin API: %s %s failed", request.method, request.path)
        message = f"The server failed with {error!r}. Its log has the traceback."
        return web.json_response({"error": message}, status=500)


PARSE_ERRORS = (HttpProcessingError, web.RequestPayloadError)


class RedactingHandler(web.RequestHandler):
    """Answers and logs a request that is not valid HTTP, without quoting it.

    aiohttp's parse errors quote the line at fault, both in its log and in its answer. That line may
    be the Authorization header, as when a token is read from a file with CRLF line endings.
    """

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if isinstance(exc, PARSE_ERRORS):
            return refuse_malformed(request, exc)
        return super().handle_error(request, status, exc, message)

    def log_exception(self, *args: Any, **options: Any) -> None:
        """aiohttp reads the rest of a body after the answer, and logs a parse error in it here."""
        if not isinstance(options.get("exc_info"), PARSE_ERRORS):
            super().log_exception(*args, **options)


def refuse_malformed(request: web.BaseRequest, error: BaseException) -> web.Response:
    cause = f"not valid HTTP ({type(error).__name__})"
    log.warning("admin API: refused a request from %s that is %s", request.remote or "here", cause)
    advice = "Look for a stray CR or line break in a header, such as after the token."
    response = web.json_response({"error": f"The request is {cause}. {advice}"}, status=400)
    response.force_close()
    return response
