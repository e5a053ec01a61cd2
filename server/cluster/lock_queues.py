"""Locks and semaphores as queues of keys under this node's lease.

Each waiter adds a key, and holds the lock once few enough older keys are left. So it is first come,
first served, the key's revision is a fencing token, and a node that dies takes its keys with it.
Those of a lease in its grace period keep their places in the queue until that is over.
Any thread may acquire and release. The rest runs on the node's loop.
"""

import asyncio
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

from bucketwheel.server.app_loop import awaited
from bucketwheel.server.cluster.lease import LeaseObserver, lease_of
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.store import Entry, Put, StoreError, Transaction
from bucketwheel.server.errors import LockLost

RETRY_SECONDS = 0.1
ASK_SECONDS = 2.0  # For the store to answer, however short the time-out.
RELEASE_SECONDS = 1.0  # Then the handler goes on, and the key is deleted when it can be.


@dataclass(eq=False)
class LockWaiter:
    name: str
    permits: int
    lease: int = 0  # That its key is under.
    row: str = ""
    token: int = 0
    is_in_doubt: bool = False  # It waits for the lease, not for the lock.
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class LockQueues(LeaseObserver):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._serials = itertools.count(1)
        self._queues: defaultdict[str, dict[str, Entry]] = defaultdict(dict)  # Oldest first.
        self._waiters: dict[str, LockWaiter] = {}  # Ours, by row.
        # One of our keys at a time joins a queue, so that none overtakes and no two share a token.
        self._joining: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        node.calls.call(self._listen)

    def acquire(self, name: str, permits: int, timeout: float | None) -> LockWaiter:
        return self._acquiring(name, permits, timeout).result()

    async def acquire_async(self, name: str, permits: int, timeout: float | None) -> LockWaiter:
        acquiring = self._acquiring(name, permits, timeout)
        try:
            return await awaited(acquiring)
        except asyncio.CancelledError:
            # The request stays in the queue, and gives way when granted.
            acquiring.add_done_callback(lambda it: it.exception() or self._releasing(it.result()))
            raise

    def release(self, waiter: LockWaiter) -> None:
        self._releasing(waiter).result()

    async def release_async(self, waiter: LockWaiter) -> None:
        await awaited(self._releasing(waiter))

    def _acquiring(self, name: str, permits: int, timeout: float | None) -> Future[LockWaiter]:
        """The Future raises TimeoutError or ConnectionError."""
        stopped = ConnectionError(f"cannot take the lock {name!r}: the server has stopped")
        return self._node.calls.submit(partial(self._acquire, name, permits, timeout), stopped)

    def _releasing(self, waiter: LockWaiter) -> Future[None]:
        """The Future raises LockLost, unless it has surely been held all the time."""
        return self._node.calls.submit(partial(self._release, waiter), _lost(waiter))

    def _listen(self) -> None:
        node = self._node
        self._rows_changed(node.locks.rows | node.grace.lock_rows)
        node.locks.listeners.append(self._rows_changed)
        node.grace.leases.listeners.append(lambda _: self._review_queues())
        node.lease.observers.append(self)

    def _review_queues(self) -> None:
        """A grace period may have ended."""
        self._rows_changed([row for queue in self._queues.values() for row in queue])

    async def _acquire(self, name: str, permits: int, timeout: float | None) -> LockWaiter:
        """Raises TimeoutError. Even with a time-out of 0, it takes the time to ask once."""
        waiter = LockWaiter(name, permits)
        clock = asyncio.get_running_loop().time
        deadline = None if timeout is None else clock() + timeout
        try:
            async with asyncio.timeout(None if timeout is None else max(timeout, ASK_SECONDS)):
                while not await self._try(waiter):
                    if deadline is not None and clock() >= deadline:
                        raise TimeoutError
                    async with asyncio.timeout_at(deadline):
                        await waiter.has_news.wait()
        except BaseException as error:
            self._withdraw(waiter)
            if not isinstance(error, TimeoutError):
                raise
            cause = (
                "" if self._node.lease.is_valid else ", since this node is in doubt of its lease"
            )
            raise TimeoutError(f"did not get the lock {name!r} in {timeout:g} s{cause}") from None
        return waiter

    async def _release(self, waiter: LockWaiter) -> None:
        lease = self._node.lease
        was_held = (
            lease.is_valid and lease.id == waiter.lease and waiter.row in self._node.locks.rows
        )
        if (deleting := self._withdraw(waiter)) and was_held:
            await asyncio.wait([deleting], timeout=RELEASE_SECONDS)
        if not was_held:
            raise _lost(waiter)

    def lease_replaced(self) -> None:
        self._wake(self._waiters)

    def lease_renewed(self) -> None:
        self._wake(row for row, waiter in self._waiters.items() if waiter.is_in_doubt)

    async def _try(self, waiter: LockWaiter) -> bool:
        node = self._node
        waiter.has_news.clear()
        if waiter.row not in node.locks.rows or waiter.lease != node.lease.id:
            async with self._joining.setdefault(waiter.name, asyncio.Lock()):
                await self._join(waiter)
        waiter.is_in_doubt = not node.lease.is_valid
        if waiter.is_in_doubt or waiter.lease != node.lease.id:
            return False
        if node.grace.may_hold_any_lock or waiter.row not in self._holders(waiter.name):
            return False
        waiter.token = node.lease.origin + node.locks.rows[waiter.row].created
        return True

    async def _join(self, waiter: LockWaiter) -> None:
        node = self._node
        self._withdraw(waiter)
        waiter.lease = node.lease.id
        waiter.row = f"{waiter.name}/{waiter.lease}-{next(self._serials)}"
        self._waiters[waiter.row] = waiter
        if not node.lease.is_valid:
            return
        put = Put(node.locks.key(waiter.row), b"%d" % waiter.permits, waiter.lease)
        try:
            (revision,) = await node.store.transact([Transaction({}, [put])])
        except StoreError:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, waiter.has_news.set)
        else:
            await node.cache.reach(revision or 0)

    def _holders(self, name: str) -> list[str]:
        """Where waiters disagree on the number of permits, the smallest counts."""
        holders: list[str] = []
        permits = float("inf")
        for row, entry in self._queues.get(name, {}).items():
            if self._is_abandoned(row):
                continue
            permits = min(permits, int(entry.value))
            if len(holders) >= permits:
                break
            holders.append(row)
        return holders

    def _is_abandoned(self, row: str) -> bool:
        is_ours = lease_of(row) == self._node.lease.id
        return is_ours and row not in self._waiters

    def _withdraw(self, waiter: LockWaiter) -> asyncio.Task[None] | None:
        self._waiters.pop(waiter.row, None)
        if waiter.row not in self._node.locks.rows:
            return None  # If it is still on its way, it is deleted when it shows.
        self._wake(self._holders(waiter.name))
        return self._node.delete_row(self._node.locks, waiter.row)

    def _rows_changed(self, rows: Iterable[str]) -> None:
        entries = ChainMap(self._node.locks.rows, self._node.grace.lock_rows)
        names = set()
        for row in sorted(rows, key=lambda row: entries[row].created if row in entries else 0):
            names.add(name := row.rpartition("/")[0])
            if row not in entries:
                self._queues[name].pop(row, None)
                self._wake([row])
                continue
            self._queues[name][row] = entries[row]
            if self._is_abandoned(row):
                self._node.delete_row(self._node.locks, row)
        for name in names:
            self._wake(self._holders(name))
            if not self._queues[name]:
                del self._queues[name]

    def _wake(self, rows: Iterable[str]) -> None:
        for row in rows:
            if waiter := self._waiters.get(row):
                waiter.has_news.set()


def _lost(waiter: LockWaiter) -> LockLost:
    return LockLost(f"the lease ran out while {waiter.name!r} was held, with token {waiter.token}")
