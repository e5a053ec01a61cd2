"""Rates and recent percentiles, from a server's running totals. No I/O."""

from collections import defaultdict, deque
from dataclasses import dataclass

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin.percentiles import percentiles

HISTORY = 400  # Samples, which is more than a terminal has columns.


@dataclass(frozen=True)
class Sample:
    status: Json
    histograms: Json
    busiest: list[Json]


class Trends:
    def __init__(self, first: Sample) -> None:
        self.latest = first
        self.series: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=HISTORY))
        self.times: dict[str, dict[str, float | None]] = {}  # Over the last interval.

    def add(self, sample: Sample) -> None:
        earlier, self.latest = self.latest, sample
        old, new = earlier.status, sample.status
        if new["pid"] != old["pid"] or new["uptime_seconds"] <= old["uptime_seconds"]:
            return  # It has restarted, and its totals with it.

        def per_second(*names: str) -> float:
            growth = sum(new[name] - old[name] for name in names)
            return float(max(growth, 0) / (new["uptime_seconds"] - old["uptime_seconds"]))

        for name in "waiting_time", "handler_time":
            pairs = zip(sample.histograms[name], earlier.histograms[name], strict=True)
            recent = [now - before for now, before in pairs]
            self.times[name] = percentiles(recent, sample.histograms["bounds"])
        values = {
            "frames": per_second("frames"),
            "errors": per_second("errors"),
            "cpu": per_second("cpu_seconds"),
            # With the running ones, or a stuck handler would count only once it returned.
            "utilisation": min(
                per_second("handler_seconds", "running_seconds") / new["threads"], 1
            ),
            "connections": new["connections"],
            "table_depth": new["table_depth"],
            "waiting_p99": self.times["waiting_time"]["p99"] or 0,
        }
        for name, value in values.items():
            self.series[name].append(value)
