"""The clocks of trackers that send their local time. No I/O."""

from collections.abc import Mapping
from datetime import datetime, tzinfo

from bucketwheel.server import StartupError
from bucketwheel.server.protocols.base import time_zone


def zones_by_id(zones: Mapping[str, str] | None) -> dict[str, tzinfo]:
    """From an app's option `zones`. Raises StartupError."""
    if zones is None:
        return {}
    if not isinstance(zones, Mapping):
        example = '{"123456789012345" = "+08:00"}'
        raise StartupError(f"zones must be a table, such as {example}, not {zones!r:.80}.")
    return {str(id).lower(): time_zone(zone) for id, zone in zones.items()}


def local_seconds(clock: bytes, zone: tzinfo) -> float | None:
    """Unix seconds, from the year less 2000, month, day, hour, minute and second.

    None if that is no time, as for the zeroes of a tracker that has never had a fix.
    """
    year, month, day, hour, minute, second = clock
    try:
        return datetime(2000 + year, month, day, hour, minute, second, 0, zone).timestamp()
    except ValueError:
        return None
