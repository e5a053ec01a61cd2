"""The file that `tap -o` writes and `replay` reads: JSON Lines, a header and then the events."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from bucketwheel.clients.tap import Event

FORMAT = "bucketwheel-capture"
VERSION = 1
LONGEST_LINE_BYTES = 16 << 20

ConnectionKey = tuple[str | None, str]


class CaptureError(Exception):
    """The message is one line that names the cause."""


class CapturedEvent(msgspec.Struct):
    """The fields that a replay uses."""

    kind: str
    node: str | None = None
    connection: str = ""
    peer: str = ""
    device: str | None = None
    transport: Literal["tcp", "tls", "udp"] = "tcp"
    was_open: bool = False
    hex: str = ""
    masked: Annotated[int, msgspec.Meta(ge=0)] = 0
    is_frame: bool = False
    is_padding: bool = False

    @property
    def key(self) -> ConnectionKey:
        return self.node, self.connection

    @property
    def data(self) -> bytes:
        return bytes.fromhex(self.hex)


class CaptureWriter:
    def __init__(self, path: Path) -> None:
        """Replaces an earlier capture, and no other file. Raises CaptureError."""
        self._path = path
        try:
            if path.exists() and not (path.is_file() and _is_replaceable(path)):
                raise CaptureError(f"{path} exists, and is not a capture. Choose another name.")
            # A new file, with mode 600: another user may have the old one open already.
            descriptor, name = tempfile.mkstemp(dir=path.parent)
            self._file = os.fdopen(descriptor, "wb", buffering=0)
            Path(name).replace(path)
        except OSError as error:
            raise CaptureError(f"Cannot write {path}: {error.strerror}.") from None
        self.write([{"format": FORMAT, "version": VERSION}])

    def write(self, events: Iterable[Event]) -> None:
        lines = memoryview("".join(f"{json.dumps(each)}\n" for each in events).encode())
        try:
            while lines:
                lines = lines[self._file.write(lines) :]
        except OSError as error:
            raise CaptureError(f"Cannot write {self._path}: {error.strerror}.") from None

    def close(self) -> None:
        self._file.close()


def read_capture(path: Path) -> Iterator[tuple[int, CapturedEvent]]:
    """Each event, with the number of its line. Raises CaptureError."""
    try:
        with path.open("rb") as file:
            lines = enumerate(iter(lambda: file.readline(LONGEST_LINE_BYTES), b""), 1)
            filled = ((number, line) for number, line in lines if line.strip())
            _check_header(path, next(filled, (0, b""))[1])
            for number, line in filled:
                try:
                    event = msgspec.convert(json.loads(line), CapturedEvent)
                    if event.masked > len(event.data):
                        raise ValueError("it masks more bytes than it has")
                except (ValueError, RecursionError, msgspec.ValidationError) as error:
                    raise CaptureError(f"Line {number} of {path} is damaged: {error}.") from None
                yield number, event
    except OSError as error:
        raise CaptureError(f"Cannot read {path}: {error.strerror}.") from None


def _is_replaceable(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.readline(256)
    return not start or FORMAT.encode() in start


def _check_header(path: Path, line: bytes) -> None:
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise CaptureError(f"{path} is not a capture. Make one with `bucketwheel tap -o FILE`.")
    if (version := header.get("version")) != VERSION:
        raise CaptureError(
            f"{path} has format {version!r:.20}, and this release reads format {VERSION}."
        )
