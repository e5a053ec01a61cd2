"""bucketwheel devices, forget, disconnect and send: look at a server's devices, and act on one."""

import csv as csvlib
import json as jsonlib
import sys
import time
from typing import Any, Literal

from bucketwheel.clients.admin import LONGEST_WAIT_SECONDS, AdminClient, Json, Partial, Refused
from bucketwheel.clients.flag_types import Switch, Time
from bucketwheel.clients.text import counted, duration, local_time, printable
from bucketwheel.server.cli.figures import print_table
from bucketwheel.server.cli.remote import NEARBY, Target, reaching
from bucketwheel.server.known.records import DeviceQuery, sorted_devices
from bucketwheel.server.readings.formats import csv_cell, iso_time

WAIT_SECONDS = 10.0

HEADINGS = ("DEVICE", "STATE", "SILENT", "LAST CLOSE", "PEER", "FRAMES", "WAITING", "GROUP")
IN_A_CLUSTER = ("NODE", "EPOCH")
REFUSAL_HEADINGS = ("LATEST", "TIMES", "PEER", "APP", "DEVICE", "REASON")
NUMBERS = {"FRAMES", "WAITING", "EPOCH", "TIMES"}
CSV_COLUMNS = (
    "id,app,group,online,peer,first_seen,last_seen,last_close,last_close_at,last_error,"
    "last_error_at"
)
REFUSAL_CSV_COLUMNS = "at,count,peer,app,id,reason"
TIMES = {"first_seen", "last_seen", "last_close_at", "last_error_at", "at"}

SortKey = Literal["id", "last-seen", "first-seen", "app", "group", "frames"]


def devices(
    glob: str | None = None,
    /,
    *,
    silent_for: Time | None = None,
    online: Switch = False,
    offline: Switch = False,
    sort: SortKey | None = None,
    refused: Switch = False,
    json: Switch = False,
    csv: Switch = False,
    target: Target = NEARBY,
) -> None:
    """List the devices that a running server or its cluster knows, online or not.

    Parameters
    ----------
    glob
        Only the devices that match, as in `'meter-*'`. An exact id shows that device in full.
    silent_for
        Only those that have sent nothing for this long, connected or not.
    online
        Only those that a command can reach.
    offline
        Only the others.
    sort
        The order, lowest or earliest first; by default by id.
    refused
        List the logins that were turned away lately, and why.
    json
        Print a JSON array, or one object for an exact id.
    csv
        Print CSV, with a header.
    """
    is_filtered = online or offline or silent_for is not None
    for is_wrong, problem in (
        (online and offline, "Give --online or --offline, not both."),
        (json and csv, "Give --json or --csv, not both."),
        (refused and (is_filtered or sort), "--refused takes only a GLOB, and --json or --csv."),
        ((silent_for or 0) < 0, "--silent-for cannot be negative."),
    ):
        if is_wrong:
            sys.exit(f"bucketwheel: {problem}")

    def fetch(server: AdminClient) -> Json | list[Json]:
        if refused:
            return server.refused()
        if glob is not None and not is_filtered:
            try:
                return server.device(glob)
            except Refused as error:
                if isinstance(error, Partial) or DeviceQuery(match=glob).is_one_id:
                    raise
        state: Literal["online", "offline"] = "online" if online else "offline"
        return server.devices(
            glob, state=state if online or offline else None, silent_for=silent_for
        )

    def show(found: Json | list[Json]) -> None:
        if isinstance(found, dict):
            found = [found] if csv else found
        elif refused:
            wanted = DeviceQuery(glob).matches_id
            found = [each for each in found if wanted(each["id"] or "")]
        else:
            found = sorted_devices(found, (sort or "id").replace("-", "_"))
        if json:
            print(jsonlib.dumps(found))
        elif isinstance(found, dict):
            _print_one(found)
        elif csv:
            _print_csv(REFUSAL_CSV_COLUMNS if refused else CSV_COLUMNS, found)
        elif refused:
            _print_refusals(found)
        else:
            _print_devices(found, is_filtered or glob is not None)

    with reaching(target) as server:
        try:
            show(fetch(server))
        except Partial as partial:
            if partial.found:
                show(partial.found)
            sys.stdout.flush()
            raise


def forget(id: str, /, *, node: Switch = False, target: Target = NEARBY) -> None:
    """Remove an offline device from the known devices. Its readings stay, and it may return.

    Parameters
    ----------
    id
        The device, as `bucketwheel devices` lists it.
    node
        ID is a node that has left the cluster for good. Give up the devices that only it knows.
    """
    with reaching(target) as server:
        if node:
            server.forget_node(id)
        else:
            server.forget(id)
        print(f"Forgot {printable(id)}.")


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


def _print_devices(found: list[Json], is_filtered: bool) -> None:
    if found:
        headings = HEADINGS + (IN_A_CLUSTER if "node" in found[0] else ())
        print_table(headings, map(_row, found), NUMBERS)
    else:
        nothing = "No known device matches." if is_filtered else "The server knows no devices."
        print(nothing, file=sys.stderr)


def _print_refusals(found: list[Json]) -> None:
    if not found:
        print("No refused login is on record.", file=sys.stderr)
        return
    rows = (
        (local_time(x["at"]), f"{x['count']:,}", x["peer"], x["app"], x["id"] or "-", x["reason"])
        for x in found
    )
    print_table(REFUSAL_HEADINGS, rows, NUMBERS)


def _print_csv(header: str, found: list[Json]) -> None:
    def cell(name: str, value: Any) -> object:
        if isinstance(value, bool):
            return "true" if value else "false"
        if name in TIMES and value is not None:
            return iso_time(value)
        return csv_cell(value) if isinstance(value, str) else value

    columns = header.split(",") + (["node"] if found and "node" in found[0] else [])
    print("\ufeff" + ",".join(columns))  # Without the mark, Excel does not read it as UTF-8.
    writer = csvlib.writer(sys.stdout, quoting=csvlib.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([cell(name, each.get(name)) for name in columns] for each in found)


def _silence(device: Json) -> str:
    seen = device.get("last_seen")
    return "-" if seen is None else duration(max(time.time() - seen, 0))


def _event(device: Json, name: str) -> str:
    what = device.get(name)
    return "-" if what is None else f"{what}, at {local_time(device[f'{name}_at'])}"


def _state(device: Json) -> str:
    if device["online"]:
        return "online"
    seconds = device["offline_seconds"]
    return "offline" if seconds is None else f"offline {duration(seconds)}"


def _print_one(device: Json) -> None:
    first, last = device.get("first_seen"), device.get("last_seen")
    lines = {
        "Device": device["id"],
        "State": _state(device),
        "App": device.get("app") or "-",
        "First seen": local_time(first) if first else "-",
        "Last seen": f"{local_time(last)}, {_silence(device)} ago" if last else "-",
        "Last close": _event(device, "last_close"),
        "Last error": _event(device, "last_error"),
        "Peer": device["peer"] or "-",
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
        _silence(device),
        device.get("last_close") or "-",
        device["peer"] or "-",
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
