"""asyncio streams on uvloop, with the waiting handler rewritten as a coroutine."""

import asyncio
from contextlib import closing, suppress

import uvloop

from bucketwheel.loadtest.benchmarks import peers
from bucketwheel.loadtest.benchmarks.waiting_work import awaited


async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        async for line in reader:
            reply = await awaited(line[:-1])
            if writer.is_closing():
                return
            writer.write(reply + b"\n")
            await writer.drain()


async def main() -> None:
    port = peers.chosen_port()
    server = await asyncio.start_server(converse, peers.HOST, port, backlog=peers.BACKLOG)
    await server.serve_forever()


uvloop.run(main())
