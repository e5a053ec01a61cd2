"""The threads that run TLS handshakes, so that the reader can go on with established devices.

Any thread may call, and only close() blocks. A connection has at most one step queued, of at most
4 KiB. No step is refused: while the queue is full, the acceptor leaves new connections waiting.
"""

import os
from collections.abc import Callable
from queue import SimpleQueue

from bucketwheel.paradigms.os_threads import NamedThread

QUEUE_LENGTH = 256
MOST_THREADS = 4
JOIN_SECONDS = 5.0


class Handshakes:
    def __init__(self) -> None:
        self._steps: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[NamedThread] = []
        self._is_closed = False

    @property
    def room(self) -> int:
        return max(QUEUE_LENGTH - self._steps.qsize(), 0)

    def start(self) -> None:
        # OpenSSL computes without the GIL, so leave a core to the established devices.
        for number in range(min(max((os.cpu_count() or 1) - 1, 1), MOST_THREADS)):
            thread = NamedThread(f"handshake-{number + 1}", self._work)
            thread.start()
            self._threads.append(thread)

    def submit(self, step: Callable[[], None]) -> None:
        """The step must not raise."""
        self._steps.put(step)

    def close(self) -> None:
        """Steps that have not begun are dropped, so close their connections first."""
        self._is_closed = True
        for _ in self._threads:
            self._steps.put(None)
        for thread in self._threads:
            thread.join(JOIN_SECONDS)

    def _work(self) -> None:
        while (step := self._steps.get()) and not self._is_closed:
            step()
            del step  # Or an idle thread would keep a closed connection alive.
