"""Calls between nodes. Each is made once at most: nothing here tries again.

    GREET = Call("greet", str, str)
    peers.answer(GREET, greet)                 # async def greet(name: str) -> str
    await peers.call(member, GREET, "you")

A call is for one lease of one node, and ends when that does. Calls and the functions that answer
them run on the node's loop, which also renews the lease, so they must never block.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from functools import partial
from typing import Any, TypeVar

import msgspec

from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import (
    BREAKS,
    Call,
    CallError,
    CallRefused,
    NoAnswer,
    NotDelivered,
    Outcome,
    RpcClient,
    connect_to,
    encode,
)
from bucketwheel.server.cluster.rpc.server import NOT_TAKEN, OK, NodeListener, RpcServer, Secret
from bucketwheel.server.cluster.store import StoreError
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log

CALL_SECONDS = 3.0
MAX_CALLS_TO_ONE = 8192  # Under way at once. More are not delivered.
LEFT = "has left the cluster"

Request = TypeVar("Request")
Answer = TypeVar("Answer")
LEAVING_SECONDS = 0.5  # A node's port closes a moment before the others hear that it has left.
POLL_SECONDS = 0.01


Failures = Mapping[Member, CallError]


class Peers:
    def __init__(self, node: Node, node_listener: NodeListener) -> None:
        self.node = node
        self._node_listener = node_listener
        self._secret = Secret(node)
        self._answering = RpcServer(node, node_listener, self._secret)
        self._numbers = itertools.count()
        self._current: dict[int, RpcClient] = {}  # By lease.
        self._open: dict[RpcClient, int] = {}  # Those too that only wait for their last answers.

    @property
    def me(self) -> Member:
        return msgspec.structs.replace(self.node.lease.me, lease=self.node.lease.id)

    def start(self) -> None:
        """From another thread, once the node has joined. It stops as that leaves."""
        try:
            self.node.run(self._start)
        except StoreError as error:
            raise StartupError(f"Cannot join the cluster: {error}.") from None

    def answer(
        self, call: Call[Request, Answer], function: Callable[[Request], Awaitable[Answer]]
    ) -> None:
        """From any thread. Until then, that call is not delivered here."""
        self._answering.functions[call.name] = call, function

    async def call(
        self,
        member: Member,
        call: Call[Request, Answer],
        request: Request,
        timeout: float | None = CALL_SECONDS,
    ) -> Answer:
        """It may be this node. Raises a CallError, or ValueError for a request that is too big."""
        number = next(self._numbers)
        status, body = await self._exchange(
            member, number, encode(number, call.name, request), timeout
        )
        if status == NOT_TAKEN:
            raise NotDelivered(f"node {member.name} {body}")
        if status != OK:
            raise CallRefused(str(body), status)
        try:
            return msgspec.convert(body, call.answer)
        except msgspec.ValidationError as error:
            why = f"gave an answer that this version cannot read: {error}"
            raise NoAnswer(f"node {member.name} {why}") from None

    async def ask_all(
        self,
        members: Iterable[Member],
        call: Call[Request, Answer],
        request: Request,
        timeout: float | None = CALL_SECONDS,
    ) -> tuple[dict[Member, Answer], Failures]:
        """All at once. Returns the answers and the failures, each in the order of the names."""
        members = sorted(members, key=lambda member: member.name)
        calls = (self.call(member, call, request, timeout) for member in members)
        answers: dict[Member, Answer] = {}
        failures: dict[Member, CallError] = {}
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        for member, outcome in zip(members, outcomes, strict=True):
            if isinstance(outcome, CallError):
                failures[member] = outcome
            elif isinstance(outcome, BaseException):
                raise outcome
            else:
                answers[member] = outcome
        return answers, await self.of_those_left(failures)

    def everyone(self) -> list[Member]:
        """This node too, even while it has no lease."""
        others = [each for each in self.node.members.values() if each.name != self.node.name]
        return [self.me, *others]

    def workers(self) -> list[Member]:
        """Those of this node's supervisor, or else this node alone."""
        return [each for each in self.everyone() if self.node.is_sibling(each)]

    async def ask_until(
        self,
        members: Iterable[Member],
        call: Call[Request, Answer],
        request: Request,
        is_wanted: Callable[[Answer], object],
        timeout: float = CALL_SECONDS,
    ) -> tuple[Member | None, dict[Member, Answer], Failures]:
        """Wait only for the first with a wanted answer. Returns it, and all that was heard."""
        answers: dict[Member, Answer] = {}
        failures: dict[Member, CallError] = {}

        async def ask(member: Member) -> Member:
            try:
                answers[member] = await self.call(member, call, request, timeout)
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

    async def of_those_left(self, failures: Failures) -> Failures:
        """Without the nodes that have gone from the cluster, which hold nothing any more."""
        deadline = time.monotonic() + LEAVING_SECONDS
        while True:
            failures = {
                member: error
                for member, error in failures.items()
                if member.name in self.node.nodes.rows or member.name == self.node.name
            }
            if not failures or time.monotonic() > deadline:
                return failures
            await asyncio.sleep(POLL_SECONDS)

    async def _start(self) -> None:
        for member in self.node.members.values():
            if self._is_hidden_from(member):
                raise StartupError(
                    f"Node {member.name} is on another machine, and could not call this one at "
                    f"{self._node_listener.url}, which is loopback. Give --node-host an address "
                    "that it can reach."
                )
        await self._secret.agree()
        self.node.spawn(self._secret.keep())
        self.node.spawn(self._answering.serve())
        self.node.nodes.listeners.append(self._members_changed)
        self._members_changed(self.node.nodes.rows.keys())

    def _is_hidden_from(self, member: Member) -> bool:
        return self._node_listener.is_on_loopback and member.machine != self._node_listener.machine

    def _members_changed(self, names: Set[str]) -> None:
        for client, lease in list(self._open.items()):
            if lease not in self.node.members:
                client.end(LEFT)
        for member in filter(None, map(self.node.nodes.rows.get, names)):
            if why := mismatch(member, self._node_listener):
                log.error("node %s %s", member.name, why)
            elif self._is_hidden_from(member):
                log.error(
                    "node %s is on another machine, and cannot call this one at %s, which is "
                    "loopback. Start this one again with --node-host",
                    member.name,
                    self._node_listener.url,
                )

    async def _exchange(
        self, member: Member, number: int, message: bytes, timeout: float | None
    ) -> Outcome:
        is_me = member.name == self.node.name
        client = RpcClient() if is_me else self._client_for(member)
        answers = client.answers
        failure: type[CallError] = NotDelivered
        try:
            with client.awaiting(number) as answered:
                async with asyncio.timeout(timeout):
                    if is_me:
                        self._answering.begin(message, member.lease, client.deliver)
                    else:
                        await client.send(message)
                    failure = NoAnswer
                    if outcome := await answered:
                        return outcome
            why = client.why_ended
        except TimeoutError:
            why = "did not answer in time"
            if client.answers == answers and self._current.get(member.lease) is client:
                del self._current[member.lease]  # It may be dead, so later calls get a new one.
        except BREAKS:
            why = client.why_ended or "closed the connection"
        finally:
            if not client.awaited and self._current.get(member.lease) is not client:
                client.end("is no longer called on this connection")
        raise failure(f"node {member.name} {why}")

    def _client_for(self, member: Member) -> RpcClient:
        if member.lease not in self.node.members:
            raise NotDelivered(f"node {member.name} {LEFT}")
        client = self._current.get(member.lease)
        if client and not client.why_ended:
            if len(client.awaited) >= MAX_CALLS_TO_ONE:
                raise NotDelivered(f"node {member.name} has too many calls under way")
            return client
        if why := mismatch(member, self._node_listener):
            raise NotDelivered(f"node {member.name} {why}")
        new = self._current[member.lease] = RpcClient()
        self._open[new] = member.lease
        connect = partial(connect_to, member, self._node_listener.authority, self._secret.value)
        new.task = self.node.spawn(new.run(connect, member.url))
        new.task.add_done_callback(lambda _: self._forget(new))
        return new

    def _forget(self, client: RpcClient) -> None:
        client.end("cannot be called, since this node has stopped")
        lease = self._open.pop(client)
        if self._current.get(lease) is client:
            del self._current[lease]


def mismatch(member: Member, node_listener: NodeListener) -> str | None:
    """Why the member cannot be called from here, if their settings alone show it."""
    if member.is_on_loopback and member.machine != node_listener.machine:
        return (
            f"is on another machine, and listens at {member.url}, which is loopback. "
            "Give it a --node-host that this machine can reach"
        )
    if member.url.startswith("tls:") != bool(node_listener.certificates):
        has = (
            "has no TLS, and this node has"
            if node_listener.certificates
            else "has TLS, unlike this node"
        )
        return f"{has}. Give --node-tls-cert to every node, or to none"
    return None


def missing(failures: Failures) -> list[dict[str, Any]]:
    return [{"node": member.name, "error": str(error)} for member, error in failures.items()]


def causes(failures: Failures) -> str:
    return "; ".join(str(error).rstrip(".") for error in failures.values())
