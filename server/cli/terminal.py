"""What the commands write for people. Text from a device never reaches a terminal as a control."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bucketwheel.server.errors import StartupError


def printable(text: str) -> str:
    """Spell out, as Python escapes, whatever could move the cursor or start a new line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def short_errors() -> Iterator[None]:
    """End the command with a StartupError's message. Any other error keeps its traceback."""
    try:
        yield
    except StartupError as error:
        sys.exit(f"bucketwheel: {error}")


class TextFormatter(logging.Formatter):
    """One line for each record. A traceback is indented, so no part can pass for a record."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))

    def formatException(self, ei: Any) -> str:
        lines = super().formatException(ei).split("\n")
        return "\n".join(f"  {printable(line)}" for line in lines)


def log_to_stderr() -> None:
    """Does nothing if the user's module has set up logging itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(TextFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
