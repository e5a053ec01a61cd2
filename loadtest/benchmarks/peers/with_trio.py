"""A trio task for each connection. A handler that is known to block is sent to a thread."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import trio

from bucketwheel.loadtest.benchmarks import handlers, peers

handler = peers.chosen_handler()


async def answer(line: bytes) -> bytes:
    if handler is handlers.block:
        return await trio.to_thread.run_sync(handler, line)
    return handler(line)


async def converse(stream: trio.abc.Stream) -> None:
    unfinished = b""
    with suppress(trio.BrokenResourceError):
        async for data in stream:
            *lines, unfinished = (unfinished + data).split(b"\n")
            await stream.send_all(b"".join([await answer(line) + b"\n" for line in lines]))


async def main() -> None:
    trio.to_thread.current_default_thread_limiter().total_tokens = peers.THREADS
    plain = await trio.open_tcp_listeners(
        peers.chosen_port(), host=peers.HOST, backlog=peers.BACKLOG
    )
    listeners: Sequence[trio.abc.Listener[Any]] = plain
    if context := peers.tls_context():
        listeners = [trio.SSLListener(each, context) for each in plain]
    await trio.serve_listeners(converse, list(listeners))


trio.run(main)
