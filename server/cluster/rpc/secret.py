"""The secret by which nodes know each other. The first node makes it, and the coordinator keeps it.

So whoever may read the cluster's keys may call its nodes, and nobody else.
"""

import asyncio
import secrets

from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.store.base import CoordinationError, Put, Swap

KEY = "secret"
SECRET_BYTES = 32
RETRY_SECONDS = 0.5


class Secret:
    """For the node's loop."""

    def __init__(self, node: Node) -> None:
        self.value = secrets.token_hex(SECRET_BYTES).encode()
        self._node = node
        self._may_differ = asyncio.Event()

    async def agree(self) -> None:
        """Raises CoordinationError."""
        store = self._node.coordinator
        while not (found := [each for each in await store.read(KEY) if each.key == KEY]):
            await store.swap([Swap({KEY: 0}, [Put(KEY, self.value)])])
        self.value = found[0].value

    async def keep(self) -> None:
        """Agree again with each new lease, since the store may be a new one too."""
        self._node.lease.observers.append(self)
        while True:
            await self._may_differ.wait()
            self._may_differ.clear()
            try:
                await self.agree()
            except CoordinationError:
                self._may_differ.set()
                await asyncio.sleep(RETRY_SECONDS)

    def lease_replaced(self) -> None:
        self._may_differ.set()

    def lease_renewed(self) -> None:
        pass
