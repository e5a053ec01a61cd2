"""bucketwheel devices and disconnect: list a running server's devices, or drop one."""

import json as jsonlib
import sys
from operator import itemgetter

from rich.cells import cell_len

from bucketwheel.clients.admin import Json
from bucketwheel.server.cli.figures import counted, duration
from bucketwheel.server.cli.remote import NEARBY, Switch, Target, reaching
from bucketwheel.server.logs import printable

HEADINGS = ("DEVICE", "STATE", "PEER", "FRAMES", "WAITING", "GROUP")
NUMBERS = {"FRAMES", "WAITING"}
WIDEST_COLUMN = 48  # A longer id is shown whole, and shifts only its own row.


def devices(id: str | None = None, /, *, json: Switch = False, target: Target = NEARBY) -> None:
    """List the devices that a running server knows, online or not.

    Parameters
    ----------
    id
        Show only this device, in full.
    json
        Print a JSON array, or one object for an ID.
    """
    with reaching(target) as server:
        found = sorted(server.devices(), key=itemgetter("id")) if id is None else server.device(id)
        if json:
            print(jsonlib.dumps(found))
        elif isinstance(found, dict):
            _print_one(found)
        elif found:
            _print_table(found)
        else:
            print("The server knows no devices.", file=sys.stderr)


def disconnect(id: str, /, *, target: Target = NEARBY) -> None:
    """Close a device's connections, once what has arrived is handled. It may connect again.

    Parameters
    ----------
    id
        The device, as `bucketwheel devices` lists it.
    """
    with reaching(target) as server:
        answer = server.disconnect(id)
        closing = counted(answer["connections"], "connection")
        if others := answer["other_devices"]:
            closing += f", shared with {counted(others, 'other device')}"
        print(f"Disconnecting {printable(id)}: {closing}.")


def _state(device: Json) -> str:
    if device["online"]:
        return "online"
    seconds = device["offline_seconds"]
    return "offline" if seconds is None else f"offline {duration(seconds)}"


def _print_one(device: Json) -> None:
    lines = {
        "Device": device["id"],
        "State": _state(device),
        "Peer": device["peer"],
        "Connections": f"{device['connections']:,}",
        "Frames": f"{device['frames']:,} handled, {device['waiting']:,} waiting",
        "Group": device["group"] or "-",
        "Priority": f"{device['priority']:g}",
        "Deadline": duration(device["deadline"]),
    }
    for label, text in lines.items():
        print(f"{label:<13}{printable(text)}")


def _print_table(devices: list[Json]) -> None:
    """Laid out here, since a rich table would take minutes over 100,000 rows."""
    rows = [HEADINGS, *map(_row, devices)]
    widths = [min(max(map(cell_len, each)), WIDEST_COLUMN) for each in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for heading, width, text in zip(HEADINGS, widths, row, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if heading in NUMBERS else text + padding)
        print("  ".join(cells).rstrip())


def _row(device: Json) -> tuple[str, ...]:
    return (
        printable(device["id"]),
        _state(device),
        printable(device["peer"]),
        f"{device['frames']:,}",
        f"{device['waiting']:,}",
        printable(device["group"] or "-"),
    )
