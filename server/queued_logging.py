"""Put a LogQueue in front of a stream, a handler or the server's logger, so that none can block."""

import contextvars
import copy
import io
import logging
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TextIO

from bucketwheel.server.log_queue import DROPPED, FLUSH_SECONDS, LogQueue
from bucketwheel.server.logs import log

# Estimates of the memory that a message holds in a queue, beyond its text.
TEXT_OVERHEAD_BYTES = 100
RECORD_OVERHEAD_BYTES = 1024
TRACEBACK_BYTES = 16 * 1024

Deliver = Callable[[logging.LogRecord], object]


def queued_stream(stream: TextIO, formatter: logging.Formatter) -> TextIO:
    """A stream to the same descriptor. Neither its write() nor its flush() waits."""
    output = _QueuedOutput(stream.fileno(), formatter)
    return io.TextIOWrapper(output, stream.encoding, "backslashreplace", line_buffering=True)


def queue_handler(handler: logging.Handler) -> None:
    """The handler stays on its logger, so its owner can still configure or remove it."""
    if _is_queued(handler) or _writes_to_disk(handler):
        return
    if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
        # Text can be written in batches, so this keeps up with more than a queue of records does.
        handler.setStream(queued_stream(sys.stdout, handler.formatter or logging.Formatter()))
    else:
        handler.handle = _QueuedHandle(handler)  # type: ignore[method-assign]


@contextmanager
def queued_server_log() -> Iterator[None]:
    """During the block, the handlers of the server's logger and its parent run on another thread.

    Leaving waits up to FLUSH_SECONDS for them.
    """
    records = _RecordQueue(lambda record: logging.Logger.callHandlers(log, record))
    _server_queues.append(records)
    try:
        yield
    finally:
        records.queue.flush(time.monotonic() + FLUSH_SECONDS)
        _server_queues.remove(records)
        records.queue.close()


class _QueuedOutput(io.BufferedIOBase):
    def __init__(self, fd: int, formatter: logging.Formatter) -> None:
        self.name = self._fd = fd
        self._queue = LogQueue[bytes](
            self._write_all, lambda count: f"{formatter.format(_gap_record(count))}\n".encode()
        )

    def write(self, data: Any) -> int:
        if data := bytes(data):
            self._queue.put(data, len(data) + TEXT_OVERHEAD_BYTES)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def _write_all(self, messages: list[bytes]) -> None:
        left = memoryview(b"".join(messages))
        while left:
            try:
                left = left[os.write(self._fd, left) :]
            except BlockingIOError:  # Another process has made the shared descriptor non-blocking.
                select.select([], [self._fd], [])


class _RecordQueue:
    def __init__(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self.queue = LogQueue[Callable[[], object]](
            _call_each, lambda count: partial(deliver, _gap_record(count))
        )

    def put(self, record: logging.LogRecord) -> None:
        """The record keeps the text and the context variables that it has now."""
        record = copy.copy(record)
        text = record.getMessage()
        # A formatter may want a message that is no text, such as a dict, as it is.
        record.msg, record.args = text if record.args else copy.copy(record.msg), ()
        size = len(text) + (TRACEBACK_BYTES if record.exc_info else RECORD_OVERHEAD_BYTES)
        self.queue.put(partial(contextvars.copy_context().run, self._deliver, record), size)


class _QueuedHandle:
    """Replaces a handler's handle(): it runs the handler's filters now, and its emit() later."""

    def __init__(self, handler: logging.Handler) -> None:
        self._handler = handler
        self._records = _RecordQueue(self._emit)

    def __call__(self, record: logging.LogRecord) -> bool:
        passed: object = self._handler.filter(record)  # From Python 3.12 it may be a new record.
        try:
            if passed:
                self._records.put(passed if isinstance(passed, logging.LogRecord) else record)
        except Exception:  # Its arguments do not fit its format.
            self._handler.handleError(record)
        return bool(passed)

    def _emit(self, record: logging.LogRecord) -> None:
        self._handler.acquire()
        try:
            self._handler.emit(record)
        finally:
            self._handler.release()


def _is_queued(handler: logging.Handler) -> bool:
    stream = getattr(handler, "stream", None)
    return isinstance(getattr(stream, "buffer", None), _QueuedOutput) or isinstance(
        handler.handle, _QueuedHandle
    )


def _writes_to_disk(handler: logging.Handler) -> bool:
    """A regular file waits for no reader, and an app may rely on it to keep every record."""
    return isinstance(handler, logging.FileHandler) and (
        os.path.isfile(handler.baseFilename) or not os.path.exists(handler.baseFilename)
    )


def _gap_record(count: int) -> logging.LogRecord:
    return log.makeRecord(log.name, logging.WARNING, __file__, 0, DROPPED, (count,), None)


def _call_each(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _call_handlers(record: logging.LogRecord) -> None:
    handlers = log.handlers + logging.root.handlers
    queues = _server_queues[:1]
    # A second queue would only put our records out of order with the app's.
    if not queues or (handlers and all(map(_is_queued, handlers))):
        logging.Logger.callHandlers(log, record)
    else:
        queues[0].put(record)


_server_queues: list[_RecordQueue] = []  # One for each running server. They all use the first.
# This runs after the logger's filters, and leaves its handlers and `propagate` to the program.
log.callHandlers = _call_handlers  # type: ignore[method-assign]
