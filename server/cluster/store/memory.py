"""A KeyValueStore in one process's memory. One event loop calls it.

Its keys end with the process, and only its revision goes on. That starts from the clock, in
microseconds, or from what the data folder remembers if the clock has been set back.

Revisions are reserved in the folder before they are used. While that fails, grants and transactions
raise StoreRefused. Leases are still renewed, and still end: a revision is kept in reserve for each.
"""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from bucketwheel.server.cluster.store import (
    Delete,
    Entry,
    LeaseGone,
    Put,
    StoreRefused,
    Transaction,
    Update,
    check_limits,
)
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.storage import REVISIONS_FILE, reserve_numbers

REVISIONS_AT_ONCE = 1_000_000
RETRY_SECONDS = 1.0  # After a failed write, which may have blocked the loop for seconds.
MAX_UNREAD_CHANGES = 100_000  # A watcher that is further behind gets a snapshot instead.


@dataclass(eq=False)
class _Lease:
    seconds: int
    timer: asyncio.TimerHandle
    keys: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Watcher:
    prefix: str
    unread: list[tuple[str, Entry | None]] | None = None  # None while it is owed a snapshot.
    has_news: asyncio.Event = field(default_factory=asyncio.Event)


class Memory:
    may_end_leases_early = False

    def __init__(self, folder: Path | None = None) -> None:
        """Raises StartupError if the folder's file cannot be used."""
        self._folder = folder
        self._revision = self._reserved = time.time_ns() // 1000
        self._leases: dict[int, _Lease] = {}
        self._reserve()
        self._failure, self._retry_at = "", 0.0
        self._entries: dict[str, Entry] = {}
        self._lease_of: dict[str, _Lease] = {}
        self._lease_ids = itertools.count(self._revision)
        self._watchers: set[_Watcher] = set()

    async def grant(self, seconds: int) -> int:
        self._need_revision()
        id = next(self._lease_ids)
        self._leases[id] = _Lease(seconds, self._timer(id, seconds))
        return id

    async def renew(self, lease: int) -> None:
        found = self._live(lease)
        found.timer.cancel()
        found.timer = self._timer(lease, found.seconds)

    async def revoke(self, lease: int) -> None:
        self._end(lease)

    async def read(self, prefix: str) -> list[Entry]:
        return self._under(prefix)

    async def transact(self, transactions: Sequence[Transaction]) -> list[int | None]:
        for transaction in transactions:
            check_limits(transaction)
        return [self._try(transaction) for transaction in transactions]

    async def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        watcher = _Watcher(prefix)
        self._watchers.add(watcher)
        try:
            while True:
                watcher.has_news.clear()
                unread, watcher.unread = watcher.unread, []
                if unread is None:
                    everything = self._under(prefix)
                    yield Update(self._revision, [(each.key, each) for each in everything], True)
                else:
                    yield Update(self._revision, unread)
                await watcher.has_news.wait()
        finally:
            self._watchers.remove(watcher)

    def _try(self, transaction: Transaction) -> int | None:
        for key, expected in transaction.expect.items():
            if expected != (entry.modified if (entry := self._entries.get(key)) else 0):
                return None
        for change in transaction.then:
            if isinstance(change, Put) and change.lease:
                self._live(change.lease)
        self._need_revision()
        self._apply(transaction.then)
        return self._revision

    def _apply(self, changes: Sequence[Put | Delete]) -> None:
        self._revision += 1
        for change in changes:
            if isinstance(change, Put):
                self._put(change)
            elif change.is_prefix:
                for entry in self._under(change.key):
                    self._set(entry.key, None)
            elif change.key in self._entries:
                self._set(change.key, None)

    def _put(self, put: Put) -> None:
        created = old.created if (old := self._entries.get(put.key)) else self._revision
        self._set(put.key, Entry(put.key, put.value, created, self._revision))
        if put.lease:
            self._lease_of[put.key] = self._leases[put.lease]
            self._leases[put.lease].keys.add(put.key)

    def _set(self, key: str, entry: Entry | None) -> None:
        if lease := self._lease_of.pop(key, None):
            lease.keys.remove(key)
        if entry is None:
            del self._entries[key]
        else:
            self._entries[key] = entry
        for watcher in self._watchers:
            if watcher.unread is not None and key.startswith(watcher.prefix):
                watcher.unread.append((key, entry))
                if len(watcher.unread) > MAX_UNREAD_CHANGES:
                    watcher.unread = None
                watcher.has_news.set()

    def _under(self, prefix: str) -> list[Entry]:
        return [self._entries[key] for key in sorted(self._entries) if key.startswith(prefix)]

    def _live(self, id: int) -> _Lease:
        if id not in self._leases:
            raise LeaseGone("the lease has ended")
        return self._leases[id]

    def _timer(self, id: int, seconds: int) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, self._end, id)

    def _end(self, id: int) -> None:
        if lease := self._leases.pop(id, None):
            lease.timer.cancel()
            self._apply([Delete(key) for key in lease.keys])

    def _need_revision(self) -> None:
        """Make sure of one beyond those that are kept for the leases. Raises StoreRefused."""
        if self._revision + len(self._leases) < self._reserved:
            return None
        if time.monotonic() >= self._retry_at:
            try:
                return self._reserve()
            except StartupError as error:
                self._failure, self._retry_at = str(error), time.monotonic() + RETRY_SECONDS
                log.error("claims and locks are waiting: %s", error)
        raise StoreRefused(self._failure)

    def _reserve(self) -> None:
        count = REVISIONS_AT_ONCE + len(self._leases)
        numbers = range(self._revision, self._revision + count)
        if self._folder is not None:
            path = self._folder / REVISIONS_FILE
            numbers = reserve_numbers(path, count, above=self._revision)
        self._revision, self._reserved = numbers[0], numbers[-1]


@asynccontextmanager
async def connect(folder: Path | None) -> AsyncIterator[Memory]:
    yield Memory(folder)
