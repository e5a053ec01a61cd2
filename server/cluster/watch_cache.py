"""A node's copy of the cluster's live keys, kept up by one watch. Only the node's loop changes it.

It may lag, but it is always the store as that once was. So if it shows a claim and not the node
that made it, that node's lease has ended. Every decision about who holds what is read from here.
"""

import asyncio
from bisect import bisect
from collections.abc import Callable, Set
from contextlib import aclosing
from operator import itemgetter
from typing import Any, Generic, TypeVar
from urllib.parse import quote, unquote

from bucketwheel.fastcore.clock import now
from bucketwheel.server.cluster.store import Entry, KeyValueStore, Update

LIVE = "live/"
HISTORY_STEP_SECONDS = 0.01
HISTORY_STEPS = 50_000

T = TypeVar("T")


class CachedFolder(Generic[T]):
    """The keys in one folder, decoded, by name. A name may be any text."""

    def __init__(self, folder: str, decode: Callable[[Entry], T]) -> None:
        self.rows: dict[str, T] = {}  # Any thread may get() a row.
        self.removed: dict[str, T] = {}  # The rows that the last update deleted, as they last were.
        # Each is told which names changed, once every table is up to date.
        self.listeners: list[Callable[[Set[str]], object]] = []
        self.decode = decode
        self._prefix = f"{LIVE}{folder}/"

    def key(self, name: str) -> str:
        return self._prefix + quote(name, safe="/:@", errors="surrogatepass")


class WatchCache:
    def __init__(self, on_update: Callable[[], None]) -> None:
        """on_update runs after each update, before the tables' listeners."""
        self.revision = 0
        self.has_skipped = False  # The last update was a snapshot, so changes may have been missed.
        self._on_update = on_update
        self._tables: dict[str, CachedFolder[Any]] = {}
        self._moved = asyncio.Event()
        self._history: list[tuple[float, int]] = []  # When it showed which revision.
        self._restarts = 0

    def table(self, folder: str, decode: Callable[[Entry], T]) -> CachedFolder[T]:
        """Before follow()."""
        table = self._tables[folder] = CachedFolder(folder, decode)
        return table

    async def follow(self, store: KeyValueStore) -> None:
        async with aclosing(store.watch(LIVE)) as updates:
            async for update in updates:
                self._apply(update)

    def restart(self) -> None:
        """Between one follow() and the next, for a store that counts its revisions anew."""
        self.revision, self._history = 0, [(0.0, 0)]
        self._restarts += 1

    async def reach(self, revision: int) -> None:
        """Wait until it shows a change that was made to a live key at this revision, or cannot."""
        restarts = self._restarts
        while self.revision < revision and self._restarts == restarts:
            await self._moved.wait()

    def revision_at(self, time: float) -> int:
        """What it showed then, or a little before. Or else the oldest that it remembers."""
        index = max(bisect(self._history, time, key=itemgetter(0)) - 1, 0)
        return self._history[index][1] if self._history else 0

    def _remember(self) -> None:
        history, time = self._history, now()
        if len(history) > 2 and time - history[-2][0] < HISTORY_STEP_SECONDS:
            history.pop()
        history.append((time, self.revision))
        if len(history) > HISTORY_STEPS:
            del history[: HISTORY_STEPS // 2]

    def _apply(self, update: Update) -> None:
        changes: dict[CachedFolder[Any], dict[str, Entry | None]] = {
            table: dict.fromkeys(table.rows if update.is_snapshot else ())
            for table in self._tables.values()
        }
        for each in changes:
            each.removed = {}
        for key, entry in update.changes:
            folder, _, name = key.removeprefix(LIVE).partition("/")
            if table := self._tables.get(folder):
                name = unquote(name, errors="surrogatepass")
                if entry is None and (written := changes[table].get(name)):
                    table.removed[name] = table.decode(written)  # Within this one update.
                changes[table][name] = entry
        for table, entries in changes.items():
            for name, entry in entries.items():
                if entry is not None:
                    table.rows[name] = table.decode(entry)
                elif name in table.rows:
                    table.removed.setdefault(name, table.rows.pop(name))
        self.revision, self.has_skipped = update.revision, update.is_snapshot
        self._remember()
        self._on_update()
        for table, entries in changes.items():
            for listener in table.listeners if entries else ():
                listener(entries.keys())
        moved, self._moved = self._moved, asyncio.Event()
        moved.set()
