"""Notice that an open SQLite database's files were moved, removed or replaced.

SQLite writes through the descriptors that it opened. So its commits still succeed after that, into
files that the next start will not read. Only the thread that uses the connection may call.
"""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bucketwheel.server.logs import log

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
