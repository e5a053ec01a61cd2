"""The leader deletes the records that nodes left behind when they stopped or died.

Not at once, since a node that is only out of touch needs its records to resume its devices.
"""

import asyncio
from contextlib import suppress

from bucketwheel.server.clock import now
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.store.base import CoordinationError, Delete, Swap

KEEP_SECONDS = 3600.0
PERIOD_SECONDS = 300.0
LOOKED_AT_ONCE = 2000


async def sweep(node: Node) -> None:
    ended: dict[int, float] = {}  # When each lease was first seen to be gone.
    while True:
        await asyncio.sleep(PERIOD_SECONDS)
        known, ended = ended, {}
        ids = list(node.devices.rows)
        for start in range(0, len(ids), LOOKED_AT_ONCE):
            swaps = []
            for id in ids[start : start + LOOKED_AT_ONCE]:
                record = node.devices.rows.get(id)
                if record and not any(node.may_be_working(each.lease) for each in record.tickets):
                    lease = record.tickets[-1].lease
                    if now() - ended.setdefault(lease, known.get(lease, now())) > KEEP_SECONDS:
                        key = node.devices.key(id)
                        swaps.append(Swap({key: record.modified}, [Delete(key)]))
            if swaps and node.term:
                with suppress(CoordinationError):
                    await node.coordinator.swap(swaps)
            await asyncio.sleep(0)
