from datetime import tzinfo
from typing import Any

def parse(message: bytes, zone: tzinfo | None) -> tuple[float | None, dict[str, Any]]: ...
def minute_start(
    month: int, day: int, hour: int, minute: int, zone: tzinfo | None, today: int
) -> float | None: ...
