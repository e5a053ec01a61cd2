"""A status in Prometheus's text format. No label names a device, so the series are few.

Each worker of a supervisor has series of its own. A sum made here would fall when one is replaced,
which Prometheus would take for a restart of them all.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from bucketwheel.fastcore.hub import BUCKET_BOUNDS
from bucketwheel.server.devices.connection import CloseReason
from bucketwheel.server.health import Cause
from bucketwheel.server.statistics import Statistics

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PREFIX = "bucketwheel_"
SHOWN_BUCKETS = range(15, 108, 4)  # One for each doubling, from 8 microseconds to 69 seconds.

GAUGES = {
    "connections": "Open connections.",
    "paused_connections": "Connections that are not being read, for backpressure.",
    "devices": "Devices in memory, online or not.",
    "offline_devices": "Devices in memory that a command cannot reach.",
    "known_devices": "Devices in devices.db.",
    "silent_devices": "Known devices that have sent nothing for --silent-after.",
    "threads": "The limit on threads that run handlers.",
    "threads_alive": "Threads that can run handlers.",
    "threads_busy": "Threads that are running a turn.",
    "utilisation": "Busy threads as a share of the limit.",
    "stuck_handlers": "Handlers that have been running for over a second.",
    "tasks": "Calls of async hooks that are under way.",
    "failed_frames": "Frames kept in failed.db.",
    "table_depth": "Devices that wait for a turn.",
    "buffered_bytes": "Bytes held in the server's buffers.",
    "uptime_seconds": "Time since the server started.",
}
# Every other number in Statistics counts events. One that is not described here is still shown.
COUNTERS = {
    each.name: each.name.replace("_", " ").capitalize() + "."
    for each in fields(Statistics)
    if each.type is int and each.name not in GAUGES
} | {
    "frames": "Frames given to the handler.",
    "errors": "Errors in hooks and framing.",
    "discarded_bytes": "Bytes received that made no handled frame.",
    "discarded_frames": "Frames thrown away by the app, or by an abandoned drain.",
    "dropped_replies": "Replies finished after their connection could take no more.",
    "dropped_log_messages": "Log messages that their destination did not take.",
    "accept_pauses": "Times that accepting paused.",
    "id_conflicts": "Takeovers between devices that seem to share an id.",
    "deadline_misses": "Frames finished after their device's deadline.",
    "claims": "Devices claimed by this node.",
    "handovers": "Devices handed over to another node.",
    "superseded_frames": "Frames not handled, since another node had taken their device.",
}
HISTOGRAMS = {
    "waiting_time": "From a frame's arrival to the start of its handler.",
    "handler_time": "The length of a handler call.",
}
STAGE_FAMILIES = [
    (CounterMetricFamily, "calls", "calls", "Calls of the stage."),
    (CounterMetricFamily, "items", "items", "Items that the stage has taken."),
    (CounterMetricFamily, "passed", "passed", "Items that the stage has passed on."),
    (CounterMetricFamily, "seconds", "seconds", "Time spent in the stage."),
    (GaugeMetricFamily, "waiting", "waiting", "Items that wait before the stage."),
    (GaugeMetricFamily, "cost", "cost_seconds", "Time for each item, lately."),
    (GaugeMetricFamily, "selectivity", "selectivity", "The share of items passed on, lately."),
]
FORWARD_PREFIX = f"{PREFIX}forward_"
OF_THE_FOLDER = (FORWARD_PREFIX, f"{PREFIX}known_devices", f"{PREFIX}silent_devices")
FORWARD_GAUGES = [
    ("position", "position", "The id up to which every reading is delivered or set aside."),
    ("backlog", "backlog", "Stored readings that the target has yet to get."),
    ("lag", "lag_seconds", "The age of the first of them."),
    ("set_aside", "set_aside", "Readings that were set aside for the target."),
    ("error", "failing", "Whether the last call to the target failed."),
]

LISTENER_FAMILIES = [
    (GaugeMetricFamily, "connections", "Open connections, or senders under UDP."),
    (CounterMetricFamily, "accepted", "Connections, or senders under UDP, that were opened."),
    (CounterMetricFamily, "datagrams", "Datagrams that were read."),
    (CounterMetricFamily, "dropped_datagrams", "Of those, the ones that reached no app."),
    (CounterMetricFamily, "kernel_drops", "Datagrams that found the kernel's queue full."),
]
LISTENER_LABELS = ["app", "address", "transport"]

SINK_FAMILIES = [
    (CounterMetricFamily, "calls", "calls", "Calls of the sink that returned."),
    (CounterMetricFamily, "records", "records", "Records that the sink has written."),
    (CounterMetricFamily, "failures", "failures", "Calls of the sink that raised."),
    (CounterMetricFamily, "set_aside", "set_aside", "Calls of a hook whose records were bad."),
    (CounterMetricFamily, "timed_out", "timed_out", "Calls of a hook whose records were late."),
    (GaugeMetricFamily, "batch", "batch_size", "Records in a call, lately."),
    (GaugeMetricFamily, "backlog", "backlog", "Records that are not written yet."),
    (GaugeMetricFamily, "lag", "lag_seconds", "How long the oldest of those has waited."),
]

STORE_GAUGES = {
    "disk_bytes": "The size of the data folder's disk.",
    "free_bytes": "What is free on that disk.",
}

Histograms = Mapping[str, tuple[Sequence[int], float]]
Family = tuple[str, str, str, list[tuple[str, dict[str, str], float]]]  # Name, help, type, samples.


def render(status: Mapping[str, Any], histograms: Histograms) -> bytes:
    return generate_latest(_Snapshot(status, histograms))


def families(status: Mapping[str, Any], histograms: Histograms) -> list[Family]:
    """The same, in a form that can travel."""
    return [
        (each.name, each.documentation, each.type, [sample[:3] for sample in each.samples])
        for each in _Snapshot(status, histograms).collect()
    ]


def render_workers(workers: Mapping[str, Sequence[Family]], silent: Iterable[str]) -> bytes:
    up = GaugeMetricFamily(f"{PREFIX}worker_up", "Whether the worker answered.", labels=["worker"])
    for worker, answered in (dict.fromkeys(workers, 1) | dict.fromkeys(silent, 0)).items():
        up.add_metric([worker], answered)
    merged: dict[str, Metric] = {up.name: up}
    for worker, its_families in workers.items():
        for name, help, kind, samples in its_families:
            family = merged.setdefault(name, Metric(name, help, kind))
            for series, labels, value in samples:
                if not name.startswith(OF_THE_FOLDER):
                    family.add_sample(series, labels | {"worker": worker}, value)
                elif all(each.labels != labels for each in family.samples):  # All have the same.
                    family.add_sample(series, labels, value)
    return generate_latest(_Collected(merged.values()))


@dataclass(frozen=True)
class _Collected(Collector):
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


@dataclass(frozen=True)
class _Snapshot(Collector):
    status: Mapping[str, Any]
    histograms: Histograms

    def collect(self) -> Iterator[Metric]:
        scheduling = {name: self.status[name] for name in ("paradigm", "strategy")}
        yield InfoMetricFamily(f"{PREFIX}scheduling", "The choice in force.", scheduling)
        for name, help in GAUGES.items():
            yield GaugeMetricFamily(PREFIX + name, help, self.status[name])
        for name, help in COUNTERS.items():
            if name in self.status:
                yield CounterMetricFamily(PREFIX + name, help, self.status[name])
        if "node" in self.status:
            help = "Whether the node is in doubt of its lease, and so handles nothing."
            is_in_doubt = self.status["state"] == "in-doubt"
            yield GaugeMetricFamily(f"{PREFIX}in_doubt", help, int(is_in_doubt))
        yield from _readiness(self.status["not_ready"])
        if self.status["store"]:
            yield from _store(self.status["store"])
        yield from _listeners(self.status["listeners"])
        yield _closes(self.status["closes"])
        for name, help in HISTOGRAMS.items():
            yield _histogram(f"{PREFIX}{name}_seconds", help, *self.histograms[name])
        if self.status["stages"]:
            yield from _stages(self.status["stages"])
        if self.status["sinks"]:
            yield from _sinks(self.status["sinks"])
        if self.status["forward"]:
            yield from _forward(self.status["forward"])
        yield from PROCESS_COLLECTOR.collect()


def _readiness(lines: Sequence[str]) -> Iterator[Metric]:
    causes = {line.partition(" ")[0] for line in lines}
    yield GaugeMetricFamily(f"{PREFIX}ready", "Whether it is ready for devices.", int(not causes))
    family = GaugeMetricFamily(f"{PREFIX}not_ready", "Whether this cause holds.", labels=["cause"])
    for cause in Cause:
        family.add_metric([cause.value], int(cause in causes))
    yield family
    help = "Whether readings or failed frames cannot be written."
    yield GaugeMetricFamily(f"{PREFIX}store_failing", help, int(Cause.STORE_FAILING in causes))


def _store(store: Mapping[str, Any]) -> Iterator[Metric]:
    for figure, help in STORE_GAUGES.items():
        yield GaugeMetricFamily(f"{PREFIX}store_{figure}", help, store[figure])
    help = "The size of a database, with its log."
    family = GaugeMetricFamily(f"{PREFIX}store_file_bytes", help, labels=["file"])
    for name, size in store["files"].items():
        family.add_metric([name], size)
    yield family


def _listeners(listeners: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    for kind, figure, help in LISTENER_FAMILIES:
        family = kind(f"{PREFIX}listener_{figure}", help, labels=LISTENER_LABELS)
        for each in listeners:
            if figure in each:
                family.add_metric([each[label] for label in LISTENER_LABELS], each[figure])
        if family.samples:
            yield family


def _closes(closes: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"{PREFIX}closes", "Closed connections.", labels=["reason"])
    for reason in CloseReason:  # Zeros too, or rate() would miss the first of each.
        family.add_metric([reason.value], closes.get(reason, 0))
    return family


def _histogram(name: str, help: str, counts: Sequence[int], seconds: float) -> Metric:
    up_to = list(accumulate(counts))
    buckets = [(str(BUCKET_BOUNDS[index]), up_to[index]) for index in SHOWN_BUCKETS]
    return HistogramMetricFamily(name, help, [*buckets, ("+Inf", up_to[-1])], seconds)


def _forward(targets: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    for figure, name, help in FORWARD_GAUGES:
        family = GaugeMetricFamily(FORWARD_PREFIX + name, help, labels=["target"])
        for target in targets:
            value = int(target["error"] is not None) if figure == "error" else target[figure]
            family.add_metric([target["target"]], value)
        yield family


def _stages(stages: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    for kind, figure, name, help in STAGE_FAMILIES:
        # Two stages can have the same name, so the position is a label too.
        family = kind(f"{PREFIX}stage_{name}", help, labels=["position", "stage"])
        for position, stage in enumerate(stages):
            family.add_metric([str(position), stage["name"]], stage[figure])
        yield family


def _sinks(sinks: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    for kind, figure, name, help in SINK_FAMILIES:
        family = kind(f"{PREFIX}sink_{name}", help, labels=["sink"])
        for sink in sinks:
            family.add_metric([sink["name"]], sink[figure])
        yield family
