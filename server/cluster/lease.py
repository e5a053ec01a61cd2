"""A node's membership: join, renew, doubt and join again. It all runs on the node's loop.

    valid --no renewal in time--> in doubt --a renewal succeeds--> valid
                                     '--the lease has ended--> a new lease --> valid

The others may take what a node holds once its lease has ended. The node counts the lease from
before it asked, and stops short of the end, so it has always stopped by then. Where the store
can end a lease early, the others wait longer: see Grace.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from bucketwheel.fastcore.clock import now
from bucketwheel.server.cluster.records import Member, decode_member
from bucketwheel.server.cluster.store import (
    Delete,
    Entry,
    KeyValueStore,
    LeaseGone,
    Put,
    StoreError,
    Transaction,
    Unreachable,
)
from bucketwheel.server.cluster.watch_cache import LIVE, CachedFolder, WatchCache
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log

FORMAT_KEY = "format"
FORMAT_VERSION = 1
VALID_SHARE = 0.9  # Of the lease. The rest is for clocks that run at different rates.
RENEWALS = 8  # In the time of one lease.
RETRY_SECONDS = 0.1
FOLDER = "leases"


class Format(msgspec.Struct):
    version: int
    origin: int = 0


class LeaseObserver:
    def lease_replaced(self) -> None:
        """The node has a new lease, and holds nothing. The watch cache shows the old one's end."""

    def lease_renewed(self) -> None:
        """`valid_until` has changed."""


class NameTaken(StoreError):
    def __init__(self, name: str) -> None:
        super().__init__(f"another node is named {name}. Give each its own --node-name")


