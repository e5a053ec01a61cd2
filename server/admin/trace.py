"""The admin API's route for traces. It writes a page of turns at a time, and pauses in between."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence

from aiohttp import web

from bucketwheel.clients.admin import Json
from bucketwheel.clients.traces import ASYNC_HOOKS
from bucketwheel.fastcore.clock import now_ns
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.exchange import LONGEST_WATCH_SECONDS, number_in, write_array
from bucketwheel.server.admin.http import dispensable
from bucketwheel.server.admin.trace_parts import PartHeader, Row, TracePart
from bucketwheel.server.errors import RequestError

MOST_TRACES = 8  # Being recorded or written at once. Each holds its turns in memory.


class TraceRoutes:
    def __init__(self, backend: AdminBackend) -> None:
        self._backend = backend
        self._under_way = 0

    def table(self) -> list[web.RouteDef]:
        return [web.get("/trace", self.trace, allow_head=False)]

    async def trace(self, request: web.Request) -> web.StreamResponse:
        seconds = number_in(request, "seconds", default=2, most=LONGEST_WATCH_SECONDS)
        if self._under_way >= MOST_TRACES:
            raise RequestError(
                f"{MOST_TRACES} traces are under way, which is the limit. Try again when one ends.",
                429,
            )
        starts_at = now_ns()
        ends_at, epoch = starts_at + round(seconds * 1e9), time.time_ns() - starts_at
        self._under_way += 1
        try:
            with dispensable(request):
                parts, absent = await self._backend.trace(ends_at)
            window = {"started_at": _unix(starts_at, epoch), "ended_at": _unix(ends_at, epoch)}
            head = window | _merged([part.header for part in parts.values()], epoch) | absent
            return await write_array(request, _turns(parts, epoch), within=(head, "turns"))
        finally:
            self._under_way -= 1


def _merged(headers: Sequence[PartHeader], epoch: int) -> Json:
    paradigm = headers[0].paradigm
    head: Json = {"paradigm": paradigm, "dropped": sum(each.dropped for each in headers)}
    for each in headers:
        if each.paradigm_before != paradigm:
            head["paradigm_before"] = each.paradigm_before
    if limits := [each.complete_until for each in headers if each.complete_until is not None]:
        head["complete_until"] = _unix(min(limits), epoch)
    return head


async def _turns(parts: Mapping[str | None, TracePart], epoch: int) -> AsyncIterator[list[Json]]:
    for node, part in parts.items():
        for page in part.pages:
            yield [_turn(row, f"{node}/" if node else "", epoch) for row in page]
            await asyncio.sleep(0)  # A write waits only for a reader that is behind.


def _turn(row: Row, prefix: str, epoch: int) -> Json:
    device, thread, bucket, inserted_at, started_at, ended_at, frames = row
    return {
        "device": device,
        "thread": f"{prefix}thread-{thread}" if thread else prefix + ASYNC_HOOKS,
        "bucket": bucket,
        "inserted_at": _unix(inserted_at, epoch),
        "started_at": _unix(started_at, epoch),
        "ended_at": _unix(ended_at, epoch),
        "frames": frames,
    }


def _unix(monotonic: int, epoch: int) -> float:
    """One `epoch` serves a whole trace, so a step of the wall clock cannot reorder its times."""
    return (monotonic + epoch) / 1e9
