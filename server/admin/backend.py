"""What the admin API asks of a server, and how a lone server answers. It runs on the server's loop.

A cluster's nodes and a supervisor's workers override the methods that must cover more than this
process. A method refuses by raising RequestError.
"""

from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import msgspec

from bucketwheel.clients.admin import Json
from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.admin import devices, metrics
from bucketwheel.server.admin.job_metrics import job_metrics
from bucketwheel.server.admin.status import NodeInfo, status_of, why_not_ready
from bucketwheel.server.admin.trace_parts import MOST_TURNS, TracePart, record_part
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import RequestError
from bucketwheel.server.known.records import DeviceQuery
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import on_a_thread
from bucketwheel.server.readings.pages import ReadingsPage, ReadingsQuery, read_page
from bucketwheel.server.runtime import Runtime

T = TypeVar("T")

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

    async def why_not_ready(self) -> list[str]:
        return why_not_ready(self._runtime, self._node_info)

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

    async def devices(self, query: DeviceQuery) -> tuple[AsyncIterable[list[Json]], Json | None]:
        """The devices in slices, and an error that names any node whose devices are missing."""
        return await devices.listing(self._runtime, query), None

    async def find(self, id: str) -> Json:
        known = self._runtime.known
        if device := self._registry.find(id):
            history = await self._blocking(lambda: known.history(device))
            return devices.describe(self._registry, device) | history
        for record in await self._blocking(lambda: known.find([id])):
            return devices.describe_record(record)
        raise devices.unknown(id)

    async def readings(
        self, query: ReadingsQuery, places: Mapping[str, int] | None = None
    ) -> tuple[dict[str, ReadingsPage], Json | None]:
        """A page from each store, by its name, and an error that names any that is missing.

        With `places`, only the stores that it names are read, each after its place.
        """
        query = msgspec.structs.replace(query, after=places[""] if places else 0)
        store, folder = self._runtime.settings.store, self._runtime.readings_folder
        return {"": await self._blocking(lambda: read_page(store, folder, query))}, None

    async def refused(self) -> list[Json]:
        refusals = await self._blocking(self._runtime.known.refusals)
        return devices.oldest_first(map(msgspec.structs.asdict, refusals))

    async def forget(self, id: str) -> Json:
        if not await self._blocking(lambda: self._runtime.known.forget(id, self._registry)):
            raise devices.unknown(id)
        log.info("admin API: forgot %r", id)
        return {"id": id}

    async def forget_node(self, name: str) -> Json:
        raise devices.unknown_node(name)

    async def busiest(self, seconds: float, limit: int) -> list[Json]:
        node_name = self._node_info.name if self._node_info else None
        return await devices.busiest(self._registry, seconds, limit, node_name)

    async def trace(self, ends_at: int) -> tuple[Mapping[str | None, TracePart], Json]:
        """Each process's part by its node's name, and what to say of any that is missing."""
        node_name = self._node_info.name if self._node_info else None
        return {node_name: await record_part(self._runtime, ends_at, MOST_TURNS)}, {}

    async def disconnect(self, id: str) -> Json:
        if (device := self._registry.find(id)) is None:
            await self.find(id)  # Raises, unless it is on disk.
        closed = self._registry.disconnect(device) if device else (0, 0)
        answer = devices.disconnected(id, *closed)
        log.info("admin API: disconnecting %r", id)
        return answer

    async def send(self, id: str, body: bytes) -> Json:
        if (device := self._registry.find(id)) is None:
            await self.find(id)  # Raises, unless it is on disk.
            raise devices.offline(id)
        return await devices.send(device, body)

    async def skip_suspects(self) -> int:
        """Set aside the frames that fail alone in a sink. Returns how many."""
        return self._runtime.running_engine.sinks.skip()

    async def change(self, changes: Mapping[str, Any]) -> None:
        """Raises SettingError."""
        await self._runtime.change(changes)

    @property
    def _registry(self) -> Registry:
        return self._runtime.running_engine.registry

    async def _blocking(self, function: Callable[[], T]) -> T:
        return await on_a_thread(function, self._runtime.loop_calls)
