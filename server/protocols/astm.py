"""ASTM E1381 (LIS01), carrying the records of E1394 (LIS02). Each message is one reading.

ENQ                                 ->  ACK
STX 1 H|... CR ETX checksum CR LF   ->  ACK, or NAK if it is damaged
STX 2 L|1|N CR ETX checksum CR LF   ->  ACK, once the whole message is stored
EOT                                 ->  no reply
"""

import re
import time
from datetime import tzinfo
from itertools import pairwise

from bucketwheel.server import App, CloseReason, Device, Reading
from bucketwheel.server.protocols import lab
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.astm_framer import AstmFramer
from bucketwheel.server.protocols.base import Damaged, OnReading, ProtocolApp, time_zone
from bucketwheel.server.protocols.fields import unknown
from bucketwheel.server.protocols.lab_records import read_astm

FRAMING = AstmFramer()
ENQ, ACK, NAK, EOT, ETX = b"\x05", b"\x06", b"\x15", b"\x04", b"\x03"
FRAME = re.compile(rb"\x02([0-9](.*)([\x03\x17]))([0-9A-Fa-f]{2})\r?\n", re.DOTALL)
# These two start with the CR before the record, since `re` finds a literal many times faster.
HEADER_RECORD = re.compile(rb"\r\n?+(?=[Hh]%b{4})" % lab.MARK)
LAST_RECORD = re.compile(rb"\r\n?[Ll](?:%b[^\r]*+)?(?=\r)" % lab.MARK)

MAX_MESSAGE_BYTES = 4 << 20  # A longer one is stored in pieces.
SILENCE_SECONDS = 30  # After this long, E1381 takes a transfer to have been given up.
TRANSFER = "transfer"  # A key of connection.state.
UNFINISHED = "unfinished"  # A key of device.state: the transfers that hold part of a message.


def decode(
    frame: bytes, device: str = "", zone: tzinfo | None = None, charset: str | None = None
) -> list[Reading]:
    """Of one wire frame, or of all those of a message, joined."""
    first, *frames = frame.strip(ENQ + EOT).split(b"\x02")
    if first:
        raise Damaged("it does not start with STX")
    text = b"".join(text_of(b"\x02" + each) for each in frames)
    return readings_of(text, device, zone, charset)


def text_of(frame: bytes) -> bytes:
    if not (found := FRAME.fullmatch(frame)):
        raise Damaged("it is not STX, a digit, text, ETX or ETB, a checksum and CR LF")
    summed, text, end, checksum = found.groups()
    if sum(summed) % 256 != int(checksum, 16):
        raise Damaged("its checksum is wrong")
    is_ended = end != ETX or text.endswith((b"\r", b"\r\n"))
    return text if is_ended else text + b"\r"  # ETX ends a record too.


def readings_of(
    text: bytes, device: str, zone: tzinfo | None, charset: str | None
) -> list[Reading]:
    """A message starts at each H record."""
    starts = [each.end() - 1 for each in HEADER_RECORD.finditer(b"\r" + text)]
    starts.append(len(text))
    headless = text[: starts[0]]
    readings = [unknown(device, headless, "astm")] if headless.strip() else []
    for start, end in pairwise(starts):
        message = text[start:end]
        kind, sent, data = read_astm(lab.without_nul(lab.decoded(message, charset)[0]), zone)
        readings.append(Reading(device, message, "astm", kind, sent, None, None, data))
    return readings


class Transfer:
    """What one connection has sent since its ENQ."""

    def __init__(self) -> None:
        self.text = bytearray()  # Acknowledged, and not yet stored.
        self.last_frame = b""
        self.heard_at = 0.0

    def complete_bytes(self, more: bytes) -> int:
        """With `more` added, how much of the text would end in an L record."""
        if b"\r" not in more:  # So that a record in many frames is searched only once.
            return 0
        start = self.text.rfind(b"\r") + 1
        ends = [each.end() for each in LAST_RECORD.finditer(b"\r" + self.text[start:] + more)]
        return start + ends[-1] if ends else 0


def app(
    *,
    admit: Admit | None = None,
    on_reading: OnReading | None = None,
    zone: str | None = None,
    charset: str | None = None,
) -> App:
    """`zone` and `charset` are the analysers', since their messages name neither."""
    senders_zone = None if zone is None else time_zone(zone)
    charset = lab.checked_charset(charset)
    app = ProtocolApp("astm", FRAMING, admit, on_reading)
    app.identify(lambda connection, frame: app.sender(connection))

    def store(device: Device, text: bytes | bytearray) -> None:
        app.store(device, readings_of(bytes(text), device.id, senders_zone, charset))

    def give_up(device: Device, transfers: list[Transfer]) -> None:
        """Their frames were acknowledged, and an analyser need not send them again."""
        for transfer in transfers:
            store(device, transfer.text)
        for transfer in transfers:
            transfer.text.clear()
            device.state[UNFINISHED].remove(transfer)

    # A transfer changes only after store() has returned: on_reading may raise Retry, and the frame
    # must not then pass for a repeat.
    @app.message
    def receive(device: Device, frame: bytes) -> bytes | None:
        state, now = device.connection.state, time.monotonic()
        transfer = state.get(TRANSFER) or state.setdefault(TRANSFER, Transfer())
        unfinished = device.state.setdefault(UNFINISHED, set())
        if frame in (ENQ, EOT):
            # The silent ones include those of closed connections, while another stays open.
            silent = (x for x in unfinished if x is transfer or now - x.heard_at > SILENCE_SECONDS)
            give_up(device, list(silent))
            transfer.last_frame = b""
            return ACK if frame == ENQ else None
        if frame == transfer.last_frame:  # Not by its digit, which some analysers use twice.
            return ACK
        try:
            more = text_of(frame)
        except Damaged as damage:
            device.discard(frame, str(damage))
            return NAK
        size = len(transfer.text) + len(more)
        if complete := size if size > MAX_MESSAGE_BYTES else transfer.complete_bytes(more):
            store(device, (transfer.text + more)[:complete])
        transfer.text += more
        del transfer.text[:complete]
        transfer.last_frame, transfer.heard_at = frame, now
        if transfer.text:
            unfinished.add(transfer)
        else:
            unfinished.discard(transfer)
        return ACK

    @app.disconnect
    def disconnect(device: Device, reason: CloseReason) -> None:
        give_up(device, list(device.state.get(UNFINISHED, ())))

    return app
