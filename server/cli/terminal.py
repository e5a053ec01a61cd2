"""How a command ends when it cannot do its job."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bucketwheel.server.errors import StartupError


@contextmanager
def short_errors() -> Iterator[None]:
    """End the command with a StartupError's message. Any other error keeps its traceback."""
    try:
        yield
    except StartupError as error:
        sys.exit(f"bucketwheel: {error}")
