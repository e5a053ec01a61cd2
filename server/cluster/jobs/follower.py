"""Connect this node's runner to whichever node leads, itself included. It runs on the node's loop.

Orders are accepted only from the term that the watch cache shows, and never from a leader epoch
older than one already seen.
"""

from bucketwheel.server.cluster.jobs.channel import (
    NOT_LEADER,
    ORDERS,
    REPORTS,
    LeaderEpoch,
    MessageStream,
    Orders,
    Reports,
)
from bucketwheel.server.cluster.node import LEADER
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.errors import RequestError
from bucketwheel.server.jobs.messages import Report
from bucketwheel.server.jobs.runner import JobRunner


class Follower:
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
