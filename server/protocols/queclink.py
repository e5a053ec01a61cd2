"""Queclink's @Track protocol, in its text form.

    +RESP:GTFRI,version,IMEI,name,...,position blocks,...,send time,counter$

What surrounds a block differs by report, model and firmware, so blocks are found by their shape.
"""

import re

from bucketwheel.server import App, Device, Reading, StartupError
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading
from bucketwheel.server.protocols.fields import (
    integer,
    number,
    position,
    present,
    timestamp,
    unknown,
)
from bucketwheel.server.protocols.text_app import TextApp, command_bytes, head_of
from bucketwheel.server.protocols.text_framers import Marked

NAME = "queclink"
FRAMING = Marked([b"+RESP:GT", b"+BUFF:GT", b"+ACK:GT"], ends=b"$\0")

HEAD = re.compile(rb"\+(RESP|BUFF|ACK):(GT\w+),(?:(\w{0,10}),)?(\d{15}|[0-9A-Fa-f]{14}),")
END = re.compile(rb",(\d{14})?,([0-9A-Fa-f]{4})[$\0]?")  # The send time, and the counter.
COMMAND = re.compile(rb"AT\+(GT\w+)=.*,([0-9A-Fa-f]{4})")

ALARMS = {
    "GTSOS": "sos",
    "GTMPF": "power_cut",
    "GTBPL": "low_battery",
    "GTTOW": "tow",
    "GTCRA": "accident",
    "GTJDR": "jamming",
    "GTGEO": "fence",
    "GTGIN": "fence_in",
    "GTGOT": "fence_out",
    # What these three mean depends on the model and on its settings.
    "GTSPD": "GTSPD",
    "GTHBM": "GTHBM",
    "GTEPS": "GTEPS",
}
IGNITION = {"GTIGN": True, "GTIGF": False}


def device_of(frame: bytes) -> str:
    return head_of(HEAD, frame)[4].decode()


def decode(frame: bytes) -> list[Reading]:
    """A reading for each position block, or else one for the report. Raises Damaged."""
    head = head_of(HEAD, frame)
    source, event, device = head[1], head[2].decode(), head[4].decode()
    if source == b"ACK" and event == "GTHBD":
        return []
    report = present(
        event=event,
        alarm=None if source == b"ACK" else ALARMS.get(event),
        ignition=None if source == b"ACK" else IGNITION.get(event),
        buffered=source == b"BUFF" or None,
    )
    fields = frame.decode("latin-1").split(",")  # A character for each byte, so offsets agree.
    blocks = [] if source == b"ACK" else _blocks(fields)
    if not blocks:
        if _end_of(frame) is None:
            return [unknown(device, frame, NAME)]
        time = timestamp(fields[-2][:8], fields[-2][8:])
        kind = "alarm" if "alarm" in report else "status"
        return [Reading(device, frame, NAME, kind, time, data=report)]
    # The payloads share the frame out, and joined they are the frame again.
    readings, start, first = [], 0, 0
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        end = len(frame)
        if following is not None:
            end, first = start + len(",".join([*fields[first:following], ""])), following
        readings.append(_position(device, frame[start:end], fields[block : block + 11], report))
        start = end
    return readings


def _blocks(fields: list[str]) -> list[int]:
    """Where each starts: four fields before two decimals and 14 digits, but not the send time."""
    return [
        at - 6
        for at, field in enumerate(fields[8:-2], 8)
        if len(field) == 14
        and field.isdecimal()
        and _is_decimal(fields[at - 1])
        and _is_decimal(fields[at - 2])
    ]


def _is_decimal(field: str) -> bool:
    return "." in field and number(field) is not None


def _position(device: str, payload: bytes, block: list[str], report: dict[str, object]) -> Reading:
    accuracy, speed, course, altitude, longitude, latitude, when, *cell = block
    mcc, mnc, lac, cell_id = cell if len(cell) == 4 else [""] * 4
    hdop = number(accuracy)
    data = present(
        speed=number(speed),
        course=number(course),
        altitude=number(altitude),
        hdop=hdop or None,
        mcc=integer(mcc),
        mnc=integer(mnc),
        lac=integer(lac, 16),
        cell=integer(cell_id, 16),
    )
    data.update(report)
    time = timestamp(when[:8], when[8:])
    return position(device, payload, NAME, time, float(latitude), float(longitude), hdop != 0, data)


def _end_of(frame: bytes) -> re.Match[bytes] | None:
    return END.fullmatch(frame, frame.rfind(b",", 0, frame.rfind(b",")))


def app(
    *, admit: Admit | None = None, on_reading: OnReading | None = None, sack: bool = False
) -> App:
    """sack=True acknowledges every report, for devices that have SACK turned on."""
    if not isinstance(sack, bool):
        raise StartupError(f"queclink's sack must be true or false, not {sack!r:.80}.")

    def reply_to(frame: bytes) -> bytes | None:
        is_heartbeat = frame.startswith(b"+ACK:GTHBD,")
        if not (is_heartbeat or sack) or (end := _end_of(frame)) is None:
            return None
        if is_heartbeat:
            return b"+SACK:GTHBD,%b,%b$" % (head_of(HEAD, frame)[3] or b"", end[2])
        return b"+SACK:%b$" % end[2]

    app = TextApp(
        NAME,
        FRAMING,
        admit,
        on_reading,
        device_of=device_of,
        decode=decode,
        reply_to=reply_to,
        resends=sack,
    )

    @app.job
    def command(device: Device, text: str) -> str:
        """Send a command such as AT+GTRTO=gv300,1,,,,,,0001$, and return its +ACK."""
        line = command_bytes(text.removesuffix("$"), "$")
        if (parts := COMMAND.fullmatch(line)) is None:
            raise ValueError("a command is AT+GTxxx=PASSWORD,...,NNNN$, with 4 hex digits for NNNN")
        start, serial = b"+ACK:%b," % parts[1], parts[2].upper()
        return app.ask(
            device,
            line + b"$",
            lambda frame: frame.startswith(start) and frame.upper().split(b",")[-3:-2] == [serial],
        )

    return app
