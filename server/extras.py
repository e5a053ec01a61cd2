"""Check for an optional dependency without importing it."""

import shlex
import sys
from importlib.util import find_spec

from bucketwheel.server.errors import StartupError


class MissingExtra(StartupError):
    """The message ends with the command that installs the package."""


def require(module: str, needed_by: str, *, package: str | None = None) -> None:
    """`package` is what pip calls it, if that differs."""
    if find_spec(module) is None:
        install = shlex.join([sys.executable, "-m", "pip", "install", package or module])
        raise MissingExtra(f"{needed_by} needs {module}. Install it with: {install}")


def require_psycopg(needed_by: str) -> None:
    require("psycopg", needed_by, package="psycopg[binary]")
