"""How long an accepted arrival waits in an M/M/c/K queue. The cost does not grow with K.

One that finds every thread busy and j others waiting needs j + 1 departures, and those come as a
Poisson process. So it still waits after a time t if the departures by then number at most j.
"""

import math
from dataclasses import dataclass

DEVIATIONS = 10  # A Poisson count is as good as never further from its mean.
TERMS_PER_DEVIATION = 100  # Wider sums are sampled, which moves a percentile by under 0.01%.
PRECISION = 1e-10


@dataclass(frozen=True, kw_only=True)
class Waiting:
    chance: float  # That it waits at all.
    log_load: float
    places: int | None  # For waiting in. None is unbounded.
    departure_rate: float  # While every thread is busy.

    def share_longer_than(self, seconds: float) -> float:
        mean = self.departure_rate * seconds
        if mean == 0:
            return self.chance
        if self.places is None:
            return self.chance * math.exp(mean * math.expm1(self.log_load))
        reach = DEVIATIONS * (math.sqrt(mean) + 1)
        if mean - reach >= self.places:
            return 0.0
        step = max(1, int(math.sqrt(mean) / TERMS_PER_DEVIATION))
        counts = range(max(0, int(mean - reach)), int(mean + reach), step)
        weights = {n: math.exp(n * math.log(mean) - mean - math.lgamma(n + 1)) for n in counts}
        behind = sum(weight * self._finds_at_least(n, self.places) for n, weight in weights.items())
        return self.chance * behind / sum(weights.values())

    def exceeded_by(self, share: float) -> float:
        """The wait that only this share of accepted arrivals exceeds."""
        if self.chance <= share:
            return 0.0
        low, high = 0.0, 1 / self.departure_rate
        while self.share_longer_than(high) > share:
            low, high = high, 2 * high
        while high - low > PRECISION * high:
            middle = (low + high) / 2
            if self.share_longer_than(middle) > share:
                low = middle
            else:
                high = middle
        return high

    def _finds_at_least(self, ahead: int, places: int) -> float:
        """The share of those who wait that find so many others waiting, or more."""
        if ahead >= places:
            return 0.0
        if self.log_load == 0:
            return 1 - ahead / places
        # (load**ahead - load**places) / (1 - load**places), with no power above 1.
        decay = -abs(self.log_load)
        ratio = math.expm1(decay * (places - ahead)) / math.expm1(decay * places)
        return ratio * math.exp(min(self.log_load, 0) * ahead)
