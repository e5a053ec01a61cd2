"""JT/T 808 terminals, of 2013 and 2019. Each frame names its terminal, so there is no login.

    7E | id (2) | attributes (2) | terminal | serial (2) | body | XOR | 7E
    terminal   six bytes of BCD, or in 2019 a version and ten bytes

Between the flags, 7D is sent as 7D 01 and 7E as 7D 02. A reply has its request's version.
"""

import itertools
import struct
import time
from collections.abc import Mapping
from datetime import timedelta, timezone, tzinfo
from functools import lru_cache
from typing import Any

from bucketwheel.server import App, Connection, Damaged, Device, Reading, Refused
from bucketwheel.server.protocols import fields
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import ANSWER_SECONDS, OnReading, ProtocolApp, time_zone
from bucketwheel.server.protocols.binary_framers import JT808Framer, jt808_frame, jt808_message
from bucketwheel.server.protocols.clocks import local_seconds, zones_by_id

NAME = "jt808"
FRAMING = JT808Framer()
STANDARD_ZONE = timezone(timedelta(hours=8))

ANSWER, HEARTBEAT, DEREGISTER, TIME_REQUEST = 0x0001, 0x0002, 0x0003, 0x0004
REGISTER, AUTHENTICATE, POSITION, ASKED_POSITION, BATCH = 0x0100, 0x0102, 0x0200, 0x0201, 0x0704
REPLY, TIME_REPLY, REGISTERED, TEXT = 0x8001, 0x8004, 0x8100, 0x8300
ENCRYPTED, SPLIT, OF_2019, MAX_BODY_BYTES = 7 << 10, 1 << 13, 1 << 14, 1023
RESULTS = {1: "it failed", 2: "it is malformed", 3: "it is not supported"}

HEADERS = struct.Struct(">HH6s2s"), struct.Struct(">HH11s2s")
REGISTRATIONS = struct.Struct(">4x5s20s7sx"), struct.Struct(">4x11s30s30sx")
FIX = struct.Struct(">IIIIhHH6s")
IGNITION, HAS_FIX, SOUTH, WEST, FUEL_CUT = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 10
ALARM_BITS = {0: "sos", 8: "power_cut", 1: "speeding", 2: "fatigue", 7: "low_supply"}  # By urgency.
# For an item's id and length: its key, and the factor and divisor that give its unit.
ITEMS = {
    (0x01, 4): ("odometer", 100, None),
    (0x02, 2): ("fuel", 1, 10),
    (0x03, 2): ("recorder_speed", 1, 10),
    (0x30, 1): ("signal", 1, None),
    (0x31, 1): ("satellites", 1, None),
}
FROM_BCD = bytes((byte >> 4) * 10 + (byte & 15) for byte in range(256))


def decode(frame: bytes, zone: tzinfo = STANDARD_ZONE) -> list[Reading]:
    """Of a frame with both its flags. `zone` is that of the terminal's clock. Raises Damaged."""
    id, terminal, _, body = _open(frame)
    return _readings(_name(terminal), frame, id, terminal, body, zone)


def app(
    *,
    admit: Admit | None = None,
    on_reading: OnReading | None = None,
    zone: str = "+08:00",
    zones: Mapping[str, str] | None = None,
) -> App:
    """`zone` is that of the terminals' clocks. `zones` gives one for each terminal that differs."""
    fleet_zone, own_zones = time_zone(zone), zones_by_id(zones)
    app = ProtocolApp(NAME, FRAMING, admit, on_reading)
    command_serials = itertools.count()

    @app.identify
    def sender(connection: Connection, frame: bytes) -> str:
        try:
            return app.admitted(_name(_open(frame)[1]))
        except Damaged as damage:
            raise Refused(damage) from None

    @app.message
    def message(device: Device, frame: bytes) -> bytes | None:
        id, terminal, serial, body = _open(frame)
        device.state["terminal"] = terminal
        zone = own_zones.get(device.id, fleet_zone)
        app.store_once(device, frame, _readings(device.id, frame, id, terminal, body, zone))
        if id == REGISTER:  # The token proves nothing, since anyone may register.
            return _frame(REGISTERED, terminal, serial + b"\0" + device.id.encode())
        if id == TIME_REQUEST:
            now = time.strftime("%y%m%d%H%M%S", time.gmtime())
            return _frame(TIME_REPLY, terminal, bytes.fromhex(now))
        return None if id == ANSWER else _frame(REPLY, terminal, serial + id.to_bytes(2) + b"\0")

    @app.job
    def command(device: Device, text: str) -> str:
        """Send a text message (8300). Returns "success" once the terminal has confirmed it."""
        terminal = device.call(lambda: device.state["terminal"])
        # The flag marks it as urgent. In 2019 a kind follows, which is that of a notice.
        body = (b"\1\1" if _is_of_2019(terminal) else b"\1") + text.encode("gbk")
        if len(body) > MAX_BODY_BYTES:
            raise ValueError(f"the text is {len(body) - MAX_BODY_BYTES} bytes too long for a frame")
        serial = (next(command_serials) % 0xFFFF + 1).to_bytes(2)  # Replies have the serial 0.
        answer = device.ask(
            _frame(TEXT, terminal, body, serial),
            match=lambda frame: _result(frame, serial) is not None,
            timeout=ANSWER_SECONDS,
        )
        if result := _result(answer, serial):
            raise ValueError(f"the terminal refused the command: {RESULTS.get(result, result)}")
        return "success"

    return app


