"""A trace of all the workers of a supervisor. It runs on the node's loop.

The workers share a machine, and so a monotonic clock: each is told the same instant to stop at.
It then keeps its turns while the worker that asked fetches them, a page at a time.
"""

import asyncio
import itertools
from collections.abc import Iterator

from bucketwheel.fastcore.clock import now_ns
from bucketwheel.server.admin.trace_parts import MOST_TURNS, PartHeader, Row, TracePart, record_part
from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import CALL_SECONDS, Failures, Peers
from bucketwheel.server.errors import RequestError
from bucketwheel.server.runtime import Runtime

KEEP_SECONDS = 30  # For the caller to fetch all the pages.

# Takes when to stop and the most turns to keep. Answers with a number to ask for the pages by, and
# a header, which a worker that is starting does not have.
RECORD = Call("trace.record", tuple[int, int], tuple[int, PartHeader | None], needs_lease=False)
PAGE = Call("trace.page", int, list[Row], needs_lease=False)  # Empty after the last.


class WorkerTraces:
    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self._runtime = runtime
        self._peers = peers
        self._kept: dict[int, Iterator[list[Row]]] = {}
        self._numbers = itertools.count(1)
        peers.answer(RECORD, self._record)
        peers.answer(PAGE, self._page)

    async def gather(self, ends_at: int) -> tuple[dict[str | None, TracePart], Failures]:
        workers = sorted(self._peers.workers(), key=lambda member: member.name)
        request = ends_at, MOST_TURNS // len(workers)
        timeout = max(ends_at - now_ns(), 0) / 1e9 + CALL_SECONDS
        failures: dict[Member, CallError] = {}

        async def fetch(worker: Member) -> TracePart | None:
            try:
                number, header = await self._peers.call(worker, RECORD, request, timeout)
                pages = []
                while header and (page := await self._peers.call(worker, PAGE, number)):
                    pages.append(page)
            except CallError as error:
                failures[worker] = error
                return None
            return TracePart(header, iter(pages)) if header else None

        parts = zip(workers, await asyncio.gather(*map(fetch, workers)), strict=True)
        return {worker.name: part for worker, part in parts if part}, failures

    async def _record(self, request: tuple[int, int]) -> tuple[int, PartHeader | None]:
        if self._runtime.engine is None:
            return 0, None
        part, number = await record_part(self._runtime, *request), next(self._numbers)
        self._kept[number] = part.pages
        asyncio.get_running_loop().call_later(KEEP_SECONDS, self._kept.pop, number, None)
        return number, part.header

    async def _page(self, number: int) -> list[Row]:
        if number not in self._kept:
            raise RequestError(f"node {self._peers.me.name} no longer has the trace", 503)
        if not (page := next(self._kept[number], [])):
            del self._kept[number]
        return page
