"""Wialon IPS 1.1 and 2.0.

    #L#2.0;id;password;CRC                                     answered #AL#1
    #D#DDMMYY;hhmmss;ddmm.mmmm;N;dddmm.mmmm;E;km/h;...;CRC     answered #AD#1

The login sets the version, and 1.1 has no CRC. A datagram starts with `id` or `2.0;id` instead.
"""

import hmac
import re
import zlib
from typing import Any, NamedTuple

from fastcrc import crc16

from bucketwheel.server import (
    Accept,
    App,
    Connection,
    Damaged,
    Device,
    Reading,
    Refused,
    Reject,
    StartupError,
)
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading, ProtocolApp
from bucketwheel.server.protocols.fields import (
    degrees,
    integer,
    number,
    position,
    present,
    text,
    timestamp,
    unknown,
)
from bucketwheel.server.protocols.text_framers import WialonFramer

NAME = "wialon"
FRAMING = WialonFramer()

COMPRESSED = b"\xff"
MAX_ID_BYTES = 100
MAX_BATCH = 5000  # A longer one is stored whole, so that one packet cannot make a million readings.
BEFORE_PASSWORD = re.compile(rb"#L#(?:2\.0;)?+[\w-]*;")
LOGIN_START = re.compile(rb"#L#[^#;]{1,%d};" % MAX_ID_BYTES)
HEAD = re.compile(rb"(?:(2\.0;)?([^#;\0-\x1f\x7f-\xff]{1,%d}))?#(\w{1,2})#" % MAX_ID_BYTES)
ID = re.compile(rb"[^#;\0-\x1f\x7f-\xff]{1,%d}" % MAX_ID_BYTES)
BAD_CRC = {b"L": b"10", b"SD": b"13", b"D": b"16", b"B": b"", b"M": b"01"}  # The replies' codes.
VERSION = "wialon_version"  # A key of connection.state.


class BadCrc(Damaged):
    def __init__(self, kind: bytes) -> None:
        super().__init__("its CRC is wrong")
        self.reply = _reply(kind, BAD_CRC[kind])


class Packet(NamedTuple):
    device: str  # From a datagram's prefix, or else empty.
    kind: bytes
    body: bytes  # Without the CRC.
    whole: bytes


def unpack(frame: bytes, version: str = "1.1") -> Packet:
    """Raises Damaged. A login or a datagram says its own version.

    A failed frame is run again without its login. Its version is then empty, and the CRC tells.
    """
    whole = _inflated(frame) if frame.startswith(COMPRESSED) else frame
    if (head := HEAD.match(whole)) is None:
        raise Damaged("it does not start with #TYPE#")
    mark, device, kind = head.groups(b"")
    body = whole[head.end() :].rstrip(b"\r\n")
    if kind == b"L":
        version = "2.0" if body.startswith(b"2.0;") else "1.1"
    elif device:
        version = "2.0" if mark else "1.1"
    if version != "1.1" and kind in BAD_CRC:
        end = body.rfind(b"|" if kind == b"B" else b";") + 1
        if integer(body[end:].decode("latin-1").removeprefix("0x"), 16) == crc16.arc(body[:end]):
            body = body[: end - 1] if end else b""
        elif version:
            raise BadCrc(kind)
    return Packet(device.decode(), kind, body, whole)


def _inflated(frame: bytes) -> bytes:
    stream = zlib.decompressobj()
    try:
        packet = stream.decompress(frame[3:], FRAMING.max_size)
    except zlib.error as error:
        raise Damaged(f"it does not decompress: {error}") from None
    if not stream.eof:
        raise Damaged(f"it is cut short, or decompresses to over {FRAMING.max_size:,} bytes")
    return packet


def decode(frame: bytes, device: str = "", version: str = "1.1") -> list[Reading]:
    """The readings of a packet or a datagram. `version` is the login's. Raises Damaged."""
    packet = unpack(frame, version)
    return _readings(packet, packet.device or device)


def _readings(packet: Packet, device: str) -> list[Reading]:
    _, kind, body, whole = packet
    if kind in (b"D", b"SD", b"B") and b"\n" in body:  # Another packet's fields would follow.
        return [unknown(device, whole, NAME)]
    if kind in (b"D", b"SD"):
        return [_position(device, whole, body)]
    if kind == b"B" and len(bodies := _bodies(packet)) <= MAX_BATCH:
        return [_position(device, each, each) for each in bodies]
    if kind == b"M":
        return [Reading(device, whole, NAME, "status", data={"text": text(body)})]
    return [] if kind in (b"L", b"P") else [unknown(device, whole, NAME)]


def _bodies(batch: Packet) -> list[bytes]:
    return list(filter(None, batch.body.split(b"|")))


def _position(device: str, payload: bytes, body: bytes) -> Reading:
    fields = text(body).split(";", 15)
    if len(fields) < 10:
        return unknown(device, payload, NAME)
    date, clock, latitude, north, longitude, east, speed, course, altitude, in_view = fields[:10]
    satellites = integer(in_view)
    data = present(
        speed=number(speed), course=number(course), altitude=number(altitude), satellites=satellites
    )
    if len(fields) == 16:
        _add_sensors(data, *fields[10:])
    time = timestamp(date, clock, day_first=True)
    if latitude in ("NA", "") or longitude in ("NA", ""):
        reading = Reading(device, payload, NAME, "alarm" if "alarm" in data else "status", time)
        reading.data = data
    else:
        try:
            place = degrees(latitude, north), degrees(longitude, east)
        except ValueError:
            return unknown(device, payload, NAME)
        reading = position(device, payload, NAME, time, *place, (satellites or 0) >= 3, data)
    if date in ("NA", "") or clock in ("NA", ""):
        reading.time = reading.received_at
    return reading


