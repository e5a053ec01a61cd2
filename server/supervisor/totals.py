"""Several workers' figures as one server's. There is no I/O here.

Totals are of the workers that live now, so they fall when one is replaced. Each worker's own come
with them, for whoever works out rates.
"""

import heapq
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter

from bucketwheel.clients.admin import Json
from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.admin.status import MOST_STUCK, percentiles
from bucketwheel.server.cluster.admin.handlers import NodeStatistics
from bucketwheel.server.settings import CHANGEABLE

TIMES = ("waiting_time", "handler_time")
STATES = ("switching", "running", "draining", "in-doubt")  # The first that any has is the server's.
DETAILS = ("stages", "stuck")  # Shown once, for all.


def status(figures: Mapping[str, NodeStatistics]) -> Json:
    each = [worker.status for worker in figures.values()]
    newest = min(each, key=itemgetter("uptime_seconds"))
    total = newest | _sums(each) | {name: newest[name] for name in CHANGEABLE}
    limit = sum(worker["threads"] for worker in each)
    stuck = [one | {"worker": worker["node"]} for worker in each for one in worker["stuck"]]
    merged = histograms(figures)
    return total | {
        "state": min((worker["state"] for worker in each), key=STATES.index),
        "pid": os.getppid(),
        "uptime_seconds": max(worker["uptime_seconds"] for worker in each),
        "total_threads": limit,
        "utilisation": min(total["threads_busy"] / limit, 1.0),
        "closes": dict(sum((Counter(worker["closes"]) for worker in each), Counter[str]())),
        **{name: percentiles(merged[name], BUCKET_BOUNDS) for name in TIMES},
        "stages": _stages(each),
        "stuck": heapq.nlargest(MOST_STUCK, stuck, key=itemgetter("seconds")),
        "workers": [
            {name: value for name, value in worker.items() if name not in DETAILS}
            for worker in each
        ],
    }


def histograms(figures: Mapping[str, NodeStatistics]) -> Json:
    workers = {
        worker: {name: its.histograms[name][0] for name in TIMES} for worker, its in figures.items()
    }
    merged = {
        name: [sum(bucket) for bucket in zip(*(its[name] for its in workers.values()), strict=True)]
        for name in TIMES
    }
    return {"bounds": BUCKET_BOUNDS, **merged, "workers": workers}


def busiest(rows: Iterable[Json], limit: int) -> list[Json]:
    """A device that was busy on several workers is shown once, as its last holder has it."""
    found: dict[str, Json] = {}
    for row in sorted(rows, key=itemgetter("epoch")):
        if other := found.get(row["id"]):
            row = row | {name: row[name] + other[name] for name in ("rate", "waiting")}
        found[row["id"]] = row
    return heapq.nlargest(limit, found.values(), key=itemgetter("rate", "waiting"))


def _sums(each: Sequence[Json]) -> Json:
    """Of every number. During an upgrade, some workers can have one that others lack."""
    sums: Json = {}
    for figures in each:
        for name, value in figures.items():
            if isinstance(value, int | float):
                sums[name] = sums.get(name, 0) + value
    return sums


def _stages(each: Sequence[Json]) -> list[Json]:
    same: dict[tuple[int, str], list[Json]] = {}
    for worker in each:
        for position, stage in enumerate(worker["stages"]):
            same.setdefault((position, stage["name"]), []).append(stage)
    return [
        {"name": name}
        | _sums(stages)
        | {key: _mean(stages, key) for key in ("cost", "selectivity")}
        for (_, name), stages in same.items()
    ]


def _mean(stages: Sequence[Json], key: str) -> float:
    """Weighted by items, so that an idle worker does not count."""
    items = sum(stage["items"] for stage in stages)
    weighted = sum(stage[key] * stage["items"] for stage in stages)
    return float(weighted / items if items else stages[0][key])
