"""Strategies that rank a pipeline's stages, and let the devices at the best stage take turns.

Every call costs O(stages). A message hook is one stage, so with no pipeline this is round robin.
"""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting

# Stands in for a cost or a share of 0, as when a stage has not run or has dropped everything.
TINY = 1e-9


class StageStrategy(Strategy):
    def __init__(self, tuning: Tuning) -> None:
        super().__init__(tuning)
        # A device is in the queue of every stage that it could run.
        self._queues: list[OrderedDict[Waiting, None]] = [
            OrderedDict() for _ in range(len(tuning.stages) or 1)
        ]

    @abstractmethod
    def ranks(self) -> Sequence[float]:
        """One for each stage. The lowest runs, and of equals the one nearest the end."""

    def add(self, waiting: Waiting, now: float) -> None:
        # With several apps, there are queues for the longest pipeline.
        for queue, items in zip(self._queues, waiting.runnable, strict=False):
            if items:
                queue[waiting] = None

    def grew(self, waiting: Waiting, now: float) -> None:
        self.add(waiting, now)  # It keeps the places that it has.

    def pick(self, now: float) -> Waiting:
        stages = [stage for stage, queue in enumerate(self._queues) if queue]
        best = (
            stages[0] if len(stages) == 1 else min(reversed(stages), key=self.ranks().__getitem__)
        )
        waiting = next(iter(self._queues[best]))
        self.remove(waiting)
        waiting.stage = best
        return waiting

    def remove(self, waiting: Waiting) -> None:
        for queue in self._queues:
            queue.pop(waiting, None)
