"""Whose turn is next: one module for each strategy, all behind `Strategy`."""

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting
from bucketwheel.paradigms.strategies.round_robin import RoundRobin

STRATEGIES: dict[str, type[Strategy]] = {
    "round-robin": RoundRobin,
}

__all__ = ["STRATEGIES", "Strategy", "Tuning", "Waiting"]
