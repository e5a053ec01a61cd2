"""A node's copy of the cluster's live keys, kept up by one watch. Only the node's loop changes it.

It may lag, but it is always the store as that once was. So if it shows a claim and not the node
that made it, that node's lease has ended. Every decision about who holds what is read from here.
"""

import asyncio
from collections.abc import Callable, Set
from contextlib import aclosing
from typing import Any, Generic, TypeVar
from urllib.parse import quote, unquote

from bucketwheel.server.cluster.coordination import Coordinator, Entry, Update

LIVE = "live/"

T = TypeVar("T")


class Table(Generic[T]):
    """The keys in one folder, decoded, by name. A name may be any text."""

    def __init__(self, folder: str, decode: Callable[[Entry], T]) -> None:
        self.rows: dict[str, T] = {}  # Any thread may get() a row.
        # Each is told which names changed, once every table is up to date.
        self.listeners: list[Callable[[Set[str]], object]] = []
        self.decode = decode
        self._prefix = f"{LIVE}{folder}/"

    def key(self, name: str) -> str:
        return self._prefix + quote(name, safe="/:@", errors="surrogatepass")


class Mirror:
    def __init__(self) -> None:
        self.revision = 0
        self._tables: dict[str, Table[Any]] = {}
        self._moved = asyncio.Event()

    def table(self, folder: str, decode: Callable[[Entry], T]) -> Table[T]:
        """Before follow()."""
        table = self._tables[folder] = Table(folder, decode)
        return table

    async def follow(self, coordinator: Coordinator) -> None:
        async with aclosing(coordinator.watch(LIVE)) as updates:
            async for update in updates:
                self._apply(update)

    async def reach(self, revision: int) -> None:
        """Wait until it shows a change that was made to a live key at this revision."""
        while self.revision < revision:
            await self._moved.wait()

    def _apply(self, update: Update) -> None:
        changes: dict[Table[Any], dict[str, Entry | None]] = {
            table: dict.fromkeys(table.rows if update.is_snapshot else ())
            for table in self._tables.values()
        }
        for key, entry in update.changes:
            folder, _, name = key.removeprefix(LIVE).partition("/")
            if table := self._tables.get(folder):
                changes[table][unquote(name, errors="surrogatepass")] = entry
        for table, entries in changes.items():
            for name, entry in entries.items():
                if entry is None:
                    table.rows.pop(name, None)
                else:
                    table.rows[name] = table.decode(entry)
        self.revision = update.revision
        for table, entries in changes.items():
            for listener in table.listeners if entries else ():
                listener(entries.keys())
        moved, self._moved = self._moved, asyncio.Event()
        moved.set()
