"""The strategies that are only a rank."""

from abc import abstractmethod

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting
from bucketwheel.paradigms.strategies.ranking import Ranking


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
