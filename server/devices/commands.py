"""Send a device a command, and catch its answer. Only ask() blocks.

The reader offers each of the device's frames to the pending command before it posts it. So the
answer is found at once, however long the device's handler takes, and never reaches that handler.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from bucketwheel.fastcore.clock import now
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.server.devices.connection import Connection, sent_commands
from bucketwheel.server.errors import NotSent

Match = Callable[[bytes], object]


class Recipient(Protocol):
    """What this module uses of a Device."""

    id: str
    _answers: int
    _mailbox: Mailbox
    _connections: dict[Connection, None]

    @property
    def _current(self) -> Connection: ...


class Busy(TimeoutError):
    """Another command to the device awaits its answer, so nothing was sent."""


# Guards the pending commands of every mailbox and connection. Commands are far fewer than frames,
# so one lock is enough.
_changed = threading.Condition()


@contextmanager
def counted_here(function: Callable[[], Any]) -> Iterator[Callable[[], Any]]:
    """Wrap a function for another thread, so that the commands it sends count as this thread's."""
    sent = 0

    def counted() -> Any:
        nonlocal sent
        before = sent_commands.count
        try:
            return function()
        finally:
            sent = sent_commands.count - before

    try:
        yield counted
    finally:
        sent_commands.count += sent


class PendingCommand:
    def __init__(
        self, device: Recipient, connection: Connection, match: Match | None, takes: bool
    ) -> None:
        self.connection = connection
        self.outcome: Future[bytes] = Future()
        self._device = device
        self._id = device.id
        self._match = match
        self._takes = takes
        self._asked_at = now()

    def __call__(self, connection: Connection, frame: bytes, read_at: float) -> bool:
        """On the reader: whether this takes the frame."""
        # Under UDP the answer may come from a new port.
        is_ours = connection is self.connection or (
            connection.transport == self.connection.transport == "udp"
        )
        if not is_ours or read_at < self._asked_at:
            return False
        try:
            if self.outcome.done() or not (self._match is None or self._match(frame)):
                return False
        except BaseException as error:
            self._fail(error)
            return False
        with _changed:  # Or a time-out could slip in between, and the frame would be lost.
            if self.outcome.done():
                return False
            self._device._answers += 1
            self.outcome.set_result(frame)
            return self._takes

    def hang_up(self) -> None:
        self._fail(ConnectionError(f"{self._id!r} disconnected before it answered"))

    def result_after(self, timeout: float) -> bytes:
        """The wait is over: return the answer if it has come, even just now, or else raise."""
        self._fail(TimeoutError(f"{self._id!r} did not answer within {timeout:g} s"))
        return self.outcome.result()

    def _fail(self, error: BaseException) -> None:
        with _changed:
            if not self.outcome.done():
                self.outcome.set_exception(error)


@contextmanager
def asked(
    device: Recipient, data: bytes, match: Match | None, *, takes: bool = True, max_wait: float = 0
) -> Iterator[PendingCommand]:
    """Send data, and await its answer during the block. Raises Busy or ConnectionError.

    Waits up to `max_wait` for an earlier command to finish. Unless it `takes` its answer, that
    frame goes on to the handler too.
    """
    mailbox = device._mailbox
    with _changed:
        if not _changed.wait_for(lambda: mailbox.pending_command is None, max_wait):
            raise Busy(f"{device.id!r} had another ask open all the time; nothing was sent")
        connection = device._current
        pending_command = mailbox.pending_command = PendingCommand(device, connection, match, takes)
        connection._add_pending_command(pending_command)
    outbound = connection._outbound
    outbound.expect_answers(1)
    try:
        try:
            # The reader ends the input and then looks for pending commands. We do the reverse, so
            # one of us sees the other.
            if not (outbound.can_receive and device._connections):
                raise ConnectionError("it is offline")
            outbound.send(data)
        except ConnectionError as error:
            raise NotSent(f"cannot send to {device.id!r}: {error}", device.id) from None
        sent_commands.count += 1
        yield pending_command
    finally:
        outbound.expect_answers(-1)
        with _changed:
            mailbox.pending_command = None
            connection._remove_pending_command(pending_command)
            _changed.notify_all()


def ask(device: Recipient, data: bytes, match: Match | None, timeout: float, takes: bool) -> bytes:
    deadline = time.monotonic() + timeout
    with asked(device, data, match, takes=takes, max_wait=timeout) as pending_command:
        with suppress(TimeoutError):
            pending_command.outcome.exception(max(0, deadline - time.monotonic()))
        return pending_command.result_after(timeout)


def hang_up(device: Recipient, connection: Connection) -> None:
    """The connection no longer carries the device, so an answer cannot come on it."""
    if (
        pending_command := device._mailbox.pending_command
    ) and pending_command.connection is connection:
        pending_command.hang_up()
