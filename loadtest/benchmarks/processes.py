"""Measure replies a second from one process and from several, for devices that log in.

python -m bucketwheel.loadtest.benchmarks.processes [--processes N] [--rounds N] [--seconds S]
"""

import statistics
import sys
from contextlib import ExitStack
from dataclasses import replace

import cyclopts

from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.loadtest.benchmarks.contenders import POOL
from bucketwheel.loadtest.benchmarks.rounds import started
from bucketwheel.loadtest.launch import Launched
from bucketwheel.loadtest.load import ECHO, Load, Result, drive

HANDLERS = ("compute", "block", "echo")
LOAD = Load(login=b"meter-{device}", frames=[b"meter-{device} reading=21.5"], expect=ECHO)
START_SECONDS = 60


def measure(handler: str, processes: int, rounds: int, load: Load) -> list[list[Result]]:
    """The rounds of one process, and those of the workers. They are taken in turns."""
    allow_connections(load.devices + 1000)  # The servers inherit the limit.
    alone = POOL.command(f"{handler}_with_login")
    with ExitStack() as stack:
        commands = alone, [*alone, "--processes", str(processes)]
        servers = [stack.enter_context(started(command)) for command in commands]
        taken = [[_round(server, load) for server in servers] for _ in range(rounds)]
    return [list(results) for results in zip(*taken, strict=True)]


def _round(server: Launched, load: Load) -> Result:
    # A supervisor listens before its workers have started.
    server.wait_for(lambda: "listening on" in server.output(), START_SECONDS)
    result = drive(server.port, load)
    if result.errors:
        raise RuntimeError(f"{result.errors}, the first being {result.first_error}")
    return result


def _median(results: list[Result]) -> float:
    return statistics.median(each.rate for each in results)


def _cell(results: list[Result]) -> str:
    rates = [each.rate for each in results]
    mark = "*" if any(each.generator_bound for each in results) else ""
    return f"{_median(results):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}){mark}"


def main(*, processes: int = 2, rounds: int = 5, seconds: float = 2, devices: int = 1000) -> None:
    """Print the median and the range of replies a second, for each handler."""
    if min(processes, rounds, seconds, devices) <= 0:
        sys.exit("Every option must be above 0.")
    load = replace(LOAD, devices=devices, seconds=seconds)
    print(f"| Handler | One process | `--processes {processes}` | Ratio |\n|---|---|---|---|")
    for handler in HANDLERS:
        alone, several = measure(handler, processes, rounds, load)
        ratio = _median(several) / _median(alone)
        print(f"| {handler} | {_cell(alone)} | {_cell(several)} | {ratio:.2f} |", flush=True)
    print("\n* The load generator used most of a core, so it may have set the pace.")
    print("--threads counts for each worker, so blocking handlers get more threads in all.")


if __name__ == "__main__":
    cyclopts.run(main)
