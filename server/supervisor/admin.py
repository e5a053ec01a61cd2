"""The admin API of a worker: figures and settings cover all the workers of its supervisor.

Figures that lack a worker's part come as usual, for a monitor to go on with, and name who is
`missing`.
"""

import itertools
from collections.abc import Mapping
from typing import Any, TypeVar

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin import metrics
from bucketwheel.server.admin.backend import IsRelieved
from bucketwheel.server.admin.status import HEALTHY
from bucketwheel.server.cluster.admin.backend import ClusterBackend, whole
from bucketwheel.server.cluster.admin.handlers import (
    BUSIEST,
    HEALTH,
    METRICS,
    STATISTICS,
    AdminHandlers,
    NodeStatistics,
)
from bucketwheel.server.cluster.rpc import broadcast
from bucketwheel.server.cluster.rpc.broadcast import Failures
from bucketwheel.server.cluster.rpc.calls import Call
from bucketwheel.server.cluster.rpc.peers import CALL_SECONDS, Peers
from bucketwheel.server.errors import RequestError
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.supervisor import totals
from bucketwheel.server.supervisor.shared_settings import SharedSettings

HEALTH_SECONDS = 1.0  # A health check does not wait long.

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class WorkerBackend(ClusterBackend):
    def __init__(
        self,
        runtime: Runtime,
        peers: Peers,
        handlers: AdminHandlers,
        shared_settings: SharedSettings,
    ) -> None:
        super().__init__(runtime, peers, handlers)
        self._shared_settings = shared_settings

    @property
    def is_relieved(self) -> IsRelieved:
        return self._is_relieved

    async def unhealthy_state(self) -> str | None:
        state = await super().unhealthy_state()
        return None if state is None or await self._on_node(self._is_any_healthy) else state

    async def status(self) -> Json:
        figures, missing = await self._figures()
        server = {"node": self._peers.me.server, "processes": self._runtime.settings.processes}
        return totals.status(figures) | server | missing

    async def metrics(self) -> bytes:
        answers, failures = await self._ask_workers(METRICS, None)
        return metrics.render_workers(answers, (member.name for member in failures))

    async def histograms(self) -> Json:
        figures, missing = await self._figures()
        return totals.histograms(figures) | missing

    async def busiest(self, seconds: float, limit: int) -> list[Json]:
        answers, failures = await self._ask_workers(BUSIEST, (seconds, limit), seconds)
        return whole(totals.busiest(itertools.chain(*answers.values()), limit), failures)

    async def change(self, changes: Mapping[str, Any]) -> None:
        settings, _ = self._runtime.checked(changes)
        values = {name: getattr(settings, name) for name in changes}
        await self._on_node(lambda: self._shared_settings.change_all(values))

    async def _figures(self) -> tuple[dict[str, NodeStatistics], Json]:
        answers, failures = await self._ask_workers(STATISTICS, None)
        if not (figures := {name: each for name, answer in answers.items() for each in answer}):
            raise RequestError(f"No worker answered: {broadcast.causes(failures)}.", 503)
        return figures, {"missing": broadcast.missing(failures)}

    async def _ask_workers(
        self, call: Call[Request, Answer], request: Request, takes: float = 0
    ) -> tuple[dict[str, Answer], Failures]:
        peers, timeout = self._peers, takes + CALL_SECONDS
        answers, failures = await self._on_node(
            lambda: broadcast.ask_all(peers, broadcast.workers(peers), call, request, timeout)
        )
        return {member.name: answer for member, answer in answers.items()}, failures

    async def _is_relieved(self) -> bool:
        await self._runtime.stop_requested.wait()
        return await self._on_node(self._is_any_healthy)

    async def _is_any_healthy(self) -> bool:
        workers = broadcast.workers(self._peers)
        member, *_ = await broadcast.ask_until(
            self._peers,
            workers,
            HEALTH,
            None,
            lambda health: health.state in HEALTHY,
            HEALTH_SECONDS,
        )
        return member is not None
