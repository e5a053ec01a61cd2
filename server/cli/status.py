"""bucketwheel status, cluster and set: look at a running server, and change how it schedules."""

import asyncio
import json as jsonlib
import sys
from collections.abc import Iterator
from typing import Annotated, Any

from cyclopts import Parameter

from bucketwheel.clients.admin import Json
from bucketwheel.clients.flag_types import Switch
from bucketwheel.clients.text import counted, duration, printable, size, threads
from bucketwheel.server.cli.figures import print_table, spread
from bucketwheel.server.cli.remote import NEARBY, Target, assignments, reaching
from bucketwheel.server.cli.sources import load_settings, setting_flags, short_errors
from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.settings import CHANGEABLE, DECLARATIONS, Settings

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
    for cause in status.get("not_ready", ()):
        yield "Not ready", cause
    for listener in status.get("listeners", ()):
        yield "Listener", _listener_text(listener)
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
    yield from _sink_lines(status)
    for target in status.get("forward", ()):
        behind = f"{target['backlog']:,} behind, lag {duration(target['lag'])}"
        state = (
            f"{behind if target['backlog'] else 'up to date'}, {target['set_aside']:,} set aside"
        )
        failing = f", failing: {target['error']}" if target["error"] else ""
        yield "Forward", f"{target['target']}: {state}{failing}"
    for stuck in status["stuck"]:
        who = stuck["device"] or "a login"
        yield "Stuck", f"{who}, for {duration(stuck['seconds'])}, at {stuck['where']}"
    if (more := status["stuck_handlers"] - len(status["stuck"])) > 0:
        yield "Stuck", f"and {more:,} more"


def _listener_text(listener: Json) -> str:
    where = "{app} on {address}/{transport}".format_map(listener)
    if listener["transport"] != "udp":
        return f"{where}: {listener['connections']:,} open, {listener['accepted']:,} accepted"
    dropped = "{dropped_datagrams:,} dropped here and {kernel_drops:,} by the kernel"
    senders, datagrams = listener["connections"], listener["datagrams"]
    counts = counted(senders, "sender"), counted(datagrams, "datagram")
    return f"{where}: {', '.join(counts)}, {dropped.format_map(listener)}"


def _sink_lines(status: Json) -> Iterator[tuple[str, str]]:
    if tasks := status.get("tasks"):
        yield "Tasks", f"{tasks:,} under way"
    for sink in status.get("sinks", ()):
        written = f"{counted(sink['records'], 'record')} in batches of {sink['batch']:,.0f}"
        behind = f"backlog {sink['backlog']:,}, lag {duration(sink['lag'] or None)}"
        yield "Sink", f"{sink['name']}: {written}, {behind}, {counted(sink['failures'], 'failure')}"
        if sink["error"]:
            yield "", f"failing: {sink['error']}"
        if sink["suspects"]:
            whose = ", ".join(id or "no device" for id in sink["suspects"])
            yield "", f"failing alone: {whose}"
            yield "", "Unless this is an outage, `bucketwheel failed skip` sets those aside"
    if count := status.get("failed_frames"):
        yield "Failed", f"{counted(count, 'frame')} kept. `bucketwheel failed` lists them"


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


HEADINGS = ("NODE", "STATE", "ROLE", "DEVICES", "ONLINE", "ADDRESS", "FOR NODES", "PID", "UP")
NUMBERS = {"DEVICES", "ONLINE", "PID"}


@setting_flags([name for name in DECLARATIONS if name.startswith("etcd")])
def cluster(*, json: Switch = False, target: Target = NEARBY, **flags: str) -> None:
    """List the nodes of a running server's cluster. With `--etcd`, ask etcd and no node.

    Parameters
    ----------
    json
        Print one JSON object.
    """
    if not flags:
        with reaching(target) as server:
            _show(server.cluster(), json)
        return
    with short_errors():
        settings = load_settings(flags, target.config)
        if not settings.etcd or target.admin:
            raise SettingError("To ask etcd, give --etcd URL, and no --admin.")
        _show(asyncio.run(_ask_etcd(settings)), json)


async def _ask_etcd(settings: Settings) -> Json:
    from bucketwheel.server.cluster.admin_backend import read_cluster_status
    from bucketwheel.server.cluster.store import (
        StoreError,
        etcd,  # Only now: aiohttp is slow to import.
    )

    try:
        async with etcd.connect(settings) as store:
            return await read_cluster_status(store) | {"node": None}
    except StoreError as error:
        raise StartupError(f"Cannot read the cluster: {str(error).rstrip('.')}.") from None


def _show(cluster: Json, as_json: bool) -> None:
    nodes = cluster["nodes"]
    if as_json:
        print(jsonlib.dumps(cluster, indent=2))
    elif not nodes:
        print("No node is in this cluster. Is --etcd-prefix theirs?", file=sys.stderr)
    else:
        print_table(HEADINGS, map(_row, nodes), NUMBERS)
        devices = counted(sum(node["devices"] for node in nodes), "device")
        leader = f"The leader is {cluster['leader']}." if cluster["leader"] else "None leads now."
        print(printable(f"{counted(len(nodes), 'node')}, holding {devices}. {leader}"))
        for error in filter(None, (node["error"] for node in nodes)):
            print(f"bucketwheel: {printable(error)}.", file=sys.stderr)


def _row(node: Json) -> tuple[str, ...]:
    return (
        node["name"],
        node["state"],
        "leader" if node["leader"] else "-",
        f"{node['devices']:,}",
        "-" if node["online"] is None else f"{node['online']:,}",
        node["address"],
        node["url"],
        str(node["pid"]),
        duration(node["uptime_seconds"]),
    )


FORM = f"Give NAME=VALUE, as in threads=32. The names are {', '.join(CHANGEABLE)}."


@setting_flags(CHANGEABLE)
def set(
    *changes: Annotated[str, Parameter(metavar="NAME=VALUE")], target: Target = NEARBY, **flags: str
) -> None:
    """Change a running server, without dropping a connection. The config file is left alone.

    Parameters
    ----------
    changes
        `threads=32` is the same as `--threads 32`.
        The value `default` puts one back to its default.
    """
    with reaching(target) as server:
        settings = _parse((*changes, *map("=".join, flags.items())))
        try:
            now = server.change(**settings)
        except KeyboardInterrupt:
            print("The server goes on with the change. See `bucketwheel status`.", file=sys.stderr)
            raise
        threads = counted(now["most_threads"], "thread")
        text = f"Now {now['paradigm']} with {now['strategy']}, on up to {threads}"
        if workers := now.get("workers"):
            text += f" in each of {counted(len(workers), 'worker')}"
        for name in settings:
            if name not in ("paradigm", "strategy", "threads"):
                text += f", {name}={now[name]}"
        print(f"{printable(text)}.")


def _parse(changes: tuple[str, ...]) -> dict[str, Any]:
    if not changes:
        raise SettingError(f"There is nothing to set. {FORM}")
    given = assignments(changes, FORM, str.lower)
    return {
        name: None if text.strip().lower() == "default" else text for name, text in given.items()
    }
