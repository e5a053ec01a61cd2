"""Carry messages between the leader and one node: once each, in order, and many to a call.

A batch is sent until it is acknowledged, and the receiver skips what it has seen. A stream lasts
for one leader epoch and one lease. What it had not delivered by then is made up for by the next
Hello.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from bucketwheel.server.cluster.node import LEADER, Node
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.errors import RequestError
from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.messages import Order, Report, batches
from bucketwheel.server.jobs.model import Outcome
from bucketwheel.server.jobs.runner import JobRunner
from bucketwheel.server.jobs.templates import MAX_PARAMETER_BYTES

BATCH_BYTES = 2 * 2**20  # By a rough count. Escaped for a call, they may take several times that.
USUAL_MESSAGE_BYTES = 4096  # A key, or an error.
FIRST_PAUSE_SECONDS = 0.005  # Usually the other node's watch cache only lags for a moment.
LONGEST_PAUSE_SECONDS = 0.25
HICCUP_SECONDS = 0.5
NOT_LEADER = 421

M = TypeVar("M", Order, Report)


class LeaderEpoch(NamedTuple):
    """Names one run of a scheduler. A leader that has to reread its store starts a new one."""

    term: int
    serial: int


class Orders(Struct, array_like=True):
    leader_epoch: LeaderEpoch
    first: int
    messages: list[Order]


class Reports(Struct, array_like=True):
    leader_epoch: LeaderEpoch
    lease: int
    first: int
    messages: list[Report]


# A node in doubt starts nothing, but may still hand in outcomes and hear that they are stored.
ORDERS = Call("jobs.orders", Orders, type(None), needs_lease=False)
REPORTS = Call("jobs.reports", Reports, type(None), needs_lease=False)


class MessageStream(Generic[M]):
    """One end. Any thread may send(). The rest is for the node's loop."""

    def __init__(
        self,
        node: Node,
        deliver: Callable[[int, list[M]], Awaitable[None]],
        *,
        heartbeat: float | None = None,
        on_result: Callable[[CallError | None], None] = lambda error: None,
    ) -> None:
        self._node = node
        self._deliver: Callable[[int, list[M]], Awaitable[None]] = deliver
        self._heartbeat = heartbeat
        self._on_result = on_result
        self._lock = threading.Lock()  # Guards the next.
        self._unacknowledged: list[M] = []
        self._has_more = asyncio.Event()
        self._sent = self._received = 0
        self._failing_since: float | None = None
        self._task = node.spawn(self._keep_sending())

    @property
    def seconds_failing(self) -> float:
        return 0 if self._failing_since is None else time.monotonic() - self._failing_since

    @property
    def is_failing(self) -> bool:
        return self.seconds_failing > HICCUP_SECONDS

    def send(self, message: M) -> None:
        with self._lock:
            self._unacknowledged.append(message)
            if len(self._unacknowledged) == 1:
                self._node.calls.call(self._has_more.set)

    def count_in(self, first: int, count: int) -> slice:
        """Of a batch from the other end, the part that is new."""
        seen, self._received = self._received - first, max(self._received, first + count)
        return slice(seen, None)

    def close(self) -> None:
        self._task.cancel()

    async def _keep_sending(self) -> None:
        """The first call is made even with nothing to say, since it opens the stream."""
        while True:
            with self._lock:
                batch = next(batches(self._unacknowledged, _weight, BATCH_BYTES), [])
            began = time.monotonic()
            try:
                await self._deliver(self._sent, batch)
            except CallError as error:
                self._failing_since = self._failing_since or began
                self._on_result(error)
                pause = max(self.seconds_failing, FIRST_PAUSE_SECONDS)
                await asyncio.sleep(min(pause, LONGEST_PAUSE_SECONDS))
                continue
            self._failing_since = None
            self._on_result(None)
            self._sent += len(batch)
            self._has_more.clear()
            with self._lock:
                del self._unacknowledged[: len(batch)]
                if self._unacknowledged:
                    continue
            with suppress(TimeoutError):
                async with asyncio.timeout(self._heartbeat):
                    await self._has_more.wait()


def _weight(message: Order | Report) -> int:
    match message:
        case messages.Go(tokens) | messages.Forget(tokens):
            return 16 * len(tokens)
        case messages.Claim():
            return USUAL_MESSAGE_BYTES // 64
        case messages.Offer(parameters=packed):
            return USUAL_MESSAGE_BYTES + len(packed)
        case messages.Ended(how=Outcome(result=str(result))):
            return USUAL_MESSAGE_BYTES + len(result)
        case messages.Open():
            return MAX_PARAMETER_BYTES
        case messages.Hello():
            return BATCH_BYTES
    return USUAL_MESSAGE_BYTES


class Follower:
    """Connects this node's runner to whichever node leads, itself included.

    Orders are accepted only from the term that the watch cache shows, and never from a leader epoch
    older than one already seen.
    """

    def __init__(self, peers: Peers, runner: JobRunner) -> None:
        self._peers = peers
        self._node = peers.node
        self._runner = runner
        self._leader_epoch = LeaderEpoch(0, 0)
        self._lease = 0
        self._channel: MessageStream[Report] | None = None
        self._node.leader_keys.listeners.append(lambda _: self._drop_if_stale())
        peers.answer(ORDERS, self._take)

    @property
    def _term(self) -> int:
        return self._node.leader_keys.rows.get(LEADER, (0, 0))[1]

    async def _take(self, orders: Orders) -> None:
        if orders.leader_epoch.term != self._term or orders.leader_epoch < self._leader_epoch:
            raise RequestError(f"node {self._node.name} follows another leader", NOT_LEADER)
        if (orders.leader_epoch, self._node.lease.id) != (self._leader_epoch, self._lease):
            self._follow(orders.leader_epoch)
        assert self._channel is not None
        for order in orders.messages[self._channel.count_in(orders.first, len(orders.messages))]:
            self._runner.carry_out_order(order)
        if self._channel.is_failing:  # Or the leader would wait for our reports for ever.
            raise RequestError(f"node {self._node.name} cannot call the leader", 503)

    def _follow(self, leader_epoch: LeaderEpoch) -> None:
        leader, lease = self._node.leader, self._node.lease.id
        assert leader is not None  # The leader's key and its node's key are deleted together.

        async def deliver(first: int, reports: list[Report]) -> None:
            await self._peers.call(leader, REPORTS, Reports(leader_epoch, lease, first, reports))

        self._drop()
        self._leader_epoch, self._lease = leader_epoch, lease
        self._channel = MessageStream(self._node, deliver)
        self._runner.attach(self._channel.send)

    def _drop_if_stale(self) -> None:
        if self._leader_epoch.term != self._term:
            self._drop()

    def _drop(self) -> None:
        if self._channel is not None:
            self._runner.detach()
            self._channel.close()
            self._channel = None
