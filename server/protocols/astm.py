"""ASTM E1381 (LIS01), carrying the records of E1394 (LIS02). Each message is one reading.

ENQ                                 ->  ACK
STX 1 H|... CR ETX checksum CR LF   ->  ACK, or NAK if it is damaged
STX 2 L|1|N CR ETX checksum CR LF   ->  ACK, once the whole message is stored
EOT                                 ->  no reply
"""

import time
from datetime import tzinfo
from functools import partial

from bucketwheel.server import App, CloseReason, Damaged, Device, Reading, Retry
from bucketwheel.server.protocols import lab
from bucketwheel.server.protocols.admission import Admit, log
from bucketwheel.server.protocols.astm_framer import AstmFramer
from bucketwheel.server.protocols.astm_transfers import Transfer, split_messages, text_of
from bucketwheel.server.protocols.base import OnReading, ProtocolApp, time_zone
from bucketwheel.server.protocols.fields import unknown
from bucketwheel.server.protocols.lab_records import read_astm

FRAMING = AstmFramer()
ENQ, ACK, NAK, EOT = b"\x05", b"\x06", b"\x15", b"\x04"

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


def readings_of(
    text: bytes, device: str, zone: tzinfo | None, charset: str | None
) -> list[Reading]:
    headless, *messages = split_messages(text)
    readings = [unknown(device, headless, "astm")] if headless.strip() else []
    for message in messages:
        kind, sent, data = read_astm(lab.decoded(message, charset)[0], zone)
        readings.append(Reading(device, message, "astm", kind, sent, None, None, data))
    return readings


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
    app.identify_connection(app.sender)

    def store(device: Device, text: bytes) -> None:
        app.store(device, readings_of(text, device.id, senders_zone, charset))

    def give_up(device: Device, transfers: list[Transfer]) -> None:
        """Their frames were acknowledged, and an analyser need not send them again."""
        for transfer in transfers:
            try:
                store(device, bytes(transfer.text))
            except Retry:
                raise
            except Exception:  # It has no frame to keep as failed, and would fail each later ENQ.
                log.exception("device %r: on_reading failed on an unfinished message", device.id)
                app.readings.put(unknown(device.id, bytes(transfer.text), "astm"))
        for transfer in transfers:  # Only now, since on_reading may raise Retry.
            transfer.start_again()
            device.state[UNFINISHED].discard(transfer)

    @app.message
    def receive(device: Device, frame: bytes) -> bytes | None:
        state = device.connection.state
        transfer = state.get(TRANSFER) or state.setdefault(TRANSFER, Transfer(MAX_MESSAGE_BYTES))
        is_control = frame in (ENQ, EOT)
        if (is_control or not transfer.text) and (unfinished := device.state.get(UNFINISHED)):
            # The silent ones include those of closed connections, while another stays open.
            limit = time.monotonic() - SILENCE_SECONDS
            give_up(device, [x for x in unfinished if x is transfer or x.heard_at < limit])
        if is_control:
            transfer.start_again()
            return ACK if frame == ENQ else None
        had_text = bool(transfer.text)
        try:
            transfer.add(frame, partial(store, device))
        except Damaged as damage:
            device.discard(frame, str(damage))
            return NAK
        if transfer.text and not had_text:
            device.state.setdefault(UNFINISHED, set()).add(transfer)
        elif had_text and not transfer.text:
            device.state.get(UNFINISHED, set()).discard(transfer)
        return ACK

    @app.disconnect
    def disconnect(device: Device, reason: CloseReason) -> None:
        give_up(device, list(device.state.get(UNFINISHED, ())))

    return app
