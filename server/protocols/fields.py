"""Coordinates, times and units, as the trackers' protocols write them. No I/O.

A parser here raises ValueError for a field that it cannot read, unless it says otherwise.
"""

from bucketwheel.server import Reading
from bucketwheel.server.protocols.numerals import degrees, integer, kmh, number, present, timestamp
from bucketwheel.server.protocols.positions import position

__all__ = [
    "degrees",
    "integer",
    "kmh",
    "number",
    "position",
    "present",
    "text",
    "timestamp",
    "unknown",
]


def text(data: bytes, encoding: str = "utf-8") -> str:
    """What is no character becomes U+FFFD, and so does NUL, which PostgreSQL refuses."""
    return data.decode(encoding, "replace").replace("\0", "\ufffd")


def unknown(device: str, frame: bytes, protocol: str) -> Reading:
    """For a sound frame that cannot be decoded."""
    return Reading(device, frame, protocol, "unknown")
