"""Open-loop load for the model check: a seeded trace, played to a real server on loopback.

A request never waits for another's reply, and is timed from when it was due.
"""

import heapq
import random
import socket
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from bucketwheel.loadtest.plan.model import Queue

APP = "bucketwheel.loadtest.benchmarks.sleeper:app"
MOST_IN_FLIGHT = 200  # Far above any queue here, and far below the server's backlog.
PATIENCE_SECONDS = 30.0


class Request(NamedTuple):
    due: float
    service_time: float


def make_trace(queue: Queue, seconds: float, *, seed: int, fixed: bool = False) -> list[Request]:
    """Poisson arrivals and exponential (or fixed) service, with exactly the queue's means.

    Left to chance, the load would be off by a percent or two, and the mean time by far more.
    """
    chance = random.Random(seed)
    count = round(queue.arrival_rate * seconds)
    dues = sorted(chance.uniform(0, seconds) for _ in range(count))
    work = [1.0 if fixed else chance.expovariate(1) for _ in range(count)]
    scale = queue.service_time * count / sum(work)
    return [Request(due, each * scale) for due, each in zip(dues, work, strict=True)]


def ideal_times(trace: list[Request], threads: int) -> list[float]:
    """What the requests would take on threads with no overhead at all."""
    free_at = [0.0] * threads
    times = []
    for due, service_time in trace:
        end = max(due, free_at[0]) + service_time
        heapq.heapreplace(free_at, end)
        times.append(end - due)
    return times


def play(trace: list[Request], port: int, *, reconnect: bool) -> list[float]:
    """Return each request's time. Each has a connection to itself: a new one if `reconnect`."""
    idle: deque[socket.socket] = deque()

    def connection() -> socket.socket:
        with suppress(IndexError):
            return idle.pop()
        return socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)

    def ask(request: Request) -> float:
        peer = connection()
        peer.sendall(b"%.9f\n" % request.service_time)
        if reconnect:
            peer.shutdown(socket.SHUT_WR)  # So the thread ends with the handler.
        with peer.makefile("rb") as replies:
            reply = replies.readline()
        seconds = time.perf_counter() - start - request.due
        if reconnect:
            peer.close()
        else:
            idle.append(peer)
        if reply != b"OK\n":
            raise ConnectionError(f"the server answered {reply!r}")
        return seconds

    start = time.perf_counter()
    asked = []
    with ThreadPoolExecutor(MOST_IN_FLIGHT) as devices:
        for request in trace:
            time.sleep(max(0, start + request.due - time.perf_counter()))
            asked.append(devices.submit(ask, request))
    for peer in idle:
        peer.close()
    return [each.result() for each in asked]
