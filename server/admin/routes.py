"""The admin API's routes for status, devices and settings. An AdminBackend does the work."""

import json
from contextlib import nullcontext, suppress

from aiohttp import web

from bucketwheel.clients.admin import LARGEST_OFFSET, LONGEST_PAGE
from bucketwheel.server.admin import metrics
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.devices import first_in_order, parse_query
from bucketwheel.server.admin.exchange import (
    LONGEST_WATCH_SECONDS,
    id_in,
    json_answer,
    number_in,
    whole_number_in,
    write_array,
)
from bucketwheel.server.admin.health_routes import readiness
from bucketwheel.server.admin.http import dispensable
from bucketwheel.server.errors import SettingError
from bucketwheel.server.known.records import SORT_FIELDS
from bucketwheel.server.settings import DECLARATIONS

MOST_BUSIEST = 1000


class Routes:
    def __init__(self, backend: AdminBackend) -> None:
        self._backend = backend

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self.health),
            web.get("/metrics", self.metrics),
            web.get("/status", self.status),
            web.get("/histograms", self.histograms),
            web.get("/cluster", self.cluster),
            web.get("/devices", self.devices, allow_head=False),
            web.get("/devices/page", self.devices_page),
            web.get("/device", self.device),
            web.get("/busiest", self.busiest),
            web.post("/disconnect", self.disconnect),
            web.post("/send", self.send),
            web.patch("/settings", self.settings),
        ]

    async def health(self, _: web.Request) -> web.Response:
        return await readiness(self._backend)

    async def metrics(self, _: web.Request) -> web.Response:
        body = await self._backend.metrics()
        return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})

    async def status(self, _: web.Request) -> web.Response:
        return await json_answer(self._backend.status())

    async def histograms(self, _: web.Request) -> web.Response:
        return await json_answer(self._backend.histograms())

    async def cluster(self, _: web.Request) -> web.Response:
        return await json_answer(self._backend.cluster())

    async def devices(self, request: web.Request) -> web.StreamResponse:
        query = parse_query(request.rel_url.raw_query_string)
        slices, error = await self._backend.devices(query)
        if error:
            return await write_array(request, slices, within=(error, "partial"), status=503)
        return await write_array(request, slices)

    async def devices_page(self, request: web.Request) -> web.Response:
        query = parse_query(request.rel_url.raw_query_string, ("sort", "offset", "limit"))
        offset = whole_number_in(request, "offset", default=0, least=0, most=LARGEST_OFFSET)
        limit = whole_number_in(request, "limit", default=50, least=1, most=LONGEST_PAGE)
        sort = request.query.get("sort", "id")
        if (field := sort.removeprefix("-")) not in SORT_FIELDS:
            text = f"sort must be one of {', '.join(SORT_FIELDS)}, after a - for highest first."
            raise web.HTTPBadRequest(text=text)
        slices, error = await self._backend.devices(query)
        rows, total = await first_in_order(slices, offset + limit, field, descending=field != sort)
        page = {"devices": rows[offset:], "total": total}
        if error:
            return web.json_response(error | {"partial": page}, status=503)
        return web.json_response(page)

    async def device(self, request: web.Request) -> web.Response:
        return await json_answer(self._backend.find(id_in(request)))

    async def busiest(self, request: web.Request) -> web.Response:
        seconds = number_in(request, "seconds", default=1, most=LONGEST_WATCH_SECONDS)
        limit = int(number_in(request, "limit", default=10, most=MOST_BUSIEST))
        # A worker's devices cannot move until it has left, so its stop does not wait for this.
        with dispensable(request) if self._backend.is_relieved else nullcontext():
            return await json_answer(self._backend.busiest(seconds, limit))

    async def disconnect(self, request: web.Request) -> web.Response:
        return await json_answer(self._backend.disconnect(id_in(request)))

    async def send(self, request: web.Request) -> web.Response:
        body = await request.read()
        return await json_answer(self._backend.send(id_in(request), body))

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
            await self._backend.change(changes)
        except SettingError as error:
            # It may quote a lone surrogate, which the body's UTF-8 cannot hold.
            text = str(error).encode(errors="backslashreplace").decode()
            raise web.HTTPBadRequest(text=text) from None
        return await self.status(request)
