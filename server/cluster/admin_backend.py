"""The admin API of a node: find a device on whichever nodes know it, and act on it there.

A node that a device has left still knows it, and under identify several can have a socket for it.
An answer that lacks a node's part is never passed off as whole. It comes inside an error, as
`partial`. The coroutines outside the class run on the node's loop.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from bucketwheel.clients.admin import Json
from bucketwheel.fastcore import Raw
from bucketwheel.server.admin import devices
from bucketwheel.server.admin.backend import AdminBackend, PartialAnswer
from bucketwheel.server.cluster import admin_backend
from bucketwheel.server.cluster.admin_handlers import (
    COMMAND,
    DISCONNECT,
    FIND,
    HEALTH,
    LIST,
    SEND,
    AdminHandlers,
    DeviceInfo,
    SendRequest,
)
from bucketwheel.server.cluster.admin_known import (
    FORGET,
    HISTORY_OF,
    ClusterDevices,
    absent_servers,
    refused_logins,
)
from bucketwheel.server.cluster.admin_readings import pages_of_servers
from bucketwheel.server.cluster.node import LEADER
from bucketwheel.server.cluster.records import ClaimRecord, Member, decode_member, decode_record
from bucketwheel.server.cluster.rpc.calls import Call, CallError, NoAnswer, NotDelivered
from bucketwheel.server.cluster.rpc.peers import (
    CALL_SECONDS,
    POLL_SECONDS,
    Failures,
    Peers,
    causes,
    missing,
)
from bucketwheel.server.cluster.store import (
    Delete,
    KeyValueStore,
    StoreError,
    Transaction,
    Unreachable,
)
from bucketwheel.server.cluster.watch_cache import LIVE
from bucketwheel.server.devices.connection import sent_commands
from bucketwheel.server.errors import RequestError
from bucketwheel.server.known.records import DeviceQuery, merged_history
from bucketwheel.server.known.service import still_connected
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import cross
from bucketwheel.server.readings.pages import ReadingsPage, ReadingsQuery
from bucketwheel.server.runtime import Runtime

T = TypeVar("T")
HOLDER_SECONDS = 0.5  # For the holder alone to answer, before every node is asked.

Request = TypeVar("Request")
Answer = TypeVar("Answer")
COUNTED = 20_000  # Records between pauses: a few milliseconds of work.


class ClusterBackend(AdminBackend):
    def __init__(self, runtime: Runtime, peers: Peers, handlers: AdminHandlers) -> None:
        super().__init__(runtime, peers.node)
        self._peers = peers
        self._handlers = handlers

    async def cluster(self) -> Json:
        return await self._on_node(self._cluster_status)

    async def devices(self, query: DeviceQuery) -> tuple[AsyncIterable[list[Json]], Json | None]:
        rows, failures = await self._on_node(lambda: admin_backend.list_all(self._peers, query))
        error = _shortfall(failures) if failures else None
        return devices.matching(devices.in_slices(rows, devices.DESCRIBED), query), error

    async def find(self, id: str) -> Json:
        return whole(*await self._on_node(lambda: admin_backend.find(self._peers, id)))

    async def readings(
        self, query: ReadingsQuery, places: Mapping[str, int] | None = None
    ) -> tuple[dict[str, ReadingsPage], Json | None]:
        if self._runtime.settings.store is not None:  # The nodes share it.
            return await super().readings(query, places)
        pages, failures = await self._on_node(lambda: pages_of_servers(self._peers, query, places))
        failures = _with_doubt(self._peers, failures)
        return pages, _shortfall(failures) if failures else None

    async def refused(self) -> list[Json]:
        refusals, failures = await self._on_node(lambda: refused_logins(self._peers))
        return whole(refusals, _with_doubt(self._peers, failures))

    async def forget(self, id: str) -> Json:
        return await self._on_node(lambda: admin_backend.forget(self._peers, id))

    async def forget_node(self, name: str) -> Json:
        return await self._on_node(lambda: admin_backend.forget_node(self._peers, name))

    async def disconnect(self, id: str) -> Json:
        return await self._on_node(lambda: admin_backend.disconnect(self._peers, id))

    async def send(self, id: str, body: bytes) -> Json:
        *_, wait = devices.parse(body)

        async def pass_on() -> Json:
            with self._handlers.open_command():
                return await admin_backend.send(self._peers, id, COMMAND, (id, body), wait or 0)

        return await self._on_node(pass_on)

    async def _on_node(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Await it on the node's loop, from the server's."""
        return await cross(self._runtime.loop_calls, self._peers.node.calls, function)

    async def _cluster_status(self) -> Json:
        node = self._peers.node
        answers, failures = await self._peers.ask_all(self._peers.everyone(), HEALTH, None)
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
    error = f"This answer is partial: {causes(failures)}."
    return {"error": error, "missing": missing(failures)}


