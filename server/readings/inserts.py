"""Turn rows of values into the cheapest INSERT statements that Python's sqlite3 can run. No I/O.

- Each statement gives up the GIL and queues for it again, so one statement takes many rows.
- Parsing a long statement costs more than running it. So there are only a dozen lengths, which
  SQLite keeps prepared: the rows are padded to a power of two, and a LIMIT leaves the padding out.
- Only int, float, str and bytearray are bound without a search for an adapter. So give bytes as a
  bytearray, and None as NaN, which SQLite stores as NULL.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

MOST_ROWS = 2048  # SQLite takes 32,766 parameters in a statement.

Values = Sequence[object] | Mapping[str, object]
Statement = tuple[str, Values]


def inserts(start: str, names: tuple[str, ...], values: list[object]) -> Iterator[Statement]:
    """`start` is as "INSERT INTO readings". `values` has those of the names, row after row."""
    width = len(names)
    for first in range(0, len(values), MOST_ROWS * width):
        some = values[first : first + MOST_ROWS * width]
        rows = len(some) // width
        padded = 1 << (rows - 1).bit_length()
        some += [0] * ((padded - rows) * width) + [rows]
        yield _statement(start, names, padded), some


def releases(statements: Sequence[Statement]) -> list[Statement]:
    """Inserts of no row, since a prepared statement keeps its last values until it runs again."""
    return list({text: [0] * len(values) for text, values in statements}.items())


@cache
def _statement(start: str, names: tuple[str, ...], rows: int) -> str:
    places = ",".join([f"({','.join('?' * len(names))})"] * rows)
    return f"{start} ({','.join(names)}) SELECT * FROM (VALUES {places}) LIMIT ?"
