"""Send a device a command and wait for its answer, on a thread that is not a worker.

The reader offers each of the device's frames to the open question before it posts it. So the answer
is found at once, however long the device's handler takes, and never reaches that handler.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.server.devices.connection import Connection

Match = Callable[[bytes], object]


class Commands(threading.local):
    """How many commands this thread has sent that may have arrived, for a job's retries."""

    sent = 0


commands = Commands()

# Guards every mailbox's question. Asks are few beside frames, so one lock does for all.
_changed = threading.Condition()


class Question:
    def __init__(self, connection: Connection, match: Match | None) -> None:
        self.connection = connection
        self.outcome: Future[bytes] = Future()
        self._match = match
        self._asked_at = time.clock_gettime(time.CLOCK_MONOTONIC)  # The reader's clock.

    def __call__(self, connection: Connection, frame: bytes, read_at: float) -> bool:
        """On the reader: whether this takes the frame."""
        if connection is not self.connection or read_at < self._asked_at:
            return False
        try:
            if self.outcome.done() or not (self._match is None or self._match(frame)):
                return False
        except BaseException as error:
            self.fail(error)
            return False
        with _changed:  # Or a time-out could slip in between, and the frame would be lost.
            if self.outcome.done():
                return False
            self.outcome.set_result(frame)
            return True

    def fail(self, error: BaseException) -> None:
        with _changed:
            if not self.outcome.done():
                self.outcome.set_exception(error)


def ask(
    id: str,
    mailbox: Mailbox,
    connection: Callable[[], Connection],
    data: bytes,
    match: Match | None,
    timeout: float,
) -> bytes:
    deadline = time.monotonic() + timeout
    with _changed:
        if not _changed.wait_for(lambda: mailbox.question is None, timeout):
            raise TimeoutError(f"{id!r} had another ask open for {timeout:g} s; nothing was sent")
        question = mailbox.question = Question(connection(), match)
    channel = question.connection._channel
    channel.expect_answers(1)
    try:
        try:
            channel.send(data)
        except ConnectionError as error:
            raise ConnectionError(f"cannot send to {id!r}: {error}") from None
        commands.sent += 1
        try:
            question.outcome.exception(max(0, deadline - time.monotonic()))
        except TimeoutError:
            question.fail(TimeoutError(f"{id!r} did not answer within {timeout:g} s"))
        return question.outcome.result()
    finally:
        channel.expect_answers(-1)
        with _changed:
            mailbox.question = None
            _changed.notify_all()


def hang_up(id: str, mailbox: Mailbox, connection: Connection) -> None:
    """The connection no longer carries the device, so an answer cannot come on it."""
    if (question := mailbox.question) and question.connection is connection:
        question.fail(ConnectionError(f"{id!r} disconnected before it answered"))
