"""@app.every: run a function for each connected device, once a period, on the jobs' threads.

A hash of its id gives each device a fixed moment in the period. That spreads the work, and keeps
a device's rhythm across reconnects. A run that is due while the device's last one has not ended is
skipped, so at most one waits for each device, and none is made up for later.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b
from operator import itemgetter

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.devices.connection import CloseReason
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import DeviceObserver
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.logs import log

SHORTEST_PERIOD_SECONDS = 0.001
PLAN_SECONDS = 1.0  # How far ahead runs are planned, and so how soon a new device is noticed.


@dataclass(frozen=True, eq=False)
class Poll:
    name: str
    function: Callable[[Device], object]
    seconds: float


class Timetable:
    """Devices by their moment in the period, which is cut into slots of at most PLAN_SECONDS.

    Slots are numbered from the clock's zero. Planning one looks only at its own devices.
    """

    def __init__(self, period: float) -> None:
        self._slots_a_period = math.ceil(period / PLAN_SECONDS)
        self.slot_seconds = period / self._slots_a_period
        # Each device with how far into its slot it is due. Only slots that have a device.
        self._slots: dict[int, dict[Device, float]] = {}

    def add(self, device: Device) -> None:
        slot, seconds = self._moment(device)
        self._slots.setdefault(slot, {})[device] = seconds

    def discard(self, device: Device) -> None:
        slot, _ = self._moment(device)
        if devices := self._slots.get(slot):
            devices.pop(device, None)
            if not devices:
                del self._slots[slot]

    def plan(self, slot: int) -> list[tuple[float, Device]]:
        """Who is due when, soonest first."""
        start, devices = slot * self.slot_seconds, self._slots.get(slot % self._slots_a_period, {})
        return sorted(((start + x, device) for device, x in devices.items()), key=itemgetter(0))

    def _moment(self, device: Device) -> tuple[int, float]:
        digest = blake2b(device.id.encode(errors="surrogatepass"), digest_size=4).digest()
        slot, rest = divmod(int.from_bytes(digest) * self._slots_a_period, 2**32)
        return slot, rest / 2**32 * self.slot_seconds


class Poller(DeviceObserver):
    """One function's clock. Its thread only hands runs to the pool."""

    def __init__(self, poll: Poll, is_of_our_app: Callable[[Device], bool], pool: Pool) -> None:
        self._poll = poll
        self._is_of_our_app = is_of_our_app
        self._pool = pool
        self._stopping = threading.Event()
        self._timetable = Timetable(poll.seconds)  # The clock's alone.
        self._changes: deque[tuple[Device, bool]] = deque()  # Whether it came or went.
        self._unfinished: set[str] = set()  # The clock adds an id, and its run removes it.

    def device_attached(self, device: Device) -> None:
        self._changes.append((device, True))

    def device_detached(self, device: Device, reason: CloseReason) -> None:
        self._changes.append((device, False))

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
        period, seconds = self._poll.seconds, self._timetable.slot_seconds
        slot = math.ceil(time.monotonic() / seconds)
        while not self._sleep_until(slot * seconds):
            self._note_changes()
            for due, device in self._timetable.plan(slot):
                if self._sleep_until(due):
                    return
                if device.online and device.is_held and self._is_of_our_app(device):
                    self._begin(device)
            # After a stall, it goes back one period at most.
            slot = max(slot + 1, math.ceil(max(time.monotonic() - period, 0) / seconds))

    def _sleep_until(self, moment: float) -> bool:
        """Returns whether it is stopping."""
        return self._stopping.wait(moment - time.monotonic())

    def _note_changes(self) -> None:
        for _ in range(len(self._changes)):
            device, has_come = self._changes.popleft()
            if has_come:
                self._timetable.add(device)
            else:
                self._timetable.discard(device)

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
