"""How every SQLite file in the data folder is opened. A file we cannot use raises StartupError."""

import fcntl
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold

PRAGMAS = f"""
PRAGMA journal_mode = WAL;  -- Readers never hold up a commit.
PRAGMA synchronous = FULL;  -- A commit has reached the disk when it returns,
PRAGMA fullfsync = ON;  -- on macOS too.
PRAGMA journal_size_limit = {64 * 2**20};  -- The log shrinks back after a burst.
"""
NUMBERS_SCHEMA = "CREATE TABLE used (id INTEGER PRIMARY KEY, up_to INTEGER NOT NULL);"
NUMBERS_VERSION = 1


class WriteLock:
    """Gives processes their turns at a database. One thread at a time may use it.

    SQLite's own lock is polled, so a busy writer starves the rest until they fail. And while they
    write during one another's checkpoints, the log can never start again, and grows for ever.
    The wait ends when the holder does: its supervisor kills one that is frozen.
    """

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def __exit__(self, *exception: object) -> None:
        fcntl.flock(self._fd, fcntl.LOCK_UN)


@contextmanager
def write_lock(path: Path, is_shared: bool) -> Iterator[AbstractContextManager[None]]:
    """The database's lock, not yet taken. It does nothing unless other processes write too."""
    if not is_shared:
        yield nullcontext()
        return
    with ExitStack() as opened:
        with explained(path):
            # A file of its own, since closing any copy of the database would drop SQLite's locks.
            file = opened.enter_context(open(f"{path}-lock", "ab"))
        yield WriteLock(withhold(file).fileno())


def open_durable(path: Path, schema: str, version: int, table: str) -> sqlite3.Connection:
    """Return a connection on which each statement is a durable transaction of its own.

    A new file is given the schema, of which `table` is any table.
    """
    with explained(path), ExitStack() as on_failure:
        # No statement cache: a cached INSERT would keep its last payloads in memory.
        database = sqlite3.connect(
            path, isolation_level=None, check_same_thread=False, cached_statements=0
        )
        on_failure.callback(database.close)
        found = checked_version(database, path, version)
        database.executescript(PRAGMAS)
        if found == 0:
            database.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
        # SQLite opens a file that it cannot write to without complaint. Find out now.
        database.execute(f"DELETE FROM {table} WHERE 0")
        on_failure.pop_all()
        return database


def reserve_numbers(path: Path, count: int, above: int = 0) -> range:
    """Numbers that this file has never given out. They are on disk as used before any is."""
    with closing(open_durable(path, NUMBERS_SCHEMA, NUMBERS_VERSION, "used")) as database:
        ((last,),) = database.execute(
            "INSERT INTO used VALUES (1, :above + :count) ON CONFLICT (id) "
            "DO UPDATE SET up_to = max(up_to, :above) + :count RETURNING up_to",
            {"above": above, "count": count},
        ).fetchall()
    return range(last - count + 1, last + 1)


def checked_version(database: sqlite3.Connection, path: Path, newest: int) -> int:
    """The file's schema version, which is 0 in a new file."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > newest:
        raise StartupError(
            f"{path} has format {version}, and this Bucketwheel knows formats up to "
            f"{newest}. Upgrade Bucketwheel, or choose another folder with --data-dir."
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
