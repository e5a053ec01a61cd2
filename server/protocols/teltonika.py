"""Teltonika trackers: records in codecs 8, 8E and 16, and commands in codecs 12, 13 and 14.

    login     00 0F | IMEI                                    ->  01, or 00 to refuse
    packet    00000000 | N (4) | body | CRC (4)               ->  count (4)
    datagram  N (2) | ids (4) | 00 0F | IMEI | body           ->  00 05 | ids (4) | count (1)
    body      codec | count | records | count

A tracker deletes the records that are acknowledged, and sends them again on any other count.
"""

import re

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
from bucketwheel.server.protocols import fields
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.avl_records import teltonika_records
from bucketwheel.server.protocols.base import ANSWER_SECONDS, OnReading, ProtocolApp
from bucketwheel.server.protocols.binary_framers import TeltonikaFramer

NAME = "teltonika"
FRAMING = TeltonikaFramer()

LOGIN = re.compile(rb"\x00\x0f(\d{15})")
DATAGRAM = re.compile(rb"(..)....\x00\x0f(\d{15})(...+)", re.DOTALL)
ADMITTED, NOT_ADMITTED, SEND_AGAIN = b"\1", b"\0", bytes(4)
COUNTS = [count.to_bytes(4) for count in range(256)]

TEXT_CODECS = range(12, 16)  # These get no count, so they are never sent again.
TEXT_OFFSETS = {12: 7, 13: 11, 14: 15}  # Codec 13 has a time before its text, and 14 an IMEI.
COMMAND, ANSWER, WRONG_IMEI = 0x05, 0x06, 0x11


def decode(frame: bytes, device: str = "") -> list[Reading]:
    """Of a login, a packet or a datagram. Only a datagram names its device. Raises Damaged."""
    if LOGIN.fullmatch(frame):
        return []
    device, body = _open_datagram(frame) if any(frame[:2]) else (device, _open_packet(frame))
    return _readings(device, frame, body)


def app(
    *, admit: Admit | None = None, on_reading: OnReading | None = None, command_codec: int = 12
) -> App:
    """With command_codec=14 a command names its IMEI, and another tracker refuses it."""
    if type(command_codec) is not int or command_codec not in (12, 14):
        raise StartupError(f"command_codec must be 12 or 14, not {command_codec!r:.80}.")
    app = ProtocolApp(NAME, FRAMING, admit, on_reading)

    @app.login
    def login(connection: Connection, frame: bytes) -> Accept | Reject:
        if not (found := LOGIN.fullmatch(frame)):
            return app.turn_away(connection, "its first frame is no IMEI", NOT_ADMITTED)
        return app.decide(connection, found[1].decode(), ADMITTED, NOT_ADMITTED)

    @app.identify_datagram
    def sender(connection: Connection, frame: bytes) -> str:
        try:
            return app.admitted(_open_datagram(frame)[0])
        except Damaged as damage:
            raise Refused(damage) from None

    @app.message
    def message(device: Device, frame: bytes) -> bytes | None:
        if app.discard_after_other_login(device, frame):
            return None
        if frame[0] or frame[1]:  # Only a packet starts with zeroes.
            return datagram(device, frame) if len(frame) > 17 else login_again(device, frame)
        try:
            body = _open_packet(frame)
        except Damaged as damage:
            device.discard(frame, str(damage))
            return None if frame[8] in TEXT_CODECS else SEND_AGAIN
        return COUNTS[body[1]] if store(device, frame, body) else None

    def datagram(device: Device, frame: bytes) -> bytes | None:
        _, body = _open_datagram(frame)
        return b"\0\5" + frame[2:6] + body[1:2] if store(device, frame, body) else None

    def login_again(device: Device, frame: bytes) -> bytes:
        if frame[2:].decode() == device.id:
            return ADMITTED
        app.refuse_other_login(device, frame)
        return NOT_ADMITTED

    def store(device: Device, frame: bytes, body: bytes) -> bool:
        """Returns whether the tracker waits for a count."""
        readings = _readings(device.id, frame, body)
        if body[0] in TEXT_CODECS:
            app.store(device, readings)
            return False
        app.store_once(device, body, readings)  # A datagram may be resent under other ids.
        return True

    @app.job
    def command(device: Device, text: str) -> str:
        """Send a command, such as getinfo, and return the tracker's answer."""
        if device.connection.transport == "udp":
            raise ConnectionError("a Teltonika tracker takes commands only over TCP")
        imei = bytes.fromhex(device.id.zfill(16)) if command_codec == 14 else b""
        answer = device.ask(
            _command_packet(command_codec, imei + text.encode()),
            match=lambda frame: _is_answer(frame, command_codec),
            timeout=ANSWER_SECONDS,
        )
        body = _open_packet(answer)
        if body[2] == WRONG_IMEI:
            raise ValueError("the tracker refused the command, since its IMEI is another")
        return fields.text(body[TEXT_OFFSETS[command_codec] : -1])

    return app


def _open_packet(frame: bytes) -> bytes:
    """Returns its body."""
    body = frame[8:-4]
    if len(body) < 3 or len(body) != int.from_bytes(frame[:8]):
        raise Damaged("its length is wrong")
    if crc16.arc(body) != int.from_bytes(frame[-2:]):
        raise Damaged("its CRC is wrong")
    return body


def _open_datagram(frame: bytes) -> tuple[str, bytes]:
    """Returns its IMEI and its body."""
    if not (found := DATAGRAM.fullmatch(frame)):
        raise Damaged("it is no Teltonika datagram")
    if int.from_bytes(found[1]) != len(frame) - 2:
        raise Damaged("its length is wrong")
    return found[2].decode(), found[3]


def _readings(device: str, frame: bytes, body: bytes) -> list[Reading]:
    if (records := teltonika_records(device, body)) is not None:
        return records
    if not _has_text(body):
        return [fields.unknown(device, frame, NAME)]
    time = float(int.from_bytes(body[7:11])) if body[0] == 13 else None
    text = fields.text(body[TEXT_OFFSETS[body[0]] : -1])
    return [Reading(device, frame, NAME, "status", time, data={"text": text})]


def _has_text(body: bytes) -> bool:
    """Whether it is codec, 01, type, size (4), that many bytes, 01."""
    offset = TEXT_OFFSETS.get(body[0])
    return offset is not None and offset < len(body) == int.from_bytes(body[3:7]) + 8


def _command_packet(codec: int, payload: bytes) -> bytes:
    body = bytes([codec, 1, COMMAND]) + len(payload).to_bytes(4) + payload + b"\1"
    return len(body).to_bytes(8) + body + crc16.arc(body).to_bytes(4)


def _is_answer(frame: bytes, codec: int) -> bool:
    try:
        body = _open_packet(frame)
    except Damaged:
        return False
    return body[0] == codec and body[2] in (ANSWER, WRONG_IMEI) and _has_text(body)
