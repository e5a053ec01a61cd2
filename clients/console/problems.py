"""What is wrong with a server, the gravest first. No I/O."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bucketwheel.clients.admin import Json
from bucketwheel.clients.console.monitor import Point
from bucketwheel.clients.console.widgets import device_address
from bucketwheel.clients.text import counted, duration, rate

LAGGING_SECONDS = 10
MOST_STUCK = 3


class Problem(NamedTuple):
    text: str
    address: str | None = None  # Of the screen that says more.
    is_grave: bool = True


def problems(status: Json, latest: Point, nodes: Sequence[Json]) -> Iterator[Problem]:
    for cause in status["not_ready"]:
        yield Problem(f"Not ready: {cause}")
    for each in status.get("missing", ()):
        yield Problem(f"These figures are partial: {each['error']}")
    for node in nodes:
        if node["state"] in ("unreachable", "in-doubt"):
            yield Problem(f"Node {node['name']} is {node['state']}. {node['error'] or ''}")
    outputs = [(f"The sink {each['name']}", each) for each in status["sinks"]]
    outputs += [(f"Forwarding to {each['target']}", each) for each in status["forward"]]
    for name, output in outputs:
        if output["error"]:
            yield Problem(f"{name} is failing: {output['error']}")
    for stuck in status["stuck"][:MOST_STUCK]:
        whose, seconds = stuck["device"] or "a login", duration(stuck["seconds"])
        yield Problem(
            f"The handler of {whose} has been running for {seconds}, at {stuck['where']}",
            stuck["device"] and device_address(stuck["device"]),
        )
    if (more := status["stuck_handlers"] - MOST_STUCK) > 0:
        yield Problem(f"And {counted(more, 'more stuck handler')}", "/scheduler")
    for name, output in outputs:
        if not output["error"] and (output["lag"] or 0) >= LAGGING_SECONDS:
            yield Problem(f"{name} is {duration(output['lag'])} behind", is_grave=False)
    if errors := latest.get("errors"):
        yield Problem(f"Errors are being raised, {rate(errors)} a second", is_grave=False)
    if count := status["failed_frames"]:
        yield Problem(f"{counted(count, 'failed frame')} to retry or drop", "/failed", False)
    if count := status["paused_connections"]:
        yield Problem(f"Reading is paused on {counted(count, 'connection')}", is_grave=False)
    if count := status["silent_devices"]:
        yield Problem(counted(count, "silent device"), "/devices?show=silent", False)
