"""Rates and recent percentiles, worked out from two looks at a server's running totals. No I/O."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from bucketwheel.clients.admin import Json, comparable

SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999}
HISTORY = 400  # Samples, which is more than a terminal has columns.


@dataclass(frozen=True)
class Sample:
    status: Json
    histograms: Json
    busiest: list[Json]


class Trends:
    """Rates and recent percentiles, from a server's running totals.

    Under a supervisor they are worked out for each worker, since a replaced one's totals go too.
    """

    def __init__(self, first: Sample) -> None:
        self.latest = first
        self.series: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=HISTORY))
        self.times: dict[str, dict[str, float | None]] = {}  # Over the last interval.
        self.workers: dict[str, tuple[float, float]] = {}  # Likewise: frames a second, and CPU.

    def add(self, sample: Sample) -> bool:
        """Returns whether each series has gained a value."""
        earlier, self.latest = self.latest, sample
        if not (pairs := comparable(earlier.status, sample.status)):
            return False  # It has restarted, and its totals with it.
        new = sample.status

        def per_second(*names: str) -> float:
            return sum(_rate(*pair, *names) for pair in pairs)

        for name in "waiting_time", "handler_time":
            recent = _growth(earlier.histograms, sample.histograms, name)
            self.times[name] = percentiles(recent, sample.histograms["bounds"])
        self.workers = {
            after["node"]: (_rate(before, after, "frames"), _rate(before, after, "cpu_seconds"))
            for before, after in pairs
            if "workers" in new
        }
        threads = sum(after["threads"] for _, after in pairs)
        values = {
            "frames": per_second("frames"),
            "errors": per_second("errors"),
            "cpu": per_second("cpu_seconds"),
            # With the running ones, or a stuck handler would count only once it returned.
            "utilisation": min(per_second("handler_seconds", "running_seconds") / threads, 1),
            "connections": new["connections"],
            "table_depth": new["table_depth"],
            "waiting_p99": self.times["waiting_time"]["p99"] or 0,
        }
        for name, value in values.items():
            self.series[name].append(value)
        return True


def _rate(before: Json, after: Json, *names: str) -> float:
    growth = sum(after[name] - before[name] for name in names)
    return float(max(growth, 0) / (after["uptime_seconds"] - before["uptime_seconds"]))


def _growth(before: Json, after: Json, name: str) -> list[int]:
    """Of each bucket, in the processes that both histograms cover."""
    earlier, later = (each.get("workers", {"": each}) for each in (before, after))
    return [
        sum(
            max(later[w][name][bucket] - earlier[w][name][bucket], 0) for w in later if w in earlier
        )
        for bucket in range(len(after["bounds"]))
    ]


def percentiles(counts: Sequence[int], bounds: Sequence[float]) -> dict[str, float | None]:
    """Each is None if nothing was counted. `bounds` are the buckets' upper ends."""
    return {name: _percentile(counts, bounds, share) for name, share in SHARES.items()}


def _percentile(counts: Sequence[int], bounds: Sequence[float], share: float) -> float | None:
    rank, lower = share * sum(counts), 0.0
    for count, upper in zip(counts, bounds, strict=True):
        if count and rank <= count:
            return lower + (upper - lower) * rank / count  # As if spread evenly in the bucket.
        rank, lower = rank - count, upper
    return None
