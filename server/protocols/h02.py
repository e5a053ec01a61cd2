"""H02, whose text and binary frames share a connection.

*HQ,id,V1,hhmmss,A,ddmm.mmmm,N,dddmm.mmmm,E,knots,course,DDMMYY,status#
$ id hhmmss DDMMYY latitude battery longitude+flags knots+course status    (in BCD)
"""

import re
import time
from functools import lru_cache, partial
from typing import Any

from bucketwheel.server import App, Damaged, Device, Reading, StartupError
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading
from bucketwheel.server.protocols.fields import (
    degrees,
    integer,
    kmh,
    number,
    position,
    present,
    timestamp,
    unknown,
)
from bucketwheel.server.protocols.text_app import TextApp, command_bytes, head_of
from bucketwheel.server.protocols.text_framers import H02Framer

NAME = "h02"
FRAMING = H02Framer()

HEAD = re.compile(rb"\*([A-Za-z]{2}),(\d{1,20}),(\w*)")
HEARTBEATS = (b"V0", b"HTBT")
STATUSES = ("V4", "NBR", "V3", "LINK")  # Known kinds that may have no position.
BINARY_BYTES = 23  # From the time through the status.

# A bit of the status is 0 while its alarm is on. Of several alarms, the first here is named.
ALARMS = ((1, "sos"), (18, "sos"), (19, "power_cut"), (0, "shock"), (2, "speeding"))
ALARM_BITS = sum(1 << bit for bit, _ in ALARMS)
IGNITION_BIT = 10
VALID, NORTH, EAST = 2, 4, 8

REPLIES = {"V4": "V4,V1,%Y%m%d%H%M%S", "R12": "R12,%H%M%S", "none": None}


def device_of(frame: bytes, id_bytes: int = 5) -> str:
    if not frame.startswith(b"$"):
        return head_of(HEAD, frame)[2].decode()
    device = frame[1 : 1 + id_bytes].hex()[:15]  # Eight bytes are an IMEI, and half a byte spare.
    if len(frame) < 1 + id_bytes + BINARY_BYTES or not device.isdecimal():
        raise Damaged("it is cut short, or its id is not digits")
    return device


def decode(frame: bytes, id_bytes: int = 5) -> list[Reading]:
    """One reading, or none for a heartbeat. Raises Damaged."""
    device = device_of(frame, id_bytes)
    try:
        if frame.startswith(b"$"):
            return [_binary(device, frame, frame[1 + id_bytes :])]
        return _text(device, frame)
    except ValueError:
        return [unknown(device, frame, NAME)]


def _text(device: str, frame: bytes) -> list[Reading]:
    _, _, kind, *fields = frame.decode("latin-1").removesuffix("#").split(",")
    if kind in ("V0", "HTBT"):
        return []
    start = _start_of_position(fields) if kind == "V4" else 0
    if fields[start + 1 : start + 2] not in (["A"], ["V"]):
        if kind not in STATUSES:
            raise ValueError("an unknown kind")
        return [Reading(device, frame, NAME, "status", data={"event": kind})]
    clock, validity, latitude, north, longitude, east, *tail = fields[start:]
    knots, course, date, *rest = tail + [""] * 7
    if len(date) < 6 and len(rest[0]) == 6:  # Some put the battery's level before the date.
        date = rest.pop(0)
    status = rest[3 if kind == "V19" else 0]
    data = present(speed=kmh(knots), course=number(course))
    if len(status) == 8 and (bits := integer(status, 16)) is not None:
        _add_status(data, bits)
    when = timestamp(date, clock, day_first=True)
    place = degrees(latitude, north), degrees(longitude, east)
    return [position(device, frame, NAME, when, *place, validity == "A", data)]


def _start_of_position(fields: list[str]) -> int:
    """In a command's answer, any number of fields come before it."""
    for at in range(len(fields) - 1):
        if fields[at + 1] in ("A", "V") and len(fields[at]) == 6 and fields[at].isdecimal():
            return at
    return len(fields)


def _binary(device: str, frame: bytes, body: bytes) -> Reading:
    digits = body[:BINARY_BYTES].hex()
    flags = body[15] & 0x0F
    latitude = degrees(f"{digits[12:16]}.{digits[16:20]}", "N" if flags & NORTH else "S")
    longitude = degrees(f"{digits[22:27]}.{digits[27:31]}", "E" if flags & EAST else "W")
    data = present(speed=kmh(digits[32:35]), course=number(digits[35:38]), battery_level=body[10])
    _add_status(data, int(digits[38:], 16))
    when = timestamp(digits[6:12], digits[:6], day_first=True)
    return position(device, frame, NAME, when, latitude, longitude, bool(flags & VALID), data)


def _add_status(data: dict[str, Any], status: int) -> None:
    data["status"], data["ignition"] = status, bool(status >> IGNITION_BIT & 1)
    if ~status & ALARM_BITS:
        data["alarm"] = next(name for bit, name in ALARMS if not status >> bit & 1)


def app(
    *,
    admit: Admit | None = None,
    on_reading: OnReading | None = None,
    reply: str = "V4",
    id_bytes: int = 5,
) -> App:
    """`reply` is the answer to a V1 position. id_bytes=8 is for binary frames with an IMEI."""
    if not isinstance(reply, str) or reply not in REPLIES:
        raise StartupError(f'h02\'s reply must be "V4", "R12" or "none", not {reply!r:.80}.')
    if type(id_bytes) is not int or id_bytes not in (5, 8):
        raise StartupError(f"h02's id_bytes must be 5 or 8, not {id_bytes!r:.80}.")
    layout = REPLIES[reply]

    def reply_to(frame: bytes) -> bytes | None:
        if (head := HEAD.match(frame)) is None:
            return None
        if head[3] in HEARTBEATS:
            return head[0] + b"#"
        if head[3] == b"V1" and layout is not None:
            return b"%b%b#" % (frame[: head.start(3)], _clock(layout, int(time.time())))
        return None

    app = TextApp(
        NAME,
        H02Framer(id_bytes),
        admit,
        on_reading,
        device_of=partial(device_of, id_bytes=id_bytes),
        decode=partial(decode, id_bytes=id_bytes),
        reply_to=reply_to,
    )

    @app.job
    def command(device: Device, text: str, maker: str = "HQ") -> str:
        """Send a code and its arguments, such as S20,1,1, and return the V4 that answers it."""
        code, comma, arguments = command_bytes(text, "*#").partition(b",")
        clock = _clock("%H%M%S", int(time.time()))
        start = b",".join([b"*" + command_bytes(maker, "*#,"), device.id.encode(), code, clock])
        return app.ask(
            device,
            start + comma + arguments + b"#",
            lambda frame: frame.removesuffix(b"#").split(b",")[2:4] == [b"V4", code],
        )

    return app


@lru_cache(maxsize=4)  # Every reply within one second has the same.
def _clock(layout: str, second: int) -> bytes:
    return time.strftime(layout, time.gmtime(second)).encode()
