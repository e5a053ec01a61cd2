"""Check `bucketwheel plan` against the real server, print the figures and draw them.

    python -m bucketwheel.loadtest.benchmarks.model_check

Handlers only sleep, so all the cases run side by side, each against a server of its own. The
rates are low enough for two cores: requests that queue for a core are not in the model.
"""

import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from bucketwheel.loadtest.benchmarks.model_load import (
    APP,
    ideal_times,
    make_trace,
    play,
)
from bucketwheel.loadtest.launch import launch_server
from bucketwheel.loadtest.plan.model import Queue, predict

PLOT = Path("docs/images/model.svg")
SECONDS = 44.0
TOLERANCE = 0.15
WARM_UP_SHARE = 0.025  # The queue starts empty, which the steady state is not.
BATCHES = 20  # Neighbours' times are alike, so the standard error comes from long batches.


@dataclass(frozen=True)
class Case:
    name: str
    load: float
    paradigm: str = "thread-pool"
    threads: int = 8
    service_time: float = 0.1
    fixed: bool = False

    @property
    def queue(self) -> Queue:
        rate = self.load * self.threads / self.service_time
        return Queue(arrival_rate=rate, service_time=self.service_time, threads=self.threads)

    @property
    def predicted(self) -> float:
        return predict(self.queue).mean_time


@dataclass(frozen=True)
class Result:
    case: Case
    samples: int
    ideal: float
    measured: float
    standard_error: float

    @property
    def error(self) -> float:
        return self.case.predicted / self.measured - 1


CHECKED = [
    Case(name, load, paradigm)
    for name, paradigm in [("Frames", "thread-pool"), ("Connections", "thread-per-connection")]
    for load in (0.5, 0.6, 0.7, 0.8)
]
# These break the model's assumptions, to show by how much it is then off.
BEYOND = [
    Case("Frames, fixed 100 ms", 0.8, fixed=True),
    Case("Connections, 20 ms, 1 thread", 0.8, "thread-per-connection", 1, 0.02),
]


def main(seconds: float = SECONDS, plot: Path = PLOT) -> int:
    """Return 0 if every checked prediction is within the tolerance, and otherwise 1."""
    results = measure(CHECKED + BEYOND, seconds)
    print("| Case | Load | Samples | Predicted | Ideal | Measured | Error |")
    print("|---|---|---|---|---|---|---|")
    for each in results:
        print(
            f"| {each.case.name} | {each.case.load:.0%} | {each.samples:,} "
            f"| {each.case.predicted * 1000:.1f} | {each.ideal * 1000:.1f} "
            f"| {each.measured * 1000:.1f} ± {each.standard_error * 1000:.1f} | {each.error:+.1%} |"
        )
    checked = results[: len(CHECKED)]
    draw(checked, plot)
    worst = max(abs(each.error) for each in checked)
    print(f"\nMean times in ms. The worst checked error is {worst:.1%}; {TOLERANCE:.0%} passes.")
    return int(worst > TOLERANCE)


def measure(cases: list[Case], seconds: float) -> list[Result]:
    def run(seed: int, case: Case, port: int) -> Result:
        trace = make_trace(case.queue, seconds, seed=seed, fixed=case.fixed)
        skipped = int(len(trace) * WARM_UP_SHARE)
        times = play(trace, port, reconnect=case.paradigm == "thread-per-connection")[skipped:]
        size = len(times) // BATCHES
        batches = [statistics.fmean(times[n * size : (n + 1) * size]) for n in range(BATCHES)]
        return Result(
            case,
            samples=len(times),
            ideal=statistics.fmean(ideal_times(trace, case.threads)[skipped:]),
            measured=statistics.fmean(times),
            standard_error=statistics.stdev(batches) / math.sqrt(BATCHES),
        )

    with ExitStack() as servers, ThreadPoolExecutor(len(cases)) as players:
        flags = ((f"--paradigm={c.paradigm}", f"--threads={c.threads}") for c in cases)
        ports = [servers.enter_context(launch_server(APP, *each)).port for each in flags]
        return list(players.map(run, range(len(cases)), cases, ports))


def draw(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure  # An extra, which measuring does without.

    figure = Figure(figsize=(9, 3.9), layout="constrained")
    paradigms = dict.fromkeys(each.case.paradigm for each in results)
    panels = figure.subplots(1, len(paradigms), sharey=True, squeeze=False)[0]
    for axes, paradigm in zip(panels, paradigms, strict=True):
        own = [each for each in results if each.case.paradigm == paradigm]
        case = own[0].case
        percents = range(45, 86)
        curve = [replace(case, load=percent / 100).predicted * 1000 for percent in percents]
        band = [[time / (1 + sign * TOLERANCE) for time in curve] for sign in (1, -1)]
        axes.plot(percents, curve, label=f"Predicted ({case.queue.name})")
        axes.fill_between(percents, band[0], band[1], alpha=0.15, label=f"Within {TOLERANCE:.0%}")
        axes.errorbar(
            [each.case.load * 100 for each in own],
            [each.measured * 1000 for each in own],
            [each.standard_error * 1000 for each in own],
            fmt="o",
            capsize=3,
            label="Measured ± standard error",
        )
        axes.set(title=f"{case.name} under {paradigm}", xlabel="Load (%)")
        axes.grid(alpha=0.3)
    panels[0].set(ylabel="Mean time, waiting and served (ms)", ylim=(0, None))
    panels[0].legend(loc="upper left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    sys.exit(main())
