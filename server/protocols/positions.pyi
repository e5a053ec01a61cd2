from typing import Any

from bucketwheel.server import Reading

def position(
    device: str,
    payload: bytes,
    protocol: str,
    time: float | None,
    latitude: float,
    longitude: float,
    has_fix: bool,
    data: dict[str, Any],
) -> Reading: ...
