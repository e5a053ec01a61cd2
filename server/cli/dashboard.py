"""Draw one screen of `top`. No I/O.

Whatever comes from the server is made printable and wrapped in Text, so it is never markup.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from bucketwheel.clients.admin import Json
from bucketwheel.clients.text import duration, printable, rate, size, threads
from bucketwheel.clients.trends import Trends
from bucketwheel.server.cli.figures import PERCENTILE_LABELS

BARS, ASCII_BARS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
LABEL_WIDTH, VALUE_WIDTH = 13, 10
ROOMY_WIDTH = 70  # Below this, the lesser columns are left out.
LEAST_CHARTS, LEAST_DEVICE_LINES = 3, 4  # What a low terminal keeps.
WIDEST_TABLE = 120
MOST_STUCK = 3

# The series, its label, its colour, how to show a value, and the least that fills the height.
CHARTS: list[tuple[str, str, str, Callable[[float], str], float]] = [
    ("frames", "Frames/s", "green", rate, 1),
    ("errors", "Errors/s", "red", rate, 1),
    ("waiting_p99", "Waiting p99", "yellow", lambda seconds: duration(seconds or None), 0.001),
    ("utilisation", "Utilisation", "magenta", "{:.0%}".format, 1),
    ("table_depth", "Table depth", "yellow", "{:,.0f}".format, 8),
    ("connections", "Connections", "cyan", "{:,.0f}".format, 1),
    ("cpu", "CPU", "blue", "{:.0%}".format, 1),
]


def draw(trends: Trends, console: Console, height: int) -> Text:
    """At most that many lines, none wider than the console. What matters most comes first."""
    status = trends.latest.status
    above = [_heading(status), _stuck(status, console), _sinks(status, console)]
    charts = _charts(trends, console)
    below = [_times(trends, console), _stages(status["stages"], console)]
    below.append(_workers(trends, console))
    lines = [line for part in (*above, charts, *below) if part for line in (*part, Text())]
    if len(lines) + LEAST_DEVICE_LINES > height:
        lines = [line for part in (*above, charts[:LEAST_CHARTS], *below) for line in part]
    lines += _busiest(trends.latest.busiest, console)
    for line in lines:
        line.rstrip()
        line.truncate(console.width, overflow="crop")
    return Text("\n", no_wrap=True).join(lines[:height])


def sparkline(values: Sequence[float], least_top: float, bars: str = BARS) -> str:
    """Scaled from zero. Only zero gets the lowest bar."""
    top = max([*values, least_top])
    return "".join(bars[math.ceil(value / top * (len(bars) - 1))] for value in values)


def _heading(status: Json) -> list[Text]:
    colour = "green" if status["state"] == "running" else "yellow"
    return [
        Text.assemble(
            ("Bucketwheel ", "bold"),
            (printable(status["state"]), f"bold {colour}"),
            printable(f" on {status['address']}, up {duration(status['uptime_seconds'])}"),
        ),
        Text.assemble(
            (printable(f"{status['paradigm']}, {status['strategy']}"), "bold cyan"),
            f"   threads {threads(status)}",
        ),
        Text(
            f"devices {status['devices']:,} ({status['offline_devices']:,} offline)   "
            f"paused {status['paused_connections']:,}   "
            f"buffered {size(status['buffered_bytes'])}   "
            f"discarded {size(status['discarded_bytes'])}"
        ),
        *(Text(printable(f"Partial: {m['error']}"), "bold red") for m in status.get("missing", ())),
    ]


def _stuck(status: Json, console: Console) -> list[Text]:
    rows = [
        (each["device"] or "a login", duration(each["seconds"]), each["where"])
        for each in status["stuck"][:MOST_STUCK]
    ]
    headings = [f"Stuck handlers: {status['stuck_handlers']:,}", "For", "At"]
    return _table(console, headings, rows, keep=2, style="bold red")


def _sinks(status: Json, console: Console) -> list[Text]:
    sinks = status.get("sinks", ())
    rows = [
        (
            s["name"],
            f"{s['backlog']:,}",
            duration(s["lag"] or None),
            f"{s['batch']:,.0f}",
            f"{s['failures']:,}",
        )
        for s in sinks
    ]
    lines = _table(console, ["Sink", "Backlog", "Lag", "Batch", "Failures"], rows, keep=3)
    lines += [
        Text(printable(f"{s['name']}: {s['error']}"), "bold red") for s in sinks if s["error"]
    ]
    if count := status.get("failed_frames"):
        lines.append(Text(f"Failed frames: {count:,}", "bold red"))
    return lines


def _charts(trends: Trends, console: Console) -> list[Text]:
    bars = ASCII_BARS if console.options.ascii_only else BARS
    room = console.width - LABEL_WIDTH - VALUE_WIDTH - 2
    lines = []
    for name, label, colour, show, least_top in CHARTS:
        if values := list(trends.series[name]):
            chart = sparkline(values[-room:], least_top, bars) if room > 0 else ""
            value = show(values[-1]).rjust(VALUE_WIDTH)
            lines.append(
                Text.assemble(label.ljust(LABEL_WIDTH), (value, "bold"), "  ", (chart, colour))
            )
    return lines


def _times(trends: Trends, console: Console) -> list[Text]:
    names = list(PERCENTILE_LABELS) if console.width >= ROOMY_WIDTH else ["p50", "p99"]

    def line(label: str, cells: Iterable[str], style: str = "") -> Text:
        return Text(label.ljust(LABEL_WIDTH) + "".join(c.rjust(VALUE_WIDTH) for c in cells), style)

    return [line("Time", (PERCENTILE_LABELS[name] for name in names), "bold")] + [
        line(kind.removesuffix("_time").capitalize(), (duration(times[name]) for name in names))
        for kind, times in trends.times.items()
    ]


def _stages(stages: list[Json], console: Console) -> list[Text]:
    rows = [
        (s["name"], duration(s["cost"]), f"{s['waiting']:,}", f"{s['selectivity']:.0%}")
        for s in stages
    ]
    return _table(console, ["Stage", "Each item", "Waiting", "Passed on"], rows, keep=3)


def _workers(trends: Trends, console: Console) -> list[Text]:
    rows = []
    for worker in trends.latest.status.get("workers", ()):
        rates = trends.workers.get(worker["node"])  # None for one that is new.
        frames, cpu = (rate(rates[0]), f"{rates[1]:.0%}") if rates else ("-", "-")
        counts = (f"{worker[name]:,}" for name in ("connections", "threads_busy"))
        rows.append((worker["node"], frames, cpu, *counts, worker["state"]))
    headings = ["Worker", "Frames/s", "CPU", "Connections", "Busy", "State"]
    return _table(console, headings, rows, keep=3)


def _busiest(devices: list[Json], console: Console) -> list[Text]:
    rows = [
        (d["id"], rate(d["rate"]), f"{d['waiting']:,}", f"{d['frames']:,}", d["peer"])
        for d in devices
    ]
    headings = ["Busiest devices", "Frames/s", "Waiting", "Frames", "Peer"]
    return _table(console, headings, rows, keep=3) or [Text("No device is sending.", "dim")]


@dataclass(frozen=True)
class _Name:
    """Loses its middle if its column is too narrow, since a fleet's ids often differ at one end."""

    text: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text, room = self.text, options.max_width - 1
        if cell_len(text) > options.max_width:
            start = set_cell_size(text, room // 2)
            end = set_cell_size(text[::-1], room - room // 2)[::-1]
            text = start + ("~" if options.ascii_only else "…") + end
        yield Text(text)


def _table(
    console: Console,
    headings: list[str],
    rows: Sequence[Sequence[str]],
    *,
    keep: int,
    style: str = "bold",
) -> list[Text]:
    """A column of names, then figures. A narrow terminal gets the first `keep` columns."""
    if not rows:
        return []
    shown = slice(None if console.width >= ROOMY_WIDTH else keep)
    width = min(console.width, WIDEST_TABLE)
    table = Table(box=None, pad_edge=False, width=width, header_style=style)
    table.add_column(headings[0], no_wrap=True, ratio=1, overflow="crop")
    for heading in headings[shown][1:]:
        table.add_column(heading, no_wrap=True, justify="right", max_width=width // 2)
    for row in rows:
        name, *figures = map(printable, row[shown])
        table.add_row(_Name(name), *map(Text, figures))
    return [
        Text.assemble(*((part.text, part.style or "") for part in line))
        for line in console.render_lines(table, pad=False)
    ]
