"""Where a lone server's taps get their events. It runs on the server's loop."""

from collections.abc import Mapping

from msgspec import Struct

from bucketwheel.clients.admin import Json
from bucketwheel.server.runtime import Runtime


class TapRequest(Struct):
    id: str
    devices: str | None
    peer: str | None


class TapPage(Struct):
    poll: int  # Counts from 1 in each process, so a client can tell that it has missed a page.
    events: list[Json]


class TapSource:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    async def poll(self, asked: TapRequest) -> tuple[Mapping[str | None, TapPage], list[Json]]:
        """Each node's page, and the nodes that gave none. Raises RequestError."""
        return {None: await self.poll_here(asked)}, []

    async def end(self, id: str) -> None:
        await self.end_here(id)

    async def poll_here(self, asked: TapRequest) -> TapPage:
        taps = self._runtime.running_engine.taps
        return TapPage(*await taps.poll(asked.id, asked.devices, asked.peer))

    async def end_here(self, id: str) -> None:
        self._runtime.running_engine.taps.end(id)
