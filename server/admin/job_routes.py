"""The admin API's routes for jobs. Each calls Jobs on a thread, since that blocks."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from bucketwheel.clients.admin import LONGEST_PAGE
from bucketwheel.server.admin.exchange import whole_number_in, write_array
from bucketwheel.server.jobs.model import STATUSES, BadJob, JobError, State
from bucketwheel.server.jobs.service import Jobs
from bucketwheel.server.loop_calls import LoopCalls, on_a_thread

MAX_SUBMISSION_BYTES = 64 * 2**20  # Room for a million ids.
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
        def page(after: int, last: int | None = None) -> Awaitable[list[Any]]:
            return on_a_thread(lambda: self._jobs._after(after, last), self._loop_calls)

        async def pages(jobs: list[Any]) -> AsyncIterator[list[Any]]:
            while jobs:
                yield jobs
                jobs = await page(jobs[-1]["id"])

        last = None
        if "last" in request.query:
            last = whole_number_in(request, "last", default=1, least=1, most=LONGEST_PAGE)
        try:
            first = await page(0, last)
        except JobError as error:
            return _refusal(error)
        return await write_array(request, pages(first))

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
