"""Find a device on whichever nodes know it, and act on it there. It runs on the node's loop.

A node that a device has left still knows it, and under identify several can have a socket for it.
Where a silent node could change the answer, the answer says so.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeVar

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin import devices
from bucketwheel.server.cluster.admin.handlers import DISCONNECT, FIND, LIST, DeviceInfo, offline
from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.rpc import broadcast
from bucketwheel.server.cluster.rpc.broadcast import Failures
from bucketwheel.server.cluster.rpc.calls import Call, CallError, NoAnswer, NotDelivered
from bucketwheel.server.cluster.rpc.peers import CALL_SECONDS, Peers
from bucketwheel.server.cluster.store.base import StoreError
from bucketwheel.server.errors import RequestError

HOLDER_SECONDS = 0.5  # For the holder alone to answer, before every node is asked.

Request = TypeVar("Request")
Answer = TypeVar("Answer")


class MaybeSent(RequestError):
    """The command went to its node, and nothing came back."""


async def list_all(peers: Peers) -> tuple[list[Json], Failures]:
    found: dict[str, DeviceInfo] = {}
    failures: dict[Member, CallError] = {}

    async def read(member: Member) -> None:
        number: int | None = 0
        try:
            while number is not None:
                page = await peers.call(member, LIST, number)
                _gather(found, page.infos)
                number = page.next
        except CallError as error:
            failures[member] = error

    await asyncio.gather(*map(read, broadcast.everyone(peers)))
    rows = [each.row for each in found.values()]
    return rows, _with_doubt(peers, await broadcast.of_those_left(peers, failures))


async def find(peers: Peers, id: str) -> tuple[Json, Failures]:
    answers, failures = await broadcast.ask_all(peers, broadcast.everyone(peers), FIND, id)
    found: dict[str, DeviceInfo] = {}
    for infos in answers.values():
        _gather(found, infos)
    failures = _with_doubt(peers, failures)
    if id not in found:
        raise _unsure(id, failures) if failures else devices.unknown(id)
    return found[id].row, failures


async def disconnect(peers: Peers, id: str) -> Json:
    answers, failures = await broadcast.ask_all(peers, broadcast.everyone(peers), DISCONNECT, id)
    closed = [each for answer in answers.values() for each in answer]
    connections = sum(connections for connections, _ in closed)
    if failures := _with_doubt(peers, failures):
        raise RequestError(
            f"Closed {connections} of the connections of {id!r}, and there may be more: "
            f"{broadcast.causes(failures)}.",
            503,
        )
    if not closed:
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
    everyone = broadcast.everyone(peers)
    member, answers, failures = await broadcast.ask_until(peers, everyone, FIND, id, _has_socket)
    if member:
        return member
    failures = dict(await broadcast.of_those_left(peers, failures))
    for member, infos in answers.items():
        if any(each.is_in_doubt and each.row["online"] for each in infos):
            failures[member] = _doubt(member)
    if failures:
        raise NotDelivered(broadcast.causes(failures))
    raise offline(id) if any(answers.values()) else devices.unknown(id)


async def _holder_with_socket(peers: Peers, id: str) -> Member | None:
    """A login has its reply before the old node has let go, so this may wait for a handover."""
    with suppress(TimeoutError, StoreError):  # If the store is down, use the cache as it is.
        async with asyncio.timeout(HOLDER_SECONDS):
            await peers.node.catch_up_on(id)
    deadline = time.monotonic() + CALL_SECONDS
    while holder := peers.node.holder_of(id):
        found, answers, _ = await broadcast.ask_until(
            peers, [holder], FIND, id, _has_socket, HOLDER_SECONDS
        )
        is_arriving = any(
            each.row["online"] and not each.is_in_doubt for each in answers.get(holder, ())
        )
        if found or not (is_arriving or peers.node.holder_of(id) != holder):
            return found
        if time.monotonic() > deadline:
            raise NotDelivered("it is moving from one node to another")
        await asyncio.sleep(broadcast.POLL_SECONDS)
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
    return RequestError(
        f"No node that answered knows {id!r}, but {broadcast.causes(failures)}.", 503
    )
