"""Numbers and tables as people like to read them."""

from collections.abc import Container, Iterable, Mapping, Sequence

from rich.cells import cell_len

from bucketwheel.clients.text import counted as counted
from bucketwheel.clients.text import duration as duration
from bucketwheel.clients.text import local_time as local_time
from bucketwheel.clients.text import printable
from bucketwheel.clients.text import rate as rate
from bucketwheel.clients.text import size as size
from bucketwheel.clients.text import threads as threads

PERCENTILE_LABELS = {"p50": "p50", "p90": "p90", "p99": "p99", "p999": "p99.9"}
WIDEST_COLUMN = 48  # A longer cell is shown whole, and shifts only its own row.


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
