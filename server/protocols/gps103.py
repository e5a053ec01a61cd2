"""GPS103, which Coban's trackers speak.

##,imei:IMEI,A;    a login
IMEI;              a heartbeat
imei:IMEI,event,local time,phone,F,UTC hhmmss.sss,A,ddmm.mmmm,N,dddmm.mmmm,E,knots,course,...;
"""

import re

from bucketwheel.server import App, Device, Reading
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading
from bucketwheel.server.protocols.fields import (
    degrees,
    integer,
    kmh,
    number,
    position,
    present,
    text,
    timestamp,
    unknown,
)
from bucketwheel.server.protocols.text_app import TextApp, command_bytes, head_of
from bucketwheel.server.protocols.text_framers import Marked

NAME = "gps103"
ENDS = ";*\r\n"
FRAMING = Marked([b"##,imei:", b"imei:"], ENDS.encode(), weak_starts=[b"%%%%%%%%%%"])

HEAD = re.compile(rb"(?:(?:##,)?imei:|(?=\d+[;*\r\n]?\Z))(\d{1,20})(?:[,;*\r\n]|\Z)")
DAY_SECONDS = 86400

ALARMS = {
    "help me": "sos",
    "low battery": "low_battery",
    "move": "movement",
    "speed": "speeding",
    "stockade": "fence",
    "ac alarm": "power_cut",
    "sensor alarm": "shock",
    "accident alarm": "accident",
}
SWITCHES = {"0": False, "1": True}
IGNITION = {"acc off": False, "acc on": True}


def device_of(frame: bytes) -> str:
    return head_of(HEAD, frame)[1].decode()


def decode(frame: bytes) -> list[Reading]:
    """One reading, or none for a login or a heartbeat. Raises Damaged."""
    device = device_of(frame)
    if not frame.startswith(b"imei:"):
        return []
    fields = text(frame).rstrip(ENDS).split(",") + [""] * 15
    _, event, local, _, signal, clock, validity, latitude, north, longitude, east = fields[:11]
    alarm = ALARMS.get(event) or (event if event.endswith(" alarm") else None)
    if signal == "L":  # No fix. The cell is where the coordinates would be.
        data = present(
            event=event or None,
            alarm=alarm,
            ignition=IGNITION.get(event),
            lac=integer(latitude, 16),
            cell=integer(longitude, 16),
        )
        return [Reading(device, frame, NAME, "alarm" if alarm else "status", data=data)]
    try:
        place = degrees(latitude, north), degrees(longitude, east)
    except ValueError:
        if alarm:  # An SOS matters with or without a place.
            return [Reading(device, frame, NAME, "alarm", data={"event": event, "alarm": alarm})]
        return [unknown(device, frame, NAME)]
    knots, course, altitude, ignition, door = fields[11:16]
    data = present(
        event=event or None,
        alarm=alarm,
        speed=kmh(knots),
        course=number(course),
        altitude=number(altitude),
        ignition=IGNITION.get(event, SWITCHES.get(ignition)),
        door=SWITCHES.get(door),
    )
    has_fix = signal == "F" and validity == "A"
    return [position(device, frame, NAME, _time(local, clock), *place, has_fix, data)]


def _time(local: str, clock: str) -> float | None:
    """The date is local and the clock is UTC, so take the day that brings the two nearest."""
    if not local.isdecimal():  # YY/MM/DD hh:mm
        local = local.replace("/", "").replace(" ", "").replace(":", "")
    date = local[:6]
    utc, near = timestamp(date, clock), timestamp(date, local[6:].ljust(6, "0"))
    if utc is None or near is None:
        return None
    return utc + round((near - utc) / DAY_SECONDS) * DAY_SECONDS


def reply_to(frame: bytes) -> bytes | None:
    if not frame.startswith(b"imei:"):
        return b"LOAD" if frame.startswith(b"##") else b"ON"
    if _event_of(frame) == b"help me":  # Or the device goes on repeating it.
        return b"**,imei:%b,E;" % head_of(HEAD, frame)[1]
    return None


def _event_of(frame: bytes) -> bytes | None:
    parts = frame.split(b",", 2)
    return parts[1] if len(parts) == 3 and frame.startswith(b"imei:") else None


def app(*, admit: Admit | None = None, on_reading: OnReading | None = None) -> App:
    app = TextApp(
        NAME, FRAMING, admit, on_reading, device_of=device_of, decode=decode, reply_to=reply_to
    )

    @app.job
    def command(device: Device, text: str) -> str:
        """Send a letter and its arguments, such as J or C,30s, and return the answering report."""
        line = command_bytes(text.removesuffix(";"), ";*")
        code = line.partition(b",")[0]
        # B and C ask for positions. Another letter, J, is confirmed by the event jt.
        events = [b"tracker"] if code in (b"B", b"C") else [code.lower() + b"t", code]
        return app.ask(
            device,
            b"**,imei:%b,%b;" % (device.id.encode(), line),
            lambda frame: _event_of(frame) in events,
        )

    return app
