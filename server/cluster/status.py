"""The cluster as its store has it: the nodes, the leader, and the devices that each holds."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from bucketwheel.server.cluster.members import Member, decode_member
from bucketwheel.server.cluster.node import LEADER
from bucketwheel.server.cluster.records import ClaimRecord, decode_record
from bucketwheel.server.cluster.store.base import KeyValueStore
from bucketwheel.server.cluster.watch_cache import LIVE

COUNTED = 20_000  # Records between pauses: a few milliseconds of work.


async def cluster_status(
    members: Iterable[Member], leader: Member | None, records: Sequence[ClaimRecord]
) -> dict[str, Any]:
    """Figures that only a node itself can give are left as None."""
    held: Counter[int] = Counter()
    for start in range(0, len(records), COUNTED):
        held.update(each.tickets[-1].lease for each in records[start : start + COUNTED])
        await asyncio.sleep(0)
    nodes = [
        {
            "name": member.name,
            "server": member.server,
            "state": member.state,
            "leader": leader is not None and member.lease == leader.lease,
            "address": member.address,
            "url": member.url,
            "pid": member.pid,
            "uptime_seconds": max(time.time() - member.started_at, 0),
            "devices": held[member.lease],
            "online": None,
            "connections": None,
            "error": None,
        }
        for member in sorted(members, key=lambda member: member.name)
    ]
    return {"leader": leader and leader.name, "nodes": nodes}


async def read_cluster_status(store: KeyValueStore) -> dict[str, Any]:
    """Read it from the store, without joining the cluster. Raises StoreError."""
    members = {each.lease: each for each in map(decode_member, await store.read(f"{LIVE}nodes/"))}
    leader_key = await store.read(f"{LIVE}offices/{LEADER}")
    records = list(map(decode_record, await store.read(f"{LIVE}devices/")))
    leader = members.get(int(leader_key[0].value)) if leader_key else None
    return await cluster_status(members.values(), leader, records)
