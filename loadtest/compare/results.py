"""What a comparison measures. Plain data: times are in seconds, and memory in bytes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median


class CannotCompare(Exception):
    """The message names the cause and the fix. Its lines may quote the app."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One load on one server."""

    replies_per_second: float
    seconds: float = 0.0
    p50: float | None = None
    p99: float | None = None
    errors: dict[str, int] = field(default_factory=dict)
    first_error: str | None = None
    starved: int = 0
    is_too_short: bool = False
    peak_threads: int = 0
    peak_memory: int = 0
    cpu_per_reply: float | None = None
    thread_limit: int = 0
    at_thread_limit: bool = False
    generator_cpu_share: float = 0.0
    waiting_share: float | None = None  # Of the devices' time, spent waiting for replies.
    offered: float | None = None  # Requests a second, for a point of the latency curve.


@dataclass
class Contender:
    """A paradigm, and perhaps a --threads, with all that was measured under them."""

    paradigm: str
    threads: int | None = None
    rounds: list[Trial] = field(default_factory=list)
    curve: list[Trial] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.paradigm + (f" --threads {self.threads}" if self.threads else "")

    @property
    def flags(self) -> str:
        return f"--paradigm {self.name}"

    @property
    def rates(self) -> list[float]:
        return [trial.replies_per_second for trial in self.rounds]

    @property
    def rate(self) -> float:
        return median(self.rates)

    @property
    def spread(self) -> float | None:
        """From the slowest round to the fastest, as a share of the median."""
        if len(self.rounds) < 2 or not self.rate:
            return None
        return (max(self.rates) - min(self.rates)) / self.rate

    @property
    def errors(self) -> Counter[str]:
        return sum((Counter(trial.errors) for trial in self.rounds + self.curve), Counter())

    @property
    def failure(self) -> str | None:
        """Why it cannot be recommended, if it cannot."""
        if self.errors:
            kinds = ", ".join(f"{count:,} {kind}" for kind, count in self.errors.items())
            first = next(trial.first_error for trial in self.rounds + self.curve if trial.errors)
            return f"errors: {kinds}" + (f"; first: {first}" if first else "")
        return None if self.rate else "no reply within the measured time; try more --seconds"

    def figures(self, of: Callable[[Trial], float | None]) -> list[float]:
        return [figure for figure in map(of, self.rounds) if figure is not None]

    def typical(self, of: Callable[[Trial], float | None]) -> float | None:
        figures = self.figures(of)
        return median(figures) if figures else None

    def summary(self) -> "Summary":
        return Summary(
            paradigm=self.paradigm,
            threads=self.threads,
            flags=self.flags,
            replies_per_second=self.rate,
            spread=self.spread,
            p50=self.typical(lambda trial: trial.p50),
            p99=self.typical(lambda trial: trial.p99),
            errors=self.errors.total(),
            peak_threads=max(trial.peak_threads for trial in self.rounds),
            peak_memory=max(trial.peak_memory for trial in self.rounds),
            cpu_per_reply=self.typical(lambda trial: trial.cpu_per_reply),
            rounds=self.rounds,
            curve=self.curve,
        )


@dataclass(frozen=True, kw_only=True)
class Summary:
    """Medians over the rounds, but the total of errors and the highest peaks."""

    paradigm: str
    threads: int | None
    flags: str
    replies_per_second: float
    spread: float | None
    p50: float | None
    p99: float | None
    errors: int
    peak_threads: int
    peak_memory: int
    cpu_per_reply: float | None
    rounds: list[Trial]
    curve: list[Trial]
