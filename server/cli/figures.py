"""Numbers and tables as people like to read them."""

import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from rich.cells import cell_len

from bucketwheel.clients.text import counted as counted
from bucketwheel.clients.text import duration as duration
from bucketwheel.clients.text import printable

PERCENTILE_LABELS = {"p50": "p50", "p90": "p90", "p99": "p99", "p999": "p99.9"}
WIDEST_COLUMN = 48  # A longer cell is shown whole, and shifts only its own row.


def size(count: float) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def rate(per_second: float) -> str:
    return f"{per_second:.1f}" if 0 < per_second < 10 else f"{per_second:,.0f}"


def threads(status: Mapping[str, Any]) -> str:
    limits = [each["threads"] for each in status.get("workers", [status])]  # Each sizes itself.
    text = "{threads_busy:,} busy, {threads_alive:,} alive".format_map(status)
    text += f", limit {min(limits):,}"
    if max(limits) > min(limits):
        text += f" to {max(limits):,}"
    return f"{text} in each worker" if "workers" in status else text


def spread(percentiles: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{label} {duration(percentiles[name])}" for name, label in PERCENTILE_LABELS.items()
    )


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Container[str]
) -> None:
    """Laid out here, since a rich table would take minutes over 100,000 rows."""
    columns = [
        _aligned(cells, to_right=cells[0] in numbers) for cells in zip(headings, *rows, strict=True)
    ]
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def _aligned(cells: Sequence[str], *, to_right: bool) -> Iterator[str]:
    pad = str.rjust if to_right else str.ljust
    if (whole := "".join(cells)).isascii() and whole.isprintable():  # Each character is one cell.
        return map(pad, cells, repeat(min(max(map(len, cells)), WIDEST_COLUMN)))
    cells = list(map(printable, cells))
    width = min(max(map(cell_len, cells)), WIDEST_COLUMN)
    return (pad(text, width + len(text) - cell_len(text)) for text in cells)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
