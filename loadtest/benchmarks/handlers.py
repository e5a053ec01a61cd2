"""The work that every server under test does for a line. Each handler returns the line it got.

Nothing of the server is imported here, so that a peer's memory is its own.
"""

import json
import time
from collections.abc import Callable

Handler = Callable[[bytes], bytes]

BLOCK_SECONDS = 0.001
WAIT_SECONDS = 0.02
HOG_SECONDS = 0.05
HOG_LINE = b"hog"
REPORT = json.dumps([{"sensor": n, "value": 21.5 + n, "unit": "C"} for n in range(50)])


def echo(line: bytes) -> bytes:
    return line


def block(line: bytes) -> bytes:
    """Wait, as for a database."""
    time.sleep(BLOCK_SECONDS)
    return line


def wait(line: bytes) -> bytes:
    """Wait, as for a web service."""
    time.sleep(WAIT_SECONDS)
    return line


def compute(line: bytes) -> bytes:
    """Parse a report and sum it up, which takes tens of microseconds with the GIL held."""
    sum(reading["value"] for reading in json.loads(REPORT))
    return line


def hog(line: bytes) -> bytes:
    """Echo, except that one device's lines each take a long computation."""
    if line == HOG_LINE:
        end = time.thread_time() + HOG_SECONDS
        while time.thread_time() < end:
            sum(range(1000))
    return line


HANDLERS: dict[str, Handler] = {each.__name__: each for each in (echo, block, wait, compute, hog)}
