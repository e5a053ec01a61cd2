"""Find the numbers in readings, to chart them. No I/O."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from bucketwheel.clients.admin import Json

MOST_FIELDS = 200
LONGEST_LINE = 4096  # Characters of a payload that are searched.
DEEPEST = 4
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
# A unit may follow the number, as in 21.5C. An address, a date or a time is not a number.
PAIR = re.compile(rf"(?<![^\s,;&|])([^\s,;&|=]+)=({NUMBER})(?:[^\W\d_]|[%°/])*(?![^\s,;&|])")
LONE_NUMBER = re.compile(rf"\s*{NUMBER}\s*")

Points = list[tuple[float, float]]


def series_of(readings: Iterable[Json]) -> dict[str, Points]:
    """Each field's values in order of time, which is the device's own if it gave one."""
    series: dict[str, Points] = {}
    for reading in sorted(readings, key=time_of):
        for name, value in dict(_numbers(reading)).items():
            if math.isfinite(value) and (name in series or len(series) < MOST_FIELDS):
                series.setdefault(name, []).append((time_of(reading), value))
    return series


def time_of(reading: Json) -> float:
    return float(reading["received_at"] if reading["time"] is None else reading["time"])


def has_lone_point(points: Iterable[tuple[int, float | None]]) -> bool:
    """No line reaches one between two gaps, as each latency is when devices seldom report."""
    runs = groupby(points, key=lambda point: point[1] is not None)
    return any(has_values and len(list(run)) == 1 for has_values, run in runs)


def _numbers(reading: Json) -> Iterator[tuple[str, float]]:
    line = reading["payload"] or ""
    if len(line) > LONGEST_LINE:  # Cut at a space, so as not to cut a number.
        line = line[:LONGEST_LINE].rpartition(" ")[0]
    if LONE_NUMBER.fullmatch(line):
        yield "value", float(line)
    yield from ((name, float(number)) for name, number in PAIR.findall(line))
    yield from _in_data(reading["data"] or {}, "", DEEPEST)
    yield from _in_data({name: reading[name] for name in ("latitude", "longitude")}, "", 1)


def _in_data(data: Json, prefix: str, depth: int) -> Iterator[tuple[str, float]]:
    for name, value in data.items():
        if isinstance(value, dict) and depth > 1:
            yield from _in_data(value, f"{prefix}{name}.", depth - 1)
        elif isinstance(value, int | float) or (
            isinstance(value, str) and LONE_NUMBER.fullmatch(value)
        ):
            with suppress(OverflowError, ValueError):
                yield prefix + name, float(value)
