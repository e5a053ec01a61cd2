"""The admin API of a node: devices are looked for on every node.

An answer that lacks a node's part is never passed off as whole. It comes inside an error, as
`partial`.
"""

from collections.abc import AsyncIterable, Callable, Coroutine
from typing import Any, TypeVar

from bucketwheel.clients.admin import Json
from bucketwheel.fastcore import Raw
from bucketwheel.server.admin import devices, sending
from bucketwheel.server.admin.backend import AdminBackend, PartialAnswer
from bucketwheel.server.cluster.admin import finding
from bucketwheel.server.cluster.admin.handlers import (
    COMMAND,
    HEALTH,
    SEND,
    AdminHandlers,
    SendRequest,
)
from bucketwheel.server.cluster.rpc import broadcast
from bucketwheel.server.cluster.rpc.broadcast import Failures
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.cluster.status import cluster_status
from bucketwheel.server.cluster.store.base import Unreachable
from bucketwheel.server.devices.connection import sent_commands
from bucketwheel.server.errors import RequestError
from bucketwheel.server.loop_calls import cross
from bucketwheel.server.runtime import Runtime

T = TypeVar("T")


class ClusterBackend(AdminBackend):
    def __init__(self, runtime: Runtime, peers: Peers, handlers: AdminHandlers) -> None:
        super().__init__(runtime, peers.node)
        self._peers = peers
        self._handlers = handlers

    async def cluster(self) -> Json:
        return await self._on_node(self._cluster_status)

    async def devices(self) -> tuple[AsyncIterable[list[Json]], Json | None]:
        rows, failures = await self._on_node(lambda: finding.list_all(self._peers))
        error = _shortfall(failures) if failures else None
        return devices.in_slices(rows, devices.DESCRIBED), error

    async def find(self, id: str) -> Json:
        return whole(*await self._on_node(lambda: finding.find(self._peers, id)))

    async def disconnect(self, id: str) -> Json:
        return await self._on_node(lambda: finding.disconnect(self._peers, id))

    async def send(self, id: str, body: bytes) -> Json:
        *_, wait = sending.parse(self._runtime.app.framing, body)

        async def pass_on() -> Json:
            with self._handlers.open_command():
                return await finding.send(self._peers, id, COMMAND, (id, body), wait or 0)

        return await self._on_node(pass_on)

    async def _on_node(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await it on the node's loop, from the server's."""
        return await cross(self._runtime.loop_calls, self._peers.node.calls, function)

    async def _cluster_status(self) -> Json:
        node = self._peers.node
        answers, failures = await broadcast.ask_all(
            self._peers, broadcast.everyone(self._peers), HEALTH, None
        )
        members = [*answers, *failures]
        cluster = await cluster_status(members, node.leader, list(node.devices.rows.values()))
        rows = {row["name"]: row for row in cluster["nodes"]}
        for member, health in answers.items():
            row = rows[member.name]
            row |= {
                "state": health.state,
                "online": health.online,
                "connections": health.connections,
            }
            row["devices"] += health.unclaimed
        for member, error in failures.items():
            rows[member.name] |= {"state": "unreachable", "error": str(error)}
        return cluster | {"node": node.name}


def whole(answer: T, failures: Failures) -> T:
    """Return the answer, or raise PartialAnswer if any node failed to give its part."""
    if failures:
        raise PartialAnswer(_shortfall(failures) | {"partial": answer})
    return answer


def _shortfall(failures: Failures) -> Json:
    error = f"This answer is partial: {broadcast.causes(failures)}."
    return {"error": error, "missing": broadcast.missing(failures)}


def send_anywhere(peers: Peers, handlers: AdminHandlers, id: str, data: bytes) -> None:
    """From any thread but the node's. It blocks only if the socket is on another node."""
    if device := handlers.to_command(id):
        device.send(data)
        return
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a frame must be bytes, not {type(data).__name__}")
    frame = SendRequest(id, bytes(data), isinstance(data, Raw))
    try:
        peers.node.run(lambda: finding.send(peers, id, SEND, frame))
    except Unreachable as error:
        raise ConnectionError(f"cannot send to {id!r}: {error}") from None
    except RequestError as error:
        sent_commands.count += isinstance(error, finding.MaybeSent)
        if error.status == 404:
            raise ConnectionError(f"cannot send to {id!r}: it is offline, and not known") from None
        raise (ValueError if error.status == 400 else ConnectionError)(str(error)) from None
    sent_commands.count += 1
