"""A bounded queue between those who log and a destination that may block, such as a full pipe.

put() never waits for the destination, and is safe in a signal handler. The queue's own thread does
the writing. A full queue drops its oldest messages, since the newest say why a server stopped.
Drops are counted, and reported in the log at the place of the gap.

A forked child has no such thread, and the lock may have been held at the fork. So a child writes
directly, as does everyone once the queue is closed.
"""

import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.signals import stop_signals_blocked

CAPACITY_BYTES = 4 * 2**20
BATCH_BYTES = select.PIPE_BUF  # No other process's output can land inside a write of this size.
FLUSH_SECONDS = 2.0
DROPPED = "%d log messages were dropped, because the log's destination did not take them"

T = TypeVar("T")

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
