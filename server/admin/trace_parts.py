"""One process's part of a trace. Times are nanoseconds on the machine's monotonic clock."""

import asyncio
from collections.abc import Iterator

from msgspec import Struct

from bucketwheel.fastcore.clock import now_ns
from bucketwheel.fastcore.trace import Recording
from bucketwheel.server.runtime import Runtime

MOST_TURNS = 100_000  # Finished ones, in a whole trace. Each takes 56 bytes while it records.
# Rows between pauses: a few milliseconds of work. With the longest ids they still fit in one
# message between workers.
PAGE_ROWS = 1000

Row = tuple[str | None, int, int, int, int, int, int]  # As Recording.rows() describes.


class PartHeader(Struct):
    paradigm_before: str
    paradigm: str
    dropped: int
    complete_until: int | None


class TracePart(Struct):
    header: PartHeader
    pages: Iterator[list[Row]]


async def record_part(runtime: Runtime, ends_at: int, most: int) -> TracePart:
    """Record this process's turns until that time. Any loop may await it."""
    engine, paradigm_before = runtime.running_engine, runtime.paradigm_name
    recording = Recording(engine.tracer, ends_at, most)
    try:
        await _sleep_until(ends_at)
    finally:
        recording.close(engine.unfinished_turns())
    header = PartHeader(
        paradigm_before, runtime.paradigm_name, recording.dropped, recording.complete_until
    )
    starts = range(0, len(recording), PAGE_ROWS)
    return TracePart(header, (recording.rows(start, start + PAGE_ROWS) for start in starts))


async def _sleep_until(time: int) -> None:
    while (left := time - now_ns()) > 0:  # uvloop's timers can be a millisecond early.
        await asyncio.sleep(max(left / 1e9, 0.001))
