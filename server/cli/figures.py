"""Numbers and tables as people like to read them."""

import time
from collections.abc import Container, Iterable, Mapping, Sequence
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
    text = "{threads_busy:,} busy, {threads_alive:,} alive, limit {threads:,}".format_map(status)
    return f"{text} in each worker" if "workers" in status else text


def spread(percentiles: Mapping[str, float | None]) -> str:
    return ", ".join(
        f"{label} {duration(percentiles[name])}" for name, label in PERCENTILE_LABELS.items()
    )


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: Container[str]
) -> None:
    """Laid out here, since a rich table would take minutes over 100,000 rows."""
    lines = [headings, *([printable(cell) for cell in row] for row in rows)]
    widths = [min(max(map(cell_len, each)), WIDEST_COLUMN) for each in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for heading, width, text in zip(headings, widths, line, strict=True):
            padding = " " * (width - cell_len(text))
            cells.append(padding + text if heading in numbers else text + padding)
        print("  ".join(cells).rstrip())


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
