"""One more device, on a thread, which sends the costly line again as soon as it is answered."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bucketwheel.loadtest.benchmarks.handlers import HOG_LINE

WIRE = HOG_LINE + b"\n"
PATIENCE_SECONDS = 10


class Hog:
    def __init__(self, port: int) -> None:
        self.was_answered = False  # Rightly, every time. Known after close().
        self._socket = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="hog", daemon=True)

    @contextmanager
    def hogging(self) -> Iterator[None]:
        """Leaving does not wait for the last reply, since that would delay the other devices."""
        with suppress(OSError):  # The thread finds the same.
            self._socket.sendall(WIRE)
        self._thread.start()
        try:
            yield
        finally:
            self._stop.set()

    def close(self) -> None:
        if self._thread.is_alive():
            self._thread.join()
        self._socket.close()

    def _repeat(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as replies:
            while replies.readline() == WIRE:
                if self._stop.is_set():
                    self.was_answered = True
                    return
                self._socket.sendall(WIRE)
