"""Where a server and its admin clients meet: a socket and tokens in the data folder."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SOCKET_FILE = "admin.sock"
TOKEN_FILE = "admin.token"
COMMAND_TOKEN_FILE = "command.token"
READ_TOKEN_FILE = "read.token"
TOKEN_FILES = (READ_TOKEN_FILE, COMMAND_TOKEN_FILE, TOKEN_FILE)  # From the fewest rights up.
LONGEST_SOCKET_PATH = 103  # Bytes, on macOS and the BSDs. Linux allows four more.


@contextmanager
def socket_address(data_dir: Path) -> Iterator[str]:
    """A name for the folder's socket that is short enough to bind or connect to, in the block."""
    if len(os.fsencode(data_dir / SOCKET_FILE)) <= LONGEST_SOCKET_PATH:
        yield str(data_dir / SOCKET_FILE)
        return
    # Not in $TMPDIR, which may be as long. And no chdir, which would move every other thread.
    with tempfile.TemporaryDirectory(prefix="bucketwheel-", dir="/tmp") as private:
        shortcut = Path(private, "data")
        shortcut.symlink_to(data_dir.absolute())
        yield str(shortcut / SOCKET_FILE)


def read_token(path: Path) -> str:
    """Raises OSError. The result may yet fail is_token()."""
    return path.read_text(encoding="utf-8-sig", errors="replace").strip()


def is_token(text: str) -> bool:
    """Whether it can stand in a header: one word of printable ASCII."""
    return re.fullmatch(r"[!-~]+", text) is not None
