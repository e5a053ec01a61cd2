"""GT06, Concox and Jimi trackers. They log in, and send each position only once.

    78 78 | N (1) | type | content | serial (2) | CRC (2) | 0D 0A
    79 79 | N (2) | the same

A position or an alarm opens with the GPS block. What follows that varies by model, so it is decoded
only where its length fits, and never costs the position.
"""

import itertools
import struct
import time
from collections.abc import Mapping
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any

from fastcrc import crc16

from bucketwheel.server import Accept, App, Connection, Damaged, Device, Reading, Reject
from bucketwheel.server.protocols import fields
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import ANSWER_SECONDS, OnReading, ProtocolApp, time_zone
from bucketwheel.server.protocols.binary_framers import GT06Framer, is_gt06_frame
from bucketwheel.server.protocols.clocks import local_seconds, zones_by_id

NAME = "gt06"
FRAMING = GT06Framer()

LOGIN, HEARTBEAT, VOLTAGE_HEARTBEAT, TIME_REQUEST, COMMAND = 0x01, 0x13, 0x23, 0x8A, 0x80
ANSWER, ENCODED_ANSWER, INFORMATION, SHORT_ALARM = 0x15, 0x21, 0x94, 0x32
PLAIN_POSITIONS = {0x12, 0x22, 0xA0}
ALARMS = {0x16, 0x26, 0x27, 0xA4}
WITH_GPS = {0x10, 0x1A, 0x1E, 0x2D, 0x31, 0x37, *PLAIN_POSITIONS, *ALARMS}
IN_UTC = {0x22, 0x26, 0x27, 0xA0, 0xA4}  # Whatever zone the login names.
UNANSWERED = {ANSWER, ENCODED_ANSWER, INFORMATION, *PLAIN_POSITIONS}

GPS = struct.Struct(">6sBIIBH")
UNITS_PER_DEGREE = 1_800_000
NORTH, WEST, HAS_FIX, HAS_IGNITION, IGNITION = 1 << 10, 1 << 11, 1 << 12, 1 << 14, 1 << 15
# MCC, MNC, LAC and cell, by whether the cell is wide and whether the MNC is.
CELLS = {
    (False, False): struct.Struct(">HBH3s"),
    (False, True): struct.Struct(">HHH3s"),
    (True, False): struct.Struct(">HBI8s"),
    (True, True): struct.Struct(">HHI8s"),
}
STATUS_ALARMS = {1: "shock", 2: "power_cut", 3: "low_battery", 4: "sos"}
ALARM_CODES = {1: "sos", 2: "power_cut", 3: "shock", 4: "fence_in", 5: "fence_out", 6: "speeding"}
MAX_COMMAND_BYTES = 245  # What a 78 78 frame holds.


def decode(frame: bytes, device: str = "", zone: tzinfo = UTC) -> list[Reading]:
    """`zone` is that of the tracker's clock. Raises Damaged."""
    if not is_gt06_frame(frame):
        raise Damaged("its length or its CRC is wrong")
    return _readings(device, frame, *_open(frame), zone)


def app(
    *,
    admit: Admit | None = None,
    on_reading: OnReading | None = None,
    zone: str | None = None,
    zones: Mapping[str, str] | None = None,
) -> App:
    """`zone`, such as "+08:00", outranks the zone in a login. `zones` gives one for each IMEI."""
    fleet_zone, own_zones = None if zone is None else time_zone(zone), zones_by_id(zones)
    app = ProtocolApp(NAME, FRAMING, admit, on_reading, resends=False)
    command_numbers = itertools.count(1)

    @app.login
    def login(connection: Connection, frame: bytes) -> Accept | Reject:
        type, content = _open(frame)
        if type != LOGIN or len(content) < 8:
            return app.turn_away(connection, "its first frame is no login", None)
        connection.state["zone"] = _zone_in(content)
        return app.decide(connection, _imei(content), _reply(frame, LOGIN), None)

    @app.message
    def message(device: Device, frame: bytes) -> bytes | None:
        if app.discard_after_other_login(device, frame):
            return None
        type, content = _open(frame)
        if type == LOGIN:
            if _imei(content) != device.id:
                app.refuse_other_login(device, frame)
                return None
            device.connection.state["zone"] = _zone_in(content)
        if (zone := own_zones.get(device.id, fleet_zone)) is None:
            zone = UTC if type in IN_UTC else _zone_of(device)
        app.store_once(device, frame, _readings(device.id, frame, type, content, zone))
        if type == TIME_REQUEST:
            year, *rest = time.gmtime()[:6]
            return _reply(frame, type, bytes([year - 2000, *rest]))
        return None if type in UNANSWERED else _reply(frame, type)

    @app.job
    def command(device: Device, text: str) -> str:
        """Send a command, such as STATUS#, and return the tracker's answer."""
        if not text.isascii() or len(text) > MAX_COMMAND_BYTES:
            raise ValueError(f"a GT06 command is up to {MAX_COMMAND_BYTES} characters of ASCII")
        number = (next(command_numbers) % (1 << 32)).to_bytes(4)
        answer = device.ask(
            _frame(COMMAND, bytes([4 + len(text)]) + number + text.encode(), number[2:]),
            match=lambda frame: _answer(*_open(frame))[0] == number,
            timeout=ANSWER_SECONDS,
        )
        return _answer(*_open(answer))[1]

    return app


def _open(frame: bytes) -> tuple[int, bytes]:
    """Returns its type and its content."""
    return (frame[3], frame[4:-6]) if frame[0] == 0x78 else (frame[4], frame[5:-6])


