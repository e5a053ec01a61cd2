"""Priority: the highest device.priority, plus --ageing for each second that it has waited."""

from bucketwheel.paradigms.strategies.base import Waiting
from bucketwheel.paradigms.strategies.ranked import RankedStrategy


class Priority(RankedStrategy):
    def rank(self, waiting: Waiting, now: float) -> float:
        # All age at the same rate, so their order never changes while they wait: counting a late
        # start against a device does the same as raising all the others.
        return self.tuning.ageing * now - waiting.device.priority
