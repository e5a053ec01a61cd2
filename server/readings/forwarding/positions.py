"""forward.db: how far each target has got, why it last failed, and the readings set aside for it.

Every worker and the `forward` command use this file at once, and it is all that they share. A
rewind gives the target a new epoch. Progress is saved only under the epoch in which it was made, so
a batch that was under way cannot undo a rewind or bring back a dropped target.

Any thread may call. Each method raises StartupError if the file cannot be used.
"""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.inserts import Values
from bucketwheel.server.readings.preallocation import Preallocation
from bucketwheel.server.storage import explained, open_durable, write_lock

DATABASE_FILE = "forward.db"
SCHEMA_VERSION = 1
PAGE_ROWS = 100
LOG_BYTES = 2**19  # Allocated ahead: on a full disk, --keep frees nothing until a position moves.

SCHEMA = """
CREATE TABLE targets (
    name TEXT PRIMARY KEY,  -- Its URL without credentials, or module:function.
    source TEXT NOT NULL,  -- The store whose ids these are.
    position INTEGER NOT NULL,  -- Every reading up to this id is delivered or set aside.
    epoch INTEGER NOT NULL,
    start INTEGER NOT NULL,  -- The lowest position that it has had.
    delivered INTEGER NOT NULL DEFAULT 0,  -- The highest id that it has confirmed.
    set_aside INTEGER NOT NULL DEFAULT 0,
    is_failing INTEGER NOT NULL DEFAULT 0,
    last_error TEXT,
    last_error_at REAL,
    suspects TEXT NOT NULL DEFAULT '[]'  -- The id and device of each that keeps failing, in JSON.
);
CREATE TABLE set_aside (
    target TEXT NOT NULL,
    id INTEGER NOT NULL,
    source TEXT NOT NULL,
    time REAL NOT NULL,
    error TEXT NOT NULL,
    reading TEXT NOT NULL,  -- A copy in JSON, since --keep may delete the original.
    UNIQUE (target, id, source)
);
CREATE TRIGGER added AFTER INSERT ON set_aside BEGIN
    UPDATE targets SET set_aside = set_aside + 1 WHERE name = new.target;
END;
CREATE TRIGGER deleted AFTER DELETE ON set_aside BEGIN
    UPDATE targets SET set_aside = set_aside - 1 WHERE name = old.target;
END;
"""


class SavedTarget(NamedTuple):
    """A row of the table `targets`."""

    name: str
    source: str
    position: int
    epoch: int
    start: int
    delivered: int
    set_aside: int
    is_failing: bool
    last_error: str | None
    last_error_at: float | None
    suspects: str

    @property
    def health(self) -> "TargetHealth":
        return TargetHealth(self.is_failing, self.last_error, self.last_error_at, self.suspects)


class SetAside(NamedTuple):
    id: int
    source: str
    time: float
    error: str
    reading: str


class TargetHealth(NamedTuple):
    is_failing: bool
    last_error: str | None
    last_error_at: float | None
    suspects: str


@dataclass
class TargetProgress:
    position: int
    delivered: int
    set_aside: list[SetAside] = field(default_factory=list)
    # The id and source of each delivered reading that may have been set aside before a rewind.
    recovered: list[tuple[int, str]] = field(default_factory=list)


