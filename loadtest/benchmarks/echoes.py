"""One round from the native generator, timed from the first request to the last reply.

Some servers answer all their connections in one wave, a second apart at 10,000 connections. A
window cut from a steady load would hold one wave too few or too many, so a round starts and ends
with nothing in flight.
"""

import ssl
import time
from contextlib import ExitStack, closing

from bucketwheel.loadtest.benchmarks.handshake_storm import measure_storm
from bucketwheel.loadtest.benchmarks.hog import Hog
from bucketwheel.loadtest.benchmarks.results import Round
from bucketwheel.loadtest.benchmarks.trials import Trial
from bucketwheel.loadtest.launch import Launched
from bucketwheel.loadtest.load import BUSY_SHARE, ECHO, Load, new_generator

PATIENCE_SECONDS = 30


def measure_round(server: Launched, trial: Trial, tls: ssl.SSLContext | None = None) -> Round:
    if trial.storm:
        return measure_storm(server.port, trial.connections)
    return measure_load(server, _load(trial, tls), with_hog=trial.handler == "hog")[1]


def measure_load(server: Launched, load: Load, *, with_hog: bool = False) -> tuple[int, Round]:
    """Also returns the count of right replies."""
    with closing(new_generator(server.port, load)) as generator, ExitStack() as stack:
        generator.join(PATIENCE_SECONDS)
        hog = None
        if with_hog:
            hog = stack.enter_context(closing(Hog(server.port)))
        with server.measuring():
            start, cpu_start = time.perf_counter(), time.thread_time()
            generator.measure()
            generator.start()
            generator.run(load.seconds)
            generator.finish(PATIENCE_SECONDS)
            seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start

    errors = generator.errors() | ({"hog": 1} if hog and not hog.was_answered else {})
    in_time = generator.replies_by_device()
    in_flight = load.devices * load.depth
    # The generator checks the last replies but does not count them. With no error, all came.
    replies = sum(in_time) + (0 if errors else in_flight)
    _, p99 = generator.latency([0.99]) or (0, 0)
    return replies, Round(
        rate=round(replies / seconds),
        p99=round(p99, 7),
        cpu_per_reply=round(server.usage.cpu_seconds / max(replies, 1), 9),
        generator_bound=cpu_seconds / seconds >= BUSY_SHARE,
        # Too few replies to go round is slowness, which the rate shows.
        starved=in_time.count(0) if sum(in_time) >= 2 * in_flight else 0,
        errors=errors,
    )


def _load(trial: Trial, tls: ssl.SSLContext | None) -> Load:
    return Load(
        devices=trial.connections,
        seconds=trial.seconds,
        # Lines that differ, so that a reply out of order or to the wrong connection shows.
        frames=[b"meter-{device} reading=%d" % reading for reading in range(3)],
        expect=ECHO,
        # To the server a login is one more line. Its echo shows that the connection was accepted.
        login=None if trial.reconnect else b"hello",
        depth=trial.depth,
        reconnect=trial.reconnect,
        tls=tls,
    )
