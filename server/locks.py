"""app.lock and app.semaphore. `with` blocks its thread, and `async with` does not.

In a cluster they go through its node, and anywhere else through `LoneLocks`.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from bucketwheel.server.app_loop import is_on_app_loop
from bucketwheel.server.lone_locks import LoneLocks

if TYPE_CHECKING:
    from bucketwheel.server.cluster.node import Node

MAX_NAME_LENGTH = 1024


class LockGrant(Protocol):
    token: int


class LockBackend(Protocol):
    """Acquiring raises TimeoutError or ConnectionError, and releasing raises LockLost."""

    def acquire(self, name: str, permits: int, timeout: float | None) -> LockGrant: ...
    async def acquire_async(self, name: str, permits: int, timeout: float | None) -> LockGrant: ...
    def release(self, grant: Any, /) -> None: ...
    async def release_async(self, grant: Any, /) -> None: ...


class LockProvider:
    """One server's locks. A node's queues start on first use."""

    def __init__(self, node: "Node | None", folder: Path | None) -> None:
        self.is_in_cluster = node is not None
        self._node = node
        self._lone = LoneLocks(folder)
        self._queues: LockBackend | None = None
        self._starting = threading.Lock()

    def close(self) -> None:
        self._lone.close()

    def backend(self) -> LockBackend:
        if self._node is None:
            return self._lone
        with self._starting:
            if self._queues is None:
                from bucketwheel.server.cluster.lock_queues import LockQueues

                self._queues = LockQueues(self._node)
            return self._queues


_without_a_server = LockProvider(None, None)  # For a test that calls a handler directly.


class Locks:
    """One app's."""

    def __init__(self) -> None:
        self._providers: list[LockProvider] = []
        self._between_servers = _without_a_server
        # By name, and by the thread or task that holds it.
        self._held: dict[tuple[str, object], tuple[LockBackend, LockGrant]] = {}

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
        backend = self._backend_for(name, thread := threading.get_ident())
        grant = backend.acquire(name, permits, timeout)
        self._held[name, thread] = backend, grant
        return grant.token

    async def acquire_async(self, name: str, permits: int, timeout: float | None) -> int:
        backend = self._backend_for(name, task := asyncio.current_task())
        grant = await backend.acquire_async(name, permits, timeout)
        self._held[name, task] = backend, grant
        return grant.token

    def release(self, name: str) -> None:
        backend, grant = self._held.pop((name, threading.get_ident()))
        backend.release(grant)

    async def release_async(self, name: str) -> None:
        backend, grant = self._held.pop((name, asyncio.current_task()))
        await backend.release_async(grant)

    def _backend_for(self, name: str, holder: object) -> LockBackend:
        if (name, holder) in self._held:
            who = "thread" if isinstance(holder, int) else "task"
            raise RuntimeError(f"this {who} already holds {name!r}, and would wait for itself")
        return next(iter(self._providers), self._between_servers).backend()


class Lock:
    """What app.lock and app.semaphore return. Many threads may enter it, and again and again."""

    def __init__(self, locks: Locks, name: str, permits: int, timeout: float | None) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise ValueError(
                f"a lock's name is a str of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}"
            )
        if type(permits) is not int or permits < 1:
            raise ValueError(f"permits must be a whole number from 1, not {permits!r:.80}")
        if timeout is not None and not (isinstance(timeout, (int, float)) and timeout >= 0):
            raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout!r:.80}")
        self._locks = locks
        self._name = name
        self._permits = permits
        self._timeout = None if timeout is None or timeout > threading.TIMEOUT_MAX else timeout

    def __enter__(self) -> int:
        return self._locks.acquire(self._name, self._permits, self._timeout)

    def __exit__(self, *exception: object) -> None:
        self._locks.release(self._name)

    async def __aenter__(self) -> int:
        return await self._locks.acquire_async(self._name, self._permits, self._timeout)

    async def __aexit__(self, *exception: object) -> None:
        await self._locks.release_async(self._name)
