"""Let a SQLite file grow only into disk space that it already has, so it works on a full disk.

Left alone, SQLite commits new pages to its log, and finds only at the checkpoint that the database
has no room for them. The log can then never be emptied, and once it is full even a DELETE fails.
Here the room is allocated first, and a commit that needs more fails. So a checkpoint always fits,
the log is reused, and old rows can be deleted to make room for new ones.
"""

import errno
import os
import sqlite3
from pathlib import Path

AHEAD_BYTES = 8 * 2**20  # Twice what the log holds between two checkpoints.
NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
MOST_PAGES = 2**30 - 1  # SQLite's own default.


class Preallocation:
    """Call it only while holding the database's write lock."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database = database
        self._page_bytes: int = database.execute("PRAGMA page_size").fetchone()[0]
        self._fd = os.open(path, os.O_WRONLY)
        self._log = f"{path.resolve()}-wal"
        self._size: int | None = None

    def close(self) -> None:
        """Call it after the database is closed, which removes the log if nobody else has it open.

        Otherwise the descriptor is left open: closing it would drop every lock that this process
        has on the file, and the other connection may be one of this process's.
        """
        if not os.path.exists(self._log):
            os.close(self._fd)

    def renew(self) -> None:
        """Before each transaction, since a checkpoint gives back what has not been used."""
        if os.fstat(self._fd).st_size != self._size:
            self.extend(AHEAD_BYTES)

    def extend(self, wanted: int) -> bool:
        """Allocate up to so many bytes past the last page. Returns whether it got them all."""
        used = self._database.execute("PRAGMA page_count").fetchone()[0] * self._page_bytes
        disk = os.fstatvfs(self._fd)
        size = os.fstat(self._fd).st_size
        # Half of what is free at most, since each new page passes through the log too.
        pages = min(used + wanted - size, disk.f_bavail * disk.f_frsize // 2) // self._page_bytes
        is_supported = hasattr(os, "posix_fallocate") and disk.f_blocks > 0
        while is_supported and pages > 0:
            try:
                os.posix_fallocate(self._fd, size, pages * self._page_bytes)
                break
            except OSError as error:
                is_supported = error.errno in NO_ROOM
                pages //= 2
        self._size = os.fstat(self._fd).st_size
        most = max(self._size // self._page_bytes, 1) if is_supported else MOST_PAGES
        self._database.execute(f"PRAGMA max_page_count = {most}")
        return is_supported and self._size >= used + wanted
