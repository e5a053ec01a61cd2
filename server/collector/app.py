"""The collector's protocol. It is an ordinary App, and uses nothing that yours cannot.

HELLO meter-1   ->  OK
21.5            ->  OK, once the line is on disk
(a blank line)  ->  no reply
anything wrong  ->  ERR <cause>
"""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path

from bucketwheel.server import Accept, App, Connection, Device, FramingError, Lines, Raw, Reject
from bucketwheel.server.collector.database import DATABASE_FILE
from bucketwheel.server.collector.writer import NotStored, Writer

BATCH_LINES = 1000  # A device that does not wait pays for one commit in this many lines.
MAX_ID_BYTES = 128  # The id is stored with every reading.
BLANK = b" \t"

OK = b"OK"
BAD_HELLO = b"ERR expected HELLO <device-id>"
BAD_ID = b"ERR a device id is 1 to %d bytes of printable UTF-8, with no spaces" % MAX_ID_BYTES


def collector(data_dir: str | os.PathLike[str]) -> App:
    """Return an App that stores readings in data_dir, which must exist when the server starts."""
    app = App(framing=Lines())
    writer = Writer(Path(data_dir, DATABASE_FILE))

    @app.lifespan
    def open_database() -> Iterator[None]:
        with writer.running():
            yield

    @app.message(batch=BATCH_LINES)
    def store(device: Device, lines: list[bytes]) -> list[bytes | None]:
        readings = [line for line in lines if line.strip(BLANK)]
        try:
            writer.append(device.id, readings)
            reply = OK
        except NotStored as error:
            reply = f"ERR not stored: {error}".encode()
            for line in readings:
                device.discard(line, f"not stored: {error}")
        return [reply if line.strip(BLANK) else None for line in lines]

    app.login(hello)
    app.error(refuse)
    return app


def hello(connection: Connection, line: bytes) -> Accept | Reject | None:
    words = line.removeprefix(codecs.BOM_UTF8).split(maxsplit=2)
    if not words:
        return None
    if len(words) != 2 or words[0].upper() != b"HELLO":
        return Reject(reply=BAD_HELLO)
    name = words[1].decode(errors="surrogateescape")  # A surrogate is not printable.
    if len(words[1]) > MAX_ID_BYTES or not name.isprintable():
        return Reject(reply=BAD_ID)
    return Accept(name, reply=OK)


def refuse(connection: Connection, line: bytes, error: BaseException) -> bytes:
    if isinstance(error, FramingError):
        return f"ERR {error}".encode()
    return b"ERR internal error" if line.strip(BLANK) else Raw(b"")
