"""Chain: the stage that frees memory fastest, after Babcock et al. (2003).

Chart what is left of a frame against the time spent on it, with a point after each stage. A stage
ranks by the slope of the chart's lower envelope, so one that frees little itself gets the credit
for a later one that frees much.

    (0, 1) (1, 0.5) (4, 0.25) (6, 0)  ->  0.5, 0.1, 0.1
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from bucketwheel.paradigms.strategies.base import StageFigures
from bucketwheel.paradigms.strategies.by_stage import TINY, StageStrategy


class Segment(NamedTuple):
    seconds: float
    freed: float
    stages: int = 1

    @property
    def slope(self) -> float:
        return self.freed / self.seconds


class Chain(StageStrategy):
    def ranks(self) -> list[float]:
        return [-slope for slope in envelope_slopes(chart(self.tuning.stages))]


def chart(stages: Sequence[StageFigures]) -> Iterator[Segment]:
    size = 1.0
    for number, stage in enumerate(stages, 1):
        kept = stage.selectivity if number < len(stages) else 0.0
        yield Segment(seconds=size * max(stage.cost, TINY), freed=size * (1 - kept))
        size = max(size * kept, TINY)


def envelope_slopes(segments: Iterable[Segment]) -> list[float]:
    """For each stage, how steeply the lower envelope falls beneath it."""
    envelope: list[Segment] = []
    for segment in segments:
        while envelope and envelope[-1].slope <= segment.slope:
            last = envelope.pop()
            segment = Segment(
                last.seconds + segment.seconds,
                last.freed + segment.freed,
                last.stages + segment.stages,
            )
        envelope.append(segment)
    return [segment.slope for segment in envelope for _ in range(segment.stages)]
