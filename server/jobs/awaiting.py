"""Let a loop wait for a thread, woken through LoopCalls."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from bucketwheel.server.loop_calls import LoopCalls

T = TypeVar("T")


async def result_of(outcome: Future[T], calls: LoopCalls) -> T:
    is_done = asyncio.Event()
    outcome.add_done_callback(lambda _: calls.call(is_done.set))
    await is_done.wait()
    return outcome.result()


async def on_a_thread(function: Callable[[], T], calls: LoopCalls) -> T:
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="bucketwheel-request", daemon=True).start()
    return await result_of(outcome, calls)
