"""A server's figures as one JSON object."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from bucketwheel.clients.trends import percentiles
from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.executor import describe
from bucketwheel.server.runtime import Runtime

HEALTHY = ("running", "switching")


STUCK_SECONDS = 1.0  # Sooner than the log speaks, since someone is looking.


MOST_STUCK = 20


STAGE_FIGURES = ("name", "calls", "items", "passed", "waiting", "seconds", "cost", "selectivity")


OF_NODES = ("claims", "handovers", "superseded_frames")  # A server alone has none to show.


class NodeInfo(Protocol):
    """What a status shows of a server's place in a cluster."""

    name: str

    @property
    def has_valid_lease(self) -> bool: ...


def status_of(runtime: Runtime, node: NodeInfo | None) -> dict[str, Any]:
    engine, settings = runtime.running_engine, runtime.settings
    threads = engine.thread_limit
    running = engine.running_turns()
    stuck = engine.slow_handlers.longer_than(STUCK_SECONDS)
    histograms = engine.histograms()
    waits, waiting_seconds = histograms["waiting_time"]
    calls, handler_seconds = histograms["handler_time"]
    statistics = asdict(engine.statistics())
    if node is None:
        statistics = {name: value for name, value in statistics.items() if name not in OF_NODES}
    return {
        "state": state_of(runtime, node),
        "not_ready": why_not_ready(runtime, node),
        **({"node": node.name} if node else {}),
        "address": runtime.address,
        "listeners": [each.figures() for each in engine.listeners],
        "pid": os.getpid(),
        "uptime_seconds": time.monotonic() - engine.started_at,
        "cpu_seconds": time.process_time(),
        "paradigm": runtime.paradigm_name,
        "strategy": runtime.strategy_name,
        "threads": threads,
        "most_threads": runtime.executor_config.most_threads,
        "min_threads": settings.min_threads,
        "objects_per_thread": settings.objects_per_thread,
        "ageing": settings.ageing,
        "max_wait": settings.max_wait,
        **statistics,
        "buckets": settings.buckets,
        "fetch_index": engine.table.fetch_index,  # Read first, so it is never ahead of the other.
        "insertion_index": engine.table.insertion_index,
        **runtime.known.counts,
        "threads_busy": len(running),
        "utilisation": min(len(running) / threads, 1.0),
        "handler_calls": sum(calls),
        "handler_seconds": handler_seconds,
        "running_seconds": sum(turn.seconds for turn in running),
        "waiting_seconds": waiting_seconds,
        "handler_time": percentiles(calls, BUCKET_BOUNDS),
        "waiting_time": percentiles(waits, BUCKET_BOUNDS),
        "stages": [{name: getattr(step, name) for name in STAGE_FIGURES} for step in engine.steps],
        "sinks": engine.sinks.figures(),
        "store": _store_figures(runtime.health.data_dir),
        "failed_frames": engine.failed.count if engine.failed else 0,
        "forward": runtime.forwarding.figures() if runtime.forwarding else [],
        "stuck_handlers": len(stuck),
        "stuck": [asdict(describe(turn)) for turn in stuck[:MOST_STUCK]],
    }


def state_of(runtime: Runtime, node: NodeInfo | None) -> str:
    return "in-doubt" if node is not None and not node.has_valid_lease else runtime.state


def why_not_ready(runtime: Runtime, node: NodeInfo | None) -> list[str]:
    """Each starts with a Cause. Empty if the server is ready."""
    state = state_of(runtime, node)
    return runtime.health.faults() if state in HEALTHY else [state]


def _store_figures(folder: Path | None) -> dict[str, Any] | None:
    """The data folder's disk, and the bytes that each database takes with its log."""
    if folder is None:
        return None
    try:
        disk = shutil.disk_usage(folder)
    except OSError:  # The folder has gone.
        return None
    sizes: dict[str, int] = {}
    for path in sorted([*folder.glob("*.db"), *folder.glob("*.db-wal")]):
        with suppress(OSError):  # A log goes when its database is closed.
            name = path.name.removesuffix("-wal")
            sizes[name] = sizes.get(name, 0) + path.stat().st_size
    return {"disk_bytes": disk.total, "free_bytes": disk.free, "files": sizes}
