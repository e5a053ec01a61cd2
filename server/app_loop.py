"""The app's own event loop, for its `async def` hooks and sinks. It starts when it is first needed.

It is never the server's loop, so a coroutine that blocks delays only the app's other coroutines.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from typing import Any, TypeVar

import uvloop

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import LoopCalls, result_of

T = TypeVar("T")


class _Here(threading.local):
    calls: LoopCalls | None = None


_here = _Here()


def is_on_app_loop() -> bool:
    return _here.calls is not None


async def awaited(outcome: Future[T]) -> T:
    """Wait for another thread, on an app's loop or any other. Cancelling leaves it running."""
    if _here.calls is None:
        return await asyncio.shield(asyncio.wrap_future(outcome))
    return await result_of(outcome, _here.calls)


class AppLoop:
    """Any thread but its own may call it."""

    def __init__(self) -> None:
        self._calls = LoopCalls()
        self._closing = asyncio.Event()
        self._lock = threading.Lock()  # Guards the next two.
        self._thread: NamedThread | None = None
        self._is_closed = False

    def call(self, function: Callable[[], object]) -> None:
        self._start()
        self._calls.call(function)

    def run(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Block until function() has run as a task."""
        return self._submit(function).result()

    @contextmanager
    def entered(
        self,
        manager: AbstractAsyncContextManager[object],
        on_failure: Callable[[BaseException], None],
    ) -> Iterator[None]:
        """One task both enters and leaves it, as task groups and cancel scopes require.

        on_failure hears of an error in between, as when a task of such a group raises.
        """
        has_entered: Future[None] = Future()
        may_leave = asyncio.Event()

        async def hold() -> None:
            try:
                async with manager:
                    has_entered.set_result(None)
                    await may_leave.wait()
            except BaseException as error:
                if not has_entered.done():
                    has_entered.set_exception(error)
                elif may_leave.is_set():
                    raise
                else:
                    on_failure(error)

        has_left = self._submit(hold)
        has_entered.result()
        try:
            yield
        finally:
            self._calls.call(may_leave.set)
            has_left.result()

    def close(self) -> None:
        """Cancel the tasks that are left, and wait for them."""
        with self._lock:
            self._is_closed = True
        if self._thread is not None:
            self._calls.call(self._closing.set)
            self._thread.join()

    def _submit(self, function: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        self._start()
        return self._calls.submit(function, ConnectionError("the server has stopped"))

    def _start(self) -> None:
        with self._lock:
            if self._thread is None and not self._is_closed:
                is_serving = threading.Event()
                thread = NamedThread("app-loop", self._run, is_serving)
                thread.start()
                self._thread = thread
                is_serving.wait()

    def _run(self, is_serving: threading.Event) -> None:
        async def serve() -> None:
            with self._calls.serving():
                is_serving.set()
                await self._closing.wait()

        _here.calls = self._calls
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            serving = runner.get_loop().create_task(serve())
            while not serving.done():
                try:
                    runner.get_loop().run_until_complete(serving)
                except (SystemExit, KeyboardInterrupt):  # The hooks' tasks still need the loop.
                    log.exception("a task of the app tried to exit")
