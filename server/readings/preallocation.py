"""Let a SQLite file grow only into disk space that it already has, so it works on a full disk.

Left alone, SQLite commits new pages to its log, and finds only at the checkpoint that the database
has no room for them. The log can then never be emptied, and once it is full even a DELETE fails.
Here the room is allocated first, and a commit that needs more fails. So a checkpoint always fits,
the log is reused, and old rows can be deleted to make room for new ones.
"""

import errno
import os
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

LOG_BYTES = 4 * 2**20  # About what the log holds between two checkpoints.
MOST_AHEAD_BYTES = 2**31
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
NO_ROOM_IN_SQLITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
MOST_PAGES = 2**30 - 1  # SQLite's own default.

_left_open: dict[str, list[int]] = {}  # The descriptors that close() had to keep, by their log.


class Preallocation:
    """Call it only while holding the database's write lock."""

    def __init__(
        self, database: sqlite3.Connection, path: Path, log_bytes: int = LOG_BYTES
    ) -> None:
        """The log gets `log_bytes`, and the database twice as much past its last page."""
        self._database = database
        self._ahead_bytes = 2 * log_bytes
        self._page_bytes: int = database.execute("PRAGMA page_size").fetchone()[0]
        self._log = f"{path.resolve()}-wal"
        with open(self._log, "r+b") as log:  # SQLite ignores the zeros, and holds no lock on it.
            self._allocate(log.fileno(), log_bytes)
        self._fd = os.open(path, os.O_WRONLY)
        self._size: int | None = None

    def close(self) -> None:
        """Call it after the database is closed, which removes the log if nobody else has it open.

        Otherwise the descriptor is left to a later call: closing it would drop every lock that
        this process has on the file, and the other connection may be one of this process's.
        """
        _left_open.setdefault(self._log, []).append(self._fd)
        if not os.path.exists(self._log):
            for fd in _left_open.pop(self._log, []):
                os.close(fd)

    def commit(self, transaction: Callable[[], object]) -> None:
        """Call it, and commit. If that lacks room, roll back, make what room there is and retry."""
        # A checkpoint gives back what has not been used.
        if os.fstat(self._fd).st_size != self._size:
            self._extend(self._ahead_bytes)
        wanted, has_room = self._ahead_bytes, True
        while True:
            try:
                with self._database:
                    transaction()
                return
            except sqlite3.OperationalError as error:
                if not has_room or error.sqlite_errorcode not in NO_ROOM_IN_SQLITE:
                    raise
            with suppress(sqlite3.OperationalError):  # The log is then reused from its start.
                self._database.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            wanted *= 2
            has_room = self._extend(wanted) and wanted < MOST_AHEAD_BYTES

    def _extend(self, wanted: int) -> bool:
        """Allocate up to so many bytes past the last page. Returns whether it got them all."""
        used = self._database.execute("PRAGMA page_count").fetchone()[0] * self._page_bytes
        is_supported = self._allocate(self._fd, used + wanted)
        self._size = os.fstat(self._fd).st_size
        most = max(self._size // self._page_bytes, 1) if is_supported else MOST_PAGES
        self._database.execute(f"PRAGMA max_page_count = {most}")
        return is_supported and self._size >= used + wanted

    def _allocate(self, fd: int, length: int) -> bool:
        """Bring the file as near that length as there is room for. False if the system cannot."""
        disk, size = os.fstatvfs(fd), os.fstat(fd).st_size
        if not (hasattr(os, "posix_fallocate") and disk.f_blocks):
            return False
        # Half of what is free at most, since the database and its log each need some.
        pages = min(length - size, disk.f_bavail * disk.f_frsize // 2) // self._page_bytes
        while pages > 0:
            try:
                os.posix_fallocate(fd, size, pages * self._page_bytes)
                break
            except OSError as error:
                if error.errno not in NO_ROOM:
                    return False
                pages //= 2
        return True