def send_anywhere(peers: Peers, handlers: AdminHandlers, id: str, data: bytes) -> None:
    """From any thread but the node's. It blocks only if the socket is on another node."""
    if device := handlers.to_command(id):
        device.send(data)
        return
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a frame must be bytes, not {type(data).__name__}")
    frame = SendRequest(id, bytes(data), isinstance(data, Raw))
    try:
        peers.node.run(lambda: admin_backend.send(peers, id, SEND, frame))
    except Unreachable as error:
        raise ConnectionError(f"cannot send to {id!r}: {error}") from None
    except RequestError as error:
        sent_commands.count += isinstance(error, admin_backend.MaybeSent)
        if error.status == 404:
            raise ConnectionError(f"cannot send to {id!r}: it is offline, and not known") from None
        raise (ValueError if error.status == 400 else ConnectionError)(str(error)) from None
    sent_commands.count += 1


class MaybeSent(RequestError):
    """The command went to its node, and nothing came back."""


async def list_all(peers: Peers, query: DeviceQuery) -> tuple[ClusterDevices, Failures]:
    """All that match the query, and perhaps others."""
    everyone = peers.everyone()
    with_stores: set[Member] = set()
    found: dict[str, DeviceInfo] = {}
    failures: dict[Member, CallError] = {}

    async def read(member: Member) -> None:
        number: int | None = 0
        try:
            while number is not None:
                page = await peers.call(member, LIST, number)
                _gather(found, page.infos)
                number = page.next
            if page.has_stored:
                with_stores.add(member)
        except CallError as error:
            failures[member] = error

    await asyncio.gather(*map(read, everyone))
    known = ClusterDevices({id: each.row for id, each in found.items()})
    if len({member.server for member in everyone}) > 1:
        query = DeviceQuery(query.match)  # No one file can tell that a device is silent.
    if query.state != "online":
        members = [each for each in everyone if each in with_stores]
        failures.update(await known.add_stored(peers, members, query))
    failures = dict(await peers.of_those_left(failures))
    is_one_known_id = query.is_one_id and (query.match in found or query.match in known.records)
    if query.state != "online" and not is_one_known_id:
        failures.update(absent_servers(peers, everyone))
    return known, _with_doubt(peers, failures)


async def find(peers: Peers, id: str) -> tuple[Json, Failures]:
    (answers, failures), (histories, without_history) = await asyncio.gather(
        peers.ask_all(peers.everyone(), FIND, id), peers.ask_all(peers.everyone(), HISTORY_OF, id)
    )
    found: dict[str, DeviceInfo] = {}
    for infos in answers.values():
        _gather(found, infos)
    known = ClusterDevices({id: each.row for id, each in found.items()})
    without_file = await known.add_named(peers, [id], histories)
    failures = _with_doubt(peers, {**without_file, **without_history, **failures})
    if (row := next(iter(known), None)) is None:
        failures = {**failures, **absent_servers(peers, peers.everyone())}
        raise _unsure(id, failures) if failures else devices.unknown(id)
    for history in [{}, *itertools.chain(*histories.values())]:
        row |= merged_history(row, history)
    return row, failures


async def forget(peers: Peers, id: str) -> Json:
    row, failures = await admin_backend.find(peers, id)
    if row["connections"]:
        raise still_connected(id)
    if failures:
        raise RequestError(f"Nothing was forgotten: {causes(failures)}.", 503)
    _, failures = await peers.ask_all(peers.everyone(), FORGET, id)
    if failures:
        raise RequestError(f"{id!r} may still be known: {causes(failures)}.", 503)
    return {"id": id}


async def forget_node(peers: Peers, name: str) -> Json:
    node = peers.node
    if any(each.server == name for each in peers.everyone()):
        raise RequestError(f"The node {name!r} is still a member. Stop it first.", 409)
    if name not in node.device_files.rows:
        raise devices.unknown_node(name)
    try:
        [revision] = await node.store.transact(
            [Transaction({}, [Delete(node.device_files.key(name))])]
        )
    except StoreError as error:
        raise RequestError(f"The node {name!r} may still be known: {error}.", 503) from None
    with suppress(TimeoutError):  # So that the next listing from this node is whole.
        await asyncio.wait_for(node.cache.reach(revision or 0), CALL_SECONDS)
    log.info("admin API: forgot the node %r", name)
    return {"node": name}


async def _is_stored(peers: Peers, id: str) -> bool:
    known = ClusterDevices({})
    await known.add_named(peers, [id], peers.everyone())
    return id in known.records


async def disconnect(peers: Peers, id: str) -> Json:
    answers, failures = await peers.ask_all(peers.everyone(), DISCONNECT, id)
    closed = [each for answer in answers.values() for each in answer]
    connections = sum(connections for connections, _ in closed)
    if failures := _with_doubt(peers, failures):
        raise RequestError(
            f"Closed {connections} of the connections of {id!r}, and there may be more: "
            f"{causes(failures)}.",
            503,
        )
    if not (closed or await _is_stored(peers, id)):
        raise devices.unknown(id)
    return devices.disconnected(id, connections, sum(others for _, others in closed))


