"""app.lock and app.semaphore. Any thread may call them but the node's own, and they block.

In a cluster they go through its node. Anywhere else, the first use starts a node that is alone with
a store in memory, so they mean the same there, and cost nothing until then.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from bucketwheel.server.cluster.backends import memory
from bucketwheel.server.cluster.coordination import Unreachable
from bucketwheel.server.cluster.lock_queues import LockQueues, Taker
from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.errors import LockLost

MAX_NAME_LENGTH = 1024
LONE_LEASE_SECONDS = 10**8  # Nobody could take over, so a pause should not end it.


class _Held(threading.local):
    def __init__(self) -> None:
        self.takers: dict[str, tuple[Locksmith, Taker]] = {}


class Locksmith:
    """One server's way to its locks."""

    def __init__(self, node: Node | None, folder: Path | None) -> None:
        self._node = node
        self._folder = folder
        self._queues: LockQueues | None = None  # Only the node's loop uses it.
        self._starting = threading.Lock()
        self._lone_node = ExitStack()

    def close(self) -> None:
        with self._starting:
            self._lone_node.close()

    def acquire(self, name: str, permits: int, timeout: float | None) -> Taker:
        node = self._started_node()

        async def acquire() -> Taker:
            self._queues = self._queues or LockQueues(node)
            return await self._queues.acquire(name, permits, timeout)

        try:
            return node.run(acquire)
        except TimeoutError:
            cause = "" if node.lease.is_sure else ", since this node is in doubt of its lease"
            raise TimeoutError(f"did not get the lock {name!r} in {timeout:g} s{cause}") from None
        except Unreachable as error:
            raise ConnectionError(f"cannot take the lock {name!r}: {error}") from None

    def release(self, taker: Taker) -> bool:
        assert self._node is not None and self._queues is not None
        try:
            return self._node.run(partial(self._queues.release, taker))
        except Unreachable:
            return False

    def _started_node(self) -> Node:
        with self._starting:
            if self._node is None:
                me = Member(name="alone", server="alone", lease_seconds=LONE_LEASE_SECONDS)
                node = Node(me, partial(memory.connect, self._folder))
                self._lone_node.enter_context(node.joined())
                self._node = node
            return self._node


_without_a_server = Locksmith(None, None)  # For a test that calls a handler directly.


class Locks:
    """One app's."""

    def __init__(self) -> None:
        self._locksmiths: list[Locksmith] = []
        self._between_servers = _without_a_server
        self._held = _Held()

    @contextmanager
    def served_by(self, node: Node | None, folder: Path | None) -> Iterator[None]:
        locksmith = Locksmith(node, folder)
        self._locksmiths.append(locksmith)
        if node is not None:  # A thread that outlives it must not get a lock that excludes nobody.
            self._between_servers = locksmith
        try:
            yield
        finally:
            self._locksmiths.remove(locksmith)
            locksmith.close()

    def acquire(self, name: str, permits: int, timeout: float | None) -> int:
        if name in self._held.takers:
            raise RuntimeError(f"this thread already holds {name!r}, and would wait for itself")
        locksmith = next(iter(self._locksmiths), self._between_servers)
        taker = locksmith.acquire(name, permits, timeout)
        self._held.takers[name] = locksmith, taker
        return taker.token

    def release(self, name: str) -> None:
        locksmith, taker = self._held.takers.pop(name)
        if not locksmith.release(taker):
            raise LockLost(f"the lease ran out while {name!r} was held, with token {taker.token}")


class Lock:
    """What app.lock and app.semaphore return. Many threads may enter it, and again and again."""

    def __init__(self, locks: Locks, name: str, permits: int, timeout: float | None) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise ValueError(
                f"a lock's name is a str of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}"
            )
        if type(permits) is not int or permits < 1:
            raise ValueError(f"permits must be a whole number from 1, not {permits!r:.80}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout!r:.80}")
        self._locks = locks
        self._name = name
        self._permits = permits
        self._timeout = None if timeout is None or timeout > LONE_LEASE_SECONDS else timeout

    def __enter__(self) -> int:
        return self._locks.acquire(self._name, self._permits, self._timeout)

    def __exit__(self, *exception: object) -> None:
        self._locks.release(self._name)
