"""The collector's commands. Any thread but a worker may send one, and blocks until its answer.

CMD <n> <text>  ->  ACK <n>, and anything more

No n is used twice in a data folder, or in a cluster, so an answer that comes late, even after a
restart or on another node, can never pass for another command's.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import msgspec

from bucketwheel.server import Device
from bucketwheel.server.database import reserve_numbers, write_lock

NUMBERS_FILE = "commands.db"
NUMBERS_AT_ONCE = 1000  # They share one sync. A restart skips those that were left.
ANSWER_SECONDS = 10.0

# Checked when the job is submitted. After a line break, a device would read a second frame.
OneLine = Annotated[str, msgspec.Meta(pattern=r"(?#one line, with no line break)\A[^\r\n]*\Z")]

ACK = re.compile(rb"[ \t]*ACK[ \t]+(\d+)(?:[ \t]|\Z)", re.IGNORECASE)


class Commander:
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
