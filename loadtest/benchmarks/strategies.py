"""Which strategy wins on which load. Prints a Markdown table, in under a minute.

    python -m bucketwheel.loadtest.benchmarks.strategies

Each cell is one burst against a new server, in a second process. The server has one worker, since
a strategy only matters while devices wait for a thread. Compare figures along a row.
"""

import multiprocessing
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from statistics import mean, median
from typing import Any, cast

from bucketwheel.loadtest.benchmarks.bursts import Sender, send_burst
from bucketwheel.paradigms.strategies import STRATEGIES
from bucketwheel.server import Accept, App, Connection, Device, Reply, Server, Stage

SAMPLE_SECONDS = 0.005


def blocking(milliseconds: float, batch: int | None = None) -> Stage:
    def block(device: Device, item: Any) -> Any:
        time.sleep(milliseconds / 1000)
        return item

    return Stage(block, batch)


def keep_alarms(device: Device, frame: bytes) -> bytes | Reply:
    return b"alarm" if frame.startswith(b"!") else Reply(b"OK")


@dataclass(frozen=True)
class Outcome:
    senders: list[Sender]
    peak_bytes: int

    def first_replies(self, count: int) -> list[int]:
        """How many of the burst's first `count` replies each sender got."""
        end = sorted(time for each in self.senders for time in each.answered_at)[count - 1]
        return [sum(time <= end for time in each.answered_at) for each in self.senders]


@dataclass(frozen=True)
class Load:
    title: str
    stages: list[Stage]  # One stage alone is a message hook.
    senders: Callable[[], list[Sender]]
    figure: Callable[[Outcome], float]


def mixed_deadlines() -> list[Sender]:
    senders = [Sender(deadline=0.02 + 0.0014 * number) for number in range(150)]
    random.Random(0).shuffle(senders)
    return senders


LOADS = [
    Load(
        "Quiet devices among 50 that flood: median wait, ms",
        [blocking(0.25)],
        lambda: [Sender(delay=0.1 + 0.02 * n) for n in range(5)] + [Sender(20) for _ in range(50)],
        lambda outcome: 1000 * median(each.wait for each in outcome.senders[:5]),
    ),
    Load(
        "A group of 5 beside one of 100: its share of the first 300 replies, %",
        [blocking(0.25)],
        lambda: (
            [Sender(40, window=4, group="small") for _ in range(5)]
            + [Sender(4, group="large") for _ in range(100)]
        ),
        lambda outcome: sum(outcome.first_replies(300)[:5]) / 3,
    ),
    Load(
        "One in ten of 150 has a higher priority: their mean wait, ms",
        [blocking(1)],
        lambda: [Sender(priority=n % 10 == 9) for n in range(150)],
        lambda outcome: 1000 * mean(each.wait for each in outcome.senders if each.priority),
    ),
    Load(
        "150 devices with deadlines of 20 to 230 ms: misses",
        [blocking(1)],
        mixed_deadlines,
        lambda outcome: sum(each.wait > (each.deadline or 0) for each in outcome.senders),
    ),
    Load(
        "One backlog of 200 among 50 of 4: what is left of it at half time, frames",
        [blocking(0.25)],
        lambda: [Sender(200)] + [Sender(4) for _ in range(50)],
        lambda outcome: 200 - outcome.first_replies(200)[0],
    ),
    Load(
        "25 frames through 4 stages of 2 ms: mean wait, ms",
        [blocking(2)] * 4,
        lambda: [Sender() for _ in range(25)],
        lambda outcome: 1000 * mean(each.wait for each in outcome.senders),
    ),
    Load(
        "20 backlogs of 20 through a 0.25 ms stage, then a 2 ms batch: time for all, ms",
        [blocking(0.25), blocking(2, batch=500)],
        lambda: [Sender(20) for _ in range(20)],
        lambda outcome: 1000 * max(each.wait for each in outcome.senders),
    ),
    Load(
        "200 frames of 8 KiB, of which a filter passes a tenth to a 15 ms stage: peak KiB",
        [Stage(keep_alarms), blocking(15)],
        lambda: [
            Sender(frame=(b"." if n % 10 else b"!") * 8192, delay=n / 2000) for n in range(200)
        ],
        lambda outcome: outcome.peak_bytes / 1024,
    ),
]


def app_for(load: Load) -> App:
    app, senders = App(), load.senders()

    @app.login
    def login(connection: Connection, frame: bytes) -> Accept:
        it = senders[int(frame)]
        return Accept(
            frame.decode(), b"", group=it.group, priority=it.priority, deadline=it.deadline
        )

    if len(load.stages) == 1:
        app.message(cast(Callable[[Device, bytes], bytes], load.stages[0].function))
    else:
        app.pipeline(*load.stages)
    return app


def serve(orders: Pipe) -> None:
    """For each order, run a server: send its port, and when told to stop, its peak of memory."""
    for index, strategy in iter(orders.recv, None):
        with Server(app_for(LOADS[index]), port=0, threads=1, strategy=strategy) as server:
            orders.send(server.port)
            peak = 0
            while not orders.poll(SAMPLE_SECONDS):
                peak = max(peak, server.statistics().buffered_bytes)
            orders.recv()
        orders.send(peak)


def measure(orders: Pipe, load: Load, strategy: str) -> float:
    senders = load.senders()
    orders.send((LOADS.index(load), strategy))
    send_burst(orders.recv(), senders)
    orders.send("stop")
    return load.figure(Outcome(senders, peak_bytes=orders.recv()))


def main() -> None:
    orders, their_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=[their_end])
    server.daemon = True
    server.start()
    their_end.close()
    print("| Load and figure |", " | ".join(f"`{name}`" for name in STRATEGIES), "|")
    print("|---|" + "--:|" * len(STRATEGIES))
    for load in LOADS:
        figures = [measure(orders, load, name) for name in STRATEGIES]
        print(f"| {load.title} |", " | ".join(f"{each:,.0f}" for each in figures), "|", flush=True)
    orders.send(None)
    server.join()


if __name__ == "__main__":
    main()