def _frame(type: int, content: bytes, serial: bytes) -> bytes:
    checked = bytes([len(content) + 5, type]) + content + serial
    return b"\x78\x78" + checked + crc16.ibm_sdlc(checked).to_bytes(2) + b"\r\n"


def _reply(frame: bytes, type: int, content: bytes = b"") -> bytes:
    return _frame(type, content, frame[-6:-4])


def _imei(login: bytes) -> str:
    return login[:8].hex().removeprefix("0")


def _zone_in(login: bytes) -> tzinfo:
    word = int.from_bytes(login[10:12]) if len(login) >= 12 else 0
    hours, minutes = divmod(word >> 4, 100)
    if hours > 14 or minutes > 59:
        return UTC
    return timezone(timedelta(hours=hours, minutes=minutes) * (-1 if word & 8 else 1))


def _zone_of(device: Device) -> tzinfo:
    """The device keeps a copy for a failed frame that is run again, whose connection is gone."""
    zone: tzinfo = device.connection.state.get("zone") or device.state.get("zone", UTC)
    device.state["zone"] = zone
    return zone


def _answer(type: int, content: bytes) -> tuple[bytes | None, str]:
    """Returns the number of the command that it answers, if any, and its text."""
    if type == ANSWER and len(content) >= 5:
        return content[1:5], fields.text(content[5 : 1 + content[0]])
    if type == ENCODED_ANSWER and len(content) >= 5:
        return content[:4], fields.text(content[5:], "utf-8" if content[4] == 1 else "utf-16-be")
    return None, ""


def _readings(device: str, frame: bytes, type: int, content: bytes, zone: tzinfo) -> list[Reading]:
    has_gps = type in WITH_GPS or (type == SHORT_ALARM and frame[0] == 0x78)
    if has_gps and len(content) >= GPS.size:
        return [_position(device, frame, type, content, zone)]
    if type in (LOGIN, TIME_REQUEST) or (type in (HEARTBEAT, VOLTAGE_HEARTBEAT) and not content):
        return []
    data: dict[str, Any] = {}
    if type == HEARTBEAT and len(content) >= 3:
        _read_status(content[0], data)
        data["battery_level"], data["signal"] = content[1:3]
    elif type == VOLTAGE_HEARTBEAT and len(content) >= 4:
        _read_status(content[0], data)
        data["battery"], data["signal"] = int.from_bytes(content[1:3]) / 100, content[3]
    elif (answer := _answer(type, content))[0]:
        data["text"] = answer[1]
    else:
        return [fields.unknown(device, frame, NAME)]
    return [Reading(device, frame, NAME, "alarm" if "alarm" in data else "status", data=data)]


def _position(device: str, frame: bytes, type: int, content: bytes, zone: tzinfo) -> Reading:
    clock, satellites, latitude, longitude, speed, flags = GPS.unpack_from(content)
    data: dict[str, Any] = {"speed": speed, "course": flags & 0x3FF, "satellites": satellites & 15}
    if flags & HAS_IGNITION:
        data["ignition"] = flags & IGNITION != 0
    if type in PLAIN_POSITIONS:
        _read_position_tail(type, content[GPS.size :], data)
    elif type in ALARMS:
        _read_alarm_tail(content[GPS.size :], data)
    elif type == SHORT_ALARM:
        data["alarm"] = "unknown"
    when = local_seconds(clock, zone)
    latitude /= UNITS_PER_DEGREE if flags & NORTH else -UNITS_PER_DEGREE
    longitude /= -UNITS_PER_DEGREE if flags & WEST else UNITS_PER_DEGREE
    return fields.position(device, frame, NAME, when, latitude, longitude, flags & HAS_FIX, data)


def _read_position_tail(type: int, tail: bytes, data: dict[str, Any]) -> None:
    rest = _read_cell(tail, type == 0xA0, data)
    if type != 0x12 and len(rest) in (3, 7):
        data["ignition"], data["reason"], data["buffered"] = rest[0] != 0, rest[1], rest[2] != 0
        if len(rest) == 7:
            data["odometer"] = int.from_bytes(rest[3:])


def _read_alarm_tail(tail: bytes, data: dict[str, Any]) -> None:
    """A length that counts itself, the cell, status, battery, signal, alarm and language."""
    rest = _read_cell(tail[1:], tail[:1] >= b"\x10", data)
    if len(rest) not in (5, 6, 9, 10):  # A fence's number and an odometer may follow.
        data["alarm"] = "unknown"
        return
    _read_status(rest[0], data)
    data["battery_level"], data["signal"], alarm = rest[1:4]
    if alarm:
        data["alarm"] = ALARM_CODES.get(alarm) or data.get("alarm", alarm)
    if len(rest) in (6, 10):
        data["fence"] = rest[5]


def _read_cell(tail: bytes, is_wide: bool, data: dict[str, Any]) -> bytes:
    """Returns what follows it."""
    layout = CELLS[is_wide, tail >= b"\x80"]  # The MCC's top bit says that the MNC is wide.
    if len(tail) < layout.size:
        return b""
    mcc, mnc, lac, cell = layout.unpack_from(tail)
    if mcc:
        data["mcc"], data["mnc"], data["lac"] = mcc & 0x7FFF, mnc, lac
        data["cell"] = int.from_bytes(cell)
    return tail[layout.size :]


def _read_status(status: int, data: dict[str, Any]) -> None:
    data["armed"], data["ignition"] = status & 1 != 0, status & 2 != 0
    data["charging"], data["fuel_cut"] = status & 4 != 0, status & 128 != 0
    if alarm := status >> 3 & 7:
        data["alarm"] = STATUS_ALARMS.get(alarm, alarm)
