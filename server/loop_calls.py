"""Have the loop's thread call a function, from any thread or from a signal handler.

This stands in for call_soon_threadsafe, which in uvloop can get stuck on free-threaded Python.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


class LoopCalls:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._button: socket.socket | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """On the loop's thread. Calls made outside this block are dropped."""
        loop = asyncio.get_running_loop()
        bell, button = socket.socketpair()
        with bell, button:
            button.setblocking(False)
            loop.add_reader(bell.fileno(), self._answer, bell)
            self._button = button
            try:
                yield
            finally:
                self._button = None
                loop.remove_reader(bell.fileno())
                self._run_calls()

    def call(self, function: Callable[[], object]) -> bool:
        """Never blocks. False if the loop is not serving."""
        if (button := self._button) is None:
            return False
        self._calls.append(function)
        with suppress(OSError):  # Full, so it is ringing already; or closed just now.
            button.send(b"!")
        return self._button is not None

    def run(self, function: Callable[[], Coroutine[Any, Any, T]], stopped: Exception) -> T:
        """Block until function() has run as a task. Raises `stopped` if the loop stops first."""
        outcome: Future[T] = Future()

        async def run() -> None:
            try:
                outcome.set_result(await function())
            except Exception as error:
                outcome.set_exception(error)

        def end(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not outcome.done():
                outcome.set_exception(stopped)

        def begin() -> None:
            task = asyncio.create_task(run())
            self._tasks.add(task)
            task.add_done_callback(end)

        if not self.call(begin):
            raise stopped
        return outcome.result()

    def _answer(self, bell: socket.socket) -> None:
        bell.recv(4096)
        self._run_calls()

    def _run_calls(self) -> None:
        while self._calls:
            asyncio.get_running_loop().call_soon(self._calls.popleft())
