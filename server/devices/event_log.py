"""The latest changes between online and offline, kept only while somebody reads them.

All readers share one ring, and each has only a position in it. So a slow reader costs no memory of
its own, and learns how many events it has lost. Any thread may call this, and nothing blocks.
"""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

MAX_EVENTS = 50_000
PAGE_EVENTS = 1000  # Even with the longest ids, a page fits a call between nodes.

Event = dict[str, Any]


def missed(count: int | None, cause: str) -> Event:
    """Stands for events that a reader will never get. `count` is None if nobody knows it."""
    return {"event": "missed", "count": count, "cause": cause}


class EventLog:
    def __init__(self) -> None:
        self.readers = 0  # Read it with no lock, to spare the making of an event.
        self._lock = threading.Lock()  # Guards changes to that, and the rest.
        self._ring: list[Event] = []
        self._end = 0  # The position of the next event.

    @contextmanager
    def reading(self) -> Iterator[int]:
        """Keep events during the block. Gives the position from which to read."""
        with self._lock:
            self.readers += 1
            position = self._end
        try:
            yield position
        finally:
            with self._lock:
                self.readers -= 1
                if not self.readers:
                    self._ring, self._end = [], 0

    def add(self, event: Event) -> None:
        with self._lock:
            if not self.readers:
                return
            if self._end < MAX_EVENTS:
                self._ring.append(event)
            else:
                self._ring[self._end % MAX_EVENTS] = event
            self._end += 1

    def read(self, position: int) -> tuple[list[Event], int]:
        """A page of the events from that position on, and the position after it."""
        with self._lock:
            first = max(position, self._end - MAX_EVENTS)
            end = min(first + PAGE_EVENTS, self._end)
            events = [self._ring[each % MAX_EVENTS] for each in range(first, end)]
        if first > position:
            events.insert(0, missed(first - position, "the reader fell behind"))
        return events, end


class EventSource:
    """Where a stream's events come from. For a lone server, that is its own log."""

    delay = 0.0
    """How many seconds an event may take to reach the log."""

    def __init__(self, log: EventLog) -> None:
        self.log = log

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[int]:
        """Every change from here on reaches the log. Gives the position from which to read."""
        with self.log.reading() as position:
            yield position
