"""Deadline: the earliest arrival plus device.deadline. Devices without one take turns, last."""

import math

from bucketwheel.paradigms.strategies.base import Waiting
from bucketwheel.paradigms.strategies.ranked import RankedStrategy


class Deadline(RankedStrategy):
    def rank(self, waiting: Waiting, now: float) -> float:
        seconds = waiting.device.deadline
        return math.inf if seconds is None else waiting.arrived_at + seconds
