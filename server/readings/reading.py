"""One reading, as an app puts it and as a store gives it back. No I/O."""

from time import time as time_now
from typing import Any

from msgspec import Struct, field


class Reading(Struct, gc=False):
    """A row of the table `readings`. Only `device` and `payload` must be given."""

    device: str
    payload: bytes | str
    """This reading's own bytes, as they came."""
    protocol: str | None = None
    kind: str | None = None
    """Such as position, alarm, status, result, log, line or unknown."""
    time: float | None = None
    """When the device says it happened, in Unix seconds."""
    latitude: float | None = None
    longitude: float | None = None
    data: dict[str, Any] | None = None
    """JSON values by name."""
    received_at: float = field(default_factory=time_now)
    """In Unix seconds, by the server's clock."""
    id: int | None = None
    """The store gives it."""
