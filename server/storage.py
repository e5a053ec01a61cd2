"""The data folder: its lock, and how each SQLite file in it is opened.

Every file is for its owner only, and one that we cannot use raises StartupError. The locks are the
kernel's, so they end with the process. The SQL must run on SQLite 3.34, which RHEL 9 has.
"""

import errno
import fcntl
import os
import sqlite3
import stat
from collections.abc import Iterator, Mapping
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from pathlib import Path
from typing import NamedTuple

from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold
from bucketwheel.server.logs import log

LOCK_FILE = "lock"


PRAGMAS = f"""
PRAGMA journal_mode = WAL;  -- Readers never hold up a commit.
PRAGMA synchronous = FULL;  -- A commit has reached the disk when it returns,
PRAGMA fullfsync = ON;  -- on macOS too.
PRAGMA journal_size_limit = {64 * 2**20};  -- The log shrinks back after a burst.
"""
REVISIONS_FILE = "revisions.db"
NUMBERS_SCHEMA = "CREATE TABLE used (id INTEGER PRIMARY KEY, up_to INTEGER NOT NULL);"
NUMBERS_VERSION = 1
DATABASES = (
    "commands.db",
    "devices.db",
    "failed.db",
    "forward.db",
    "jobs.db",
    "readings.db",
    REVISIONS_FILE,
)
SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")
LOCK_SUFFIX = "-lock"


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
            file = opened.enter_context(open(f"{path}{LOCK_SUFFIX}", "ab", opener=open_private))
        yield WriteLock(withhold(file).fileno())


def open_durable(
    path: Path,
    schema: str,
    version: int,
    table: str,
    *,
    upgrades: Mapping[int, str] | None = None,
    cached_statements: int = 0,
) -> sqlite3.Connection:
    """Return a connection on which each statement is a durable transaction of its own.

    A new file is given the schema, of which `table` is any table. An older one is given the script
    that `upgrades` has for its version. Each is one transaction, so a crash leaves all or none.
    """
    with explained(path), ExitStack() as on_failure:
        # SQLite would create it readable by all. It gives the -wal and -shm this file's mode.
        with suppress(FileExistsError):
            Path(os.path.realpath(path)).touch(0o600, exist_ok=False)
        make_database_private(path)
        # No statement cache by default: a cached INSERT would keep its last payloads in memory.
        database = sqlite3.connect(
            path, isolation_level=None, check_same_thread=False, cached_statements=cached_statements
        )
        on_failure.callback(database.close)
        found = checked_version(database, path, version)
        database.executescript(PRAGMAS)
        if found < version:
            script = (upgrades or {})[found] if found else schema
            database.executescript(f"BEGIN; {script} PRAGMA user_version = {version}; COMMIT;")
        # SQLite opens a file that it cannot write to without complaint. Find out now.
        database.execute(f"DELETE FROM {table} WHERE 0")
        on_failure.pop_all()
        return database


def reserve_numbers(path: Path, count: int, above: int = 0) -> range:
    """Numbers that this file has never given out. They are on disk as used before any is."""
    database = open_durable(path, NUMBERS_SCHEMA, NUMBERS_VERSION, "used")
    with explained(path), closing(database):
        database.execute("BEGIN IMMEDIATE")
        database.execute(
            "INSERT INTO used VALUES (1, :above + :count) ON CONFLICT (id) "
            "DO UPDATE SET up_to = max(up_to, :above) + :count",
            {"above": above, "count": count},
        )
        ((last,),) = database.execute("SELECT up_to FROM used").fetchall()
        database.execute("COMMIT")
    return range(last - count + 1, last + 1)


def open_private(path: str, flags: int) -> int:
    """An opener for open(). Whoever can read a lock file can take the lock, and keep it."""
    _make_private(path)
    return os.open(path, flags, 0o600)


def make_database_private(path: Path) -> None:
    """Take away all access but the owner's, from whichever of its files exist."""
    with explained(path):
        _make_private(f"{path}{LOCK_SUFFIX}")
        for suffix in SQLITE_SUFFIXES:  # SQLite keeps these beside the target of a symbolic link.
            _make_private(os.path.realpath(path) + suffix)


def _make_private(path: str) -> None:
    """By name, since closing a descriptor of a database would drop this process's locks on it."""
    with suppress(FileNotFoundError):
        mode = os.stat(path).st_mode
        if stat.S_ISREG(mode) and mode & (stat.S_IRWXG | stat.S_IRWXO):
            os.chmod(path, mode & stat.S_IRWXU)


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


FileId = tuple[int, int] | None  # The device and inode, or None if nothing is at the path.


class FileMoved(Exception):
    """The message names the file but not its folder, so a device may be shown it."""


class _Ids(NamedTuple):
    database: FileId
    wal: FileId
    shm: FileId


class DatabaseFiles:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        """`database` has just been opened at `path`, in WAL mode."""
        self._database = database
        target = path.resolve()  # SQLite puts the other two beside a symlink's target.
        self._paths = [str(path.absolute()), f"{target}-wal", f"{target}-shm"]
        self._opened = self._checkpointed = self._look()

    def check(self) -> None:
        """Call before each transaction. Raises FileMoved until the files are back."""
        if (found := self.checkpoint_if_moved()) == self._opened:
            return
        compared = zip(self._paths, self._opened, found, strict=True)
        path = next(path for path, opened, now in compared if now != opened)
        raise FileMoved(
            f"{os.path.basename(path)} was moved, removed or replaced. "
            "Put it back, or restart the server"
        )

    def checkpoint_if_moved(self) -> _Ids:
        """Call before closing too. Returns what is at the paths now.

        Recent commits are only in the WAL, which is lost once it is apart from its database.
        """
        found = self._look()
        if found == self._opened:
            self._checkpointed = found
        elif found != self._checkpointed:
            log.error("the files of %s were moved, removed or replaced", self._paths[0])
            with suppress(sqlite3.Error):  # The next call tries again.
                if self._checkpoint(found):
                    self._checkpointed = found
        return found

    def _checkpoint(self, found: _Ids) -> bool:
        """False if another connection was in the way."""
        opened = self._opened
        if found.database not in (None, opened.database) and found.wal not in (None, opened.wal):
            return True  # A new database is open there, and its -shm may be the one that we use.
        # Empty the WAL, or SQLite would apply it to a file that has replaced ours. But keep it if
        # the database is gone: after a move to another disk, it alone has the recent commits.
        mode = "FULL" if found.database is None else "TRUNCATE"
        is_busy, _, _ = self._database.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        return not is_busy

    def _look(self) -> _Ids:
        return _Ids(*map(file_id, self._paths))


def file_id(path: str | Path) -> FileId:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextmanager
def claim(path: Path) -> Iterator[int]:
    """Make the folder, for its owner only, and hold its lock. Never waits for another holder.

    It yields the lock's descriptor. A worker that is passed it holds the lock too.
    """
    with ExitStack() as held:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, "it is not writable")
            lock = held.enter_context(open(path / LOCK_FILE, "ab", opener=open_private))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(
                f"The data folder {path} is locked by another running server. "
                "Stop that server, or choose another folder with --data-dir."
            ) from None
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise StartupError(
                f"Cannot use {path} as the data folder: {cause}. "
                "Choose a folder that you can write to with --data-dir."
            ) from None
        for name in DATABASES:  # This server may never open some of them.
            make_database_private(path / name)
        yield withhold(lock).fileno()
