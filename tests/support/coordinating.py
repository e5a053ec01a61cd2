"""For tests that call a Coordinator themselves."""

import asyncio
import functools

import uvloop

from bucketwheel.server.cluster.store import Put, Transaction
from support.waiting import PATIENCE


def on_a_loop(test):
    """Run an async test, on the kind of loop that a node has."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        uvloop.run(test(*arguments, **fixtures))

    return run


async def change(store, *changes):
    """Make the changes at once, whatever is there. Returns their revision."""
    (revision,) = await store.transact([Transaction({}, list(changes))])
    return revision


async def put(store, key, value=b"", lease=0):
    return await change(store, Put(key, value, lease))


async def values(store, prefix=""):
    return {entry.key: entry.value for entry in await store.read(prefix)}


class Copy:
    """`async with Copy(store, prefix) as copy:` follows a watch, but only within reach()."""

    def __init__(self, store, prefix=""):
        self.entries, self.updates, self.revision = {}, [], -1
        self._watch = store.watch(prefix)

    async def __aenter__(self):
        await self.reach(0)
        return self

    async def __aexit__(self, *_):
        await self._watch.aclose()

    @property
    def changes(self):
        """All since the first snapshot, as (key, value or None)."""
        changes = [change for update in self.updates[1:] for change in update.changes]
        return [(key, entry and entry.value) for key, entry in changes]

    @property
    def snapshots(self):
        return sum(update.is_snapshot for update in self.updates)

    async def reach(self, revision):
        while self.revision < revision:
            await self.step()

    async def step(self):
        async with asyncio.timeout(PATIENCE):
            update = await anext(self._watch)
        assert update.is_snapshot or update.revision > self.revision
        self.updates.append(update)
        self.revision = update.revision
        if update.is_snapshot:
            self.entries.clear()
        for key, entry in update.changes:
            if entry is None:
                del self.entries[key]
            else:
                assert entry.key == key and entry.modified <= update.revision
                self.entries[key] = entry
