"""What a node tells the others about itself, and does for them. It runs on the node's loop."""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from msgspec import Struct, field

from bucketwheel.clients.admin import Json
from bucketwheel.fastcore import Raw
from bucketwheel.server.admin import devices, metrics
from bucketwheel.server.admin.status import state_of, status_of, why_not_ready
from bucketwheel.server.cluster.admin_known import KnownHandlers
from bucketwheel.server.cluster.admin_readings import answer_readings
from bucketwheel.server.cluster.rpc.calls import Call
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.devices.device import Device
from bucketwheel.server.engine import Engine
from bucketwheel.server.errors import RequestError
from bucketwheel.server.health import Cause
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import on_a_thread
from bucketwheel.server.runtime import Runtime

MAX_LISTINGS = 64  # Under way at once. One more ends the oldest.
LISTING_SECONDS = 60  # For the caller to ask for the next page.


class DeviceInfo(Struct, array_like=True):
    """A device as one node knows it."""

    row: Json
    is_held: bool
    takes_commands: bool
    is_in_doubt: bool  # The node's lease may have ended.


class DevicePage(Struct):
    infos: list[DeviceInfo] = field(name="sightings")  # As older nodes of a cluster send it.
    next: int | None  # What to ask for next. 0 asks for the first page.
    has_stored: bool = False  # It has a devices.db. An older node has none.


class NodeStatistics(Struct):
    status: Json
    histograms: dict[str, tuple[list[int], float]]


class NodeHealth(Struct):
    state: str
    connections: int = 0
    online: int = 0
    unclaimed: int = 0  # Devices that are only connections, which the store does not list.


class SendRequest(Struct):
    id: str
    data: bytes
    is_raw: bool


# A node that is starting has no figures, and answers these with an empty list.
STATISTICS = Call("admin.figures", type(None), list[NodeStatistics], needs_lease=False)
METRICS = Call("admin.metrics", type(None), list[metrics.Family], needs_lease=False)
HEALTH = Call("admin.pulse", type(None), NodeHealth, needs_lease=False)
FAULTS = Call("admin.faults", type(None), list[str], needs_lease=False)
BUSIEST = Call("admin.busiest", tuple[float, int], list[Json], needs_lease=False)
FIND = Call("admin.find", str, list[DeviceInfo], needs_lease=False)
LIST = Call("admin.list", int, DevicePage, needs_lease=False)
DISCONNECT = Call("admin.disconnect", str, list[tuple[int, int]], needs_lease=False)
SKIP = Call("admin.skip", type(None), int, needs_lease=False)
COMMAND = Call("admin.command", tuple[str, bytes], Json)  # An id, and the body of a POST /send.
SEND = Call("admin.send", SendRequest, type(None))


