"""What a simulated fleet has seen so far, in memory that does not grow with the run."""

import math
from collections import Counter
from dataclasses import dataclass, field

STEP = 1.01  # Latencies are counted in bins 1% wide.
SHORTEST_SECONDS = 1e-6


@dataclass
class Tally:
    """Owned by the fleet's trio thread."""

    logged_in: int = 0
    ok: int = 0
    wrong: int = 0
    missing: int = 0
    commands: int = 0
    started: float | None = None  # When the last device logged in, by trio's clock.
    seconds: float = 0.0  # From then to the end of the run.
    fell_behind: bool = False  # Time ran out with readings still due.
    first_problem: str | None = None
    _latencies: Counter[int] = field(default_factory=Counter)

    def add_ok(self, latency: float) -> None:
        self.ok += 1
        self._latencies[round(math.log(max(latency, SHORTEST_SECONDS), STEP))] += 1

    def add_problem(self, problem: str, *, wrong: int = 0, missing: int = 0) -> None:
        self.wrong += wrong
        self.missing += missing
        self.first_problem = self.first_problem or problem

    def latency(self, quantile: float) -> float:
        """The seconds within which this share of the right replies came; NaN if none did."""
        seen = 0
        for index, count in sorted(self._latencies.items()):
            seen += count
            if seen >= quantile * self.ok:
                return STEP**index
        return math.nan
