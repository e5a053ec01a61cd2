"""The stored format, and how readings.db is opened. A file we cannot use raises StartupError."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bucketwheel.server.errors import StartupError

DATABASE_FILE = "readings.db"
SCHEMA_VERSION = 1  # Kept in user_version, which is 0 in a new file.

# AUTOINCREMENT: an id is never used twice, even after rows are deleted, so a reader can resume
# from the last id it saw. payload has no type, so SQLite converts neither text nor blob.
SCHEMA = f"""
BEGIN;
CREATE TABLE readings (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    device TEXT NOT NULL,
    received_at REAL NOT NULL,
    payload NOT NULL
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""

PRAGMAS = f"""
PRAGMA journal_mode = WAL;  -- Readers never hold up a commit.
PRAGMA synchronous = FULL;  -- A commit has reached the disk when it returns,
PRAGMA fullfsync = ON;  -- on macOS too.
PRAGMA journal_size_limit = {64 * 2**20};  -- The log shrinks back after a burst.
"""


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Return a connection on which each statement is a durable transaction of its own."""
    with explained(path), ExitStack() as on_failure:
        # No statement cache: a cached INSERT would keep its last payloads in memory.
        database = sqlite3.connect(
            path, isolation_level=None, check_same_thread=False, cached_statements=0
        )
        on_failure.callback(database.close)
        version = schema_version(database, path)
        database.executescript(PRAGMAS)
        if version == 0:
            database.executescript(SCHEMA)
        # SQLite opens a file that it cannot write to without complaint. Find out now.
        database.execute("DELETE FROM readings WHERE 0")
        on_failure.pop_all()
        return database


def open_for_reading(path: Path) -> sqlite3.Connection:
    with explained(path):
        if not path.exists():
            raise StartupError(
                f"There is no {path}. Run bucketwheel serve first, "
                "or name its folder with --data-dir."
            )
        return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def schema_version(database: sqlite3.Connection, path: Path) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise StartupError(
            f"{path} has format {version}, and this Bucketwheel knows formats up to "
            f"{SCHEMA_VERSION}. Upgrade Bucketwheel, or choose another folder with --data-dir."
        )
    return version


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise StartupError(
            f"Cannot use {path}: {error}. Check the file, its permissions and the free space, "
            "or choose another folder with --data-dir."
        ) from None
