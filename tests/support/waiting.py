"""Waiting without guessing how long things take. Every wait fails after PATIENCE seconds."""

import threading
import time

PATIENCE = 15.0
# How long to watch for something that must not happen. A busy machine can hide a fault from such
# a watch, but cannot fail a correct server.
GLANCE = 0.02


def eventually(condition, patience=PATIENCE):
    """Return the first true value of condition()."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)
    return value


def stays(condition):
    """Whether condition() is true both now and a moment later."""
    if not condition():
        return False
    time.sleep(GLANCE)
    return condition()


def settled(measure):
    """Return measure() once it has stopped changing."""

    def steady():
        value = measure()
        return stays(lambda: measure() == value) and [value]

    return eventually(steady)[0]


class Gate:
    """Holds the hooks that call wait() until the test opens it."""

    def __init__(self):
        self._arrivals = []
        self._open = threading.Event()

    @property
    def arrivals(self):
        return len(self._arrivals)

    @property
    def is_open(self):
        return self._open.is_set()

    def wait(self):
        self._arrivals.append(None)
        self._open.wait()

    def expect(self, arrivals=1):
        """Return once this many hooks have reached the gate."""
        eventually(lambda: self.arrivals >= arrivals)

    def open(self):
        self._open.set()
