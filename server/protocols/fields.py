"""Coordinates, times and units, as the trackers' protocols write them. No I/O.

A parser here raises ValueError for a field that it cannot read, unless it says otherwise.
"""

import math
from datetime import UTC, datetime

from bucketwheel.server import Reading
from bucketwheel.server.protocols.positions import position as position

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


def text(data: bytes, encoding: str = "utf-8") -> str:
    """What is no character becomes U+FFFD, and so does NUL, which PostgreSQL refuses."""
    return data.decode(encoding, "replace").replace("\0", "\ufffd")


def unknown(device: str, frame: bytes, protocol: str) -> Reading:
    """For a sound frame that cannot be decoded."""
    return Reading(device, frame, protocol, "unknown")
