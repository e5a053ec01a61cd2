"""The clock that fastcore stamps frames with. On some systems time.monotonic() is another."""

import time


def now() -> float:
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def now_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)
