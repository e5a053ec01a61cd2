"""The collector's protocol. It is an ordinary App, and uses nothing that yours cannot.

HELLO meter-1   ->  OK
21.5            ->  OK, once the line is on disk
(a blank line)  ->  no reply
ACK 17          ->  no reply; stored like a reading, unless a command waits for it
HELLO meter-1   ->  OK again, and it is not stored
HELLO meter-2   ->  ERR, as do the lines behind it, and the connection is closed
anything wrong  ->  ERR <cause>
"""

import os
from collections.abc import Iterator
from pathlib import Path

from bucketwheel.server import App, Connection, Device, FramingError, Lines, Raw, Settings
from bucketwheel.server.collector.admission import OTHER_ID, Admission, is_hello, is_hello_of
from bucketwheel.server.collector.commands import ACK, NUMBERS_FILE, Commander, OneLine
from bucketwheel.server.collector.database import DATABASE_FILE
from bucketwheel.server.collector.writer import NotStored, Writer

BATCH_LINES = 1000  # A device that does not wait pays for one commit in this many lines.
BLANK = b" \t"

OK = b"OK"
REFUSED = "refused"  # A key of connection.state: it has sent a HELLO with another id.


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
    def receive(device: Device, lines: list[bytes]) -> list[bytes | None]:
        # One search of the whole batch, so that ordinary lines are not matched one by one.
        if REFUSED not in device.connection.state and b"hello" not in b"\n".join(lines).lower():
            return store(device, lines)
        answers = [answer_unstored(device, line) for line in lines]
        readings = [line for line, answer in zip(lines, answers, strict=True) if answer is None]
        replies = iter(store(device, readings))
        return [next(replies) if answer is None else answer for answer in answers]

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

    app.login(secret=is_hello)(admission.hello)
    app.error(refuse)
    return app


def answer_unstored(device: Device, line: bytes) -> bytes | None:
    """The reply to a second HELLO, or to a line behind a refused one. None for a line to store."""
    connection = device.connection
    if REFUSED not in connection.state:
        if not is_hello(line):
            return None
        if is_hello_of(device.id, line):
            return OK
        connection.state[REFUSED] = True  # Lines that were read before the close still come here.
        connection.close()
    if line.strip(BLANK):
        device.discard(b"HELLO ..." if is_hello(line) else line, "a second HELLO was refused")
    return OTHER_ID if gets_reply(line) else Raw(b"")


def gets_reply(line: bytes) -> bool:
    """A device cannot know whether its ACK came in time, so it never gets a reply to one."""
    return bool(line.strip(BLANK)) and not ACK.match(line)


def refuse(connection: Connection, line: bytes, error: BaseException) -> bytes:
    if isinstance(error, FramingError):
        return f"ERR {error}".encode()
    return b"ERR internal error" if gets_reply(line) else Raw(b"")
