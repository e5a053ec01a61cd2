"""HL7 v2 over MLLP. Each message names its sender, in MSH-3 and MSH-4, and is one reading.

                   Original mode    Enhanced mode, as MSH-15 and MSH-16 ask
Stored             AA               CA, and then AA
Our own failure    AR               CE
Not HL7            AE
"""

from collections.abc import Callable
from datetime import tzinfo
from typing import Literal

from bucketwheel.server import (
    MLLP,
    App,
    Connection,
    Device,
    FramingError,
    Reading,
    Refused,
    StartupError,
)
from bucketwheel.server.protocols.admission import Admit
from bucketwheel.server.protocols.base import OnReading, ProtocolApp, time_zone
from bucketwheel.server.protocols.fields import unknown
from bucketwheel.server.protocols.hl7_messages import Part, first_part, parts_of
from bucketwheel.server.protocols.lab import checked_charset

# What befell a message: its codes for MSH-15 and for MSH-16, and the ERR segment.
Outcome = tuple[str, str, tuple[int, str] | None]
STORED = "CA", "AA", None
NOT_ADMITTED = "CE", "AR", (207, "The sender is not admitted")
FAILURES: dict[str, Outcome | None] = {
    "AR": ("CE", "AR", (207, "The message was not stored")),
    "AE": ("CE", "AE", (207, "The message was not stored")),
    "silence": None,
}
BATCH_HEAD_BYTES = 2048  # What the reader searches for a batch's first MSH.
NO_HEADER = first_part(b"MSH|^~\\&", None)  # To answer what has none.
FRAMING = MLLP(lenient=True)


def decode(
    frame: bytes, device: str = "", zone: tzinfo | None = None, charset: str | None = None
) -> list[Reading]:
    """Of a block's content. The other arguments serve where a message names none of its own."""
    return readings_of(parts_of(frame, charset), device, zone)


def readings_of(parts: list[Part | bytes], device: str, zone: tzinfo | None) -> list[Reading]:
    return [
        unknown(device, part, "hl7") if isinstance(part, bytes) else part.reading(device, zone)
        for part in parts
        if isinstance(part, bytes) or part.kind == "MSH"
    ]


def acknowledgements(part: Part | bytes, outcome: Outcome, original_mode: bool) -> list[bytes]:
    """Those that a message asks for."""
    accept_code, application_code, error = outcome
    if isinstance(part, bytes):
        assert NO_HEADER is not None
        if error is None:
            is_wide = b"M\0S\0H" in part[:20] or b"M\0\0\0S" in part[:20]
            cause = "UTF16 and UTF32 are not taken" if is_wide else "No readable MSH segment"
            application_code, error = "AE", (100, cause)
        return [NO_HEADER.acknowledgement(application_code, error)]
    if part.fields[9].startswith("ACK"):
        return []
    accept, application = part.fields[15].strip('" '), part.fields[16].strip('" ')
    if original_mode or not (accept or application):
        return [part.acknowledgement(application_code, error)]
    wanted = ("AL", "ER" if error else "SU")
    codes = [accept_code] if accept.upper() in wanted else []
    if application.upper() in wanted and not (error and codes):  # Nothing follows a CE.
        codes.append(application_code)
    return [part.acknowledgement(code, error) for code in codes]


def in_blocks(contents: list[bytes]) -> bytes | None:
    """As one reply, so that they leave in one write. The framer adds the outer markers."""
    return b"\x1c\r\x0b".join(contents) or None


