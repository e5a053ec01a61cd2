"""Await work on another event loop: the node's from the server's, or the other way round."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from bucketwheel.server.cluster.calls import Declined
from bucketwheel.server.loop_calls import LoopCalls

T = TypeVar("T")


async def cross(
    here: LoopCalls, there: LoopCalls, function: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    """Run function() there, to its end. Raises what it does, or Declined if that loop stops."""
    tasks: list[asyncio.Task[T]] = []
    done = asyncio.Event()

    def begin() -> None:
        tasks.append(asyncio.create_task(function()))
        tasks[0].add_done_callback(lambda _: here.call(done.set))

    if there.call(begin):
        await done.wait()
        if not tasks[0].cancelled():
            return tasks[0].result()
    raise Declined("The server has stopped.", 503)
