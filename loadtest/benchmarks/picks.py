"""What a strategy's picks cost, beside round robin, when the handler only echoes."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bucketwheel.loadtest.benchmarks.contenders import POOL, Contender
from bucketwheel.loadtest.benchmarks.results import Column
from bucketwheel.loadtest.benchmarks.rounds import Pace, run_trial
from bucketwheel.loadtest.benchmarks.trials import Trial

BASELINE = "round-robin"
STRATEGIES = (BASELINE, "fair", "priority", "deadline")


@dataclass(frozen=True)
class WithStrategy(Contender):
    strategy: str = BASELINE

    @property
    def label(self) -> str:
        return self.strategy

    def command(self, handler: str, **options: Any) -> list[str]:
        return [*super().command(handler, **options), "--strategy", self.strategy]


CONTENDERS = tuple(WithStrategy(POOL.name, strategy=each) for each in STRATEGIES)
TRIALS = (
    Trial("1,000 connections", 1000, CONTENDERS, seconds=0.6),
    Trial("100 connections with 16 in flight", 100, CONTENDERS, depth=16, seconds=0.2),
)


def measure_picks(pace: Pace) -> dict[str, Column]:
    with tempfile.TemporaryDirectory() as folder:
        return {each.title: run_trial(each, pace, Path(folder)) for each in TRIALS}
