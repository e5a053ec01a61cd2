"""Make one call to many nodes, on the node's loop, and report those that did not answer."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import CALL_SECONDS, Peers

LEAVING_SECONDS = 0.5  # A node's port closes a moment before the others hear that it has left.
POLL_SECONDS = 0.01

Request = TypeVar("Request")
Answer = TypeVar("Answer")
Failures = Mapping[Member, CallError]


def everyone(peers: Peers) -> list[Member]:
    """This node too, even while it has no lease."""
    others = [each for each in peers.node.members.values() if each.name != peers.node.name]
    return [peers.me, *others]


def workers(peers: Peers) -> list[Member]:
    """Those of this node's supervisor, or else this node alone."""
    return [each for each in everyone(peers) if peers.node.is_sibling(each)]


async def ask_all(
    peers: Peers,
    members: Iterable[Member],
    call: Call[Request, Answer],
    request: Request,
    timeout: float | None = CALL_SECONDS,
) -> tuple[dict[Member, Answer], Failures]:
    answers, failures = await peers.call_each(members, call, request, timeout)
    return answers, await of_those_left(peers, failures)


async def ask_until(
    peers: Peers,
    members: Iterable[Member],
    call: Call[Request, Answer],
    request: Request,
    is_wanted: Callable[[Answer], object],
    timeout: float = CALL_SECONDS,
) -> tuple[Member | None, dict[Member, Answer], Failures]:
    """Wait only for the first that gives a wanted answer. Returns it, and all that was heard."""
    answers: dict[Member, Answer] = {}
    failures: dict[Member, CallError] = {}

    async def ask(member: Member) -> Member:
        try:
            answers[member] = await peers.call(member, call, request, timeout)
        except CallError as error:
            failures[member] = error
        return member

    asking = [asyncio.create_task(ask(member)) for member in members]
    try:
        for each in asyncio.as_completed(asking):
            if (member := await each) in answers and is_wanted(answers[member]):
                return member, answers, failures
        return None, answers, failures
    finally:
        for task in asking:
            task.cancel()


async def of_those_left(peers: Peers, failures: Failures) -> Failures:
    """Without the nodes that have gone from the cluster, which hold nothing any more."""
    deadline = time.monotonic() + LEAVING_SECONDS
    while True:
        failures = {
            member: error
            for member, error in failures.items()
            if member.name in peers.node.nodes.rows or member.name == peers.node.name
        }
        if not failures or time.monotonic() > deadline:
            return failures
        await asyncio.sleep(POLL_SECONDS)


def missing(failures: Failures) -> list[dict[str, Any]]:
    return [{"node": member.name, "error": str(error)} for member, error in failures.items()]


def causes(failures: Failures) -> str:
    return "; ".join(str(error).rstrip(".") for error in failures.values())
