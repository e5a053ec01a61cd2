"""bucketwheel devices, disconnect and send: look at a running server's devices, and act on one."""

import json as jsonlib
import sys
from operator import itemgetter

from bucketwheel.clients.admin import LONGEST_WAIT_SECONDS, Json, Partial
from bucketwheel.clients.flag_types import Switch, Time
from bucketwheel.server.cli.figures import counted, duration, print_table
from bucketwheel.server.cli.remote import NEARBY, Target, reaching
from bucketwheel.server.logs import printable

WAIT_SECONDS = 10.0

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


def send(
    id: str,
    text: str,
    /,
    *,
    hex: Switch = False,
    wait: Switch = False,
    match: str | None = None,
    timeout: Time | None = None,
    target: Target = NEARBY,
) -> None:
    """Send a device one frame now. An offline device is an error: nothing is queued.

    Parameters
    ----------
    id
        The device, as `bucketwheel devices` lists it.
    text
        The frame, to which the app's framing adds its markers, such as a line ending.
    hex
        TEXT, `--match` and the answer are in hex.
    wait
        Print the device's next frame. It may be telemetry, so the app's handler gets it too.
    match
        Wait for the first frame that starts with this. It skips the handler, and gets no reply.
    timeout
        How long to wait for the answer; by default 10s.
    """
    if timeout is None and (wait or match is not None):
        timeout = WAIT_SECONDS
    if timeout is not None and not 0 < timeout <= LONGEST_WAIT_SECONDS:
        sys.exit(f"bucketwheel: --timeout must be above 0 and at most {LONGEST_WAIT_SECONDS} s.")
    with reaching(target) as server:
        try:
            data = _as_bytes(text, hex)
            prefix = None if match is None else _as_bytes(match, hex)
        except ValueError as error:
            sys.exit(f"bucketwheel: {error}")
        answer = server.send(id, data, wait=timeout, match=prefix)
        if answer is None:
            print(f"Sent to {printable(id)}.")
        else:
            print(answer.hex() if hex else printable(answer.decode(errors="backslashreplace")))


def _as_bytes(text: str, hex: bool) -> bytes | str:
    try:
        return bytes.fromhex(text) if hex else text.encode().decode()
    except ValueError:
        rule = "pairs of hex digits, such as 01ff" if hex else "UTF-8: use --hex"
        raise ValueError(f"{text!r:.80} is not {rule}.") from None