def _open(frame: bytes) -> tuple[int, bytes, bytes, bytes | None]:
    """Returns its id, terminal, serial and body. The body is None if it is split or encrypted."""
    if (message := jt808_message(frame)) is None:
        raise Damaged("its length or its check byte is wrong")
    header = HEADERS[(message[2] << 8) & OF_2019 != 0]
    id, attributes, terminal, serial = header.unpack_from(message)
    body = None if attributes & (SPLIT | ENCRYPTED) else message[header.size :]
    return id, terminal, serial, body


def _is_of_2019(terminal: bytes) -> bool:
    return len(terminal) > 6


def _name(terminal: bytes) -> str:
    digits = terminal[-10:].hex()
    if digits.isdecimal() or len(number := str(int(digits, 16))) != 14:
        return digits
    return _with_check_digit(number)  # Not BCD, but an IMEI as a number, less its last digit.


@lru_cache(1 << 14)
def _with_check_digit(digits: str) -> str:
    """By Luhn's rule, so that the id is the IMEI on the terminal's label."""
    total = sum(sum(divmod(int(digit) << place % 2, 10)) for place, digit in enumerate(digits))
    return f"{digits}{-total % 10}"


def _frame(id: int, terminal: bytes, body: bytes, serial: bytes = b"\0\0") -> bytes:
    is_of_2019 = _is_of_2019(terminal)
    attributes = OF_2019 * is_of_2019 | len(body)
    return jt808_frame(HEADERS[is_of_2019].pack(id, attributes, terminal, serial) + body)


def _result(frame: bytes, serial: bytes) -> int | None:
    """None unless the frame answers the command with that serial."""
    id, _, _, body = _open(frame)
    if id == ANSWER and body and body[:-1] == serial + TEXT.to_bytes(2):
        return body[-1]
    return None


def _readings(
    device: str, frame: bytes, id: int, terminal: bytes, body: bytes | None, zone: tzinfo
) -> list[Reading]:
    if body is None:
        return [fields.unknown(device, frame, NAME)]
    if id == POSITION and len(body) >= FIX.size:
        return [_position(device, frame, body, zone, {})]
    if id == ASKED_POSITION and len(body) >= 2 + FIX.size:
        return [_position(device, frame, body[2:], zone, {})]
    if id == BATCH:
        return _batch(device, frame, body, zone)
    if id in (ANSWER, DEREGISTER, TIME_REQUEST, AUTHENTICATE) or (id == HEARTBEAT and not body):
        return []
    if id == HEARTBEAT:
        return [Reading(device, frame, NAME, "status", data={"rest": body.hex()})]
    if id == REGISTER and len(body) >= (layout := REGISTRATIONS[_is_of_2019(terminal)]).size:
        values = *layout.unpack_from(body), body[layout.size :]
        texts = (fields.text(value.strip(b"\0 "), "gbk") for value in values)
        data = dict(zip(("maker", "model", "terminal_id", "plate"), texts, strict=True))
        return [Reading(device, frame, NAME, "status", data=data)]
    return [fields.unknown(device, frame, NAME)]


def _batch(device: str, frame: bytes, body: bytes, zone: tzinfo) -> list[Reading]:
    """Count (2), kind, and each position behind its length (2)."""
    readings, at = [], 3
    while at < len(body):
        end = at + 2 + int.from_bytes(body[at : at + 2])
        if not at + 2 + FIX.size <= end <= len(body):
            break
        report, at = body[at + 2 : end], end
        readings.append(_position(device, report, report, zone, {"buffered": body[2] != 0}))
    return readings if at == len(body) else [*readings, fields.unknown(device, frame, NAME)]


def _position(
    device: str, payload: bytes, body: bytes, zone: tzinfo, data: dict[str, Any]
) -> Reading:
    alarms, status, latitude, longitude, altitude, speed, course, clock = FIX.unpack_from(body)
    data["speed"], data["course"], data["altitude"] = speed / 10, course, altitude
    data["ignition"], data["fuel_cut"] = status & IGNITION != 0, status & FUEL_CUT != 0
    if alarms:
        named = (name for bit, name in ALARM_BITS.items() if alarms >> bit & 1)
        data["alarm"], data["alarm_bits"] = next(named, alarms.bit_length() - 1), alarms
    if (items := _items(body)) is None:
        data["rest"] = body[FIX.size :].hex()
    else:
        data |= items
    when = local_seconds(clock.translate(FROM_BCD), zone)
    latitude /= -1e6 if status & SOUTH else 1e6
    longitude /= -1e6 if status & WEST else 1e6
    return fields.position(device, payload, NAME, when, latitude, longitude, status & HAS_FIX, data)


def _items(body: bytes) -> dict[str, Any] | None:
    """Id, length and value, up to the body's end. None if the bytes do not add up as such."""
    items: dict[str, Any] = {}
    at, end = FIX.size, len(body)
    while at + 1 < end:
        id, size = body[at], body[at + 1]
        value = body[at + 2 : (at := at + 2 + size)]
        if known := ITEMS.get((id, size)):
            key, factor, divisor = known
            number = int.from_bytes(value) * factor
            items[key] = number / divisor if divisor else number
        else:
            items[str(id)] = value.hex()
    return items if at == end else None
