"""Coordinates, times and units, as the trackers' protocols write them. No I/O.

A parser here raises ValueError for a field that it cannot read, unless it says otherwise.
"""

import math
from datetime import UTC, datetime
from typing import Any

from bucketwheel.server import Reading

KMH_PER_KNOT = 1.852


def degrees(text: str, hemisphere: str) -> float:
    """From ddmm.mmmm, whose degrees may be padded with spaces or absent, and N, S, E or W."""
    whole, _, fraction = text.strip().partition(".")
    if hemisphere not in ("N", "S", "E", "W") or not (whole + fraction).isdecimal():
        raise ValueError(f"{text + hemisphere!r:.40} is no coordinate")
    value = float(whole[:-2] or 0) + float(f"{whole[-2:]}.{fraction}") / 60
    return -value if hemisphere in "SW" else value


def seconds(year: int, month: int, day: int, hour: int, minute: int, second: int) -> float:
    """Unix seconds, of a time in UTC. A year below 100 counts from 2000."""
    year += 2000 if year < 100 else 0
    return datetime(year, month, day, hour, minute, second, tzinfo=UTC).timestamp()


def number(text: str) -> float | None:
    """None for a field that is empty or odd, since that must never cost the position."""
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def position(
    device: str,
    payload: bytes,
    protocol: str,
    time: float | None,
    latitude: float,
    longitude: float,
    has_fix: bool,
    data: dict[str, Any],
) -> Reading:
    """Of the kind alarm if `data` has one. Without a fix, the coordinates go into `data` only."""
    kind = "alarm" if "alarm" in data else "position"
    if has_fix and abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude):
        return Reading(device, payload, protocol, kind, time, latitude, longitude, data)
    data["latitude"], data["longitude"] = latitude, longitude
    return Reading(device, payload, protocol, kind, time, None, None, data)


def unknown(device: str, frame: bytes, protocol: str) -> Reading:
    """For a sound frame that cannot be decoded."""
    return Reading(device, frame, protocol, "unknown")
