"""Run one load against each of its contenders, in rounds that are taken in turns.

Each contender gets a new process for the load, and is left to go quiet before the next one's turn.
A turn that takes too long ends with the server killed, and that server gets no further turn.
"""

import ctypes
import os
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import trustme

from bucketwheel.loadtest.benchmarks.hog import Hog
from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.trials import Trial
from bucketwheel.loadtest.launch import Launched, launch
from bucketwheel.loadtest.load import ECHO, Load, allow_connections, drive

# Each connection's lines differ, so that a reply sent to the wrong one shows.
LINES = (b"meter-{device} temperature=21.5", b"meter-{device} humidity=40")
TURN_SECONDS = 8.0  # To connect, be measured, answer what is left and go quiet.
QUIET_SECONDS = 0.02
QUIET_SHARE = 0.1  # Of a core.


@dataclass(frozen=True)
class Pace:
    rounds: int
    scale: float  # Of every measured time.
    deadline: float  # On the monotonic clock. Only a first round may be expected to pass it.

    def each_round(self) -> Iterator[int]:
        for number in range(self.rounds):
            start = time.monotonic()
            yield number
            if time.monotonic() + (time.monotonic() - start) > self.deadline:
                return


def run_trial(trial: Trial, pace: Pace, folder: Path) -> Column:
    allow_connections(trial.connections + 1000)  # The servers inherit the limit.
    pem = folder / "server.pem" if trial.tls else None
    seconds = trial.seconds * pace.scale
    load = Load(
        devices=trial.connections,
        seconds=seconds,
        warmup=seconds / 4,
        frames=LINES,
        expect=ECHO,
        # To the server this is one more line. Its echo shows that the connection was accepted.
        login=None if trial.reconnect else b"hello",
        depth=trial.depth,
        reconnect=trial.reconnect,
        tls=_issue_certificate(pem) if pem else None,
    )
    with ExitStack() as stack:
        servers = {
            each.label: stack.enter_context(
                started(each.command(trial.handler, python_framer=trial.python_framer, pem=pem))
            )
            for each in trial.contenders
        }
        column = {label: Cell() for label in servers}
        for _ in pace.each_round():
            for label, server in servers.items():
                if not column[label].cut_off:
                    take_turn(server, load, column[label], hog=trial.handler == "hog")
    return column


@contextmanager
def started(command: list[str]) -> Iterator[Launched]:
    """A server that no BUCKETWHEEL_* variable reaches, and that is given no time to drain."""
    env = {key: text for key, text in os.environ.items() if not key.startswith("BUCKETWHEEL_")}
    with launch(command, env=env) as server:
        try:
            yield server
        finally:
            server.process.kill()


def take_turn(server: Launched, load: Load, cell: Cell, *, hog: bool = False) -> None:
    def cut_off() -> None:
        cell.cut_off = True
        server.process.kill()

    timer = threading.Timer(TURN_SECONDS, cut_off)
    timer.start()
    try:
        measured = _measure(server, load, hog)
        if not cell.cut_off:
            cell.rounds.append(measured)
        wait_until_quiet(server)
    finally:
        timer.cancel()
        timer.join()
    if not cell.cut_off and server.process.poll() is not None:
        raise RuntimeError(f"{server.process.args!r} died under load:\n{server.output()}")


def _measure(server: Launched, load: Load, hog: bool) -> Round:
    with ExitStack() as stack:
        rival = stack.enter_context(closing(Hog(server.port))) if hog else None
        result = drive(server.port, load, during=_window(server, rival))
    return Round(
        rate=round(result.rate),
        p99=round(result.latency.p99, 7) if result.latency else 0,
        cpu_per_reply=round(server.usage.cpu_seconds / max(result.replies, 1), 9),
        generator_bound=result.generator_bound,
        # Where there were too few replies to go round, that is slowness, which the rate shows.
        starved=result.starved if result.replies >= 2 * load.devices * load.depth else 0,
        errors=result.errors | ({"hog": 1} if rival and not rival.was_answered else {}),
    )


@contextmanager
def _window(server: Launched, hog: Hog | None) -> Iterator[None]:
    with hog.hogging() if hog else nullcontext(), server.measuring():
        yield


def cpu_share(server: Launched, seconds: float) -> float:
    """Wait, and return the share of a core that it used. psutil's ticks are too coarse for this."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    before = time.clock_gettime(clock.value)
    time.sleep(seconds)
    return (time.clock_gettime(clock.value) - before) / seconds


def wait_until_quiet(server: Launched) -> None:
    deadline = time.monotonic() + TURN_SECONDS
    with suppress(OSError):  # It is gone, which is quiet.
        while cpu_share(server, QUIET_SECONDS) > QUIET_SHARE and time.monotonic() < deadline:
            pass


def _issue_certificate(pem: Path) -> ssl.SSLContext:
    """Write a server's key and certificate, and return a client's context that trusts them."""
    authority = trustme.CA(key_type=trustme.KeyType.ECDSA)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(str(pem))
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
