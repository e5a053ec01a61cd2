"""Items that any thread leaves for one task on a loop, which is woken once for each batch."""

import asyncio
from collections import deque
from typing import Generic, TypeVar

from bucketwheel.server.loop_calls import LoopCalls

T = TypeVar("T")


class Inbox(Generic[T]):
    def __init__(self, calls: LoopCalls) -> None:
        self.has_news = asyncio.Event()  # The loop may set it too, for reasons of its own.
        self._calls = calls
        self._items: deque[T] = deque()
        self._is_woken = False

    def put(self, item: T) -> None:
        self._items.append(item)
        if not self._is_woken:  # The loop clears it before it looks at the items.
            self._is_woken = True
            self._calls.call(self.has_news.set)

    def take_all(self) -> list[T]:
        """On the loop."""
        self.has_news.clear()
        self._is_woken = False
        return [self._items.popleft() for _ in range(len(self._items))]