class AdminHandlers:
    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self.open_commands = 0  # Sent from here or passed on. Any thread may read it.
        self._runtime = runtime
        self._node = peers.node
        self._listings: dict[int, tuple[Iterator[Device], asyncio.TimerHandle]] = {}
        self._numbers = itertools.count(1)
        peers.answer(STATISTICS, self._figures)
        peers.answer(METRICS, self._metrics)
        peers.answer(HEALTH, self._health)
        peers.answer(FAULTS, self._faults)
        peers.answer(BUSIEST, self._busiest)
        peers.answer(FIND, self._find)
        peers.answer(LIST, self._list)
        peers.answer(DISCONNECT, self._disconnect)
        peers.answer(SKIP, self._skip)
        peers.answer(COMMAND, self._command)
        peers.answer(SEND, self._send)
        KnownHandlers(runtime, peers)
        answer_readings(runtime, peers)

    @property
    def _engine(self) -> Engine | None:
        return self._runtime.engine

    def to_command(self, id: str) -> Device | None:
        """The device, if a command for it may leave from this node. Any thread may ask."""
        device = self._known(id)
        if device is None or not (device.online and self._node.lease.is_valid):
            return None
        if device._shares_sockets:  # Then any of its sockets will do, held or not.
            return device
        holder = self._node.holder_of(id)
        is_leaving = holder is not None and holder.name != self._node.name
        return device if device.is_held and not is_leaving else None

    @contextmanager
    def open_command(self) -> Iterator[None]:
        self.open_commands += 1
        try:
            yield
        finally:
            self.open_commands -= 1

    async def _figures(self, _: None) -> list[NodeStatistics]:
        if self._engine is None:
            return []
        histograms = self._engine.histograms().items()
        lists = {name: (list(counts), seconds) for name, (counts, seconds) in histograms}
        return [NodeStatistics(status_of(self._runtime, self._node), lists)]

    async def _metrics(self, _: None) -> list[metrics.Family]:
        if self._engine is None:
            return []
        return metrics.families(status_of(self._runtime, self._node), self._engine.histograms())

    async def _health(self, _: None) -> NodeHealth:
        if self._engine is None:
            return NodeHealth("starting")
        sizes = self._engine.registry.sizes()
        online = sizes["devices"] - sizes["offline_devices"]
        unclaimed = sum(
            each.connections
            for each in self._engine.listeners
            if not each.listener.apps[0].has_lasting_ids
        )
        return NodeHealth(
            state_of(self._runtime, self._node), sizes["connections"], online, unclaimed
        )

    async def _faults(self, _: None) -> list[str]:
        return why_not_ready(self._runtime, self._node) if self._engine else [Cause.STARTING.value]

    async def _busiest(self, request: tuple[float, int]) -> list[Json]:
        if self._engine is None:
            return []
        return await devices.busiest(self._engine.registry, *request, self._node.name)

    async def _find(self, id: str) -> list[DeviceInfo]:
        return [self._info(device)] if (device := self._known(id)) else []

    async def _list(self, number: int) -> DevicePage:
        known = self._runtime.known
        if number == 0:
            rest = iter(self._engine.registry.devices() if self._engine else ())
            await on_a_thread(known.refresh, self._node.calls)
        elif number in self._listings:
            rest = self._end_listing(number)
        else:
            raise RequestError(
                f"node {self._node.name} was asked for too many listings at once", 503
            )
        some = list(itertools.islice(rest, devices.DESCRIBED))
        histories = await on_a_thread(partial(known.histories, some), self._node.calls)
        infos = list(map(self._info, some))
        for info, history in zip(infos, histories, strict=True):
            info.row |= history
        if len(infos) < devices.DESCRIBED:
            return DevicePage(infos, None, known.is_stored)
        if len(self._listings) >= MAX_LISTINGS:
            self._end_listing(next(iter(self._listings)))
        number = next(self._numbers)
        timer = asyncio.get_running_loop().call_later(LISTING_SECONDS, self._end_listing, number)
        self._listings[number] = rest, timer
        return DevicePage(infos, number, known.is_stored)

    async def _disconnect(self, id: str) -> list[tuple[int, int]]:
        if self._engine is None or (device := self._known(id)) is None:
            return []
        connections, others = self._engine.registry.disconnect(device)
        if connections:
            log.info("admin API: disconnecting %r", id)
        return [(connections, others)]

    async def _skip(self, _: None) -> int:
        return self._engine.sinks.skip() if self._engine else 0

    async def _command(self, request: tuple[str, bytes]) -> Json:
        id, body = request
        with self.open_command():
            return await devices.send(self._recipient(id), body)

    async def _send(self, frame: SendRequest) -> None:
        try:
            self._recipient(frame.id).send(Raw(frame.data) if frame.is_raw else frame.data)
        except ConnectionError as error:
            raise RequestError(f"{error}.", 409) from None
        except ValueError as error:  # The framing cannot hold it.
            raise RequestError(str(error), 400) from None

    def _recipient(self, id: str) -> Device:
        if device := self.to_command(id):
            return device
        raise devices.offline(id)

    def _known(self, id: str) -> Device | None:
        return self._engine.registry.find(id) if self._engine else None

    def _info(self, device: Device) -> DeviceInfo:
        assert self._engine is not None
        row = devices.describe(self._engine.registry, device, self._node.name)
        takes_commands = self.to_command(device.id) is not None
        return DeviceInfo(row, device.is_held, takes_commands, not self._node.lease.is_valid)

    def _end_listing(self, number: int) -> Iterator[Device]:
        rest, timer = self._listings.pop(number)
        timer.cancel()
        return rest
