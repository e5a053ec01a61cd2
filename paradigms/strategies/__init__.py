"""Whose turn is next: one module for each strategy, all behind `Strategy`."""

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting
from bucketwheel.paradigms.strategies.biggest_queue import BiggestQueue
from bucketwheel.paradigms.strategies.by_stage import StageStrategy
from bucketwheel.paradigms.strategies.chain import Chain
from bucketwheel.paradigms.strategies.deadline import Deadline
from bucketwheel.paradigms.strategies.fair import Fair
from bucketwheel.paradigms.strategies.min_cost import MinCost
from bucketwheel.paradigms.strategies.min_latency import MinLatency
from bucketwheel.paradigms.strategies.priority import Priority
from bucketwheel.paradigms.strategies.ranked import RankedStrategy
from bucketwheel.paradigms.strategies.round_robin import RoundRobin

STRATEGIES: dict[str, type[Strategy]] = {
    "round-robin": RoundRobin,
    "fair": Fair,
    "priority": Priority,
    "deadline": Deadline,
    "biggest-queue": BiggestQueue,
    "min-latency": MinLatency,
    "min-cost": MinCost,
    "chain": Chain,
}

__all__ = ["STRATEGIES", "RankedStrategy", "StageStrategy", "Strategy", "Tuning", "Waiting"]
