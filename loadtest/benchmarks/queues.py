"""The bucket table alone, beside other queues, called from Python threads. No sockets."""

import math
import queue
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from threading import Barrier
from typing import Any, NamedTuple

import msgspec

from bucketwheel.fastcore import BucketTable
from bucketwheel.loadtest.benchmarks.contenders import NO_GIL
from bucketwheel.loadtest.benchmarks.one_lock import OneLockQueue
from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace

TABLE = "BucketTable"
IN_BATCHES = "BucketTable, 256 at a time"
THREAD_COUNTS = (1, 2, 4, 8, 16)
SECONDS = 0.1
BATCH = range(1, 257)  # The ids moved between two looks at the clock.


class Ends(NamedTuple):
    put: Callable[[Any], None]
    get: Callable[[], Any]


QUEUES: dict[str, Callable[[], Ends]] = {
    TABLE: lambda: Ends((table := BucketTable()).insert, table.fetch),
    "native, one lock": lambda: Ends((made := OneLockQueue()).put, made.get),
    "queue.SimpleQueue": lambda: Ends((made := queue.SimpleQueue[int]()).put, made.get),
    "queue.Queue": lambda: Ends((made := queue.Queue[int]()).put, made.get),
}


def circulate(ends: Ends, threads: int, seconds: float) -> Round:
    """Each thread fetches an id and puts it back, as a worker does with a busy device."""
    put, get = ends
    for each in BATCH:
        put(each)

    def work(deadline: float) -> int:
        moved = 0
        while time.perf_counter() < deadline:
            for _ in BATCH:
                put(get())
            moved += len(BATCH)
        return moved

    moved, elapsed = _together([work] * threads, seconds)
    return _round(sum(moved) / elapsed, len(set(BATCH) - {get() for _ in BATCH}))


def hand_over(ends: Ends, threads: int, seconds: float) -> Round:
    """One more thread inserts, as the reader does, and these fetch, sleeping if there is none."""
    put, get = ends

    def produce(deadline: float) -> int:
        sent = 0
        while time.perf_counter() < deadline:
            for each in BATCH:
                put(each)
            sent += len(BATCH)
        for _ in range(threads):
            put(None)
        return sent

    def consume(deadline: float) -> int:
        received = 0
        while get():
            received += 1
        return received

    (sent, *received), elapsed = _together([produce, *[consume] * threads], seconds)
    return _round(sent / elapsed, abs(sent - sum(received)))


def circulate_batches(threads: int, seconds: float) -> Round:
    table = BucketTable()
    table.insert_many(BATCH)

    def work(deadline: float) -> int:
        moved = 0
        while time.perf_counter() < deadline:
            table.insert_many(ids := table.fetch_many(len(BATCH)))
            moved += len(ids)
        return moved

    moved, elapsed = _together([work] * threads, seconds)
    return _round(sum(moved) / elapsed, len(set(BATCH) - set(table.fetch_many(len(BATCH)))))


def hand_over_batches(threads: int, seconds: float) -> Round:
    table, batch = BucketTable(), list(BATCH)

    def produce(deadline: float) -> int:
        sent = 0
        while time.perf_counter() < deadline:
            table.insert_many(batch)
            sent += len(batch)
        table.close()
        return sent

    def consume(deadline: float) -> int:
        received = 0
        with suppress(queue.Empty):
            while True:
                received += len(table.fetch_many(len(batch)))
        return received

    (sent, *received), elapsed = _together([produce, *[consume] * threads], seconds)
    return _round(sent / elapsed, abs(sent - sum(received)))


# Each with single ids, and with batches.
PATTERNS = {
    "Fetch and put back": (circulate, circulate_batches),
    "Hand over": (hand_over, hand_over_batches),
}


def title(pattern: str, threads: int) -> str:
    return f"{pattern}, {threads} thread{'s' * (threads > 1)}"


def measure_queues(pace: Pace, thread_counts: Sequence[int] = THREAD_COUNTS) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    seconds = SECONDS * pace.scale
    for _ in pace.each_round():
        for (pattern, (singly, in_batches)), threads in product(PATTERNS.items(), thread_counts):
            column = columns.setdefault(title(pattern, threads), {})
            column.setdefault(IN_BATCHES, Cell()).rounds.append(in_batches(threads, seconds))
            for label, new in QUEUES.items():
                column.setdefault(label, Cell()).rounds.append(singly(new(), threads, seconds))
    return columns


def measure_without_gil(python: str, pace: Pace) -> dict[str, Column]:
    """The same, in that free-threaded Python, with up to four threads."""
    command = [python, "-X", "gil=0", "-m", __name__, str(pace.rounds), str(pace.scale)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return {
        title: {label + NO_GIL: cell for label, cell in column.items()}
        for title, column in msgspec.json.decode(printed, type=dict[str, Column]).items()
    }


def _round(rate: float, wrong: int) -> Round:
    return Round(round(rate), errors={"wrong": wrong} if wrong else {})


def _together(jobs: Sequence[Callable[[float], int]], seconds: float) -> tuple[list[int], float]:
    """Give each job a thread and the same deadline. Return their results and the time taken."""
    start = 0.0

    def begin() -> None:
        nonlocal start
        start = time.perf_counter()

    def run(job: Callable[[float], int]) -> int:
        barrier.wait()
        return job(start + seconds)

    barrier = Barrier(len(jobs), begin)
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs)), time.perf_counter() - start


if __name__ == "__main__":
    measured = measure_queues(Pace(int(sys.argv[1]), float(sys.argv[2]), math.inf), (1, 2, 4))
    sys.stdout.buffer.write(msgspec.json.encode(measured))
