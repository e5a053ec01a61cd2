"""A simulated fleet for the collector: one trio task and one connection for each device.

Every device logs in before the clock starts. Each then takes readings as a Poisson process whose
times do not depend on the server. Readings that fall due while a reply is awaited leave together
after it, and latency counts from when a reading was due, so a slow server cannot hide its delay.
All the while, each device acknowledges the collector's commands.
"""

import math
import random
import ssl
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field

import trio

from bucketwheel.clients.commands import Commands
from bucketwheel.clients.errors import ClientError, quote
from bucketwheel.clients.options import Backoff, Login
from bucketwheel.clients.tally import Tally
from bucketwheel.clients.timers import Alarms
from bucketwheel.clients.tokens import device_token
from bucketwheel.clients.trio_client import TrioClient

LOGINS_AT_ONCE = 100  # Fits any usual listen backlog, so that no SYN is dropped and retried.
BATCH_READINGS = 256  # The most that a device which is catching up sends at once.
BACKOFF = Backoff(attempts=1, longest=1.0)  # The device itself decides when to try again.
RETURN_SECONDS = 1.0, 3.0  # An idle device that is cut off tries again after a time in this range.


@dataclass(frozen=True, kw_only=True)
class Fleet:
    host: str
    port: int
    devices: int
    rate: float  # Readings a second from each device.
    seconds: float
    timeout: float
    prefix: str
    seed: int | None = None
    tls: ssl.SSLContext | None = None
    secret: bytes | None = field(default=None, repr=False)

    async def run(self, tally: Tally) -> None:
        """Count every reading in `tally`. Raise a ClientError if a device cannot log in."""
        seeds = random.Random(self.seed)
        alarms = Alarms()
        devices = [
            _Device(self, f"{self.prefix}-{number}", seeds.getrandbits(64), tally, alarms)
            for number in range(1, self.devices + 1)
        ]
        async with AsyncExitStack() as stack:
            for device in devices:
                stack.push_async_exit(device.client)
            await _log_in(devices, tally)
            start = tally.started = trio.current_time()
            try:
                async with trio.open_nursery() as background:
                    background.start_soon(alarms.run)
                    async with trio.open_nursery() as nursery:
                        for device in devices:
                            nursery.start_soon(device.report, start)
                    background.cancel_scope.cancel()
            finally:
                tally.seconds = trio.current_time() - start


class _Device:
    def __init__(self, fleet: Fleet, name: str, seed: int, tally: Tally, alarms: Alarms) -> None:
        self._fleet = fleet
        self._alarms = alarms
        self._name = name
        # Apart, or else the size of each batch would change what a seed gives.
        self._gaps, self._temperatures = random.Random(seed), random.Random(seed + 1)
        self._tally = tally
        self._readings = 0
        self._surplus = 0
        self.client = TrioClient(
            fleet.host,
            fleet.port,
            login=Login.hello(name, device_token(fleet.secret, name) if fleet.secret else None),
            commands=Commands.collector(self._obey),
            timeout=fleet.timeout,
            tls=fleet.tls,
            backoff=BACKOFF,
        )

    async def report(self, start: float) -> None:
        end = start + self._fleet.seconds
        due = start + self._gaps.expovariate(self._fleet.rate)
        while due < end:
            await self._idle_until(due)
            now = max(trio.current_time(), due)
            batch: list[float] = []
            while due <= now and due < end and len(batch) < BATCH_READINGS:
                batch.append(due)
                due += self._gaps.expovariate(self._fleet.rate)
            await self._deliver(batch)
            if now >= end and due < end:
                self._tally.fell_behind = True
                return
        await self._idle_until(end)

    async def _idle_until(self, moment: float) -> None:
        with self._alarms.at(moment):
            while True:
                with suppress(ClientError):  # No reading is lost yet.
                    await self.client.listen(math.inf)
                await trio.sleep(random.uniform(*RETURN_SECONDS))
        self._count_surplus()

    def _obey(self, text: bytes) -> None:
        self._tally.commands += 1

    async def _deliver(self, due_times: list[float]) -> None:
        tally = self._tally
        replies: Sequence[bytes]
        try:
            replies = await self.client.pipeline([self._reading() for _ in due_times])
        except ClientError as error:
            replies = error.replies
            tally.add_problem(f"{self._name}: {error}", missing=len(due_times) - len(replies))
        now = trio.current_time()
        for due, reply in zip(due_times, replies, strict=False):
            if reply == b"OK":
                tally.add_ok(now - due)
            else:
                tally.add_problem(f"{self._name}: got {quote(reply)} in place of 'OK'", wrong=1)
        self._count_surplus()

    def _count_surplus(self) -> None:
        if surplus := self.client.unasked_frames - self._surplus:
            self._surplus += surplus
            problem = f"{self._name}: got more replies than it asked for"
            self._tally.add_problem(problem, wrong=surplus)

    def _reading(self) -> bytes:
        self._readings += 1
        return b"seq=%d temperature=%.1f" % (self._readings, self._temperatures.gauss(20, 3))


async def _log_in(devices: list[_Device], tally: Tally) -> None:
    async def take_turns(waiting: Iterator[_Device]) -> None:
        for device in waiting:
            await device.client.connect()
            tally.logged_in += 1

    waiting = iter(devices)
    try:
        async with trio.open_nursery() as nursery:
            for _ in range(LOGINS_AT_ONCE):
                nursery.start_soon(take_turns, waiting)
    except* ClientError as errors:
        raise errors.exceptions[0] from None
