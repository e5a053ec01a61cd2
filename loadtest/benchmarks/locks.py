"""What taking and releasing a free lock costs on a lone server."""

import asyncio
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace
from bucketwheel.server import App, Server

TITLE = "A free lock"
USES = 20_000


def _in_a_thread(app: App, uses: int) -> None:
    for _ in range(uses):
        with app.lock("door"):
            pass


def _in_a_task(app: App, uses: int) -> None:
    async def use() -> None:
        for _ in range(uses):
            async with app.lock("door"):
                pass

    asyncio.run(use())


WAYS = {"`with app.lock(name)`": _in_a_thread, "`async with app.lock(name)`": _in_a_task}


def measure_locks(pace: Pace) -> Column:
    app, column, uses = App(), {label: Cell() for label in WAYS}, int(USES * pace.scale)
    app.message(lambda device, frame: None)
    with tempfile.TemporaryDirectory() as folder, Server(app, port=0, data_dir=Path(folder)):
        _in_a_thread(app, 1)  # The first reserves tokens on the disk.
        for _ in pace.each_round():
            for label, way in WAYS.items():
                column[label].rounds.append(_timed(partial(way, app, uses), uses))
    return column


def _timed(run: Callable[[], None], uses: int) -> Round:
    start, cpu = time.perf_counter(), time.process_time()
    run()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    return Round(uses / seconds, cpu_per_reply=cpu / uses)
