"""One more device, on a thread, which sends the costly line again as soon as it is answered."""

import threading
from contextlib import closing

from bucketwheel.loadtest.benchmarks.handlers import HOG_LINE
from bucketwheel.loadtest.load import ECHO, Load, new_generator

SLICE_SECONDS = 0.02
LOAD = Load(devices=1, frames=[HOG_LINE], expect=ECHO)


class Hog:
    """It runs from when it is made until close()."""

    def __init__(self, port: int) -> None:
        self.was_answered = False  # Rightly, every time. Known after close().
        self._generator = new_generator(port, LOAD)
        self._generator.join(LOAD.timeout)
        self._generator.start()  # Here, so that the others get no head start.
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="hog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _repeat(self) -> None:
        with closing(self._generator) as generator:
            while not self._stop.is_set():
                generator.run(SLICE_SECONDS)
            generator.finish(LOAD.timeout)
            self.was_answered = not generator.errors()
