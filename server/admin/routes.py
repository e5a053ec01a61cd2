"""The admin API's routes: HTTP in and out, over an AdminBackend that does the work.

A device id travels in the query, where no "/" or ".." in it means anything. JSON is written by the
standard library, which escapes all but ASCII: so lone surrogates survive, and it is safe to print.
"""

import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qs

import msgspec
from aiohttp import web

from bucketwheel.clients.admin import LARGEST_OFFSET, LONGEST_PAGE
from bucketwheel.server.admin import metrics
from bucketwheel.server.admin.backend import AdminBackend, PartialAnswer
from bucketwheel.server.admin.devices import first_in_order, parse_query
from bucketwheel.server.admin.health_routes import readiness
from bucketwheel.server.admin.http import dispensable
from bucketwheel.server.errors import SettingError
from bucketwheel.server.jobs.model import STATUSES, BadJob, JobError, State
from bucketwheel.server.jobs.service import Jobs
from bucketwheel.server.known.records import SORT_FIELDS
from bucketwheel.server.loop_calls import LoopCalls, on_a_thread
from bucketwheel.server.settings import DECLARATIONS

LONGEST_WATCH_SECONDS = 60
MOST_BUSIEST = 1000
MAX_SUBMISSION_BYTES = 64 * 2**20  # Room for a million ids.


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
        return await _json(self._backend.status())

    async def histograms(self, _: web.Request) -> web.Response:
        return await _json(self._backend.histograms())

    async def cluster(self, _: web.Request) -> web.Response:
        return await _json(self._backend.cluster())

    async def devices(self, request: web.Request) -> web.StreamResponse:
        query = parse_query(request.rel_url.raw_query_string)
        return await _write_array(request, *await self._backend.devices(query))

    async def devices_page(self, request: web.Request) -> web.Response:
        query = parse_query(request.rel_url.raw_query_string, ("sort", "offset", "limit"))
        offset = _whole_number(request, "offset", default=0, least=0, most=LARGEST_OFFSET)
        limit = _whole_number(request, "limit", default=50, least=1, most=LONGEST_PAGE)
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
        return await _json(self._backend.find(_id_in(request)))

    async def busiest(self, request: web.Request) -> web.Response:
        seconds = number_in(request, "seconds", default=1, most=LONGEST_WATCH_SECONDS)
        limit = int(number_in(request, "limit", default=10, most=MOST_BUSIEST))
        # A worker's devices cannot move until it has left, so its stop does not wait for this.
        with dispensable(request) if self._backend.is_relieved else nullcontext():
            return await _json(self._backend.busiest(seconds, limit))

    async def disconnect(self, request: web.Request) -> web.Response:
        return await _json(self._backend.disconnect(_id_in(request)))

    async def send(self, request: web.Request) -> web.Response:
        body = await request.read()
        return await _json(self._backend.send(_id_in(request), body))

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


async def _json(answer: Awaitable[object]) -> web.Response:
    try:
        return web.json_response(await answer)
    except PartialAnswer as partial:
        return web.json_response(partial.body, status=503)


def _id_in(request: web.Request) -> str:
    try:
        (id,) = parse_qs(request.rel_url.raw_query_string, errors="surrogatepass")["id"]
    except (KeyError, ValueError):
        raise web.HTTPBadRequest(text="Name one device: ?id=ID, in escaped UTF-8.") from None
    return id


async def _write_array(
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


def number_in(request: web.Request, name: str, *, default: float, most: float) -> float:
    with suppress(ValueError):
        if 0 < (number := float(request.query.get(name, default))) <= most:
            return number
    raise web.HTTPBadRequest(text=f"{name} must be a number above 0 and at most {most}.")


def _whole_number(request: web.Request, name: str, *, default: int, least: int, most: int) -> int:
    with suppress(ValueError):
        if least <= (number := int(request.query.get(name, default))) <= most:
            return number
    raise web.HTTPBadRequest(text=f"{name} must be a whole number from {least} to {most}.")


JOB = r"/jobs/{id:\d{1,30}}"


class Submission(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    parameters: dict[str, Any] | None = None
    devices: str | None = None
    group: str | None = None
    ids: list[str | int] | None = None
    concurrency: int | str | None = None
    rate: float | str | None = None
    retries: int | str | None = None
    abort_after: int | str | None = None
    expires: float | str | None = None
    now: bool = False
    idempotency_key: str | None = None
    dry_run: bool = False


class JobRoutes:
    def __init__(self, jobs: Jobs, loop_calls: LoopCalls) -> None:
        self._jobs = jobs
        self._loop_calls = loop_calls

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/jobs", self.all),
            web.post("/jobs", self.submit),
            web.get("/jobs/templates", self.templates),
            web.get(JOB, self.get),
            web.get(JOB + "/partitions", self.partitions),
            web.post(JOB + "/{action:stop|resume|cancel|restart}", self.steer),
        ]

    async def all(self, request: web.Request) -> web.StreamResponse:
        def page(after: int) -> Awaitable[list[Any]]:
            return on_a_thread(lambda: self._jobs._after(after), self._loop_calls)

        async def pages(jobs: list[Any]) -> AsyncIterator[list[Any]]:
            while jobs:
                yield jobs
                jobs = await page(jobs[-1]["id"])

        try:
            first = await page(0)
        except JobError as error:
            return _refusal(error)
        return await _write_array(request, pages(first))

    async def templates(self, _: web.Request) -> web.Response:
        return await self._answer(self._jobs.templates)

    async def submit(self, request: web.Request) -> web.Response:
        body = await request.clone(client_max_size=MAX_SUBMISSION_BYTES).read()

        def submit() -> object:
            try:
                submission = msgspec.convert(json.loads(body), Submission)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                raise BadJob(f'Send JSON, as in {{"name": ..., "devices": "*"}}: {error}') from None
            if submission.idempotency_key is None:
                submission.idempotency_key = request.headers.get("Idempotency-Key")
            return self._jobs.submit(**msgspec.structs.asdict(submission))

        return await self._answer(submit)

    async def get(self, request: web.Request) -> web.Response:
        return await self._answer(partial(self._jobs.get, int(request.match_info["id"])))

    async def partitions(self, request: web.Request) -> web.Response:
        first, state = request.query.get("first", "0"), request.query.get("state")
        if not (first.isdecimal() and len(first) < 10 and state in (None, *State)):
            text = f"first must be a number from 0, and state one of {', '.join(State)}."
            raise web.HTTPBadRequest(text=text)
        id = int(request.match_info["id"])
        only = None if state is None else State(state)
        return await self._answer(partial(self._jobs.page, id, int(first), only))

    async def steer(self, request: web.Request) -> web.Response:
        action = getattr(self._jobs, request.match_info["action"])
        return await self._answer(partial(action, int(request.match_info["id"])))

    async def _answer(self, function: Callable[[], object]) -> web.Response:
        try:
            text = await on_a_thread(lambda: json.dumps(function()), self._loop_calls)
        except JobError as error:
            return _refusal(error)
        return web.json_response(text=text)


def _refusal(error: JobError) -> web.Response:
    return web.json_response({"error": str(error)}, status=STATUSES[type(error)])
