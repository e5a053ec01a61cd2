"""The saved positions beside the store that they point into: how they stand, and how they change.

It needs only the two files, so it is right in any worker, and with the server stopped. Any thread
may call. Each method raises StartupError if a file cannot be used.
"""

import json
import shlex
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.forwarding.positions import Positions, SavedTarget
from bucketwheel.server.readings.search import Selection, SqliteSearch
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, SqliteReader, SqliteStore


class ForwardingState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.RLock()  # Guards the reader.
        with ExitStack() as opened:
            self.positions = opened.enter_context(closing(Positions(folder)))
            self._reader = opened.enter_context(closing(SqliteReader(folder / DATABASE_FILE)))
            self._opened = opened.pop_all()

    def close(self) -> None:
        with self._lock:
            self._opened.close()

    def newest_id(self) -> int:
        with self._lock:
            return self._reader.newest_id()

    def register(self, names: Sequence[str], store: SqliteStore) -> None:
        """At a start: make these the saved targets, or raise StartupError and leave all there."""
        positions, reader = self.positions, self._reader

        def transaction() -> None:
            source, newest = reader.source, reader.newest_id()
            saved = positions.targets().values()
            if any(x.source == source and max(x.position, x.delivered) > newest for x in saved):
                store.renew_source()  # An older copy was written over the file.
            sources, source = reader.sources(), reader.source
            for target in saved:
                if target.source != source:
                    positions.change_source(target.name, source, sources.get(target.source, 0))
            for name, target in positions.targets().items():
                if name not in names:
                    self._refuse_if_behind(target)
                    positions.drop(name)
            for name in names:
                if name not in positions.targets():
                    positions.add(name, source, newest)

        with self._lock:
            positions.commit(transaction)  # As one, since workers start at the same time.

    def figures(self) -> list[dict[str, Any]]:
        figures = []
        for target in self.positions.targets().values():
            backlog, lag = self.backlog(target)
            figures.append(
                {
                    "target": target.name,
                    "position": target.position,
                    "backlog": backlog,
                    "lag": lag,
                    "set_aside": target.set_aside,
                    "error": target.last_error if target.is_failing else None,
                    "last_error": target.last_error,
                    "last_error_at": target.last_error_at,
                    "suspects": json.loads(target.suspects),
                }
            )
        return figures

    def lowest_unforwarded(self) -> int | None:
        """The lowest id that some target still needs, or None if there is no target."""
        return min((each.position + 1 for each in self.positions.targets().values()), default=None)

    def first_id_since(self, moment: float) -> int | None:
        with closing(SqliteSearch(self._reader.path, Selection(since=moment))) as search:
            return next((reading.id for reading in search.unread()), None)

    def backlog(self, target: SavedTarget) -> tuple[int, float]:
        """How many readings wait, and for how many seconds the first of them has."""
        with self._lock:
            # The store may have been replaced since a server last ran.
            position = min(target.position, self._reader.sources().get(target.source, 0))
            query = "SELECT id, received_at FROM readings WHERE id > ? ORDER BY id LIMIT 1"
            for id, received_at in self._reader.rows(query, [position]):
                return self._reader.newest_id() - id + 1, max(time.time() - received_at, 0.0)
        return 0, 0.0

    def _refuse_if_behind(self, target: SavedTarget) -> None:
        if count := self.backlog(target)[0] + target.set_aside:
            drop = shlex.join(["drop", target.name, "--data-dir", str(self._folder)])
            raise StartupError(
                f"{target.name} has yet to get {count:,} of the stored readings, and --forward no "
                "longer names it. Name it again or, if its URL has changed, run `bucketwheel "
                f"forward rename OLD NEW`. Or give them up with: bucketwheel forward {drop}"
            )