class Lease:
    store: KeyValueStore  # Set by begin().

    def __init__(
        self,
        me: Member,
        cache: WatchCache,
        nodes: CachedFolder[Member],
        on_store_wiped: Callable[[], None],
        *,
        counts_from_one: bool,
    ) -> None:
        self.me = me
        self.id = 0
        self.origin = 0  # Added to the store's revisions, to make epochs and tokens.
        self.valid_until = 0.0  # Any thread may read it.
        self.observers: list[LeaseObserver] = []
        self._counts_from_one = counts_from_one
        self._cache = cache
        self._on_store_wiped = on_store_wiped
        self._nodes = nodes
        self._has_vanished = asyncio.Event()
        nodes.listeners.append(lambda _: self._notice_removal())

    @property
    def is_valid(self) -> bool:
        return now() < self.valid_until

    async def begin(self, store: KeyValueStore, give_up: Callable[[], bool]) -> None:
        """Join for the first time. The lease of this node's last run may have to end first."""
        self.store = store
        started = now()
        has_warned = False
        while True:
            try:
                return await self._join()
            except (Unreachable, LeaseGone, NameTaken) as error:
                rival = self._nodes.rows.get(self.me.name, self.me)
                if give_up() or now() - started > rival.lease_seconds * 1.5 + 1:
                    raise StartupError(f"Cannot join the cluster: {error}.") from None
                if not has_warned:
                    log.warning("waiting to join the cluster: %s", error)
                    has_warned = True
            await asyncio.sleep(RETRY_SECONDS)

    async def keep(self) -> None:
        pause = period = self.me.lease_seconds / RENEWALS
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._has_vanished.wait()
            lease, valid_until = self.id, self.valid_until
            try:
                await self._renew_or_join()
                pause = period
                if self.is_valid and (self.id != lease or now() >= valid_until):
                    log.info("sure of the lease again, so reading and handling go on")
            except StoreError as error:
                if not self.is_valid:
                    log.error("in doubt of the lease, so nothing is read or handled: %s", error)
                self._has_vanished.clear()
                pause = RETRY_SECONDS if self.is_valid else period

    async def end(self) -> None:
        """Let the others have everything now, rather than when the lease runs out."""
        lease, self.id = self.id, 0
        self._set_valid_until(0)
        if lease:
            await give_up_lease(self.store, lease)

    def record(self) -> Put:
        return self._record(self.id)

    def _record(self, lease: int) -> Put:
        value = msgspec.json.encode(msgspec.structs.replace(self.me, lease=lease))
        return Put(self._nodes.key(self.me.name), value, lease)

    async def _renew_or_join(self) -> None:
        lease, asked_at = self.id, now()
        if lease:
            try:
                await self._renew(lease)
            except LeaseGone:
                self._lose()
        if self.id:
            self._set_valid_until(asked_at + self.me.lease_seconds * VALID_SHARE)
        else:
            self._has_vanished.clear()
            await self._join()

    async def _renew(self, lease: int) -> None:
        await self.store.renew(lease)
        if self.store.may_end_leases_early:  # It may also renew a lease that has ended.
            listed = await self.store.read(self._nodes.key(self.me.name))
            if all(decode_member(entry).lease != lease for entry in listed):
                raise LeaseGone("the lease has ended")

    async def _join(self) -> None:
        await self._check_format()
        if await self.store.read(self._nodes.key(f"{self.me.name}/")):
            raise NameTaken(self.me.name)  # By a supervisor, whose workers these are.
        asked_at = now()
        lease = await self.store.grant(self.me.lease_seconds)
        record = self._record(lease)
        changes: list[Put | Delete] = [record]
        if self.store.may_end_leases_early:
            changes.append(Put(grace_key(lease), record.value))
        try:
            (revision,) = await self.store.transact([Transaction({record.key: 0}, changes)])
            if revision is None:
                raise NameTaken(self.me.name)
            async with asyncio.timeout(self.me.lease_seconds * 10):
                await self._cache.reach(revision)
        except (StoreError, TimeoutError) as error:
            with suppress(StoreError):
                await give_up_lease(self.store, lease)
            if isinstance(error, TimeoutError):
                raise Unreachable("the cluster's keys could not be read in time") from None
            raise
        self.id = lease
        for observer in self.observers:
            observer.lease_replaced()
        self._notice_removal()
        if self.id:
            self._set_valid_until(asked_at + self.me.lease_seconds * VALID_SHARE)

    async def _check_format(self) -> None:
        ours = Put(FORMAT_KEY, msgspec.json.encode(Format(FORMAT_VERSION, self._new_origin())))
        await self.store.transact([Transaction({FORMAT_KEY: 0}, [ours])])
        entry, *_ = await self.store.read(FORMAT_KEY)
        found = msgspec.json.decode(entry.value, type=Format)
        if found.version > FORMAT_VERSION:
            raise StartupError(
                f"The cluster's keys have format {found.version}, and this Bucketwheel knows "
                f"formats up to {FORMAT_VERSION}. Upgrade it, or choose another --etcd-prefix."
            )
        if self.origin not in (0, found.origin):
            log.error("the cluster's keys have been wiped, so this node lets go of its devices")
            self._on_store_wiped()
        self.origin = found.origin

    def _new_origin(self) -> int:
        """For a store that is new: above every epoch and token that was given out before it."""
        if not self._counts_from_one:
            return 0
        return max(time.time_ns() // 1000, self.origin + self._cache.revision)

    def _notice_removal(self) -> None:
        listed = self._nodes.rows.get(self.me.name)
        if self.id and (listed is None or listed.lease != self.id):
            self._lose()

    def _lose(self) -> None:
        if self.id:
            log.error("the lease has ended: other nodes may have taken this one's devices")
        self.id = 0
        self._set_valid_until(0)
        self._has_vanished.set()

    def _set_valid_until(self, until: float) -> None:
        self.valid_until = until
        for observer in self.observers:
            observer.lease_renewed()


def grace_key(lease: int) -> str:
    return f"{LIVE}{FOLDER}/{lease}"


async def give_up_lease(store: KeyValueStore, lease: int) -> None:
    """End it with no grace period. Nothing may be running under it. Raises StoreError."""
    await store.transact([Transaction({}, [Delete(grace_key(lease))])])
    await store.revoke(lease)


class Grace:
    """The grace period of a lease that the store may have ended early.

    A node trusts its lease for up to one lease after its last renewal. If the store ends it sooner
    and the node does not hear of it, the others must not take over until that time is up:

    1. On such a store a node writes a key for its lease, which is not deleted when the lease ends.
    2. While that key is there without its node, the lease is in its grace period. Its devices, its
       places in the queues of locks, its leadership and its partitions are still its own.
    3. Each node that sees this deletes the key one lease later. The first deletion ends the period.

    A node that has stopped all its work deletes the key before it revokes, so nobody waits.
    """

    def __init__(
        self,
        cache: WatchCache,
        nodes: CachedFolder[Member],
        leader_keys: CachedFolder[tuple[int, int]],
        locks: CachedFolder[Entry],
        delete_later: Callable[[CachedFolder[Any], str, float], object],
    ) -> None:
        """`delete_later` takes a table, a row's name and a delay in seconds."""
        self.leases = cache.table(FOLDER, decode_member)
        self.ended: dict[int, Member] = {}  # The leases in their grace period.
        self.lock_rows: dict[str, Entry] = {}  # Theirs, which the store has deleted.
        self._leaders: set[int] = set()  # Those of them that led.
        self._unseen: set[int] = set()  # Those that ended during a break in the watch.
        self._cache = cache
        self._nodes, self._leader_keys, self._locks = nodes, leader_keys, locks
        self._delete_later = delete_later

    @property
    def holds_leadership(self) -> bool:
        return bool(self._leaders or self._unseen)

    @property
    def may_hold_any_lock(self) -> bool:
        """The keys of a lease that ended unseen were deleted unseen too."""
        return bool(self._unseen)

    def review(self) -> None:
        """Call after each update of the watch cache."""
        if not (self.leases.rows or self.ended):
            return
        live = {member.lease for member in self._nodes.rows.values()}
        before = self.ended
        self.ended = {m.lease: m for m in self.leases.rows.values() if m.lease not in live}
        for lease in self.ended.keys() - before.keys():
            self._begin(self.ended[lease])
        self._leaders.update(lease for lease, _ in self._leader_keys.removed.values())
        self._leaders.intersection_update(self.ended)
        self._unseen.intersection_update(self.ended)
        rows = self.lock_rows | self._locks.removed
        self.lock_rows = {row: rows[row] for row in rows if lease_of(row) in self.ended}

    def _begin(self, member: Member) -> None:
        log.warning(
            "the lease of node %s has ended, which this release of etcd can do early, "
            "so what it held is left alone for %d s",
            member.name,
            member.lease_seconds,
        )
        if self._cache.has_skipped:
            self._unseen.add(member.lease)
        self._delete_later(self.leases, str(member.lease), member.lease_seconds)


def lease_of(lock_row: str) -> int:
    """A lock's row is named NAME/LEASE-SERIAL."""
    return int(lock_row.rpartition("/")[2].rpartition("-")[0])