class Positions:
    def __init__(self, folder: Path) -> None:
        self.path = folder / DATABASE_FILE
        self._lock = threading.RLock()  # Guards the rest.
        with ExitStack() as opened:
            self._write_lock = opened.enter_context(write_lock(self.path, is_shared=True))
            with self._write_lock, explained(self.path), ExitStack() as on_failure:
                self._database = open_durable(self.path, SCHEMA, SCHEMA_VERSION, "targets")
                on_failure.callback(self._database.close)
                self._preallocation = Preallocation(self._database, self.path, LOG_BYTES)
                on_failure.pop_all()
            opened.callback(self._preallocation.close)
            opened.callback(self._database.close)
            self._opened = opened.pop_all()

    def close(self) -> None:
        with self._lock:
            self._opened.close()

    def targets(self) -> dict[str, SavedTarget]:
        rows = self._read(f"SELECT {', '.join(SavedTarget._fields)} FROM targets ORDER BY rowid")
        return {row[0]: SavedTarget(*row) for row in rows}

    def set_aside(self, name: str) -> Iterator[SetAside]:
        """In the order of their ids."""
        query = (
            f"SELECT {', '.join(SetAside._fields)} FROM set_aside WHERE target = ? "
            f"AND (id, source) > (?, ?) ORDER BY id, source LIMIT {PAGE_ROWS}"
        )
        after = 0, ""
        while page := self._read(query, name, *after):
            yield from map(SetAside._make, page)
            after = page[-1][:2]

    def highest_set_aside(self, name: str) -> int:
        return self._read("SELECT max(id) FROM set_aside WHERE target = ?", name)[0][0] or 0

    def add(self, name: str, source: str, position: int) -> None:
        self._write(
            "INSERT INTO targets (name, source, position, start, epoch) VALUES (?, ?, ?, ?, ?)",
            (name, source, position, position, _new_epoch()),
        )

    def change_source(self, name: str, source: str, last_shared_id: int) -> None:
        """The store has a new source, and its ids above this one are other readings than before."""

        def transaction() -> None:
            self._write("UPDATE targets SET source = ? WHERE name = ?", (source, name))
            self.rewind(name, last_shared_id, is_unconfirmed=True)

        self.commit(transaction)

    def rewind(self, name: str, position: int, *, is_unconfirmed: bool = False) -> None:
        """Never forwards. `is_unconfirmed`: the target may lack what it has confirmed."""
        self._write(
            "UPDATE targets SET position = min(position, :to), start = min(start, :to), "
            "delivered = iif(:forget, 0, delivered), epoch = :epoch WHERE name = :name",
            {"to": position, "forget": is_unconfirmed, "epoch": _new_epoch(), "name": name},
        )

    def rename(self, old: str, new: str) -> None:
        """It keeps its epoch, under which a PostgreSQL target has a position of its own."""

        def transaction() -> None:
            if new in self.targets():
                raise StartupError(f"{new} is saved already. Choose another name, or drop it.")
            self._write("UPDATE targets SET name = ? WHERE name = ?", (new, old))
            self._write("UPDATE set_aside SET target = ? WHERE target = ?", (new, old))

        self.commit(transaction)

    def drop(self, name: str) -> None:
        def transaction() -> None:
            self._write("DELETE FROM targets WHERE name = ?", [name])
            self.drop_set_aside(name)

        self.commit(transaction)

    def drop_set_aside(self, name: str) -> None:
        self._write("DELETE FROM set_aside WHERE target = ?", [name])

    def save_progress(self, target: SavedTarget, progress: TargetProgress) -> None:
        """It saves nothing if the target has been rewound or dropped since it was read."""

        def transaction() -> None:
            if self._database.execute(
                "UPDATE targets SET position = ?, delivered = max(delivered, ?) "
                "WHERE name = ? AND epoch = ?",
                (progress.position, progress.delivered, target.name, target.epoch),
            ).rowcount:
                outdated = progress.recovered + [each[:2] for each in progress.set_aside]
                self._database.executemany(
                    "DELETE FROM set_aside WHERE target = ? AND id = ? AND source = ?",
                    [(target.name, *each) for each in outdated],
                )
                self._database.executemany(
                    "INSERT INTO set_aside VALUES (?, ?, ?, ?, ?, ?)",
                    [(target.name, *each) for each in progress.set_aside],
                )

        self.commit(transaction, is_durable=bool(progress.set_aside))

    def save_health(self, name: str, health: TargetHealth) -> None:
        self._write(
            "UPDATE targets SET is_failing = ?, last_error = ?, last_error_at = ?, "
            "suspects = ? WHERE name = ?",
            (*health, name),
            is_durable=False,
        )

    def commit(self, transaction: Callable[[], object], *, is_durable: bool = True) -> None:
        """Call it with every other writer kept out, and again if the disk lacked room.

        The methods that it calls join its transaction. A commit that is not durable survives a
        crash of the server, but not a power cut. That suits progress: losing it only repeats
        readings, and devices need the disk's time.
        """

        def begin_and_call() -> None:
            self._database.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            self._database.execute("BEGIN IMMEDIATE")
            transaction()

        with self._lock:
            with explained(self.path):  # Once closed, this raises before the lock file is used.
                is_nested = self._database.in_transaction
            if is_nested:  # Its errors reach the outer call unchanged, which may then try again.
                transaction()
                return
            with explained(self.path), self._write_lock:
                self._preallocation.commit(begin_and_call)

    def _write(self, statement: str, values: Values, *, is_durable: bool = True) -> None:
        self.commit(lambda: self._database.execute(statement, values), is_durable=is_durable)

    def _read(self, query: str, *values: object) -> list[Any]:
        with self._lock, explained(self.path):
            return self._database.execute(query, values).fetchall()


def _new_epoch() -> int:
    """Random, so that it differs too after the target is dropped or the file is restored."""
    return secrets.randbits(63)
