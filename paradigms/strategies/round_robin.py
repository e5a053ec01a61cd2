"""Round robin: the device that has waited longest.

This is the bucket table's own order, so the server fetches straight from the table and never
makes one of these. It is here as the rule's definition, and as the simplest strategy to copy.
"""

from collections import OrderedDict

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting


class RoundRobin(Strategy):
    one_call_per_turn = False

    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        self._queue: OrderedDict[Waiting, None] = OrderedDict()

    def add(self, waiting: Waiting, now: float) -> None:
        self._queue[waiting] = None

    def pick(self, now: float) -> Waiting:
        return self._queue.popitem(last=False)[0]

    def remove(self, waiting: Waiting) -> None:
        del self._queue[waiting]
