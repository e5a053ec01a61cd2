"""A tap's events as lines of printable text."""

import json
import time
from collections.abc import Iterator

from bucketwheel.clients.tap import Event
from bucketwheel.clients.text import counted, printable

ROW_BYTES = 16
AS_TEXT = bytes(byte if 0x20 <= byte < 0x7F else ord(".") for byte in range(256))


def dump(data: bytes, masked: int = 0) -> Iterator[str]:
    """Rows of hex and text. Only printable ASCII stands for itself."""
    shown = len(data) - masked
    for start in range(0, len(data), ROW_BYTES):
        row = data[start : start + ROW_BYTES]
        cells = (f"{byte:02x}" if at < shown else "**" for at, byte in enumerate(row, start))
        yield f"    {start:04x}  {' '.join(cells):47}  {row.translate(AS_TEXT).decode()}"


def event_lines(event: Event) -> Iterator[str]:
    seconds, milliseconds = divmod(int(event["time"] * 1000), 1000)
    when = f"{time.strftime('%H:%M:%S', time.localtime(seconds))}.{milliseconds:03}"
    who = [event.get(name) for name in ("node", "peer", "device")]
    yield printable("  ".join(filter(None, [when, *who, _summary(event)])))
    if "hex" in event:
        yield from dump(bytes.fromhex(event["hex"]), event["masked"])


def _summary(event: Event) -> str:
    match event["kind"]:
        case "open":
            verb = "was already connected" if event["was_open"] else "connected"
            return f"{verb} to {event['app']} on {event['port']}/{event['transport']}"
        case "in" | "out" as direction:
            masked = f", {event['masked']:,} masked" if event["masked"] else ""
            arrow = "->" if direction == "in" else "<-"
            return f"{arrow} {direction}, {counted(len(event['hex']) // 2, 'byte')}{masked}"
        case "waiting":
            return f"an unfinished frame of {counted(event['count'], 'byte')} is waiting"
        case "reading":
            return f"reading {json.dumps(event['reading'], ensure_ascii=False)}"
        case "close":
            return f"closed ({event['reason']})"
        case "dropped":
            return f"DROPPED {counted(event['count'], 'event')}, so as not to slow the server"
        case "gap":
            return f"events may be missing: {event['reason']}"
    return str(event["kind"])  # From a newer server.
