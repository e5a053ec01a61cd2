"""@app.every: run a function for each connected device, once a period, on the jobs' threads.

A hash of its id gives each device a fixed moment in the period. That spreads the work, and keeps
a device's rhythm across reconnects. A run that is due while the device's last one has not ended is
skipped, so at most one waits for each device, and none is made up for later.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from operator import itemgetter

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.devices.device import Device
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.logs import log

SHORTEST_PERIOD_SECONDS = 0.001
PLAN_SECONDS = 1.0  # How far ahead runs are planned, and so how soon a new device is noticed.


@dataclass(frozen=True, eq=False)
class Poll:
    name: str
    function: Callable[[Device], object]
    seconds: float


def plan(
    devices: Iterable[Device], period: float, start: float, end: float
) -> list[tuple[float, Device]]:
    """Who is due when, soonest first, in a span of time that is no longer than the period."""
    runs = []
    for device in devices:
        digest = blake2b(device.id.encode(errors="surrogatepass"), digest_size=4).digest()
        phase = int.from_bytes(digest) / 2**32 * period
        if (due := start + (phase - start) % period) < end:
            runs.append((due, device))
    return sorted(runs, key=itemgetter(0))


class Poller:
    """One function's clock. Its thread only hands runs to the pool."""

    def __init__(self, poll: Poll, devices: Callable[[], list[Device]], pool: Pool) -> None:
        self._poll = poll
        self._devices = devices
        self._pool = pool
        self._stopping = threading.Event()
        self._unfinished: set[str] = set()  # The clock adds an id, and its run removes it.

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = NamedThread("poller", self._keep_time)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            thread.join()

    def _keep_time(self) -> None:
        period, end = self._poll.seconds, time.monotonic()
        while not self._stopping.wait(end - time.monotonic()):
            start = max(end, time.monotonic() - period)
            end = start + min(period, PLAN_SECONDS)
            for due, device in plan(self._devices(), period, start, end):
                if self._stopping.wait(due - time.monotonic()):
                    return
                if device.online and device.is_held:
                    self._begin(device)

    def _begin(self, device: Device) -> None:
        if device.id in self._unfinished:
            log.warning("%s: skipped %r, whose last run has not ended", self._poll.name, device.id)
            return
        self._unfinished.add(device.id)
        if not self._pool.submit(self._poll, partial(self._run, device)):
            self._unfinished.remove(device.id)

    def _run(self, device: Device) -> None:
        try:
            if device.online and device.is_held:  # It may have left while this waited.
                self._poll.function(device)
        except (TimeoutError, ConnectionError) as error:  # Everyday events, and no bug.
            log.warning("%s: failed for %r: %s", self._poll.name, device.id, error)
        except BaseException:
            log.exception("%s: failed for %r", self._poll.name, device.id)
        finally:
            self._unfinished.remove(device.id)
