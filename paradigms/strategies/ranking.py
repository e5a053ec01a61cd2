"""A heap whose items can be moved and removed, and the strategies that are only a rank."""

import heapq
import itertools
from abc import abstractmethod
from typing import Generic, TypeVar

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting

T = TypeVar("T")


class Ranking(Generic[T]):
    """Lowest rank first, and equals in the order they were put. Amortised O(log n) a call.

    A removed item leaves its ticket in the heap, but never more of those than there are items.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []  # (rank, ticket)
        self._items: dict[int, T] = {}  # By ticket.
        self._tickets: dict[T, int] = {}
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._items)

    def put(self, item: T, rank: float) -> None:
        """Add an item, or move it."""
        if item in self._tickets:
            self.remove(item)
        ticket = self._tickets[item] = next(self._numbers)
        self._items[ticket] = item
        heapq.heappush(self._heap, (rank, ticket))

    def pop(self) -> T:
        while (ticket := heapq.heappop(self._heap)[1]) not in self._items:
            pass
        item = self._items[ticket]
        self.remove(item)
        return item

    def remove(self, item: T) -> None:
        del self._items[self._tickets.pop(item)]
        if len(self._heap) > 2 * len(self._items):
            self._heap = [entry for entry in self._heap if entry[1] in self._items]
            heapq.heapify(self._heap)


class RankedStrategy(Strategy):
    """Subclass this and define rank(). The lowest goes next, and equals take turns."""

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._ranking: Ranking[Waiting] = Ranking()

    @abstractmethod
    def rank(self, waiting: Waiting, now: float) -> float:
        """Asked once, as the device begins to wait."""

    def add(self, waiting: Waiting, now: float) -> None:
        self._ranking.put(waiting, self.rank(waiting, now))

    def pick(self, now: float) -> Waiting:
        return self._ranking.pop()

    def remove(self, waiting: Waiting) -> None:
        self._ranking.remove(waiting)
