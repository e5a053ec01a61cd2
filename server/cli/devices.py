"""bucketwheel devices and disconnect: list a running server's devices, or drop one."""

import json as jsonlib
import sys
from operator import itemgetter

from bucketwheel.clients.admin import Json, Partial
from bucketwheel.server.cli.figures import counted, duration, print_table
from bucketwheel.server.cli.remote import NEARBY, Switch, Target, reaching
from bucketwheel.server.logs import printable

HEADINGS = ("DEVICE", "STATE", "PEER", "FRAMES", "WAITING", "GROUP")
IN_A_CLUSTER = ("NODE", "EPOCH")
NUMBERS = {"FRAMES", "WAITING", "EPOCH"}


def devices(id: str | None = None, /, *, json: Switch = False, target: Target = NEARBY) -> None:
    """List the devices that a running server or its cluster knows, online or not.

    Parameters
    ----------
    id
        Show only this device, in full.
    json
        Print a JSON array, or one object for an ID.
    """
    with reaching(target) as server:
        try:
            _show(server.devices() if id is None else server.device(id), json)
        except Partial as partial:
            if partial.found:
                _show(partial.found, json)
            sys.stdout.flush()
            raise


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


def _show(found: Json | list[Json], as_json: bool) -> None:
    if isinstance(found, list):
        found.sort(key=itemgetter("id"))
    if as_json:
        print(jsonlib.dumps(found))
    elif isinstance(found, dict):
        _print_one(found)
    elif found:
        headings = HEADINGS + (IN_A_CLUSTER if "node" in found[0] else ())
        print_table(headings, map(_row, found), NUMBERS)
    else:
        print("The server knows no devices.", file=sys.stderr)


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
    if "node" in device:
        lines |= {"Node": device["node"], "Epoch": str(device["epoch"])}
    for label, text in lines.items():
        print(f"{label:<13}{printable(text)}")


def _row(device: Json) -> tuple[str, ...]:
    return (
        device["id"],
        _state(device),
        device["peer"],
        f"{device['frames']:,}",
        f"{device['waiting']:,}",
        device["group"] or "-",
        *((device["node"], str(device["epoch"])) if "node" in device else ()),
    )
