"""The server's logger, and the limit on how fast it is written to.

Anything that a peer can cause, it can cause a million times. So each kind of message gets a few
lines in a window, and then one line that says how many more there were.
"""

import logging
import threading
import time
from collections import Counter

log = logging.getLogger("bucketwheel")

LINES_PER_KIND = 10
WINDOW_SECONDS = 10.0
SUMMARY = "%d more messages like this were not logged: %s"


class RateLimit(logging.Filter):
    """A message's kind is its template and the type of its exception."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()  # Guards the rest.
        self._seen: Counter[tuple[object, object]] = Counter()
        self._last_dropped: dict[tuple[object, object], tuple[int, str]] = {}
        self._window_end = time.monotonic() + WINDOW_SECONDS

    def filter(self, record: logging.LogRecord) -> bool:
        if record.msg is SUMMARY or record.levelno <= logging.DEBUG:
            return True
        kind = record.msg, record.exc_info and record.exc_info[0]
        with self._lock:
            self._seen[kind] += 1
            if self._seen[kind] <= LINES_PER_KIND:
                return True
            self._last_dropped[kind] = record.levelno, record.getMessage()
            return False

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