def _add_sensors(
    data: dict[str, Any], hdop: str, inputs: str, outputs: str, adc: str, key: str, listed: str
) -> None:
    data |= present(
        hdop=number(hdop),
        inputs=integer(inputs),
        outputs=integer(outputs),
        adc=None if adc in ("NA", "") else list(map(number, adc.split(","))),
        ibutton=None if key in ("NA", "") else key,
    )
    parameters: dict[str, object] = {}
    for parameter in listed.split(","):
        if len(parts := parameter.split(":", 2)) == 3:
            name, type, raw = parts
            value = _signed(raw) if type == "1" else number(raw) if type == "2" else None
            parameters[name] = raw if value is None else value
    if parameters:  # Apart from the common keys, since a device may use any name and unit.
        data["parameters"] = parameters
        if parameters.get("SOS") == 1:
            data["alarm"] = "sos"


def _signed(digits: str) -> int | None:
    if not digits.startswith("-"):
        return integer(digits)
    size = integer(digits[1:])
    return size and -size


def _reply(kind: bytes, code: bytes) -> bytes:
    return b"#A%b#%b\r\n" % (kind, code)


def _acknowledgement(packet: Packet) -> bytes | None:
    if packet.kind == b"B":
        return _reply(b"B", b"%d" % len(_bodies(packet)))
    if packet.kind == b"P":
        return _reply(b"P", b"")
    # Other kinds, such as an image, have replies of their own, and bytes that we do not store.
    return _reply(packet.kind, b"1") if packet.kind in BAD_CRC else None


def _credentials(login: Packet) -> tuple[str, str, bytes]:
    """The version, the id and the password. Raises Damaged."""
    version = "2.0" if login.body.startswith(b"2.0;") else "1.1"
    id, _, password = login.body.removeprefix(b"2.0;").partition(b";")
    if login.kind != b"L" or not ID.fullmatch(id):
        raise Damaged("it is not a login with an id")
    return version, id.decode(), password


def _may_hold_password(frame: bytes) -> bool:
    return frame.startswith(COMPRESSED) or b"#L#" in frame


def _fit_to_log(frame: bytes) -> bytes:
    return frame[:3] if _may_hold_password(frame) else frame


def app(
    *, admit: Admit | None = None, on_reading: OnReading | None = None, password: str | None = None
) -> App:
    """With `password`, every login must give it, and datagrams, which have none, are refused."""
    if password is not None and not (isinstance(password, str) and password):
        raise StartupError("wialon's password must be text, and not empty.")
    app = ProtocolApp(NAME, FRAMING, admit, on_reading)
    app.authenticates = password is not None  # So that no open port can take its ids.
    app.public_start = BEFORE_PASSWORD

    @app.login(secret=_may_hold_password)
    def login(connection: Connection, frame: bytes) -> Accept | Reject:
        try:
            version, id, given = _credentials(unpack(frame))
        except Damaged as damage:
            reply = damage.reply if isinstance(damage, BadCrc) else _reply(b"L", b"0")
            return app.turn_away(connection, str(damage), reply)
        if password is not None and not hmac.compare_digest(given, password.encode()):
            return app.turn_away(connection, f"{id!r} gave a wrong password", _reply(b"L", b"01"))
        connection.state[VERSION] = version
        return app.decide(connection, id, _reply(b"L", b"1"), _reply(b"L", b"0"))

    @app.identify_datagram
    def identify(connection: Connection, datagram: bytes) -> str:
        if password is not None:
            raise Refused("a datagram has no password")
        try:
            head = HEAD.match(_inflated(datagram) if datagram.startswith(COMPRESSED) else datagram)
        except Damaged as damage:
            raise Refused(str(damage)) from None
        if head is None or not head[2]:
            raise Refused("it names no device")
        return app.admitted(head[2].decode())

    @app.message
    def handle(device: Device, frame: bytes) -> bytes | None:
        if app.discard_after_other_login(device, _fit_to_log(frame)):
            return None
        try:
            packet = unpack(frame, device.connection.state.get(VERSION, ""))
            if packet.kind == b"L":
                device.connection.state[VERSION], id, _ = _credentials(packet)
                if id != device.id:
                    app.refuse_other_login(device, _fit_to_log(frame))
                    return _reply(b"L", b"0")
            elif LOGIN_START.search(packet.body):  # Stored, it would give the password away.
                raise Damaged("a login cuts it short")
        except Damaged as damage:
            device.discard(_fit_to_log(frame), str(damage))
            return damage.reply if isinstance(damage, BadCrc) else None
        app.store_once(device, frame, _readings(packet, device.id))
        return _acknowledgement(packet)

    @app.job
    def command(device: Device, text: str) -> str:
        """Send a message to the driver. The protocol has no answer to it."""
        if not text or not text.isprintable():
            raise ValueError("a message is one line of printable text")
        device.send(b"#M#%b\r\n" % text.encode())
        return "sent"

    return app
