"""bucketwheel status: a running server's figures, once."""

import json as jsonlib
from collections.abc import Iterator

from bucketwheel.clients.admin import Json
from bucketwheel.clients.flag_types import Switch
from bucketwheel.server.cli.figures import counted, duration, print_table, size, spread, threads
from bucketwheel.server.cli.remote import NEARBY, Target, reaching
from bucketwheel.server.logs import printable

WORKER_COUNTS = {
    "BUSY": "threads_busy",
    "LIMIT": "threads",
    "CONNECTIONS": "connections",
    "DEVICES": "devices",
    "FRAMES": "frames",
    "ERRORS": "errors",
}
WORKER_HEADINGS = ("WORKER", "STATE", "PID", "UP", *WORKER_COUNTS, "SCHEDULING")


def status(*, json: Switch = False, target: Target = NEARBY) -> None:
    """Show how a running server is doing. Counts and times run from its start.

    Parameters
    ----------
    json
        Print every figure, as one JSON object.
    """
    with reaching(target) as server:
        figures = server.status()
        if json:
            print(jsonlib.dumps(figures, indent=2))
            return
        for label, text in _lines(figures):
            print(f"{label:<14}{printable(text)}")
        if workers := figures.get("workers"):
            print()
            print_table(WORKER_HEADINGS, map(_worker_row, workers), {"PID", *WORKER_COUNTS})


def _worker_row(worker: Json) -> tuple[str, ...]:
    return (
        worker["node"],
        worker["state"],
        str(worker["pid"]),
        duration(worker["uptime_seconds"]),
        *(f"{worker[name]:,}" for name in WORKER_COUNTS.values()),
        f"{worker['paradigm']}, {worker['strategy']}",
    )


def _lines(status: Json) -> Iterator[tuple[str, str]]:
    fill = status.copy() | {
        "uptime": duration(status["uptime_seconds"]),
        "buffered": size(status["buffered_bytes"]),
        "discarded": size(status["discarded_bytes"]),
    }
    for label, template in [
        ("Server", "{state} on {address}, up {uptime}, process {pid}"),
        ("Paradigm", "{paradigm}"),
        ("Strategy", "{strategy}"),
        ("Threads", threads(status)),
        ("Connections", "{connections:,} open, {paused_connections:,} paused, {buffered} buffered"),
        ("Devices", "{devices:,} known, {offline_devices:,} offline, {table_depth:,} waiting"),
        ("Frames", "{frames:,} handled, {deadline_misses:,} past their deadline"),
        ("Errors", "{errors:,}"),
        ("Id conflicts", "{id_conflicts:,}"),
        ("Discarded", "{discarded}; frames {discarded_frames:,}, replies {dropped_replies:,}"),
    ]:
        yield label, template.format_map(fill)
    if dropped := status.get("dropped_log_messages"):
        yield "Log", f"{counted(dropped, 'message')} dropped"
    yield from _cluster_lines(status)
    closes = sorted(status["closes"].items(), key=lambda each: -each[1])
    yield "Closes", ", ".join(f"{count:,} {reason}" for reason, count in closes) or "none"
    yield "Waiting time", spread(status["waiting_time"])
    yield "Handler time", spread(status["handler_time"])
    for stage in status["stages"]:
        work = f"{counted(stage['items'], 'item')} in {counted(stage['calls'], 'call')}"
        lately = f"{duration(stage['cost'])} each, {stage['selectivity']:.0%} passed on"
        yield "Stage", f"{stage['name']}: {work}, {lately}, {stage['waiting']:,} waiting"
    for stuck in status["stuck"]:
        who = stuck["device"] or "a login"
        yield "Stuck", f"{who}, for {duration(stuck['seconds'])}, at {stuck['where']}"
    if (more := status["stuck_handlers"] - len(status["stuck"])) > 0:
        yield "Stuck", f"and {more:,} more"


def _cluster_lines(status: Json) -> Iterator[tuple[str, str]]:
    if "node" not in status:
        return
    doubt = ", in doubt of its lease: it reads and handles nothing"
    yield "Node", status["node"] + (doubt if status["state"] == "in-doubt" else "")
    claims = f"{counted(status['claims'], 'claim')}, {counted(status['handovers'], 'handover')}"
    yield "Ownership", f"{claims}, {counted(status['superseded_frames'], 'superseded frame')}"
    if "workers" in status:
        yield "Workers", f"{len(status['workers']):,} counted here, of {status['processes']}"
    for each in status.get("missing", ()):
        yield "Missing", f"these figures are partial: {each['error']}"
