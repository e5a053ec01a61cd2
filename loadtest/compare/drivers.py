"""The sources of load: the native generator, one-way senders, and the user's locustfile."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol

import msgspec

from bucketwheel.loadtest.compare.results import CannotCompare, Trial
from bucketwheel.loadtest.compare.stage import START_SECONDS, observe
from bucketwheel.loadtest.launch import Launched, LaunchError, clean_environment, running, wait_for
from bucketwheel.loadtest.load import Latency, Load, Result, drive
from bucketwheel.loadtest.uploads import upload

RATE_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)  # Of the most that the contender did.
USER_SHARES = (0.25, 0.5, 1.0)
UPLOAD_REPORTS = 100  # What a one-way sender sends on each connection.
RECORDER = Path(__file__).with_name("recorder.py")


class Driver(Protocol):
    @property
    def devices(self) -> int: ...

    def round(self, server: Launched) -> Trial: ...

    def curve(self, server: Launched, most: float) -> Iterator[Trial]:
        """Trials at rising loads, for a server that gave `most` replies a second in its rounds."""


@dataclass(frozen=True)
class Native:
    load: Load

    @property
    def devices(self) -> int:
        return self.load.devices

    def round(self, server: Launched) -> Trial:
        return self._run(server, self.load)

    def curve(self, server: Launched, most: float) -> Iterator[Trial]:
        for share in RATE_SHARES:
            seconds, warmup = self.load.seconds / 2, self.load.warmup / 2
            load = replace(self.load, rate=share * most, seconds=seconds, warmup=warmup)
            trial = self._run(server, load)
            if set(trial.errors) == {"unanswered"}:
                return  # Overloaded, which is where a curve ends and is no fault.
            yield replace(trial, offered=load.rate)

    def _run(self, server: Launched, load: Load) -> Trial:
        return observe(server, load.devices, lambda: drive(server.port, load, server.measuring()))


@dataclass(frozen=True)
class OneWay:
    """For a protocol with no replies. The server's close stands for those of a whole upload."""

    load: Load

    @property
    def devices(self) -> int:
        return self.load.devices

    def round(self, server: Launched) -> Trial:
        return observe(server, self.devices, partial(self._run, server))

    def curve(self, server: Launched, most: float) -> Iterator[Trial]:
        return iter(())  # With no reply, one message has no latency.

    def _run(self, server: Launched) -> Result:
        assert self.load.new_device is not None
        streams = [
            b"".join(device.report().exchanges[0].request for _ in range(UPLOAD_REPORTS))
            for device in map(self.load.new_device, range(self.devices))
        ]
        times: list[float] = []
        error = None
        with server.measuring():
            start, cpu_start = time.perf_counter(), time.thread_time()
            try:
                while time.perf_counter() - start < self.load.seconds:
                    uploads = upload(server.port, streams, self.load.timeout)
                    times += (each.seconds for each in uploads)
            except OSError as failure:
                error = str(failure)
            seconds, cpu_seconds = time.perf_counter() - start, time.thread_time() - cpu_start
        return Result(
            seconds=seconds,
            replies=len(times) * UPLOAD_REPORTS,
            latency=Latency.of(times),
            errors={"lost": 1} if error else {},
            first_error=error,
            starved=0,
            replies_by_device=(),
            cpu_share=cpu_seconds / seconds,
        )


@dataclass(frozen=True)
class Locust:
    """Its users set their own pace, so a curve varies their number."""

    file: Path
    devices: int
    seconds: float

    def round(self, server: Launched) -> Trial:
        return observe(server, self.devices, partial(self._run, server, self.devices))

    def curve(self, server: Launched, most: float) -> Iterator[Trial]:
        for users in sorted({max(round(share * self.devices), 1) for share in USER_SHARES}):
            trial = observe(server, users, partial(self._run, server, users))
            yield replace(trial, offered=trial.replies_per_second)

    def _run(self, server: Launched, users: int) -> Result:
        with tempfile.TemporaryDirectory(prefix="bucketwheel-") as folder:
            log, begun, result = (Path(folder, name) for name in ("log", "begun", "result"))
            command = [
                *(sys.executable, "-P", "-m", "locust", "--headless", "--only-summary"),
                *("--locustfile", f"{self.file.absolute()},{RECORDER}"),
                *("--host", f"tcp://127.0.0.1:{server.port}"),
                *("--users", str(users), "--spawn-rate", str(users)),
                *("--record-in", folder, "--record-seconds", str(self.seconds)),
            ]
            with running(command, log, clean_environment()) as process:

                def until(done: Callable[[], bool]) -> None:
                    try:
                        wait_for(done, process, log, START_SECONDS + self.seconds, name="locust")
                    except LaunchError as error:
                        raise CannotCompare(f"Cannot run {self.file}: {error}") from None

                until(begun.exists)
                with server.measuring():
                    until(result.exists)
            return msgspec.json.decode(result.read_bytes(), type=Result)
