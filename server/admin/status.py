"""A server's figures as one JSON object. Its cost does not grow with the number of devices."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.engine import Engine
from bucketwheel.server.server import Server

HEALTHY = ("running", "switching")
STUCK_SECONDS = 1.0  # Sooner than the log speaks, since someone is looking.
MOST_STUCK = 20
STAGE_FIGURES = ("name", "calls", "items", "passed", "waiting", "seconds", "cost", "selectivity")
OF_NODES = ("claims", "handovers", "superseded_frames")  # A server alone has none to show.


def status_of(server: Server, engine: Engine) -> dict[str, Any]:
    running = engine.running_turns()
    histograms = engine.histograms()
    waits, waiting_seconds = histograms["waiting_time"]
    calls, handler_seconds = histograms["handler_time"]
    statistics = asdict(engine.statistics())
    if server.node is None:
        statistics = {name: value for name, value in statistics.items() if name not in OF_NODES}
    return {
        "state": state_of(server),
        **({"node": server.node.name} if server.node else {}),
        "address": server.address,
        "pid": os.getpid(),
        "uptime_seconds": time.monotonic() - engine.started_at,
        "cpu_seconds": time.process_time(),
        "paradigm": server.paradigm_name,
        "strategy": server.strategy_name,
        "threads": server.threads,
        "min_threads": server.settings.min_threads,
        "objects_per_thread": server.settings.objects_per_thread,
        "ageing": server.settings.ageing,
        "max_wait": server.settings.max_wait,
        **statistics,
        "threads_busy": len(running),
        "utilisation": min(len(running) / server.threads, 1.0),
        "handler_calls": sum(calls),
        "handler_seconds": handler_seconds,
        "running_seconds": sum(turn.seconds for turn in running),
        "waiting_seconds": waiting_seconds,
        "handler_time": percentiles(calls, BUCKET_BOUNDS),
        "waiting_time": percentiles(waits, BUCKET_BOUNDS),
        "stages": [{name: getattr(step, name) for name in STAGE_FIGURES} for step in engine.steps],
        "stuck_handlers": sum(turn.seconds > STUCK_SECONDS for turn in running),
        "stuck": [asdict(each) for each in engine.slow_handlers.oldest(MOST_STUCK, STUCK_SECONDS)],
    }


def state_of(server: Server) -> str:
    if server.node is not None and not server.node.lease.is_sure:
        return "in-doubt"
    if server.is_stopping:
        return "draining"
    return "switching" if server.is_changing else "running"


SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999}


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
