"""The admin API of a worker: figures and settings cover all the workers of its supervisor.

Figures that lack a worker's part come as usual, for a monitor to go on with, and name who is
`missing`. Totals are of the workers that live now, so they fall when one is replaced. Each
worker's own come with them, for whoever works out rates.
"""

import asyncio
import heapq
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeVar

from bucketwheel.clients.admin import Json
from bucketwheel.clients.trends import percentiles
from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.admin import metrics
from bucketwheel.server.admin.backend import IsRelieved
from bucketwheel.server.admin.job_metrics import job_metrics
from bucketwheel.server.admin.status import HEALTHY, MOST_STUCK
from bucketwheel.server.admin.trace_parts import TracePart
from bucketwheel.server.cluster.admin_backend import ClusterBackend, whole
from bucketwheel.server.cluster.admin_handlers import (
    BUSIEST,
    FAULTS,
    HEALTH,
    METRICS,
    SKIP,
    STATISTICS,
    AdminHandlers,
    NodeStatistics,
)
from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import (
    CALL_SECONDS,
    Failures,
    Peers,
    causes,
    missing,
)
from bucketwheel.server.errors import RequestError
from bucketwheel.server.health import Cause
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.settings import CHANGEABLE
from bucketwheel.server.supervisor import admin
from bucketwheel.server.supervisor.shared_settings import SharedSettings
from bucketwheel.server.supervisor.trace import WorkerTraces

HEALTH_SECONDS = 1.0  # A health check does not wait long.
FAULTS_SECONDS = 0.5  # Within the second that probes allow by default.
# A worker in one of these states leaves its devices to the others.
ASIDE = (Cause.STARTING, Cause.DRAINING, Cause.IN_DOUBT)

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class WorkerBackend(ClusterBackend):
    def __init__(
        self,
        runtime: Runtime,
        peers: Peers,
        handlers: AdminHandlers,
        shared_settings: SharedSettings,
        traces: WorkerTraces,
    ) -> None:
        super().__init__(runtime, peers, handlers)
        self._shared_settings = shared_settings
        self._traces = traces

    @property
    def is_relieved(self) -> IsRelieved:
        return self._is_relieved

    async def why_not_ready(self) -> list[str]:
        own = await super().why_not_ready()
        try:
            others = await self._on_node(self._faults_of_others)
        except RequestError:  # This worker's node has stopped.
            others = []
        return admin.why_not_ready([own, *others])

    async def status(self) -> Json:
        figures, absent = await self._figures()
        server = {"node": self._peers.me.server, "processes": self._runtime.settings.processes}
        return admin.status(figures) | server | absent

    async def metrics(self) -> bytes:
        answers, failures = await self._ask_workers(METRICS, None)
        workers = metrics.render_workers(answers, (member.name for member in failures))
        return workers + await job_metrics(self._runtime)

    async def histograms(self) -> Json:
        figures, absent = await self._figures()
        return admin.histograms(figures) | absent

    async def busiest(self, seconds: float, limit: int) -> list[Json]:
        answers, failures = await self._ask_workers(BUSIEST, (seconds, limit), seconds)
        return whole(admin.busiest(itertools.chain(*answers.values()), limit), failures)

    async def trace(self, ends_at: int) -> tuple[Mapping[str | None, TracePart], Json]:
        parts, failures = await self._on_node(lambda: self._traces.gather(ends_at))
        if not parts:
            raise RequestError(f"No worker answered: {causes(failures)}.", 503)
        return parts, {"missing": missing(failures)} if failures else {}

    async def skip_suspects(self) -> int:
        answers, failures = await self._ask_workers(SKIP, None)
        if failures:
            raise RequestError(f"Some frames may not be set aside: {causes(failures)}.", 503)
        return sum(answers.values())

    async def change(self, changes: Mapping[str, Any]) -> None:
        settings, _ = self._runtime.checked(changes)
        values = {name: getattr(settings, name) for name in changes}
        await self._on_node(lambda: self._shared_settings.change_all(values))

    async def _figures(self) -> tuple[dict[str, NodeStatistics], Json]:
        answers, failures = await self._ask_workers(STATISTICS, None)
        if not (figures := {name: each for name, answer in answers.items() for each in answer}):
            raise RequestError(f"No worker answered: {causes(failures)}.", 503)
        return figures, {"missing": missing(failures)}

    async def _ask_workers(
        self, call: Call[Request, Answer], request: Request, takes: float = 0
    ) -> tuple[dict[str, Answer], Failures]:
        peers, timeout = self._peers, takes + CALL_SECONDS
        answers, failures = await self._on_node(
            lambda: peers.ask_all(peers.workers(), call, request, timeout)
        )
        return {member.name: answer for member, answer in answers.items()}, failures

    async def _faults_of_others(self) -> list[list[str]]:
        """One that does not answer is left out: the supervisor replaces it if it is frozen."""

        async def ask(worker: Member) -> list[str] | None:
            try:
                return await self._peers.call(worker, FAULTS, None, FAULTS_SECONDS)
            except CallError:
                return None

        others = [each for each in self._peers.workers() if each.name != self._peers.me.name]
        return [each for each in await asyncio.gather(*map(ask, others)) if each is not None]

    async def _is_relieved(self) -> bool:
        await self._runtime.stop_requested.wait()
        return await self._on_node(self._is_any_healthy)

    async def _is_any_healthy(self) -> bool:
        workers = self._peers.workers()
        member, *_ = await self._peers.ask_until(
            workers,
            HEALTH,
            None,
            lambda health: health.state in HEALTHY,
            HEALTH_SECONDS,
        )
        return member is not None


