"""Calls between nodes. Each is made once at most: nothing here tries again.

    GREET = Call("greet", str, str)
    peers.answer(GREET, greet)                 # async def greet(name: str) -> str
    await peers.call(member, GREET, "you")

A call is for one lease of one node, and ends when that does. Calls and the functions that answer
them run on the node's loop, which also renews the lease, so they must never block.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Set
from functools import partial
from typing import TypeVar

import msgspec

from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.rpc.calls import (
    Call,
    CallError,
    CallRefused,
    NoAnswer,
    NotDelivered,
    encode,
)
from bucketwheel.server.cluster.rpc.client import Outcome, RpcClient, connect_to, mismatch
from bucketwheel.server.cluster.rpc.connection import BREAKS
from bucketwheel.server.cluster.rpc.listener import NodeListener
from bucketwheel.server.cluster.rpc.server import NOT_TAKEN, OK, RpcServer, Secret
from bucketwheel.server.cluster.store.base import StoreError
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log

CALL_SECONDS = 3.0
MAX_CALLS_TO_ONE = 8192  # Under way at once. More are not delivered.
LEFT = "has left the cluster"

Request = TypeVar("Request")
Answer = TypeVar("Answer")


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

    async def call_each(
        self,
        members: Iterable[Member],
        call: Call[Request, Answer],
        request: Request,
        timeout: float | None = CALL_SECONDS,
    ) -> tuple[dict[Member, Answer], dict[Member, CallError]]:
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
        return answers, failures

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