async def send(
    peers: Peers, id: str, call: Call[Request, Answer], request: Request, wait: float = 0
) -> Answer:
    """First find a socket, which is safe to ask many about. Then make the call, once."""
    try:
        member = await _with_socket(peers, id)
        _refuse_in_doubt(peers)
        return await peers.call(member, call, request, wait + CALL_SECONDS)
    except NotDelivered as error:
        raise RequestError(f"Nothing was sent to {id!r}: {error}.", 503) from None
    except NoAnswer as error:
        raise MaybeSent(f"The command may have been sent to {id!r}: {error}.", 502) from None


async def _with_socket(peers: Peers, id: str) -> Member:
    _refuse_in_doubt(peers)
    if holder := await _holder_with_socket(peers, id):
        return holder
    everyone = peers.everyone()
    member, answers, failures = await peers.ask_until(everyone, FIND, id, _has_socket)
    if member:
        return member
    failures = dict(await peers.of_those_left(failures))
    for member, infos in answers.items():
        if any(each.is_in_doubt and each.row["online"] for each in infos):
            failures[member] = _doubt(member)
    if failures:
        raise NotDelivered(causes(failures))
    is_known = any(answers.values()) or await _is_stored(peers, id)
    raise devices.offline(id) if is_known else devices.unknown(id)


async def _holder_with_socket(peers: Peers, id: str) -> Member | None:
    """A login has its reply before the old node has let go, so this may wait for a handover."""
    with suppress(TimeoutError, StoreError):  # If the store is down, use the cache as it is.
        async with asyncio.timeout(HOLDER_SECONDS):
            await peers.node.catch_up_on(id)
    deadline = time.monotonic() + CALL_SECONDS
    while holder := peers.node.holder_of(id):
        found, answers, _ = await peers.ask_until([holder], FIND, id, _has_socket, HOLDER_SECONDS)
        is_arriving = any(
            each.row["online"] and not each.is_in_doubt for each in answers.get(holder, ())
        )
        if found or not (is_arriving or peers.node.holder_of(id) != holder):
            return found
        if time.monotonic() > deadline:
            raise NotDelivered("it is moving from one node to another")
        await asyncio.sleep(POLL_SECONDS)
    return None


def _has_socket(infos: list[DeviceInfo]) -> bool:
    return any(each.takes_commands for each in infos)


def _gather(found: dict[str, DeviceInfo], infos: Iterable[DeviceInfo]) -> None:
    for info in infos:
        id = info.row["id"]
        found[id] = _merged(found[id], info) if id in found else info


def _merged(*both: DeviceInfo) -> DeviceInfo:
    """The device as its last holder has it, with the sockets of both."""
    other, best = sorted(both, key=lambda each: (each.row["epoch"], each.is_held))
    if other.row["online"] and not best.row["online"]:
        best.row |= {name: other.row[name] for name in ("online", "peer", "offline_seconds")}
    best.row |= merged_history(best.row, other.row)
    for name in "connections", "waiting":
        best.row[name] += other.row[name]
    return best


def _with_doubt(peers: Peers, failures: Failures) -> Failures:
    """A node in doubt cannot know who the members are now."""
    return failures if peers.node.lease.is_valid else {**failures, peers.me: _doubt(peers.me)}


def _refuse_in_doubt(peers: Peers) -> None:
    if not peers.node.lease.is_valid:
        raise _doubt(peers.me)


def _doubt(member: Member) -> NotDelivered:
    return NotDelivered(f"node {member.name} is in doubt of its lease")


def _unsure(id: str, failures: Failures) -> RequestError:
    return RequestError(f"No node that answered knows {id!r}, but {causes(failures)}.", 503)


async def cluster_status(
    members: Iterable[Member], leader: Member | None, records: Sequence[ClaimRecord]
) -> dict[str, Any]:
    """Figures that only a node itself can give are left as None."""
    held: Counter[int] = Counter()
    for start in range(0, len(records), COUNTED):
        held.update(each.tickets[-1].lease for each in records[start : start + COUNTED])
        await asyncio.sleep(0)
    nodes = [
        {
            "name": member.name,
            "server": member.server,
            "state": member.state,
            "leader": leader is not None and member.lease == leader.lease,
            "address": member.address,
            "url": member.url,
            "pid": member.pid,
            "uptime_seconds": max(time.time() - member.started_at, 0),
            "devices": held[member.lease],
            "online": None,
            "connections": None,
            "error": None,
        }
        for member in sorted(members, key=lambda member: member.name)
    ]
    return {"leader": leader and leader.name, "nodes": nodes}


async def read_cluster_status(store: KeyValueStore) -> dict[str, Any]:
    """Read it from the store, without joining the cluster. Raises StoreError."""
    members = {each.lease: each for each in map(decode_member, await store.read(f"{LIVE}nodes/"))}
    leader_key = await store.read(f"{LIVE}offices/{LEADER}")
    records = list(map(decode_record, await store.read(f"{LIVE}devices/")))
    leader = members.get(int(leader_key[0].value)) if leader_key else None
    return await cluster_status(members.values(), leader, records)
