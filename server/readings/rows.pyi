from collections.abc import Iterable, Sequence
from pathlib import Path

from bucketwheel.server.readings.reading import Reading

TIMES: tuple[int, int]
COLUMNS: tuple[str, ...]

def prepared(record: object) -> object: ...
def sqlite_values(readings: Iterable[Reading]) -> tuple[list[object], int]: ...
def sqlite_readings(
    rows: Iterable[Sequence[object]], most_bytes: int, path: Path
) -> list[Reading]: ...
def copy_data(readings: Iterable[Reading], source: str | None = None) -> bytes: ...
