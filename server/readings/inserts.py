"""Turn columns of values into the cheapest INSERT statements that Python's sqlite3 can run. No I/O.

- Each statement gives up the GIL and queues for it again, so one statement takes many rows.
- Parsing a long statement costs more than running it. So there are only a dozen lengths, which
  SQLite keeps prepared: the rows are padded to a power of two, and a LIMIT leaves the padding out.
- Only int, float, str and bytearray are bound without a search for an adapter. So bytes are copied
  into a bytearray, and None is bound as NaN, which SQLite stores as NULL.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

MOST_ROWS = 2048  # SQLite takes 32,766 parameters in a statement.

Values = Sequence[object] | Mapping[str, object]
Statement = tuple[str, Values]


def inserts(start: str, columns: Mapping[str, Sequence[object]]) -> Iterator[Statement]:
    """`start` is as "INSERT INTO readings". The columns have the same length."""
    count, width = len(next(iter(columns.values()))), len(columns)
    for first in range(0, count, MOST_ROWS):
        rows = min(count - first, MOST_ROWS)
        padded = 1 << (rows - 1).bit_length()
        values: list[object] = [0] * (padded * width + 1)
        for place, column in enumerate(columns.values()):
            values[place : rows * width : width] = column[first : first + rows]
        values[-1] = rows
        yield _statement(start, tuple(columns), padded), values


def with_nulls(column: Sequence[object]) -> list[object]:
    null = math.nan
    return [null if each is None else each for each in column]


def releases(statements: Sequence[Statement]) -> list[Statement]:
    """Inserts of no row, since a prepared statement keeps its last values until it runs again."""
    return list({text: [0] * len(values) for text, values in statements}.items())


@cache
def _statement(start: str, names: tuple[str, ...], rows: int) -> str:
    places = ",".join([f"({','.join('?' * len(names))})"] * rows)
    return f"{start} ({','.join(names)}) SELECT * FROM (VALUES {places}) LIMIT ?"