def answer(
    parts: list[Part | bytes], replies: Callable[[Part | bytes], list[bytes]]
) -> bytes | None:
    """A lone message's replies get a block each. A batch's share one, wrapped as it was."""
    if len(parts) == 1 and (isinstance(parts[0], bytes) or parts[0].kind == "MSH"):
        return in_blocks(replies(parts[0]))
    segments: list[bytes] = []
    open_headers: dict[str, Part] = {}
    counts = {"FHS": 0, "BHS": 0}  # Of the file's batches, and of the batch's messages.

    def close(*kinds: str) -> None:
        for kind in kinds:
            if header := open_headers.pop(kind, None):
                segments.append(header.trailer(counts[kind]))
            counts[kind] = 0

    for part in parts:
        if isinstance(part, bytes) or part.kind == "MSH":
            segments += (messages := replies(part))
            counts["BHS"] += len(messages)
        else:
            close("BHS", part.kind)
            counts["FHS"] += part.kind == "BHS"
            open_headers[part.kind] = part
            segments.append(part.answering_header())
    close("BHS", "FHS")
    return in_blocks([b"".join(segments)] if segments else [])


def app(
    *,
    admit: Admit | None = None,
    on_reading: OnReading | None = None,
    zone: str | None = None,
    charset: str | None = None,
    original_mode: bool = False,
    on_failure: Literal["AR", "AE", "silence"] = "AR",
) -> App:
    """`zone` and `charset` are for messages that name none.

    original_mode ignores MSH-15 and MSH-16. on_failure is the answer when the fault is ours.
    """
    senders_zone = None if zone is None else time_zone(zone)
    charset = checked_charset(charset)
    if not isinstance(original_mode, bool):
        raise StartupError(f"original_mode must be true or false, not {original_mode!r:.80}.")
    if on_failure not in tuple(FAILURES):
        raise StartupError(f'on_failure must be "AR", "AE" or "silence", not {on_failure!r:.80}.')
    app = ProtocolApp("hl7", FRAMING, admit, on_reading)

    @app.identify
    def sender(connection: Connection, frame: bytes) -> str:
        part = first_part(frame, charset)
        if part and part.kind != "MSH":  # A batch is its first message's.
            parts = parts_of(frame[:BATCH_HEAD_BYTES], charset)
            part = next((x for x in parts if isinstance(x, Part) and x.kind == "MSH"), part)
        return app.admitted(part.sender) if part and part.sender else app.sender(connection)

    def is_admitted(device: Device, part: Part | bytes) -> bool:
        """A batch may hold the messages of other senders than its first."""
        if isinstance(part, Part) and part.kind == "MSH" and part.sender not in ("", device.id):
            try:
                app.admitted(part.sender)
            except Refused as refusal:
                device.discard(part.raw, str(refusal))
                return False
        return True

    @app.message
    def receive(device: Device, frame: bytes) -> bytes | None:
        parts = parts_of(frame, charset)
        lone = parts[0] if len(parts) == 1 else None
        if isinstance(lone, Part) and lone.kind == "MSH" and lone.sender == device.id:
            app.store_once(device, frame, [lone.reading(device.id, senders_zone)])
            return in_blocks(acknowledgements(lone, STORED, original_mode))
        refused = {part for part in parts if not is_admitted(device, part)}
        admitted, written = parts, frame
        if refused:  # If their senders are admitted later, the same block is no repeat.
            admitted = [part for part in parts if part not in refused]
            written = b"".join(x if isinstance(x, bytes) else x.raw for x in admitted)
        app.store_once(device, written, readings_of(admitted, device.id, senders_zone))
        return answer(
            parts,
            lambda x: acknowledgements(x, NOT_ADMITTED if x in refused else STORED, original_mode),
        )

    @app.error
    def refuse(connection: Connection, frame: bytes, error: BaseException) -> bytes | None:
        """With no answer the frame is kept as failed, as it must be unless its sender is told."""
        if isinstance(error, FramingError) or (outcome := FAILURES[on_failure]) is None:
            return None
        parts = parts_of(frame, charset)
        replies = {
            part: acknowledgements(part, outcome, original_mode)
            for part in parts
            if isinstance(part, bytes) or part.kind == "MSH"
        }
        return answer(parts, replies.__getitem__) if all(replies.values()) else None

    return app