TIMES = ("waiting_time", "handler_time")
STATES = ("switching", "running", "draining", "in-doubt")  # The first that any has is the server's.
DETAILS = ("stages", "stuck", "forward")  # Shown once, for all.


def status(figures: Mapping[str, NodeStatistics]) -> Json:
    each = [worker.status for worker in figures.values()]
    newest = min(each, key=itemgetter("uptime_seconds"))
    total = newest | _sums(each) | {name: newest[name] for name in CHANGEABLE}
    limit = sum(worker["threads"] for worker in each)
    stuck = [one | {"worker": worker["node"]} for worker in each for one in worker["stuck"]]
    merged = histograms(figures)
    return total | {
        "state": min((worker["state"] for worker in each), key=STATES.index),
        "not_ready": why_not_ready([worker.get("not_ready", []) for worker in each]),
        "pid": os.getppid(),
        "uptime_seconds": max(worker["uptime_seconds"] for worker in each),
        "total_threads": limit,
        "most_threads": newest.get("most_threads", newest["threads"]),  # Of each, as `threads` is.
        "buckets": newest.get("buckets"),  # Of each worker's table.
        "utilisation": min(total["threads_busy"] / limit, 1.0),
        "closes": dict(sum((Counter(worker["closes"]) for worker in each), Counter[str]())),
        **{name: percentiles(merged[name], BUCKET_BOUNDS) for name in TIMES},
        "listeners": _listeners(each),
        "stages": _stages(each),
        "sinks": _sinks(each),
        "failed_frames": newest["failed_frames"],  # They share one file.
        **{name: each[0].get(name, 0) for name in ("known_devices", "silent_devices")},
        "stuck": heapq.nlargest(MOST_STUCK, stuck, key=itemgetter("seconds")),
        "workers": [
            {name: value for name, value in worker.items() if name not in DETAILS}
            for worker in each
        ],
    }


def why_not_ready(workers: Sequence[Sequence[str]]) -> list[str]:
    """A fault of any worker that takes devices is the server's, since no device can avoid it."""
    serving = [causes for causes in workers if not (causes and causes[0] in ASIDE)]
    return sorted({cause for causes in serving or workers for cause in causes})


def histograms(figures: Mapping[str, NodeStatistics]) -> Json:
    workers = {
        worker: {name: its.histograms[name][0] for name in TIMES} for worker, its in figures.items()
    }
    merged = {
        name: [sum(bucket) for bucket in zip(*(its[name] for its in workers.values()), strict=True)]
        for name in TIMES
    }
    return {"bounds": BUCKET_BOUNDS, **merged, "workers": workers}


def busiest(rows: Iterable[Json], limit: int) -> list[Json]:
    """A device that was busy on several workers is shown once, as its last holder has it."""
    found: dict[str, Json] = {}
    for row in sorted(rows, key=itemgetter("epoch")):
        if other := found.get(row["id"]):
            row = row | {name: row[name] + other[name] for name in ("rate", "waiting")}
        found[row["id"]] = row
    return heapq.nlargest(limit, found.values(), key=itemgetter("rate", "waiting"))


def _sums(each: Sequence[Json]) -> Json:
    """Of every number. During an upgrade, some workers can have one that others lack."""
    sums: Json = {}
    for figures in each:
        for name, value in figures.items():
            if isinstance(value, int | float):
                sums[name] = sums.get(name, 0) + value
    return sums


def _listeners(each: Sequence[Json]) -> list[Json]:
    same: dict[tuple[str, str], list[Json]] = {}
    for listener in (listener for worker in each for listener in worker.get("listeners", ())):
        same.setdefault((listener["address"], listener["transport"]), []).append(listener)
    return [listeners[0] | _sums(listeners) for listeners in same.values()]


def _stages(each: Sequence[Json]) -> list[Json]:
    same: dict[tuple[int, str], list[Json]] = {}
    for worker in each:
        for position, stage in enumerate(worker["stages"]):
            same.setdefault((position, stage["name"]), []).append(stage)
    return [
        {"name": name}
        | _sums(stages)
        | {key: _mean(stages, key) for key in ("cost", "selectivity")}
        for (_, name), stages in same.items()
    ]


def _sinks(each: Sequence[Json]) -> list[Json]:
    same: dict[str, list[Json]] = {}
    for sink in (sink for worker in each for sink in worker["sinks"]):
        same.setdefault(sink["name"], []).append(sink)
    return [
        {"name": name}
        | _sums(sinks)
        | {
            "batch": _mean(sinks, "batch", weight="calls"),
            "lag": max(sink["lag"] for sink in sinks),
            "error": next(filter(None, (sink["error"] for sink in sinks)), None),
            "suspects": [id for sink in sinks for id in sink["suspects"]],
        }
        for name, sinks in same.items()
    ]


def _mean(parts: Sequence[Json], key: str, weight: str = "items") -> float:
    """Weighted, so that an idle worker does not count."""
    total = sum(part[weight] for part in parts)
    weighted = sum(part[key] * part[weight] for part in parts)
    return float(weighted / total if total else parts[0][key])
