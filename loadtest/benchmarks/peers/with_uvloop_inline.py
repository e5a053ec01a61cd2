"""An asyncio protocol on uvloop, with the handler called on the loop. It has no threads."""

import asyncio
from typing import cast

import uvloop

from bucketwheel.loadtest.benchmarks import peers

handler = peers.chosen_handler()


class Lines(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.unfinished = b""

    def data_received(self, data: bytes) -> None:
        *lines, self.unfinished = (self.unfinished + data).split(b"\n")
        self.transport.write(b"".join([handler(line) + b"\n" for line in lines]))


async def main() -> None:
    server = await asyncio.get_running_loop().create_server(
        Lines, peers.HOST, peers.chosen_port(), backlog=peers.BACKLOG, ssl=peers.tls_context()
    )
    await server.serve_forever()


uvloop.run(main())
