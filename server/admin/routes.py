"""What the admin API answers. A route refuses by raising RequestError or an HTTP error, saying why.

A device id travels in the query, where no "/" or ".." in it means anything. JSON is written by the
standard library, which escapes all but ASCII: so lone surrogates survive, and it is safe to print.
"""

import json
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs

from aiohttp import web

from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.admin import devices, metrics, sending
from bucketwheel.server.admin.http import IsRelieved
from bucketwheel.server.admin.status import HEALTHY, state_of, status_of
from bucketwheel.server.devices.device import Device
from bucketwheel.server.engine import Engine
from bucketwheel.server.errors import SettingError
from bucketwheel.server.logs import log
from bucketwheel.server.server import Server
from bucketwheel.server.settings import DECLARATIONS

LONGEST_WATCH_SECONDS = 60
MOST_BUSIEST = 1000

Change = Callable[[Mapping[str, Any]], Awaitable[None]]


class Routes:
    def __init__(self, server: Server, engine: Engine, change: Change) -> None:
        self._server = server
        self._engine = engine
        self._registry = engine.registry
        self._change = change
        self.is_relieved: IsRelieved | None = None  # Only where others serve the same doors.

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self.health),
            web.get("/metrics", self.metrics),
            web.get("/status", self.status),
            web.get("/histograms", self.histograms),
            web.get("/cluster", self.cluster),
            web.get("/devices", self.devices, allow_head=False),
            web.get("/device", self.device),
            web.get("/busiest", self.busiest),
            web.post("/disconnect", self.disconnect),
            web.post("/send", self.send),
            web.patch("/settings", self.settings),
        ]

    async def health(self, _: web.Request) -> web.Response:
        if (state := state_of(self._server)) not in HEALTHY:
            return web.Response(text=f"{state}\n", status=503)
        return web.Response(text="ok\n")

    async def metrics(self, _: web.Request) -> web.Response:
        body = metrics.render(status_of(self._server, self._engine), self._engine.histograms())
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def status(self, _: web.Request) -> web.Response:
        return web.json_response(status_of(self._server, self._engine))

    async def histograms(self, _: web.Request) -> web.Response:
        counts = {name: counts for name, (counts, _) in self._engine.histograms().items()}
        return web.json_response({"bounds": BUCKET_BOUNDS, **counts})

    async def cluster(self, _: web.Request) -> web.Response:
        raise web.HTTPNotFound(
            text="This server is in no cluster: it was started with neither --processes nor "
            "--etcd. `bucketwheel status` shows it, and `bucketwheel cluster --etcd URL` shows "
            "a cluster elsewhere."
        )

    async def devices(self, request: web.Request) -> web.StreamResponse:
        slices = devices.in_slices(self._registry.devices(), devices.DESCRIBED)
        rows = ([devices.describe(self._registry, each) for each in some] async for some in slices)
        return await write_array(request, rows)

    async def device(self, request: web.Request) -> web.Response:
        return web.json_response(devices.describe(self._registry, self._named(request)))

    async def busiest(self, request: web.Request) -> web.Response:
        node = self._server.node.name if self._server.node else None
        return web.json_response(await devices.busiest(self._registry, *watch_in(request), node))

    async def disconnect(self, request: web.Request) -> web.Response:
        device = self._named(request)
        answer = devices.disconnected(device.id, *self._registry.disconnect(device))
        log.info("admin API: disconnecting %r", device.id)
        return web.json_response(answer)

    async def send(self, request: web.Request) -> web.Response:
        body, framing = await request.read(), self._server.app.framing
        return web.json_response(await sending.send(self._named(request), framing, body))

    async def settings(self, request: web.Request) -> web.Response:
        changes = None
        with suppress(ValueError, RecursionError):
            changes = json.loads(await request.read())
        if not (changes and isinstance(changes, dict)):
            raise web.HTTPBadRequest(text='Send a JSON object of settings, as in {"threads": 32}.')
        for name, value in changes.items():
            if value is None and name in DECLARATIONS:
                changes[name] = DECLARATIONS[name].default
        try:
            await self._change(changes)
        except SettingError as error:
            # It may quote a lone surrogate, which the body's UTF-8 cannot hold.
            text = str(error).encode(errors="backslashreplace").decode()
            raise web.HTTPBadRequest(text=text) from None
        return await self.status(request)

    def _named(self, request: web.Request) -> Device:
        if device := self._registry.find(id := id_in(request)):
            return device
        raise devices.unknown(id)


def id_in(request: web.Request) -> str:
    try:
        (id,) = parse_qs(request.rel_url.raw_query_string, errors="surrogatepass")["id"]
    except (KeyError, ValueError):
        raise web.HTTPBadRequest(text="Name one device: ?id=ID, in escaped UTF-8.") from None
    return id


def watch_in(request: web.Request) -> tuple[float, int]:
    """For how many seconds, and how many of the busiest."""
    seconds = _number(request, "seconds", default=1, most=LONGEST_WATCH_SECONDS)
    return seconds, int(_number(request, "limit", default=10, most=MOST_BUSIEST))


async def write_array(
    request: web.Request, slices: AsyncIterable[list[Any]], error: Mapping[str, Any] | None = None
) -> web.StreamResponse:
    """A slice at a time, and no faster than the client reads. In an error, it goes as `partial`."""
    response = web.StreamResponse(
        status=503 if error else 200, headers={"Content-Type": "application/json"}
    )
    opening, closing = (f'{json.dumps(error)[:-1]}, "partial": [', "]}") if error else ("[", "]")
    with suppress(ConnectionError):  # The client has left.
        await response.prepare(request)
        await response.write(opening.encode())
        separator = ""
        async for rows in slices:
            await response.write(f"{separator}{json.dumps(rows)[1:-1]}".encode())
            separator = ", "
        await response.write(closing.encode())
    return response


def _number(request: web.Request, name: str, *, default: float, most: float) -> float:
    with suppress(ValueError):
        if 0 < (number := float(request.query.get(name, default))) <= most:
            return number
    raise web.HTTPBadRequest(text=f"{name} must be a number above 0 and at most {most}.")
