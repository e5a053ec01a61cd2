"""The collector's protocol. It is an ordinary App, which puts each line to app.readings.

HELLO meter-1   ->  OK
21.5            ->  OK, once the line is on disk
(a blank line)  ->  no reply
ACK 17          ->  no reply; stored like a reading, unless a command waits for it
HELLO meter-1   ->  OK again, and it is not stored
HELLO meter-2   ->  ERR, as do the lines behind it, and the connection is closed
anything wrong  ->  ERR <cause>
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import msgspec

from bucketwheel.fastcore.turn import current_turn
from bucketwheel.server import (
    App,
    BadRecord,
    Connection,
    Device,
    FramingError,
    Lines,
    Raw,
    Reading,
    Settings,
)
from bucketwheel.server.collector.admission import (
    BEFORE_TOKEN,
    OTHER_ID,
    HelloCheck,
    is_hello,
    is_hello_of,
)
from bucketwheel.server.readings.service import FolderReadings
from bucketwheel.server.storage import reserve_numbers, write_lock

BATCH_LINES = 1000  # A device that does not wait pays for one turn in this many lines.
STORE_SECONDS = 5.0  # How long a line waits for a disk that takes nothing, before it gets ERR.
BLANK = b" \t"

OK = b"OK"
REFUSED = "refused"  # A key of connection.state: it has sent a HELLO with another id.
NUMBERS_FILE = "commands.db"
NUMBERS_AT_ONCE = 1000  # They share one sync. A restart skips those that were left.
ANSWER_SECONDS = 10.0


def collector(data_dir: str | os.PathLike[str]) -> App:
    """Return an App that stores readings in data_dir, which must exist when the server starts."""
    app = App(framing=Lines())
    app.name = "collector"
    app.ignored_settings = ("allow_devices",)
    app.readings = FolderReadings(Path(data_dir), timeout=STORE_SECONDS)
    commander = Commander(Path(data_dir, NUMBERS_FILE))
    admission = HelloCheck()

    @app.setup
    def set_up(settings: Settings, hosts: list[str]) -> None:
        admission.set_up(settings, hosts)
        app.authenticates = settings.device_secret_file is not None
        commander.is_shared = settings.processes is not None
        commander.cluster_lock = app.lock("command-numbers") if settings.etcd else None
        if settings.store is not None:  # It will be back, and a one-way sender does not resend.
            app.readings.timeout = None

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
        put, id, now = app.readings.put, device.id, time.time()
        for line in lines:
            if line.strip(BLANK):
                put(Reading(id, line, "collector", "line", received_at=now))
        return [OK if gets_reply(line) else None for line in lines]

    @app.job
    def command(device: Device, text: OneLine) -> str:
        """Send `CMD <n> <text>`, and wait for `ACK <n>`."""
        return commander.send(device, text)

    app.login(secret=is_hello)(admission.hello)
    app.public_start = BEFORE_TOKEN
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
    reply = b"ERR internal error"
    if isinstance(error, TimeoutError | BadRecord) and (turn := current_turn()):
        device = turn.device
        # Every line of the call comes here, with those that were not to be stored.
        if is_hello(line):
            return OK if is_hello_of(device.id, line) else OTHER_ID
        cause = "the database refused it" if isinstance(error, BadRecord) else _cause(error)
        if line.strip(BLANK):
            device.discard(line, f"not stored: {cause}")
        reply = f"ERR not stored: {cause}".encode()
    return reply if gets_reply(line) else Raw(b"")


def _cause(timeout: TimeoutError) -> str:
    """The store's last error, on one line and without the name of its class."""
    return " ".join(re.sub(r"\A[\w.]+: ", "", str(timeout)).split())


# Checked when the job is submitted. After a line break, a device would read a second frame.
OneLine = Annotated[str, msgspec.Meta(pattern=r"(?#one line, with no line break)\A[^\r\n]*\Z")]

ACK = re.compile(rb"[ \t]*ACK[ \t]+(\d+)(?:[ \t]|\Z)", re.IGNORECASE)


class Commander:
    """Sends `CMD <n> <text>`, and blocks until `ACK <n>`. For any thread but a worker.

    No n is used twice in a data folder, or in a cluster, so an answer that comes late, even after a
    restart or on another node, can never pass for another command's.
    """

    def __init__(self, path: Path) -> None:
        self.is_shared = False  # Whether other processes take numbers from the file too.
        self.cluster_lock: AbstractContextManager[int] | None = None  # If nodes share no folder.
        self._path = path
        self._lock = threading.Lock()  # Guards the next two.
        self._numbers: Iterator[int] = iter(())
        self._highest = 0  # Reserved by this process, in case the file is removed or replaced.

    def send(self, device: Device, text: OneLine) -> str:
        """Return the line that acknowledges it."""
        number = b"%d" % self._next_number()

        def is_answer(line: bytes) -> bool:
            return (ack := ACK.match(line)) is not None and ack[1] == number

        command = b"CMD %b %b" % (number, text.encode())
        answer = device.ask(command, match=is_answer, timeout=ANSWER_SECONDS)
        return answer.decode(errors="backslashreplace")

    def _next_number(self) -> int:
        with self._lock:
            while (number := next(self._numbers, None)) is None:
                self._numbers = iter(self._reserve())
            return number

    def _reserve(self) -> range:
        if self.cluster_lock is not None:
            with self.cluster_lock as token:  # No other holder has had it, or will.
                return range(token * NUMBERS_AT_ONCE, (token + 1) * NUMBERS_AT_ONCE)
        with write_lock(self._path, self.is_shared) as lock, lock:
            numbers = reserve_numbers(self._path, NUMBERS_AT_ONCE, above=self._highest)
        self._highest = numbers[-1]
        return numbers
