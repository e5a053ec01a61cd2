"""A finished comparison, and its forms as a table and as JSON."""

import json
from dataclasses import asdict, dataclass

from rich import box
from rich.console import Console
from rich.table import Table

from bucketwheel.clients.text import duration, printable, rate, size
from bucketwheel.loadtest.compare.recommendation import Recommendation, is_generator_bound
from bucketwheel.loadtest.compare.results import Contender

COLUMNS = (
    "Paradigm",
    "Replies/s",
    "Spread",
    "p50",
    "p99",
    "Errors",
    "Threads",
    "Memory",
    "CPU/reply",
)
LEGEND = (
    "Medians over the rounds. Spread is from the slowest round to the fastest. "
    "Threads and memory are the server's peaks."
)
TABLE_WIDTH = 120  # A narrower terminal wraps the lines, where rich would cut the figures short.


@dataclass(frozen=True, kw_only=True)
class Report:
    app: str
    load: str
    devices: int
    seconds: float
    rounds: int
    machine: str
    contenders: list[Contender]
    recommendation: Recommendation

    def rows(self) -> list[list[str]]:
        return [_row(each) for each in self.contenders]

    def to_json(self) -> str:
        about = dict(vars(self))
        del about["contenders"], about["recommendation"]
        results = [
            asdict(each.summary()) | {"generator_bound": is_generator_bound(each)}
            for each in self.contenders
        ]
        return json.dumps(
            about | {"verdict": asdict(self.recommendation), "results": results}, indent=2
        )

    def show(self) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for index, heading in enumerate(COLUMNS):
            table.add_column(heading, justify="right" if index else "left", no_wrap=True)
        for contender, row in zip(self.contenders, self.rows(), strict=True):
            table.add_row(
                *row, style="bold" if contender.flags == self.recommendation.flags else None
            )
        console = Console(markup=False, highlight=False, emoji=False, width=TABLE_WIDTH)
        console.print("", table, LEGEND, "", sep="\n")
        console.print(self.recommendation.headline, style="bold")
        for line in self.recommendation.reason, *self.recommendation.notes:
            console.print(printable(line), soft_wrap=True)


def _row(contender: Contender) -> list[str]:
    summary = contender.summary()
    return [
        contender.name,
        rate(summary.replies_per_second),
        "-" if summary.spread is None else f"{summary.spread:.0%}",
        duration(summary.p50),
        duration(summary.p99),
        f"{summary.errors:,}",
        f"{summary.peak_threads:,}",
        size(summary.peak_memory),
        duration(summary.cpu_per_reply),
    ]
