"""The collector's stored format, and reading it while a server writes."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from bucketwheel.server.database import checked_version, explained, file_id, open_durable
from bucketwheel.server.errors import StartupError

PAGE_ROWS = 4096
PAGE_BYTES = 2**20


DATABASE_FILE = "readings.db"
SCHEMA_VERSION = 1

# AUTOINCREMENT: an id is never used twice, even after rows are deleted, so a reader can resume
# from the last id it saw. payload has no type, so SQLite converts neither text nor blob.
SCHEMA = """
CREATE TABLE readings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    device TEXT NOT NULL,
    received_at REAL NOT NULL,
    payload NOT NULL
);
"""


def open_for_writing(path: Path) -> sqlite3.Connection:
    return open_durable(path, SCHEMA, SCHEMA_VERSION, "readings")


def open_for_reading(path: Path) -> sqlite3.Connection:
    with explained(path):
        if not path.exists():
            raise StartupError(
                f"There is no {path}. Run bucketwheel serve first, "
                "or name its folder with --data-dir."
            )
        return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def schema_version(database: sqlite3.Connection, path: Path) -> int:
    return checked_version(database, path, SCHEMA_VERSION)


class Reading(NamedTuple):
    id: int
    device: str
    received_at: float
    payload: str | bytes


class ReadingsReader:
    """Reads a bounded page at a time, with no transaction open between pages.

    So a consumer that stalls, such as a pager, neither fills memory nor keeps SQLite's log from
    being reused.
    """

    def __init__(self, path: Path, device: str | None = None) -> None:
        self._path = path
        # As bytes, since an id typed in a shell need not be UTF-8.
        self._device = None if device is None else device.encode(errors="surrogateescape")
        self._database = open_for_reading(path)
        self._file_id = file_id(path)
        self._seen = 0  # Every id up to this one has been read or passed over.

    def unread(self) -> Iterator[Reading]:
        """Yield, oldest first, what was stored by now and not yielded by an earlier call."""
        if file_id(self._path) != self._file_id:
            raise StartupError(f"{self._path} was moved, removed or replaced while it was read.")
        with explained(self._path):
            if schema_version(self._database, self._path) == 0:
                return  # The server has made the file, and not yet the table.
            newest = self._database.execute("SELECT max(id) FROM readings").fetchone()[0] or 0
            while self._seen < newest:
                yield from self._next_page(newest)

    def close(self) -> None:
        self._database.close()

    def _next_page(self, newest: int) -> list[Reading]:
        page, size = [], 0
        rows = self._database.execute(
            "SELECT id, device, received_at, payload FROM readings "
            "WHERE id > :seen AND id <= :newest "
            "AND (:device IS NULL OR device = CAST(:device AS TEXT)) ORDER BY id",
            {"seen": self._seen, "newest": newest, "device": self._device},
        )
        with closing(rows):
            for reading in map(Reading._make, rows):
                page.append(reading)
                size += len(reading.payload)
                if len(page) == PAGE_ROWS or size >= PAGE_BYTES:
                    self._seen = reading.id
                    return page
        self._seen = newest
        return page
