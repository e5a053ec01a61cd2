"""Run one load against each of its contenders, in rounds that are taken in turns.

Each contender gets a new process for the load. It must go quiet before the next one's turn, or
is replaced. A turn that takes too long ends with the server killed, and it gets no further turn.
"""

import ctypes
import os
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.loadtest.benchmarks.echoes import measure_round
from bucketwheel.loadtest.benchmarks.results import Cell, Column
from bucketwheel.loadtest.benchmarks.trials import Trial
from bucketwheel.loadtest.launch import Launched, LaunchError, clean_environment, launch

TURN_SECONDS = 8.0  # To connect, be measured and answer what is left.
STORM_SECONDS = 30.0
SETTLE_SECONDS = 0.3  # Past this, starting a new server is quicker than waiting for the old.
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
    tls = _issue_certificate(pem) if pem else None
    trial = replace(trial, seconds=trial.seconds * pace.scale)
    column = {each.label: Cell() for each in trial.contenders}
    servers: dict[str, Launched] = {}
    with ExitStack() as stack:
        for _ in pace.each_round():
            for each in trial.contenders:
                if column[each.label].cut_off:
                    continue
                if each.label not in servers:
                    command = each.command(
                        trial.handler, python_framer=trial.python_framer, pem=pem
                    )
                    servers[each.label] = stack.enter_context(started(command))
                take_turn(servers[each.label], trial, column[each.label], tls)
                if not goes_quiet(servers[each.label]):
                    busy = servers.pop(each.label).process
                    busy.kill()
                    busy.wait()
    return column


@contextmanager
def started(command: list[str], ready: str | None = None) -> Iterator[Launched]:
    """A server that no BUCKETWHEEL_* variable reaches, and that is given no time to drain."""
    with launch(command, env=clean_environment(), ready=ready) as server:
        try:
            goes_quiet(server)  # Listening need not be the last step of starting.
            yield server
        finally:
            server.process.kill()


def take_turn(
    server: Launched, trial: Trial, cell: Cell, tls: ssl.SSLContext | None = None
) -> None:
    def cut_off() -> None:
        cell.cut_off = True
        server.process.kill()

    timer = threading.Timer(STORM_SECONDS if trial.storm else TURN_SECONDS, cut_off)
    timer.start()
    try:
        measured = measure_round(server, trial, tls)
    except OSError:
        if not cell.cut_off:
            raise
    finally:
        timer.cancel()
        timer.join()
    if cell.cut_off:
        return
    if server.process.poll() is not None:
        raise LaunchError(f"{server.process.args!r} died under load:\n{server.output()}")
    cell.rounds.append(measured)


def cpu_seconds(server: Launched) -> float:
    """What it has used so far. psutil's ticks are too coarse for a short measurement."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(server.process.pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return time.clock_gettime(clock.value)


def cpu_share(server: Launched, seconds: float) -> float:
    """Wait, and return the share of a core that it used."""
    before = cpu_seconds(server)
    time.sleep(seconds)
    return (cpu_seconds(server) - before) / seconds


def goes_quiet(server: Launched) -> bool:
    deadline = time.monotonic() + SETTLE_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        if cpu_share(server, QUIET_SECONDS) < QUIET_SHARE:
            return True
    return False


def _issue_certificate(pem: Path) -> ssl.SSLContext:
    """Write a server's key and certificate, and return a client's context that trusts them."""
    import trustme  # Here, since the free-threaded Python that uses `Pace` does not have it.

    authority = trustme.CA(key_type=trustme.KeyType.ECDSA)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(str(pem))
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
