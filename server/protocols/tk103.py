"""TK103, in both of its forms. It is not GPS103, which many trackers sold as "TK103" speak.

(id BR00 YYMMDD A ddmm.mmmm N dddmm.mmmm E km/h hhmmss course status L odometer)    no spaces
(id,DW30,DDMMYY,A,ddmm.mmmmN,dddmm.mmmmE,km/h,hhmmss,course,...)
"""

import re

from bucketwheel.server import App, Device, Reading
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading
from bucketwheel.server.protocols.fields import (
    degrees,
    integer,
    number,
    position,
    present,
    timestamp,
    unknown,
)
from bucketwheel.server.protocols.text_app import TextApp, command_bytes, head_of
from bucketwheel.server.protocols.text_framers import Marked

NAME = "tk103"
FRAMING = Marked([b"(???????????"], ends=b")")

# The id, a comma in the comma form, and the kind.
HEAD = re.compile(rb"\((\w{11,12}|\w{15}(?=,))(,?)([A-Z]{2}[0-9A-Z]{2})")
# The rest of a position in the fixed form. The course may hold a comma, or be short.
TAIL = re.compile(r"([ \d.]{0,6}),?(?:([01])([01])\w{6},?L([0-9A-Fa-f]{1,8}))?")
BEFORE_POSITION = {"BP05": 15, "BO01": 1}  # Characters: the IMEI, and the alarm.
REPLIES = {b"BP00": b"AP01HSO", b"BP05": b"AP05"}
UNASKED = (b"BP00", b"BP05", b"BO01", b"BR00", b"BR01", b"BR02", b"BR03")
ALARMS = {
    "1": "accident",
    "2": "sos",
    "3": "shock",
    "4": "too_slow",
    "5": "speeding",
    "6": "fence_out",
}


def device_of(frame: bytes) -> str:
    return head_of(HEAD, frame)[1].decode()


def decode(frame: bytes) -> list[Reading]:
    """One reading, or none for a heartbeat. Raises Damaged."""
    head = head_of(HEAD, frame)
    device, kind = head[1].decode(), head[3].decode()
    body = frame[head.end() :].decode("latin-1").removesuffix(")")
    if kind == "BP00" and body.split(",")[2:3] not in (["A"], ["V"]):
        return []
    try:
        return [(_with_commas if head[2] else _fixed)(device, frame, kind, body)]
    except ValueError:
        return [unknown(device, frame, NAME)]


def _fixed(device: str, frame: bytes, kind: str, body: str) -> Reading:
    alarm = body[:1] if kind == "BO01" and body[:1].isdecimal() else None
    body = body[BEFORE_POSITION.get(kind, 0) :]
    if body[6:7] not in ("A", "V") or (tail := TAIL.match(body, 39)) is None:
        raise ValueError("no position")
    place = degrees(body[7:16], body[16:17]), degrees(body[17:27], body[27:28])
    course, on_battery, ignition, odometer = tail.groups()
    data = present(
        event=kind,
        alarm=alarm and ALARMS.get(alarm, int(alarm)),
        speed=number(body[28:33]),
        course=number(course),
    )
    if odometer:
        data["on_battery"], data["ignition"] = on_battery == "1", ignition == "1"
        data["odometer"] = integer(odometer, 16)
    time = timestamp(body[:6], body[33:39])
    return position(device, frame, NAME, time, *place, body[6] == "A", data)


def _with_commas(device: str, frame: bytes, kind: str, body: str) -> Reading:
    _, date, validity, latitude, longitude, speed, clock, course, *_ = body.split(",") + [""] * 7
    if validity not in ("A", "V"):
        return Reading(device, frame, NAME, "status", data={"event": kind})
    place = degrees(latitude[:-1], latitude[-1:]), degrees(longitude[:-1], longitude[-1:])
    data = present(event=kind, speed=number(speed), course=number(course))
    time = timestamp(date, clock, day_first=True)
    return position(device, frame, NAME, time, *place, validity == "A", data)


def reply_to(frame: bytes) -> bytes | None:
    head = head_of(HEAD, frame)
    reply = REPLIES.get(head[3])
    return reply and b"(%b%b)" % (head[1], reply)


def _is_answer(frame: bytes) -> bool:
    if (head := HEAD.match(frame)) is None:
        return False
    return head[3] == b"ZC03" if head[2] else head[3] not in UNASKED


def app(*, admit: Admit | None = None, on_reading: OnReading | None = None) -> App:
    app = TextApp(
        NAME, FRAMING, admit, on_reading, device_of=device_of, decode=decode, reply_to=reply_to
    )

    @app.job
    def command(device: Device, text: str) -> str:
        """Send a kind and its body, such as AP00, and return the next frame that is an answer."""
        line = b"(%b%b)" % (device.id.encode(), command_bytes(text, "()"))
        return app.ask(device, line, _is_answer)

    return app
