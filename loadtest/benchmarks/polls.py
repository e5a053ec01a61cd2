"""What `@app.every` costs a server with a large fleet, when the function does nothing."""

import itertools
import socket
import time

from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace
from bucketwheel.server import App, Server
from bucketwheel.server.jobs.polling import PLAN_SECONDS

TITLE = "Polls of 100,000 devices"
DEVICES = 100_000
DEVICES_A_WRITE = 1000
PERIODS = (3600, 60, 10)


def measure_polls(pace: Pace) -> Column:
    return {f"Every {period:,} s": _measure(period, pace) for period in PERIODS}


def _measure(period: float, pace: Pace) -> Cell:
    """The server is in this process, which does nothing else meanwhile."""
    app, polls, cell = App(), itertools.count(), Cell()
    app.identify(lambda connection, frame: frame.decode())
    app.message(lambda device, frame: b"OK")
    app.every(period)(lambda device: next(polls))
    with (
        Server(app, port=0, data_dir=None) as server,
        socket.create_connection(("127.0.0.1", server.port), timeout=30) as gateway,
        gateway.makefile("rb") as replies,
    ):
        for first in range(0, DEVICES, DEVICES_A_WRITE):
            ids = range(first, first + DEVICES_A_WRITE)
            gateway.sendall(b"".join(b"meter-%d\n" % each for each in ids))
            for _ in ids:
                replies.readline()
        time.sleep(2 * PLAN_SECONDS)  # Until the last device has been noticed.
        for _ in pace.each_round():
            before, cpu, start = next(polls), time.process_time(), time.monotonic()
            time.sleep(PLAN_SECONDS)
            made, cpu = next(polls) - before - 1, time.process_time() - cpu
            rate = made / (time.monotonic() - start)
            cell.rounds.append(Round(rate, cpu_per_reply=cpu / max(made, 1)))
    return cell
