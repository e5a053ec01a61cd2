"""One more device, on a thread, which sends the costly line again as soon as it is answered."""

import socket
import threading
from contextlib import suppress

from bucketwheel.loadtest.benchmarks.handlers import HOG_LINE

WIRE = HOG_LINE + b"\n"
PATIENCE_SECONDS = 10


class Hog:
    """It runs from when it is made until close()."""

    def __init__(self, port: int) -> None:
        self.was_answered = False  # Rightly, every time. Known after close().
        self._socket = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self._socket.sendall(WIRE)  # Here, so that the others get no head start.
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="hog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()
        self._socket.close()

    def _repeat(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as replies:
            while replies.readline() == WIRE:
                if self._stop.is_set():
                    self.was_answered = True
                    return
                self._socket.sendall(WIRE)
