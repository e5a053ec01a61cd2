"""The grace period of a lease that the store may have ended early. It runs on the node's loop.

A node trusts its lease for up to one lease after its last renewal. If the store ends the
lease sooner and the node does not hear of it, the others must not take over until that time is up:

1. On such a store a node writes a key for its lease, which is not deleted when the lease ends.
2. While that key is there without its node, the lease is in its grace period. Its devices, its
   places in the queues of locks, its leadership and its partitions are still its own.
3. Each node that sees this deletes the key one lease later. The first deletion ends the period.

A node that has stopped all its work deletes the key before it revokes the lease, so nobody waits.
"""

from collections.abc import Callable
from typing import Any

from bucketwheel.server.cluster.members import Member, decode_member
from bucketwheel.server.cluster.store.base import Delete, Entry, KeyValueStore, Transaction
from bucketwheel.server.cluster.watch_cache import LIVE, CachedFolder, WatchCache
from bucketwheel.server.logs import log

FOLDER = "leases"


def grace_key(lease: int) -> str:
    return f"{LIVE}{FOLDER}/{lease}"


async def give_up_lease(store: KeyValueStore, lease: int) -> None:
    """End it with no grace period. Nothing may be running under it. Raises StoreError."""
    await store.transact([Transaction({}, [Delete(grace_key(lease))])])
    await store.revoke(lease)


class Grace:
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
