from collections.abc import Iterable

from bucketwheel.server.readings.reading import Reading

TIMES: tuple[int, int]
COLUMNS: tuple[str, ...]

def prepared(record: object) -> object: ...
def sqlite_values(readings: Iterable[Reading]) -> tuple[list[object], int]: ...
def copy_data(readings: Iterable[Reading], source: str | None = None) -> bytes: ...
