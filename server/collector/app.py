"""The collector's protocol. It is an ordinary App, and uses nothing that yours cannot.

HELLO meter-1   ->  OK
21.5            ->  OK, once the line is on disk
(a blank line)  ->  no reply
anything wrong  ->  ERR <cause>
"""

import os
from collections.abc import Iterator
from pathlib import Path

from bucketwheel.server import App, Connection, Device, FramingError, Lines, Raw
from bucketwheel.server.collector.admission import Admission
from bucketwheel.server.collector.database import DATABASE_FILE
from bucketwheel.server.collector.writer import NotStored, Writer

BATCH_LINES = 1000  # A device that does not wait pays for one commit in this many lines.
BLANK = b" \t"

OK = b"OK"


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

    admission = Admission()
    app.setup(admission.set_up)
    app.login(secret=True)(admission.hello)
    app.error(refuse)
    return app


def refuse(connection: Connection, line: bytes, error: BaseException) -> bytes:
    if isinstance(error, FramingError):
        return f"ERR {error}".encode()
    return b"ERR internal error" if line.strip(BLANK) else Raw(b"")
