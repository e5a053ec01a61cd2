"""A second locustfile, which runs beside the user's and records one measured window.

locust's own statistics round to milliseconds, which is longer than many replies take. In the
folder --record-in, `begun` appears when the window opens, and `result` when it has closed.
"""

import threading
import time
from argparse import ArgumentParser
from array import array
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from locust import events
from locust.env import Environment

from bucketwheel.loadtest.load import Latency, Result

WARMUP_SECONDS = 0.5


class Recorder:
    def __init__(self, environment: Environment) -> None:
        self._flags: Any = environment.parsed_options
        self._begun = False
        self._times = array("d")
        self._errors: Counter[str] = Counter()
        self._first_error: str | None = None
        hooks: Any = environment.events
        hooks.request.add_listener(self._request)
        hooks.user_error.add_listener(self._task_error)
        hooks.spawning_complete.add_listener(self._begin)

    def _request(self, response_time: float | None, exception: object = None, **_: object) -> None:
        if exception:
            self._fail("failed", exception)
        else:
            self._times.append((response_time or 0) / 1000)

    def _task_error(self, exception: object, **_: object) -> None:
        self._fail("in the locustfile", repr(exception))

    def _fail(self, kind: str, cause: object) -> None:
        self._errors[kind] += 1
        self._first_error = self._first_error or str(cause)

    def _begin(self, **_: object) -> None:
        if not self._begun:  # A load shape spawns many times.
            self._begun = True
            threading.Thread(target=self._record, daemon=True).start()  # Under locust, a greenlet.

    def _record(self) -> None:
        folder = Path(self._flags.record_in)
        time.sleep(WARMUP_SECONDS)
        (folder / "begun").touch()
        del self._times[:]
        start, cpu_start = time.perf_counter(), time.process_time()
        time.sleep(self._flags.record_seconds)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        result = Result(
            seconds=seconds,
            replies=len(self._times),
            latency=Latency.of(self._times),
            errors=dict(self._errors),
            first_error=self._first_error,
            starved=0,
            replies_by_device=(),
            cpu_share=cpu_seconds / seconds,
        )
        (folder / "partial").write_bytes(msgspec.json.encode(result))
        (folder / "partial").rename(folder / "result")


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--record-in")
    parser.add_argument("--record-seconds", type=float)


def start(environment: Environment, **_: object) -> None:
    Recorder(environment)


events.init_command_line_parser.add_listener(add_flags)  # type: ignore[no-untyped-call]
events.init.add_listener(start)  # type: ignore[no-untyped-call]
