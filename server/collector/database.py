"""The stored format, and how readings.db is opened. A file we cannot use raises StartupError."""

import sqlite3
from pathlib import Path

from bucketwheel.server.database import checked_version, explained, open_durable
from bucketwheel.server.errors import StartupError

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
