"""Devices that behave badly, and check every reply. They share no code with the product."""

import asyncio
import itertools
import random
import socket
import struct

ROUNDS = 3
FLOOD_FRAMES = 5000
CONNECTING_AT_ONCE = 500

tokens = itertools.count()


class Device:
    """After a reconnect it resends from its first unacknowledged frame, as a real one does."""

    def __init__(self, number, port, connecting):
        self.number = number
        self.acknowledged = 0
        self._port = port
        self._connecting = connecting

    async def log_in(self):
        async with self._connecting:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
            self._token = next(tokens)  # Tells this socket's replies from every other's.
            self._sent = self.acknowledged
            self._writer.write(b"%d\n" % self.number)
            assert await self._reader.readline() == b"OK\n"

    def _send(self, count):
        sequences = range(self._sent + 1, self._sent + count + 1)
        self._writer.write(b"".join(b"%d %d\n" % (each, self._token) for each in sequences))
        self._sent += count

    async def _collect(self):
        while self.acknowledged < self._sent:
            wanted = b"%d %d %d\n" % (self.number, self.acknowledged + 1, self._token)
            reply = await self._reader.readline()
            assert reply == wanted, f"wanted {wanted!r}, got {reply[:80]!r}"
            self.acknowledged += 1

    async def report(self, count=3):
        self._send(count)
        await self._collect()

    async def flood(self):
        await self.report(FLOOD_FRAMES)

    async def leave(self):
        self._send(3)
        self._writer.write_eof()
        await self._collect()
        assert await self._reader.read() == b""
        self._writer.close()

    async def half_close(self):
        await self.leave()
        await self.log_in()

    async def reset(self):
        self._send(3)
        self._writer.write(b"cut")
        self._socket().setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._writer.transport.abort()
        await self.log_in()

    async def reconnect(self):
        """Leave the old socket open, with replies on their way to it."""
        self._send(3)
        old = self._writer
        await self.log_in()
        await self.report()
        old.close()

    async def never_read(self):
        self._writer.transport.pause_reading()
        self._writer.write(b"dump\n" * 64)
        while not self._socket().getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            await asyncio.sleep(0.2)
        self._writer.transport.abort()
        await self.log_in()

    def _socket(self):
        return self._writer.get_extra_info("socket")


HABITS = {
    Device.report: 700,
    Device.half_close: 100,
    Device.reset: 100,
    Device.reconnect: 100,
    Device.flood: 1,
    Device.never_read: 2,
}


async def run(port, count, when_all_are_in):
    """Return the devices, once all have left, and every habit that was played."""
    connecting = asyncio.Semaphore(CONNECTING_AT_ONCE)
    devices = [Device(number, port, connecting) for number in range(count)]
    habits = random.Random(1).choices(list(HABITS), list(HABITS.values()), k=count * ROUNDS)

    async def live(device):
        for habit in habits[device.number :: count]:
            await habit(device)
        await device.report()

    await asyncio.gather(*(device.log_in() for device in devices))
    when_all_are_in()
    await asyncio.gather(*map(live, devices))
    await asyncio.gather(*(device.leave() for device in devices))
    return devices, [habit.__name__ for habit in habits]
