"""Locks and semaphores of a server that is in no cluster: queues in memory, under one mutex.

The rules are those of cluster/lock_queues.py. Any thread may call. Taking a free lock involves no
other thread, and waits for the disk only to reserve tokens, once in a million times.
"""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path

from bucketwheel.server.app_loop import awaited
from bucketwheel.server.errors import LockLost
from bucketwheel.server.storage import REVISIONS_FILE, reserve_numbers

TOKENS_AT_ONCE = 1_000_000


class LockClaim:
    __slots__ = ("granted", "name", "permits", "token")

    def __init__(self, name: str, permits: int, token: int) -> None:
        self.name = name
        self.permits = permits
        self.token = token
        self.granted: Future[None] | None = None  # None if it did not have to wait.


class ClaimQueue:
    """The claims on one name. Where they disagree on the number of permits, the smallest counts."""

    __slots__ = ("holders", "permits", "waiters")

    def __init__(self) -> None:
        self.holders = 0
        self.permits: dict[int, int] = {}  # How many of the holders gave each number.
        self.waiters: OrderedDict[LockClaim, Future[None]] = OrderedDict()  # Oldest first.

    def admit(self, claim: LockClaim) -> bool:
        if self.holders and self.holders >= min(claim.permits, *self.permits):
            return False
        self.holders += 1
        self.permits[claim.permits] = self.permits.get(claim.permits, 0) + 1
        return True

    def remove(self, claim: LockClaim) -> None:
        """A holder or a waiter. Those who then fit are let in."""
        if self.waiters.pop(claim, None) is None:
            self.holders -= 1
            if others := self.permits.pop(claim.permits) - 1:
                self.permits[claim.permits] = others
        while self.waiters and self.admit(next(iter(self.waiters))):
            self.waiters.popitem(last=False)[1].set_result(None)


class LoneLocks:
    def __init__(self, folder: Path | None) -> None:
        """Tokens start from the clock, or from what the folder remembers if that is later."""
        self._folder = folder
        self._mutex = threading.Lock()  # Guards the rest, and the queues.
        self._queues: dict[str, ClaimQueue] = {}
        self._tokens: Iterator[int] = iter(())
        self._last_reserved = 0
        self._is_closed = False

    def close(self) -> None:
        with self._mutex:
            self._is_closed = True
            for name, queue in self._queues.items():
                for granted in queue.waiters.values():
                    granted.set_exception(_stopped(name))
            self._queues.clear()

    def acquire(self, name: str, permits: int, timeout: float | None) -> LockClaim:
        claim = self._join(name, permits)
        if claim.granted is not None:
            with self._waiting(claim, timeout):
                claim.granted.result(timeout)
        return claim

    async def acquire_async(self, name: str, permits: int, timeout: float | None) -> LockClaim:
        claim = self._join(name, permits)
        if claim.granted is not None:
            with self._waiting(claim, timeout):
                async with asyncio.timeout(timeout):
                    await awaited(claim.granted)
        return claim

    def release(self, claim: LockClaim) -> None:
        if not self._leave(claim):
            raise LockLost(
                f"the server stopped while {claim.name!r} was held, with token {claim.token}"
            )

    async def release_async(self, claim: LockClaim) -> None:
        self.release(claim)

    def _join(self, name: str, permits: int) -> LockClaim:
        with self._mutex:
            if self._is_closed:
                raise _stopped(name)
            claim = LockClaim(name, permits, next(self._tokens, 0) or self._reserve_tokens())
            if (queue := self._queues.get(name)) is None:
                queue = self._queues[name] = ClaimQueue()
            if queue.waiters or not queue.admit(claim):
                claim.granted = queue.waiters[claim] = Future()
            return claim

    @contextmanager
    def _waiting(self, claim: LockClaim, timeout: float | None) -> Iterator[None]:
        """A claim that gives up leaves the queue, even if it was let in at that moment."""
        try:
            yield
        except BaseException as error:
            self._leave(claim)
            if not isinstance(error, TimeoutError):
                raise
            raise TimeoutError(f"did not get the lock {claim.name!r} in {timeout:g} s") from None

    def _leave(self, claim: LockClaim) -> bool:
        """False once closed."""
        with self._mutex:
            if self._is_closed:
                return False
            queue = self._queues[claim.name]
            queue.remove(claim)
            if not queue.holders:
                del self._queues[claim.name]
            return True

    def _reserve_tokens(self) -> int:
        """Returns the first. Raises StartupError if the folder's file cannot be written."""
        above = max(self._last_reserved, time.time_ns() // 1000)
        tokens = range(above + 1, above + 1 + TOKENS_AT_ONCE)
        if self._folder is not None:
            tokens = reserve_numbers(self._folder / REVISIONS_FILE, TOKENS_AT_ONCE, above)
        self._tokens, self._last_reserved = iter(tokens[1:]), tokens[-1]
        return tokens[0]


def _stopped(name: str) -> ConnectionError:
    return ConnectionError(f"cannot take the lock {name!r}: the server has stopped")
