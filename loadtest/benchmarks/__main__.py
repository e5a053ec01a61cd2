"""`make bench`: measure, and rewrite the figures and charts of docs/performance.md."""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import cyclopts

from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.loadtest.benchmarks import (
    dumps,
    ingest,
    locks,
    page,
    picks,
    polls,
    postgres,
    protocols,
    results,
    tables,
)
from bucketwheel.loadtest.benchmarks.contenders import ALSO_WITHOUT_GIL, SERVERS
from bucketwheel.loadtest.benchmarks.footprint import measure_footprint
from bucketwheel.loadtest.benchmarks.machine import describe_free_threaded, describe_machine
from bucketwheel.loadtest.benchmarks.queues import measure_queues, measure_without_gil
from bucketwheel.loadtest.benchmarks.rounds import Pace, run_trial
from bucketwheel.loadtest.benchmarks.syslog import measure_syslog
from bucketwheel.loadtest.benchmarks.trials import TRIALS
from bucketwheel.loadtest.launch import LaunchError

# In the order of running. The longest is last, so that only it loses rounds to the deadline.
Name = Literal[
    "table",
    "strategies",
    "polls",
    "locks",
    "dumps",
    "memory",
    "handlers",
    "waiting",
    "tls",
    "handshakes",
    "reconnects",
    "ingest",
    "protocols",
    "syslog",
    "connections",
]
PAGE = Path("docs/performance.md")
QUICK_PAGE = Path("build/bench/performance.md")
ROUNDS = 5
WRONG = {"wrong", "surplus", "not stored"}  # The errors that fail the command.
BUDGET_SECONDS = 1740  # Leaves a minute for the one round that the last load always gets.


def bench(*sections: Name, quick: bool = False, free_threaded: str | None = None) -> None:
    """Measure Bucketwheel and its peers on loopback, and rewrite docs/performance.md.

    Parameters
    ----------
    sections
        The sections to measure. With none, all of them, in under 30 minutes.
    quick
        Only check that it works: one short round, written to build/bench/ instead.
    free_threaded
        A free-threaded Python with Bucketwheel installed, for more rows of `table` and of the
        computing handler.
    """
    deadline = time.monotonic() + BUDGET_SECONDS
    pace = Pace(1, 0.25, deadline) if quick else Pace(ROUNDS, 1, deadline)
    names = [name for name in get_args(Name) if name in sections or not sections]
    for name in names:  # Better refused now than after minutes.
        for trial in TRIALS.get(name, ()):
            allow_connections(trial.connections + 1000)
    if "ingest" in names:
        allow_connections(ingest.TRACKERS + 1000)
        postgres.Postgres()  # Raises if it is not installed.
    if not PAGE.exists():
        raise ValueError(f"there is no {PAGE} here: run this from the top of the checkout")
    target = QUICK_PAGE if quick else PAGE
    if quick:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(PAGE.read_bytes())
    machine = describe_machine()
    if free_threaded:
        machine += f" {describe_free_threaded(free_threaded)}"

    store = target.with_suffix(".json")
    found = results.read(store)
    for name in names:
        found[name] = _measure(name, results.Section(machine), pace, free_threaded)
        results.write(store, found)
        page.rewrite(target, found)
    print(f"Rewrote {target}.")
    if any(_has_wrong_replies(found[name]) for name in names):
        sys.exit("Some replies were wrong: see the notes under the tables.")


def _measure(
    name: str, section: results.Section, pace: Pace, free_threaded: str | None
) -> results.Section:
    print(f"Measuring {name}", flush=True)
    if name == "memory":
        section.footprints = {each.label: measure_footprint(each, pace) for each in SERVERS}
        print(tables.footprints(section.footprints), flush=True)
    elif name == "table":
        section.columns = measure_queues(pace)
        if free_threaded:
            for title, column in measure_without_gil(free_threaded, pace).items():
                section.columns[title] |= column
    elif name == "strategies":
        section.columns = picks.measure_picks(pace)
    elif name == "polls":
        section.columns = {polls.TITLE: polls.measure_polls(pace)}
    elif name == "locks":
        section.columns = {locks.TITLE: locks.measure_locks(pace)}
    elif name == "dumps":
        section.columns = dumps.measure_dumps(pace)
    elif name == "ingest":
        section.columns = {each.title: ingest.measure_ingest(each, pace) for each in ingest.TRIALS}
    elif name == "protocols":
        section.columns = {protocols.TITLE: protocols.measure_protocols(pace)}
    elif name == "syslog":
        section.columns = measure_syslog(pace)
    for trial in TRIALS.get(name, ()):
        if free_threaded and trial.handler == "compute":
            more = (each.without_gil(free_threaded) for each in ALSO_WITHOUT_GIL)
            trial = replace(trial, contenders=(*trial.contenders, *more))
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            section.columns[trial.title] = run_trial(trial, pace, Path(folder))
        print(f"  {trial.title}: done in {time.monotonic() - start:.0f} s", flush=True)
    if section.columns:
        print(tables.grid("A second", section.columns, tables.rate))
        if name in ("ingest", "protocols", "strategies", "polls", "locks"):
            print(tables.grid("CPU for each, µs", section.columns, tables.cpu))
        print(tables.faults(section.columns), flush=True)
    return section


def _has_wrong_replies(section: results.Section) -> bool:
    cells = (cell for column in section.columns.values() for cell in column.values())
    return any(each.errors.keys() & WRONG for cell in cells for each in cell.rounds)


if __name__ == "__main__":
    try:
        cyclopts.run(bench)
    except (LaunchError, OSError, ValueError) as error:
        sys.exit(f"bench: {error}")
