"""Min-latency: the stage with the lowest output cost, after the Aurora stream manager.

A stage's output cost is the work that it takes to get one item from there out of the pipeline.
"""

from collections.abc import Sequence

from bucketwheel.paradigms.strategies.base import StageFigures
from bucketwheel.paradigms.strategies.by_stage import TINY, StageStrategy


class MinLatency(StageStrategy):
    def ranks(self) -> list[float]:
        return output_costs(self.tuning.stages)


def output_costs(stages: Sequence[StageFigures]) -> list[float]:
    """Over the stages left, each one's cost divided by the selectivities from it to the end."""
    costs = []
    total, share = 0.0, 1.0
    for stage in reversed(stages):
        share = max(share * stage.selectivity, TINY)
        total += stage.cost / share
        costs.append(total)
    return costs[::-1]
