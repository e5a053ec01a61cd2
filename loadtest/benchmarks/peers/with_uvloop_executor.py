"""asyncio streams on uvloop, with every call of the handler sent to a pool of threads."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import uvloop

from bucketwheel.loadtest.benchmarks import peers

handler = peers.chosen_handler()
pool = ThreadPoolExecutor(peers.THREADS)


async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    loop = asyncio.get_running_loop()
    with closing(writer), suppress(OSError):
        async for line in reader:
            reply = await loop.run_in_executor(pool, handler, line[:-1])
            if writer.is_closing():
                return
            writer.write(reply + b"\n")
            await writer.drain()


async def main() -> None:
    server = await asyncio.start_server(
        converse, peers.HOST, peers.chosen_port(), backlog=peers.BACKLOG, ssl=peers.tls_context()
    )
    await server.serve_forever()


uvloop.run(main())
