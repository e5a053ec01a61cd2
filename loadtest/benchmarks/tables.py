"""Results as Markdown tables, with a row for each contender."""

from collections.abc import Callable, Iterable, Mapping

from bucketwheel.loadtest.benchmarks.results import Cell, Column, Footprint

GENERATOR_MARK = "†"
FAULT_MARK = "‡"


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{round(rounded, 3):g}"


def rate(cell: Cell) -> str:
    """The median, and half the distance from the slowest round to the fastest."""
    middle = cell.median()
    spread = (cell.fastest - cell.slowest) / 2 / (middle or 1)
    words = [figure(middle), f"±{spread:.0%}" if len(cell.rounds) > 1 else "(one round)"]
    marks = GENERATOR_MARK * cell.generator_bound + FAULT_MARK * bool(cell.faults)
    return " ".join([*words, marks]).strip()


def p99(cell: Cell) -> str:
    return figure(cell.median("p99") * 1e3)


def cpu(cell: Cell) -> str:
    return figure(cell.median("cpu_per_reply") * 1e6)


def grid(corner: str, columns: Mapping[str, Column], show: Callable[[Cell], str]) -> str:
    def text(cell: Cell | None) -> str:
        return "" if cell is None else show(cell) if cell.rounds else "cut off"

    rows = [
        [label, *(text(column.get(label)) for column in columns.values())]
        for label in labels(columns)
    ]
    return _table([corner, *columns], rows)


def with_ratio(corner: str, columns: Mapping[str, Column], of: str, ours: str, peer: str) -> str:
    """A grid of `rate` or `cpu_per_reply`, with a last row for our median over the peer's."""
    ratios = [_ratio(column[ours], column[peer], of) for column in columns.values()]
    above = grid(corner, columns, rate if of == "rate" else cpu)
    return f"{above}\n| **Ratio** | {' | '.join(f'**{each}**' for each in ratios)} |"


def costs(column: Column, baseline: str) -> str:
    rows = [
        [label, cpu(cell), _ratio(cell, column[baseline], "cpu_per_reply"), rate(cell)]
        for label, cell in column.items()
    ]
    heads = ["Protocol", "CPU for each reading, µs", f"Times {baseline}'s", "Readings a second"]
    return _table(heads, rows)


def picks(corner: str, column: Column, baseline: str) -> str:
    rows = [
        [label, rate(cell), _ratio(cell, column[baseline], "rate"), cpu(cell)]
        for label, cell in column.items()
        if cell.rounds and column[baseline].rounds
    ]
    heads = [corner, "Replies a second", f"Times {baseline}'s", "Server's CPU for each, µs"]
    return _table(heads, rows)


def polls(column: Column) -> str:
    rows = [
        [label, rate(cell), figure(cell.median() * cell.median("cpu_per_reply") * 1e3), cpu(cell)]
        for label, cell in column.items()
    ]
    return _table(["Period", "Polls a second", "CPU, ms a second", "CPU for each, µs"], rows)


def labels(columns: Mapping[str, Column]) -> list[str]:
    return list(dict.fromkeys(label for column in columns.values() for label in column))


def footprints(found: Mapping[str, Footprint]) -> str:
    heads = ["", "At the start, MiB", "KiB a connection", "Threads", "Idle CPU, % of a core"]
    rows = [
        [
            label,
            figure(each.empty_bytes / 2**20),
            figure(each.bytes_per_connection / 2**10),
            f"{each.threads:,}",
            f"{each.idle_cpu_share * 100:.2f}",
        ]
        for label, each in found.items()
    ]
    return _table(heads, rows)


def faults(columns: Mapping[str, Column]) -> str:
    return "\n".join(
        f"- {FAULT_MARK} {label}, {title}: {'; '.join(cell.faults)}."
        for title, column in columns.items()
        for label, cell in column.items()
        if cell.faults
    )


def _ratio(cell: Cell, other: Cell, of: str) -> str:
    return f"{cell.median(of) / other.median(of):.2f}" if other.median(of) else ""


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(heads) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (heads, rule, *rows))
