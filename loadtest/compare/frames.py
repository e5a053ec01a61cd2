"""Frames as a user types or saves them, checked against the app's own framer."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path

from bucketwheel.clients.errors import quote
from bucketwheel.fastcore import Framer, FrameStream, Raw
from bucketwheel.loadtest.compare.results import CannotCompare
from bucketwheel.loadtest.load import DEVICE, for_device

MAX_FILE_BYTES = 32 * 2**20


def parse(text: str, source: str, *, is_hex: bool) -> bytes:
    data = text.encode(errors="surrogateescape")
    if not is_hex:
        return data
    frame, start = b"", 0
    try:
        for placeholder in DEVICE.finditer(data):
            frame += bytes.fromhex(data[start : placeholder.start()].decode()) + placeholder[0]
            start = placeholder.end()
        return frame + bytes.fromhex(data[start:].decode())
    except ValueError:
        raise CannotCompare(
            f"With --hex, {source} must be pairs of hex digits, such as 01 0a, not {quote(data)}."
        ) from None


def read(path: Path, *, is_hex: bool) -> list[bytes]:
    """One frame to a line. Blank lines are skipped."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CannotCompare(f"Cannot read {path}: {error.strerror}. Check --frames.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise CannotCompare(
            f"{path} is not UTF-8 text. Save it as UTF-8, or write binary frames in hex, one to a "
            "line, and add --hex."
        )
    if len(text) > MAX_FILE_BYTES:
        raise CannotCompare(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Use a sample of it.")
    frames = [
        parse(line, f"line {number} of {path}", is_hex=is_hex)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip()
    ]
    if not frames:
        raise CannotCompare(f"{path} holds no frames. Write one to a line.")
    return frames


def after_login(framing: Framer, login: bytes) -> Framer:
    """A copy of the framer in the state that this login, which must fit it, leaves it in."""
    framer = deepcopy(framing)
    data = bytearray(login if isinstance(login, Raw) else framer.encode(login))
    while data and (used := framer.split(data, False)[1]):
        del data[:used]
    return framer


def fitted(template: bytes, framers: Mapping[int, Framer]) -> bytes:
    """Return it as Raw if it is a whole frame already, or else as it is, to get its markers.

    `framers` has the server's framer for each device to check, by its number. Device 0's adds the
    markers for all of them, as it does in the load.
    """
    framing = framers[0]
    for candidate in Raw(template), template:
        wires = {number: on_the_wire(candidate, number, framing) for number in framers}
        if all(is_frames(wire, 1, framers[number]) for number, wire in wires.items()):
            return candidate
    raise CannotCompare(
        f"{quote(template)} is not exactly one frame to the app's {type(framing).__name__}. "
        "Give one with --send or --login, or several with --frames. For a binary protocol add "
        "--hex, and include any header and checksum that the framer does not add."
    )


def on_the_wire(template: bytes, device: int, framing: Framer) -> bytes:
    return FrameStream(framing).encode(for_device(template, device))


def is_frames(wire: bytes, count: int, framing: Framer) -> bool:
    return len(cut(wire, framing) or ()) == count


def cut(wire: bytes, framing: Framer) -> list[bytes] | None:
    """The frames in these bytes, or None if they are not whole frames."""
    stream = FrameStream(framing)
    stream.feed(bytes(wire))
    try:
        frames = list(iter(stream.next_frame, None))
    except Exception:  # A user's framer may raise anything at bytes that are not meant for it.
        return None
    return None if stream.unfinished or (wire and not frames) else frames
