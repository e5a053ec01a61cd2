"""The collector's protocol. It is an ordinary App, and uses nothing that yours cannot.

HELLO meter-1   ->  OK
21.5            ->  OK, once the line is on disk
(a blank line)  ->  no reply
ACK 17          ->  no reply; stored like a reading, unless a command waits for it
anything wrong  ->  ERR <cause>
"""

import os
from collections.abc import Iterator
from pathlib import Path

from bucketwheel.server import App, Connection, Device, FramingError, Lines, Raw, Settings
from bucketwheel.server.collector.admission import Admission
from bucketwheel.server.collector.commands import ACK, NUMBERS_FILE, Commander, OneLine
from bucketwheel.server.collector.database import DATABASE_FILE
from bucketwheel.server.collector.writer import NotStored, Writer

BATCH_LINES = 1000  # A device that does not wait pays for one commit in this many lines.
BLANK = b" \t"

OK = b"OK"


def collector(data_dir: str | os.PathLike[str]) -> App:
    """Return an App that stores readings in data_dir, which must exist when the server starts."""
    app = App(framing=Lines())
    writer = Writer(Path(data_dir, DATABASE_FILE))
    commander = Commander(Path(data_dir, NUMBERS_FILE))
    admission = Admission()

    @app.setup
    def set_up(settings: Settings, hosts: list[str]) -> None:
        admission.set_up(settings, hosts)
        writer.is_shared = commander.is_shared = settings.processes is not None
        commander.cluster_lock = app.lock("command-numbers") if settings.etcd else None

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
        return [reply if gets_reply(line) else None for line in lines]

    @app.job
    def command(device: Device, text: OneLine) -> str:
        """Send `CMD <n> <text>`, and wait for `ACK <n>`."""
        return commander.send(device, text)

    app.login(secret=True)(admission.hello)
    app.error(refuse)
    return app


def gets_reply(line: bytes) -> bool:
    """A device cannot know whether its ACK came in time, so it never gets a reply to one."""
    return bool(line.strip(BLANK)) and not ACK.match(line)


def refuse(connection: Connection, line: bytes, error: BaseException) -> bytes:
    if isinstance(error, FramingError):
        return f"ERR {error}".encode()
    return b"ERR internal error" if gets_reply(line) else Raw(b"")
