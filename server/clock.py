"""The clock that fastcore stamps frames with. On some systems time.monotonic() is another."""

import time


def now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)
