"""Since when the cluster has had a node without a break. For the node's loop.

--expires counts against a server that is down, and a change of leader is not that. Each node keeps
the time under its lease, and copies it from the others as it joins. So it ends with the last one.
"""

import time
from contextlib import suppress

from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.store.base import CoordinationError, LeaseGone, Put, Swap

PREFIX = "jobs/up-since/"


class Uptime:
    def __init__(self, node: Node) -> None:
        self._node = node
        node.lease.observers.append(self)
        self.lease_replaced()

    async def since(self) -> float:
        """In Unix seconds. Raises CoordinationError."""
        if not (lease := self._node.lease.id):
            raise LeaseGone("the lease has ended")
        entries = await self._node.coordinator.read(PREFIX)
        since = min((float(each.value) for each in entries), default=time.time())
        ours = Put(f"{PREFIX}{lease}", repr(since).encode(), lease)
        if all(each.key != ours.key for each in entries):
            await self._node.coordinator.swap([Swap({}, [ours])])
        return since

    def lease_replaced(self) -> None:
        self._node.spawn(self._copy())

    def lease_renewed(self) -> None:
        pass

    async def _copy(self) -> None:
        with suppress(CoordinationError):  # The others have it too, and a leader looks again.
            await self.since()
