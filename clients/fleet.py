"""A simulated fleet: one trio task and one connection for each device.

Every device logs in before the clock starts. Each then takes readings as a Poisson process whose
times do not depend on the server. Readings that fall due while a reply is awaited leave after it,
together if the protocol allows, and latency counts from when a reading was due, so a slow server
cannot hide its delay. All the while, each device answers the server's commands.
"""

import math
import random
import ssl
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import trio

from bucketwheel.clients.errors import ClientError, quote
from bucketwheel.clients.options import Backoff
from bucketwheel.clients.protocols import ProtocolName, device_class
from bucketwheel.clients.protocols.collector import Thermometer
from bucketwheel.clients.protocols.device import Exchange, SimulatedDevice
from bucketwheel.clients.tally import Tally
from bucketwheel.clients.timers import Alarms
from bucketwheel.clients.trio_client import TrioClient
from bucketwheel.fastcore import Raw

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
    protocol: ProtocolName | None = None  # Without one, the collector's.
    udp: bool = False

    def device(self, number: int, seed: int | None = None) -> SimulatedDevice:
        if self.protocol:
            kind = device_class(self.protocol, udp=self.udp)
            return kind(number, prefix=self.prefix, seed=seed, udp=self.udp)
        thermometer = Thermometer(number, prefix=self.prefix, seed=seed)
        thermometer.secret = self.secret
        return thermometer

    async def run(self, tally: Tally) -> None:
        """Count every reading in `tally`. Raise a ClientError if a device cannot log in."""
        seeds = random.Random(self.seed)
        alarms = Alarms()
        devices = [
            _Device(self, number, seeds.getrandbits(64), tally, alarms)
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
            for device in devices:
                await device.close()


class _Device:
    def __init__(self, fleet: Fleet, number: int, seed: int, tally: Tally, alarms: Alarms) -> None:
        self._fleet = fleet
        self._alarms = alarms
        # Two seeds, or else the size of each batch would change what a seed gives.
        self._gaps, self._device = random.Random(seed), fleet.device(number, seed + 1)
        self._tally = tally
        self._surplus = 0
        self._is_unconfirmed = False  # It has sent readings that no reply will acknowledge.
        options = self._device.client_options(self._count_command)
        options |= {"timeout": fleet.timeout, "tls": fleet.tls, "backoff": BACKOFF}
        self.client = TrioClient(fleet.host, fleet.port, **options)

    async def report(self, start: float) -> None:
        end = start + self._fleet.seconds
        due = start + self._gaps.expovariate(self._fleet.rate)
        most = BATCH_READINGS if self._device.pipelines else 1
        while due < end:
            await self._idle_until(due)
            now = max(trio.current_time(), due)
            batch: list[float] = []
            while due <= now and due < end and len(batch) < most:
                batch.append(due)
                due += self._gaps.expovariate(self._fleet.rate)
            await self._deliver(batch)
            if now >= end and due < end:
                self._tally.fell_behind = True
                return
        await self._idle_until(end)

    async def close(self) -> None:
        try:
            await self.client.aclose()
        except ClientError as error:
            self._count_lost_connection(error)

    async def _idle_until(self, moment: float) -> None:
        with self._alarms.at(moment):
            while True:
                try:
                    await self.client.listen(math.inf)
                except ClientError as error:
                    self._count_lost_connection(error)
                await trio.sleep(random.uniform(*RETURN_SECONDS))
        self._count_surplus()

    async def _deliver(self, due_times: list[float]) -> None:
        if self._device.pipelines:
            await self._pipeline(due_times)
        else:
            await self._converse(*due_times)
        self._count_surplus()

    async def _pipeline(self, due_times: list[float]) -> None:
        exchanges: list[Exchange] = []
        replies: Sequence[bytes]
        try:
            await self._connect_first()
            exchanges = [self._device.report().exchanges[0] for _ in due_times]
            replies = await self.client.pipeline(Raw(each.request) for each in exchanges)
        except ClientError as error:
            replies = error.replies
            self._add_problem(error, missing=len(due_times) - len(replies))
        now = trio.current_time()
        for due, exchange, reply in zip(due_times, exchanges, replies, strict=False):
            if self._is_right(reply, exchange):
                self._tally.add_ok(now - due)

    async def _converse(self, due: float) -> None:
        try:
            await self._connect_first()
            for exchange in self._device.confirmed_report().exchanges:
                if exchange.reply is None:
                    await self.client.send(Raw(exchange.request), silent=True)
                elif not self._is_right(await self.client.request(Raw(exchange.request)), exchange):
                    return
        except ClientError as error:
            self._add_problem(error, missing=1)
        else:
            self._is_unconfirmed = not self._device.is_answered
            self._tally.add_ok(trio.current_time() - due)

    async def _connect_first(self) -> None:
        """A login can change what a device sends next, as RELP's restarts its numbering."""
        if self._fleet.protocol:
            await self.client.connect()

    def _is_right(self, reply: bytes, exchange: Exchange) -> bool:
        if reply != exchange.reply:
            wanted = quote(exchange.reply or b"")
            self._add_problem(f"got {quote(reply)} in place of {wanted}", wrong=1)
        return reply == exchange.reply

    def _count_command(self) -> None:
        self._tally.commands += 1

    def _count_lost_connection(self, error: ClientError) -> None:
        """Between readings it loses nothing, unless the protocol acknowledges none."""
        if self._is_unconfirmed:
            self._is_unconfirmed = False
            self._add_problem(f"{error}, so readings may have been lost", missing=1)

    def _count_surplus(self) -> None:
        if surplus := self.client.unasked_frames - self._surplus:
            self._surplus += surplus
            self._add_problem("got more replies than it asked for", wrong=surplus)

    def _add_problem(self, cause: object, *, wrong: int = 0, missing: int = 0) -> None:
        self._tally.add_problem(f"{self._device.id}: {cause}", wrong=wrong, missing=missing)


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
