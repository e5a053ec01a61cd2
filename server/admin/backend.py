"""What the admin API asks of a server, and how a lone server answers. It runs on the server's loop.

A cluster's nodes and a supervisor's workers override the methods that must cover more than this
process. A method refuses by raising RequestError.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Any

from bucketwheel.clients.admin import Json
from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.admin import devices, metrics
from bucketwheel.server.admin.job_metrics import job_metrics
from bucketwheel.server.admin.status import HEALTHY, NodeInfo, state_of, status_of
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import RequestError
from bucketwheel.server.logs import log
from bucketwheel.server.runtime import Runtime

# Returns True once this process is stopping and another will take its share of the requests.
IsRelieved = Callable[[], Awaitable[bool]]


class PartialAnswer(Exception):
    """Some nodes did not answer. `body` names them, and holds what the others said."""

    def __init__(self, body: Json) -> None:
        self.body = body


class AdminBackend:
    def __init__(self, runtime: Runtime, node: NodeInfo | None = None) -> None:
        self._runtime = runtime
        self._node_info = node

    @property
    def is_relieved(self) -> IsRelieved | None:
        """None, unless other processes serve the same listeners."""
        return None

    async def unhealthy_state(self) -> str | None:
        state = state_of(self._runtime, self._node_info)
        return None if state in HEALTHY else state

    async def status(self) -> Json:
        return status_of(self._runtime, self._node_info)

    async def metrics(self) -> bytes:
        own = metrics.render(await self.status(), self._runtime.running_engine.histograms())
        return own + await job_metrics(self._runtime)

    async def histograms(self) -> Json:
        histograms = self._runtime.running_engine.histograms()
        return {"bounds": BUCKET_BOUNDS} | {name: each[0] for name, each in histograms.items()}

    async def cluster(self) -> Json:
        raise RequestError(
            "This server is in no cluster: it was started with neither --processes nor "
            "--etcd. `bucketwheel status` shows it, and `bucketwheel cluster --etcd URL` shows "
            "a cluster elsewhere.",
            404,
        )

    async def devices(self) -> tuple[AsyncIterable[list[Json]], Json | None]:
        """The devices in slices, and an error that names any node whose devices are missing."""
        registry = self._registry
        slices = devices.in_slices(registry.devices(), devices.DESCRIBED)
        return ([devices.describe(registry, each) for each in some] async for some in slices), None

    async def find(self, id: str) -> Json:
        return devices.describe(self._registry, self._known(id))

    async def busiest(self, seconds: float, limit: int) -> list[Json]:
        node_name = self._node_info.name if self._node_info else None
        return await devices.busiest(self._registry, seconds, limit, node_name)

    async def disconnect(self, id: str) -> Json:
        answer = devices.disconnected(id, *self._registry.disconnect(self._known(id)))
        log.info("admin API: disconnecting %r", id)
        return answer

    async def send(self, id: str, body: bytes) -> Json:
        return await devices.send(self._known(id), body)

    async def skip_suspects(self) -> int:
        """Set aside the frames that fail alone in a sink. Returns how many."""
        return self._runtime.running_engine.sinks.skip()

    async def change(self, changes: Mapping[str, Any]) -> None:
        """Raises SettingError."""
        await self._runtime.change(changes)

    @property
    def _registry(self) -> Registry:
        return self._runtime.running_engine.registry

    def _known(self, id: str) -> Device:
        if device := self._registry.find(id):
            return device
        raise devices.unknown(id)
