"""Check for an optional dependency without importing it."""

import shlex
import sys
from importlib.util import find_spec


class MissingExtra(Exception):
    """The message ends with the command that installs the package."""


def require(package: str, needed_by: str) -> None:
    if find_spec(package) is None:
        install = shlex.join([sys.executable, "-m", "pip", "install", package])
        raise MissingExtra(f"{needed_by} needs {package}. Install it with: {install}")
