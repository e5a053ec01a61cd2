"""What was measured. It is kept beside the page, so that one section can be run again alone."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec


@dataclass(frozen=True)
class Round:
    rate: float
    p99: float = 0.0  # Seconds.
    cpu_per_reply: float = 0.0  # The server's, in seconds.
    generator_bound: bool = False
    starved: int = 0
    errors: dict[str, int] = field(default_factory=dict)


@dataclass
class Cell:
    """One contender under one load. With no rounds, it was cut off in the first."""

    rounds: list[Round] = field(default_factory=list)
    cut_off: bool = False

    def median(self, figure: str = "rate") -> float:
        return float(median(getattr(each, figure) for each in self.rounds))

    @property
    def slowest(self) -> float:
        return min(each.rate for each in self.rounds)

    @property
    def fastest(self) -> float:
        return max(each.rate for each in self.rounds)

    @property
    def generator_bound(self) -> bool:
        return self.median("generator_bound") >= 0.5

    @property
    def faults(self) -> list[str]:
        found = ["cut off"] if self.cut_off else []
        if starved := max((each.starved for each in self.rounds), default=0):
            found.append(f"up to {starved:,} connections starved")
        for kind in sorted({kind for each in self.rounds for kind in each.errors}):
            count = sum(each.errors.get(kind, 0) for each in self.rounds)
            found.append(f"{count:,} errors of the kind `{kind}`")
        return found


@dataclass(frozen=True)
class Footprint:
    empty_bytes: int
    bytes_per_connection: float
    threads: int
    idle_cpu_share: float


Column = dict[str, Cell]  # By the contender's label.


@dataclass
class Section:
    machine: str
    columns: dict[str, Column] = field(default_factory=dict)  # By the load's title.
    footprints: dict[str, Footprint] = field(default_factory=dict)


Results = dict[str, Section]


def read(path: Path) -> Results:
    return msgspec.json.decode(path.read_bytes(), type=Results) if path.exists() else {}


def write(path: Path, results: Results) -> None:
    path.write_bytes(msgspec.json.encode(results) + b"\n")
