"""Biggest queue: the device with the most frames in its mailbox."""

from bucketwheel.paradigms.strategies.base import Waiting
from bucketwheel.paradigms.strategies.ranked import RankedStrategy


class BiggestQueue(RankedStrategy):
    def rank(self, waiting: Waiting, now: float) -> float:
        return -waiting.backlog

    def grew(self, waiting: Waiting, now: float) -> None:
        self.add(waiting, now)
