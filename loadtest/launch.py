"""Run a server in a subprocess, on a free port and with a scratch folder, and measure it.

However the block ends, the server and its children are gone afterwards, and so is the folder.
"""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

BUCKETWHEEL = [sys.executable, "-m", "bucketwheel"]
SAMPLE_SECONDS = 0.02
STOP_SECONDS = 2.0
OUTPUT_BYTES = 8192


class LaunchError(Exception):
    """The server did not start. The message ends with what it printed."""


@dataclass(frozen=True)
class Usage:
    """Peaks are sampled, so a thread that lives for less than SAMPLE_SECONDS may be missed."""

    peak_threads: int = 0
    peak_memory: int = 0  # Resident bytes.
    cpu_seconds: float = 0.0
    seconds: float = 0.0


class Launched:
    def __init__(self, process: subprocess.Popen[bytes], port: int, scratch: Path, log: Path):
        self.process = process
        self.port = port
        self.scratch = scratch
        self.usage = Usage()  # Of the latest measuring() block.
        self._log = log
        self._probe = psutil.Process(process.pid)

    def output(self) -> str:
        """The end of what it has printed."""
        return _tail(self._log)

    def threads(self) -> int:
        return self._probe.num_threads()

    def memory(self) -> int:
        return int(self._probe.memory_info().rss)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        threads = memory = 0
        done = threading.Event()

        def sample() -> None:
            nonlocal threads, memory
            with suppress(psutil.Error):  # It has died, which its clients will report.
                while True:
                    threads = max(threads, self.threads())
                    memory = max(memory, self.memory())
                    if done.wait(SAMPLE_SECONDS):
                        return

        sampler = threading.Thread(target=sample, name="sampler", daemon=True)
        sampler.start()
        start, cpu_start = time.perf_counter(), self._cpu_seconds()
        try:
            yield
        finally:
            cpu, seconds = max(self._cpu_seconds() - cpu_start, 0), time.perf_counter() - start
            done.set()
            sampler.join()
            self.usage = Usage(threads, memory, cpu, seconds)

    def _cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            times = self._probe.cpu_times()
            return float(times.user + times.system)
        return 0.0

    def is_listening(self) -> bool:
        # Not a trial connection, which would run the app's hooks, and might reach another program.
        with suppress(psutil.Error):
            return any(
                each.status == psutil.CONN_LISTEN and each.laddr.port == self.port
                for each in self._probe.net_connections("tcp")
            )
        return False

    def wait_for(self, done: Callable[[], bool], timeout: float) -> None:
        wait_for(done, self.process, self._log, timeout, name="the server")


@contextmanager
def launch(
    command: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    ready: str | None = None,
    timeout: float = 30.0,
) -> Iterator[Launched]:
    """Fill in {port} and {scratch}, and wait until the command listens and has printed `ready`."""
    with tempfile.TemporaryDirectory(prefix="bucketwheel-") as folder:
        scratch, log, port = Path(folder, "data"), Path(folder, "output"), _free_port()
        scratch.mkdir(mode=0o700)
        filled = [
            word.replace("{port}", str(port)).replace("{scratch}", os.fspath(scratch))
            for word in command
        ]
        with running(filled, log, env) as process:
            server = Launched(process, port, scratch, log)
            server.wait_for(server.is_listening, timeout)
            server.wait_for(lambda: ready is None or ready in server.output(), timeout)
            yield server


def launch_server(*arguments: str, folder: str = "{scratch}") -> AbstractContextManager[Launched]:
    """`bucketwheel serve`, by default with its data in the scratch folder."""
    command = [*BUCKETWHEEL, "serve", "--port={port}", f"--data-dir={folder}", *arguments]
    return launch(command, env=clean_environment(), ready="listening on")


@contextmanager
def running(
    command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """It stays in our process group, so that whatever ends the group ends it too."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env
        )
    children = []
    try:
        yield process
    finally:
        try:
            if process.poll() is None:
                children = psutil.Process(process.pid).children(recursive=True)
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
        finally:  # A second Ctrl-C only cuts the wait short.
            process.kill()
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            process.wait()


def wait_for(
    done: Callable[[], bool], process: subprocess.Popen[bytes], log: Path, timeout: float, name: str
) -> None:
    deadline = time.monotonic() + timeout
    while not done():
        if (status := process.poll()) is not None:
            raise LaunchError(f"{name} exited with status {status}:\n{_tail(log)}")
        if time.monotonic() > deadline:
            raise LaunchError(f"{name} was not ready after {timeout:g} s:\n{_tail(log)}")
        time.sleep(SAMPLE_SECONDS)


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - OUTPUT_BYTES, 0))
        return file.read().decode(errors="replace").strip()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def clean_environment() -> dict[str, str]:
    """Ours, without what would tie a server to a real deployment."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("BUCKETWHEEL_") and name != "NOTIFY_SOCKET"
    }
