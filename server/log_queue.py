"""Queue log messages, so that a destination that blocks, such as a full pipe, holds up nobody.

put() never waits for the destination, and is safe in a signal handler. The queue's own thread does
the writing. A full queue drops its oldest messages, since the newest say why a server stopped.
Drops are counted, and reported in the log at the place of the gap.

A forked child has no such thread, and the lock may have been held at the fork. So a child writes
directly, as does everyone once the queue is closed.
"""

import contextvars
import copy
import io
import logging
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Generic, TextIO, TypeVar

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.forks import stop_signals_blocked
from bucketwheel.server.logs import log

CAPACITY_BYTES = 4 * 2**20
BATCH_BYTES = select.PIPE_BUF  # No other process's output can land inside a write of this size.
FLUSH_SECONDS = 2.0
DROPPED = "%d log messages were dropped, because the log's destination did not take them"

T = TypeVar("T")
# Estimates of the memory that a message holds in a queue, beyond its text.
TEXT_OVERHEAD_BYTES = 100
RECORD_OVERHEAD_BYTES = 1024
TRACEBACK_BYTES = 16 * 1024

_queues: list["LogQueue[Any]"] = []  # Those that are open or still writing, oldest first.
_dropped_lock = threading.RLock()
_dropped = 0


class LogQueue(Generic[T]):
    def __init__(self, write: Callable[[list[T]], None], describe_gap: Callable[[int], T]) -> None:
        """`describe_gap` makes the message that says how many were dropped."""
        self._write = write
        self._describe_gap = describe_gap
        self._pid = os.getpid()
        self._changed = threading.Condition()  # Reentrant, for signal handlers. Guards the rest.
        self._waiting: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._unreported = 0
        self._is_writing = False
        self._is_closed = False
        self._thread = NamedThread("log", self._run)
        # It inherits the mask, and must not take a signal that the main thread is holding back.
        with stop_signals_blocked():
            self._thread.start()
        _queues.append(self)

    def put(self, message: T, size: int) -> None:
        """`size` is about how many bytes of memory the message holds."""
        if os.getpid() != self._pid or not self._append(message, size):
            self._try_write([message])
        elif self._bytes > CAPACITY_BYTES // 2:
            time.sleep(0)  # Release the GIL, which may be all that the queue's thread lacks.

    def flush(self, deadline: float) -> bool:
        """Wait until all is written. False if the deadline came first."""
        if os.getpid() != self._pid:
            return True
        with self._changed:
            return self._changed.wait_for(
                lambda: not (self._waiting or self._is_writing), deadline - time.monotonic()
            )

    def close(self) -> None:
        """Have the thread end once it has written what waits."""
        if os.getpid() != self._pid:
            return
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            is_idle = not (self._waiting or self._is_writing)
        if is_idle:
            self._thread.join()

    def _append(self, message: T, size: int) -> bool:
        with self._changed:
            if self._is_closed:
                return False
            while self._waiting and self._bytes + size > CAPACITY_BYTES:
                self._pop()
                self._count_drops(1)
            self._waiting.append((message, size))
            self._bytes += size
            self._changed.notify_all()
            return True

    def _pop(self) -> T:
        message, size = self._waiting.popleft()
        self._bytes -= size
        return message

    def _count_drops(self, count: int) -> None:
        global _dropped
        self._unreported += count
        with _dropped_lock:
            _dropped += count

    def _run(self) -> None:
        while self._write_batch():
            pass
        _queues.remove(self)

    def _write_batch(self) -> bool:
        """False once the queue is closed and empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if not self._waiting:
                return False
            self._is_writing = True
            gap, bytes_before = self._unreported, self._bytes
            batch = [self._pop()]
            while self._waiting and bytes_before - self._bytes + self._waiting[0][1] <= BATCH_BYTES:
                batch.append(self._pop())
        is_reported = gap > 0 and self._try_write([self._describe_gap(gap)])
        is_written = self._try_write(batch)
        with self._changed:
            self._unreported -= gap if is_reported else 0
            self._count_drops(0 if is_written else len(batch))
            self._is_writing = False
            self._changed.notify_all()
        return True

    def _try_write(self, batch: list[T]) -> bool:
        with suppress(Exception, SystemExit):  # The log is the only place to report it.
            self._write(batch)
            return True
        return False


def dropped_log_messages() -> int:
    """By all the queues of this process."""
    return _dropped


def flush_logs() -> bool:
    """Wait up to FLUSH_SECONDS for every queue. False if any still has messages to write."""
    deadline = time.monotonic() + FLUSH_SECONDS
    # Newest first, since a newer queue may write into an older one.
    flushed = [queue.flush(deadline) for queue in _queues[::-1]]
    return all(flushed)


def close_logs() -> None:
    for queue in _queues[:]:
        queue.close()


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
