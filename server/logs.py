"""The server's logger, which escapes what it is given, and the limit on how fast it is written to.

Anything that a peer can cause, it can cause a million times. So each kind of message gets a few
lines in a window, and then one line that says how many more there were.
"""

import logging
import os
import re
import threading
import time
import traceback
from collections import Counter

from bucketwheel.clients.text import printable

log = logging.getLogger("bucketwheel")

LINES_PER_KIND = 10
WINDOW_SECONDS = 10.0
SUMMARY = "%d more messages like this were not logged: %s"


def printable_traceback(error: BaseException) -> str:
    """Indented, and with each exception's message on one line, since it may quote a device."""
    lines = []
    for part in traceback.format_exception(error):
        part = part.strip("\n")
        lines += part.split("\n") if re.match(r'[ |]+File "', part) else [part]
    return "\n".join(f"  {printable(line)}" for line in lines)


def _escape(record: logging.LogRecord) -> bool:
    """Done to the record, so that it holds under the formatters of a program that embeds us."""
    if not (message := record.getMessage()).isprintable():
        record.msg, record.args = printable(message), ()
    if record.exc_info and record.exc_info[1]:
        record.exc_text = printable_traceback(record.exc_info[1])
    return True


class RateLimit(logging.Filter):
    """Escapes what it lets pass. A message's kind is its template and its exception's type."""

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()
        self._lock = threading.Lock()  # Guards the rest.
        self._seen: Counter[tuple[object, object]] = Counter()
        self._last_dropped: dict[tuple[object, object], tuple[int, str]] = {}
        self._window_end = time.monotonic() + WINDOW_SECONDS

    def filter(self, record: logging.LogRecord) -> bool:
        # In a forked child the lock may be held for good, and nothing would end the window.
        if record.msg is SUMMARY or record.levelno <= logging.DEBUG or os.getpid() != self._pid:
            return _escape(record)
        kind = record.msg, record.exc_info and record.exc_info[0]
        with self._lock:
            self._seen[kind] += 1
            if self._seen[kind] > LINES_PER_KIND:
                self._last_dropped[kind] = record.levelno, record.getMessage()
                return False
        return _escape(record)

    def tick(self) -> None:
        if time.monotonic() >= self._window_end:
            self.summarise()

    def summarise(self) -> None:
        """End the window."""
        with self._lock:
            seen, self._seen = self._seen, Counter()
            dropped, self._last_dropped = self._last_dropped, {}
            self._window_end = time.monotonic() + WINDOW_SECONDS
        for kind, (level, example) in dropped.items():
            log.log(level, SUMMARY, seen[kind] - LINES_PER_KIND, example)


def excerpt(data: bytes, most: int = 80) -> str:
    """The start of a peer's bytes, escaped."""
    return repr(data) if len(data) <= most else f"{data[:most]!r}... ({len(data)} bytes)"
