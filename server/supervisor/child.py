"""One worker as its supervisor sees it, from its start to its exit. Runs on the loop's thread."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from bucketwheel.server.forks import stop_signals_blocked
from bucketwheel.server.logs import log
from bucketwheel.server.supervisor.messages import (
    HEARTBEATS,
    VERSION,
    Failed,
    Heartbeat,
    Order,
    Ready,
    Report,
    Terminated,
    WorkerConfig,
)

LONGEST_REPORT_BYTES = 2**24
# A SIGTERM for the whole group reaches the supervisor well within this, and overrules the worker's.
GROUP_SIGNAL_SECONDS = 0.2


class Child:
    def __init__(self, config: WorkerConfig, on_terminated: Callable[["Child"], None]) -> None:
        """Start its process. Raises OSError."""
        self.name, self.place, self.slot = config.name, config.place, config.slot
        self.ready: Ready | None = None
        self.ready_at = float("inf")
        self.failure: str | None = None  # Why it did not start, in its own words.
        self.lease = 0  # The last that it told of.
        self.is_leaving = False
        self.terminations = 0  # The SIGTERMs that it has reported.
        self.settled = asyncio.Event()  # It is ready, or never will be.
        self.gone = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._on_terminated = on_terminated
        self._missed_heartbeats = 0
        self._deadline: tuple[float, str] | None = None  # Seconds left, and what it has to do.
        self._unsent = pickle.dumps(config)
        self._writer: asyncio.StreamWriter | None = None
        self._exited = asyncio.Event()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = _start_process(config, theirs.fileno())

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def status(self) -> int | None:
        return self._process.returncode

    @property
    def ending(self) -> str:
        assert self.status is not None
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"

    async def follow(self) -> None:
        """Return once its process has exited, and all that it said has been heard."""
        reader, writer = await asyncio.open_unix_connection(
            sock=self._control, limit=LONGEST_REPORT_BYTES
        )
        self._writer = writer
        writer.write(self._unsent)
        listening = asyncio.create_task(self._listen(reader))
        await self._exited.wait()
        shut_input(self._control)
        await listening
        writer.close()

    def poll(self) -> None:
        if self._process.poll() is not None:
            self._exited.set()

    def order(self, order: Order) -> None:
        self.is_leaving = True
        if self._writer is None:
            self._unsent += order.value
        elif not self._writer.is_closing():
            self._writer.write(order.value)

    def allow(self, seconds: float, task: str) -> None:
        """Kill it unless it is ready, or has exited, within this time."""
        self._deadline = seconds, task

    def tick(self, seconds: float) -> None:
        """Time is counted in ticks, so that none passes while the supervisor itself is stopped."""
        self._missed_heartbeats += self.ready is not None
        if self._missed_heartbeats > HEARTBEATS:
            self.kill("it has been silent for a whole lease")
        elif self._deadline is not None:
            left, task = self._deadline
            self._deadline = left - seconds, task
            if left <= 0:
                self.kill(f"it has taken too long to {task}")

    def kill(self, cause: str) -> None:
        if self.status is None:
            log.error("killing worker %s: %s", self.name, cause)
            self._missed_heartbeats, self._deadline = 0, None
            self._process.kill()
            self.poll()  # kill() may have reaped it.

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        decoder = msgspec.json.Decoder(Report)
        with suppress(ConnectionError, ValueError):  # A line may be cut short by its death.
            async for line in reader:
                self._hear(decoder.decode(line))

    def _hear(self, report: Report) -> None:
        self._missed_heartbeats = 0
        match report:
            case Ready():
                self.ready, self.ready_at = report, time.monotonic()
                if not self.is_leaving:
                    self._deadline = None
                self.settled.set()
            case Failed(cause):
                self.failure = cause
            case Heartbeat(lease):
                self.lease = lease or self.lease
            case Terminated():
                self._loop.call_later(GROUP_SIGNAL_SECONDS, self._on_terminated, self)


def shut_input(ours: socket.socket) -> None:
    """End the input after what has arrived. A fork made by C code may hold the other end."""
    with suppress(OSError):
        ours.shutdown(socket.SHUT_RD)


def _start_process(config: WorkerConfig, control: int) -> subprocess.Popen[bytes]:
    inherited = [control, config.balancer, config.folder_lock, *config.listeners]
    inherited += [fd for fd, _, _ in config.admin_listeners]
    if config.store is not None:
        inherited.append(config.store)
    inherited += config.health_sockets
    # Such as -O and -X gil=0, as multiprocessing passes them on.
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    # With -P, a queue.py in the current folder does not shadow the standard module.
    command = [sys.executable, *options, "-P", "-m", "bucketwheel.server.supervisor.worker"]
    arguments = [str(each) for each in (VERSION, os.getpid(), control)]
    with stop_signals_blocked():  # Until it has its handlers.
        return subprocess.Popen(command + arguments, pass_fds=inherited)
