"""app.lock and app.semaphore. `with` blocks its thread, and `async with` does not.

In a cluster they go through its node. Anywhere else, the first use starts a node that is alone with
a store in memory, so they mean the same there, and cost nothing until then.
"""

import asyncio
import atexit
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from bucketwheel.server.app_loop import awaited, is_on_app_loop

if TYPE_CHECKING:
    from bucketwheel.server.cluster.lock_queues import LockQueues, LockWaiter
    from bucketwheel.server.cluster.node import Node

MAX_NAME_LENGTH = 1024


class LockProvider:
    """Connects one server's locks to its node, or to a lone node that starts on first use."""

    def __init__(self, node: "Node | None", folder: Path | None) -> None:
        self.is_in_cluster = node is not None
        self._node = node
        self._folder = folder
        self._queues: LockQueues | None = None
        self._starting = threading.Lock()
        self._lone_node = ExitStack()

    def close(self) -> None:
        with self._starting:
            self._lone_node.close()

    @property
    def queues(self) -> "LockQueues":
        with self._starting:
            if self._queues is None:
                from bucketwheel.server.cluster.lock_queues import LockQueues, lone_node

                node = self._node or self._lone_node.enter_context(lone_node(self._folder))
                self._queues = LockQueues(node)
            return self._queues


_without_a_server = LockProvider(None, None)  # For a test that calls a handler directly.
atexit.register(_without_a_server.close)


class Locks:
    """One app's."""

    def __init__(self) -> None:
        self._providers: list[LockProvider] = []
        self._between_servers = _without_a_server
        # By name, and by the thread or task that holds it.
        self._held: dict[tuple[str, object], tuple[LockQueues, LockWaiter]] = {}

    @contextmanager
    def served_by(self, provider: LockProvider) -> Iterator[None]:
        self._providers.append(provider)
        if provider.is_in_cluster:  # Or a later thread would get a lock that excludes nobody.
            self._between_servers = provider
        try:
            yield
        finally:
            self._providers.remove(provider)

    def acquire(self, name: str, permits: int, timeout: float | None) -> int:
        if is_on_app_loop():
            raise RuntimeError("`with app.lock(...)` would block the app's loop: use `async with`")
        queues = self._queues_for(name, threading.get_ident())
        return self._hold(
            name, threading.get_ident(), queues, queues.acquire(name, permits, timeout).result()
        )

    async def acquire_async(self, name: str, permits: int, timeout: float | None) -> int:
        queues = self._queues_for(name, task := asyncio.current_task())
        acquiring = queues.acquire(name, permits, timeout)
        try:
            return self._hold(name, task, queues, await awaited(acquiring))
        except (
            asyncio.CancelledError
        ):  # The request stays in the queue, and gives way when granted.
            acquiring.add_done_callback(lambda it: it.exception() or queues.release(it.result()))
            raise

    def release(self, name: str, holder: object) -> Future[None]:
        """The Future raises LockLost."""
        queues, waiter = self._held.pop((name, holder))
        return queues.release(waiter)

    def _queues_for(self, name: str, holder: object) -> "LockQueues":
        if (name, holder) in self._held:
            who = "thread" if isinstance(holder, int) else "task"
            raise RuntimeError(f"this {who} already holds {name!r}, and would wait for itself")
        return next(iter(self._providers), self._between_servers).queues

    def _hold(self, name: str, holder: object, queues: "LockQueues", waiter: "LockWaiter") -> int:
        self._held[name, holder] = queues, waiter
        return waiter.token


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
        self._timeout = None if timeout is None or timeout > threading.TIMEOUT_MAX else timeout

    def __enter__(self) -> int:
        return self._locks.acquire(self._name, self._permits, self._timeout)

    def __exit__(self, *exception: object) -> None:
        self._locks.release(self._name, threading.get_ident()).result()

    async def __aenter__(self) -> int:
        return await self._locks.acquire_async(self._name, self._permits, self._timeout)

    async def __aexit__(self, *exception: object) -> None:
        await awaited(self._locks.release(self._name, asyncio.current_task()))
