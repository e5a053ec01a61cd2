"""One server at a time in a data folder.

The lock is the kernel's, so it ends with the process, however that ends: nothing goes stale.
"""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bucketwheel.server.database import DATABASES, make_database_private, open_private
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold

LOCK_FILE = "lock"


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
