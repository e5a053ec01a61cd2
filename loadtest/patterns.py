"""locust users with a fleet's three kinds of traffic. Importing this imports locust.

Each is abstract: subclass it, and give it your app's `reading()`, `framing` and `login()`,
or else a built-in `protocol`.
"""

import random
import time

from locust import task

from bucketwheel.loadtest.users import DeviceUser


class ReportingUser(DeviceUser):
    """What the patterns share. As it stands, it speaks to the collector."""

    abstract = True

    interval: float = 1.0  # Seconds.
    expect: bytes | None = None  # The exact reply, or None for any that passes `accepts`.

    def reading(self) -> bytes:
        return b"temperature=%.1f" % random.gauss(20, 3)

    def send_readings(self, count: int, name: str) -> None:
        if self.protocol:
            for _ in range(count):
                self.send_report(name=name)
        else:
            self.pipeline([self.reading() for _ in range(count)], name=name, expect=self.expect)

    def wait_time(self) -> float:
        return random.expovariate(1 / self.interval)


class SteadyUser(ReportingUser):
    """Sends one reading at a time, with random pauses that average `interval`."""

    abstract = True

    @task
    def report(self) -> None:
        self.send_readings(1, "reading")


class BurstUser(ReportingUser):
    """Saves its readings up, and sends `burst_size` of them without waiting in between."""

    abstract = True

    interval = 10.0
    burst_size: int = 50

    @task
    def upload(self) -> None:
        self.send_readings(self.burst_size, "burst")


class StormUser(ReportingUser):
    """Every `interval`, all of these hang up at once, log in again and send a reading."""

    abstract = True

    interval = 10.0

    def wait_time(self) -> float:
        # By the wall clock, which is all that workers on different machines share.
        return self.interval - time.time() % self.interval

    def on_start(self) -> None:
        """The first task connects."""

    @task
    def come_back(self) -> None:
        self.disconnect()
        self.send_readings(1, "after reconnect")
