"""GET /events: devices coming online and going offline, as one JSON object on each line.

A stream looks at the log a few times a second, so a device's turn never has to wake the loop. It
writes no faster than its client reads, and ends when the server has drained.
"""

import asyncio
import json
import time
from contextlib import suppress

from aiohttp import web

from bucketwheel.server.admin.http import dispensable
from bucketwheel.server.devices.event_log import EventSource
from bucketwheel.server.errors import RequestError
from bucketwheel.server.runtime import Runtime

POLL_SECONDS = 0.025
KEEPALIVE_SECONDS = 10.0  # Then an empty line goes out, so that a dead link shows at both ends.
LAST_WRITE_SECONDS = 0.1  # At a stop, for the client to take the last events.
MAX_STREAMS = 32  # They never end, so they must leave room for other requests.


class EventRoutes:
    def __init__(self, runtime: Runtime, source: EventSource) -> None:
        self._runtime = runtime
        self._source = source

    def table(self) -> list[web.RouteDef]:
        return [web.get("/events", self.stream, allow_head=False)]

    async def stream(self, request: web.Request) -> web.StreamResponse:
        if self._source.log.readers >= MAX_STREAMS:
            raise RequestError(f"{MAX_STREAMS} streams of events are open already.", 503)
        headers = {"Content-Type": "application/x-ndjson", "Cache-Control": "no-store"}
        response = web.StreamResponse(headers=headers)
        async with self._source.reading() as position:
            with suppress(ConnectionError):  # The client has left.
                await response.prepare(request)
                position = await self._follow(request, response, position)
                await self._finish(request, response, position)
        return response

    async def _follow(
        self, request: web.Request, response: web.StreamResponse, position: int
    ) -> int:
        written_at = time.monotonic()
        while not self._runtime.running_engine.has_stopped:
            if request.transport is None:
                raise ConnectionResetError
            lines, position = self._read(position)
            if lines or time.monotonic() - written_at > KEEPALIVE_SECONDS:
                with dispensable(request):
                    await response.write(lines or b"\n")
                written_at = time.monotonic()
            await asyncio.sleep(0 if lines else POLL_SECONDS)
        return position

    async def _finish(
        self, request: web.Request, response: web.StreamResponse, position: int
    ) -> None:
        """Send the drain's own events. A client that does not take them sees a broken stream."""
        await asyncio.sleep(self._source.delay)
        try:
            async with asyncio.timeout(LAST_WRITE_SECONDS):
                lines, position = self._read(position)
                while lines:
                    await response.write(lines)
                    lines, position = self._read(position)
                await response.write_eof()
        except TimeoutError:
            if request.transport is not None:
                request.transport.abort()

    def _read(self, position: int) -> tuple[bytes, int]:
        events, position = self._source.log.read(position)
        return "".join(f"{json.dumps(each)}\n" for each in events).encode(), position
