"""An asyncio protocol on uvloop, where all lines that arrive during a commit share the next."""

import asyncio
from typing import cast

import uvloop

from bucketwheel.loadtest.benchmarks import peers
from bucketwheel.loadtest.benchmarks.waiting_work import commit

waiting: list[tuple[asyncio.Transport, list[bytes]]] = []
arrived = asyncio.Event()


class Lines(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.unfinished = b""

    def data_received(self, data: bytes) -> None:
        *lines, self.unfinished = (self.unfinished + data).split(b"\n")
        if lines:
            waiting.append((self.transport, lines))
            arrived.set()


async def main() -> None:
    loop = asyncio.get_running_loop()
    await loop.create_server(Lines, peers.HOST, peers.chosen_port(), backlog=peers.BACKLOG)
    while await arrived.wait():
        arrived.clear()
        batch = waiting.copy()
        waiting.clear()
        await asyncio.to_thread(commit, [line for _, lines in batch for line in lines])
        for transport, lines in batch:
            if not transport.is_closing():
                transport.write(b"\n".join(lines) + b"\n")


uvloop.run(main())
