"""Ruptela trackers: records (commands 1 and 68), and text commands. There is no login.

from a tracker   N (2) | IMEI (8) | command | payload | CRC (2)
to a tracker     N (2) | command | payload | CRC (2)
"""

from fastcrc import crc16

from bucketwheel.server import App, Connection, Damaged, Device, Reading, Refused
from bucketwheel.server.protocols import fields
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.avl_records import ruptela_records
from bucketwheel.server.protocols.base import ANSWER_SECONDS, OnReading, ProtocolApp
from bucketwheel.server.protocols.binary_framers import RuptelaFramer

NAME = "ruptela"
FRAMING = RuptelaFramer()

RECORDS, TEXT_ANSWER, FAULT_CODES, IDENTIFICATION, HEARTBEAT, LONG_RECORDS = 1, 7, 9, 15, 16, 68
TEXT_COMMAND = 108


def _packet(command: int, payload: bytes) -> bytes:
    body = bytes([command]) + payload
    return len(body).to_bytes(2) + body + crc16.kermit(body).to_bytes(2)


# Any other command gets no reply: its number plus 100 may be an order, as for a firmware update.
REPLIES = {
    RECORDS: _packet(100, b"\1"),
    LONG_RECORDS: _packet(100, b"\1"),
    FAULT_CODES: _packet(109, b"\1"),
    IDENTIFICATION: _packet(115, b"\1"),
    HEARTBEAT: _packet(116, b"\1"),
}


def decode(frame: bytes) -> list[Reading]:
    """Raises Damaged."""
    return _readings(_checked_imei(frame), frame)


def app(*, admit: Admit | None = None, on_reading: OnReading | None = None) -> App:
    app = ProtocolApp(NAME, FRAMING, admit, on_reading)

    @app.identify
    def sender(connection: Connection, frame: bytes) -> str:
        try:
            return app.admitted(_checked_imei(frame))
        except Damaged as damage:
            raise Refused(damage) from None

    @app.message
    def message(device: Device, frame: bytes) -> bytes | None:
        readings, reply = _readings(device.id, frame), REPLIES.get(frame[10])
        if reply is None:  # It is never resent, so the same bytes again are another event.
            app.store(device, readings)
        else:
            app.store_once(device, frame, readings)
        return reply

    @app.job
    def command(device: Device, text: str) -> str:
        """Send the text of an SMS command, such as version, and return the tracker's answer."""
        answer = device.ask(
            _packet(TEXT_COMMAND, text.encode()),
            match=lambda frame: frame[10] == TEXT_ANSWER,
            timeout=ANSWER_SECONDS,
        )
        return fields.text(answer[11:-2])

    return app


def _checked_imei(frame: bytes) -> str:
    body = frame[2:-2]
    if len(body) < 9 or len(body) != int.from_bytes(frame[:2]):
        raise Damaged("its length is wrong")
    if crc16.kermit(body) != int.from_bytes(frame[-2:]):
        raise Damaged("its CRC is wrong")
    return str(int.from_bytes(body[:8])).zfill(15)


def _readings(device: str, frame: bytes) -> list[Reading]:
    if (records := ruptela_records(device, frame[10:-2])) is not None:
        return records
    command, payload = frame[10], frame[11:-2]
    if command == HEARTBEAT and not payload:
        return []
    if command == TEXT_ANSWER:
        return [Reading(device, frame, NAME, "status", data={"text": fields.text(payload)})]
    return [fields.unknown(device, frame, NAME)]
