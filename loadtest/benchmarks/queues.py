"""The bucket table alone, beside other queues, called from Python threads. No sockets."""

import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier
from typing import Any, NamedTuple

from bucketwheel.fastcore import BucketTable
from bucketwheel.loadtest.benchmarks.one_lock import OneLockQueue
from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace

TABLE = "BucketTable"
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
    wrong = len(set(BATCH) - {get() for _ in BATCH})
    return Round(round(sum(moved) / elapsed), errors={"wrong": wrong} if wrong else {})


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
    wrong = abs(sent - sum(received))
    return Round(round(sent / elapsed), errors={"wrong": wrong} if wrong else {})


PATTERNS = {"Fetch and put back": circulate, "Hand over": hand_over}


def title(pattern: str, threads: int) -> str:
    return f"{pattern}, {threads} thread{'s' * (threads > 1)}"


def measure_queues(pace: Pace) -> dict[str, Column]:
    loads = {
        title(pattern, threads): partial(run, threads=threads, seconds=SECONDS * pace.scale)
        for pattern, run in PATTERNS.items()
        for threads in THREAD_COUNTS
    }
    columns = {name: {label: Cell() for label in QUEUES} for name in loads}
    for _ in pace.each_round():
        for name, load in loads.items():
            for label, new_queue in QUEUES.items():
                columns[name][label].rounds.append(load(new_queue()))
    return columns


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
