"""The admin API's routes for one device's readings, from every store that may have some."""

import json
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from itertools import islice
from operator import itemgetter

from aiohttp import web

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.exchange import id_in, whole_number_in
from bucketwheel.server.admin.http import dispensable
from bucketwheel.server.errors import RequestError
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import LoopCalls, on_a_thread
from bucketwheel.server.readings.formats import csv_lines
from bucketwheel.server.readings.pages import ReadingsPage, ReadingsQuery
from bucketwheel.server.readings.reading import from_json
from bucketwheel.server.readings.search import PAGE_ROWS


class ReadingRoutes:
    def __init__(self, backend: AdminBackend, loop_calls: LoopCalls) -> None:
        self._backend = backend
        self._loop_calls = loop_calls

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/readings", self.last),
            web.get("/readings.csv", self.csv, allow_head=False),
        ]

    async def last(self, request: web.Request) -> web.Response:
        count = whole_number_in(request, "last", default=100, least=1, most=PAGE_ROWS)
        pages, error = await self._backend.readings(ReadingsQuery(id_in(request), count))

        def answer() -> str:
            found = [each for page in pages.values() for each in page.readings]
            if len(pages) > 1:
                found = sorted(found, key=itemgetter("received_at"))[-count:]
            return json.dumps(error | {"partial": found} if error else found)

        text = await on_a_thread(answer, self._loop_calls)
        return web.json_response(text=text, status=503 if error else 200)

    async def csv(self, request: web.Request) -> web.StreamResponse:
        """A failure part of the way breaks the connection, so no file passes for whole."""
        id = id_in(request)
        first_pages = await self._pages(id)
        response = web.StreamResponse(headers={"Content-Type": "text/csv; charset=utf-8"})
        with suppress(ConnectionError), dispensable(request):
            await response.prepare(request)
            await response.write(_csv([], with_header=True))
            try:
                async for readings in self._merged(id, first_pages):
                    await response.write(await self._as_csv(readings))
            except RequestError as error:
                log.error("admin API: the readings of %r were cut short: %s", id, error)
                if request.transport is not None:
                    request.transport.abort()
        return response

    async def _as_csv(self, readings: list[Json]) -> bytes:
        return await on_a_thread(lambda: _csv(readings, with_header=False), self._loop_calls)

    async def _pages(
        self, id: str, places: Mapping[str, int] | None = None
    ) -> dict[str, ReadingsPage]:
        pages, error = await self._backend.readings(ReadingsQuery(id), places)
        if error:
            raise RequestError(error["error"], 503)
        return pages

    async def _merged(self, id: str, pages: dict[str, ReadingsPage]) -> AsyncIterator[list[Json]]:
        """By the time of receipt, and each store's in its own order. It holds a page of each."""
        unsent = {store: deque(page.readings) for store, page in pages.items()}
        while True:
            places = {s: p.next for s, p in pages.items() if p.next is not None and not unsent[s]}
            if places:
                pages |= await self._pages(id, places)
                unsent |= {store: deque(pages[store].readings) for store in places}
            if not (queues := [each for each in unsent.values() if each]):
                return
            merged = []
            while all(queues):  # The next page of one that runs out may hold the next reading.
                merged.append(min(queues, key=lambda each: each[0]["received_at"]).popleft())
            yield merged


def _csv(readings: list[Json], *, with_header: bool) -> bytes:
    lines = islice(csv_lines(map(from_json, readings)), 0 if with_header else 1, None)
    return "".join(f"{line}\n" for line in lines).encode()
