"""Hand work between threads and event loops.

All of it goes through LoopCalls, in place of call_soon_threadsafe, which in uvloop can get stuck on
free-threaded Python.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.errors import RequestError

T = TypeVar("T")


class LoopCalls:
    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._sender: socket.socket | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """On the loop's thread. Calls made outside this block are dropped."""
        loop = asyncio.get_running_loop()
        receiver, sender = socket.socketpair()
        with receiver, sender:
            sender.setblocking(False)
            loop.add_reader(receiver.fileno(), self._on_readable, receiver)
            self._sender = sender
            try:
                yield
            finally:
                self._sender = None
                loop.remove_reader(receiver.fileno())
                self._run_calls()

    def call(self, function: Callable[[], object]) -> bool:
        """Never blocks. False if the loop is not serving."""
        if (sender := self._sender) is None:
            return False
        self._calls.append(function)
        with suppress(OSError):  # If full, the loop will wake anyway. Or it has just closed.
            sender.send(b"!")
        return self._sender is not None

    def run(self, function: Callable[[], Coroutine[Any, Any, T]], stopped: Exception) -> T:
        """Block until function() has run as a task. Raises `stopped` if the loop stops first."""
        return self.submit(function, stopped).result()

    def submit(
        self, function: Callable[[], Coroutine[Any, Any, T]], stopped: Exception
    ) -> Future[T]:
        outcome: Future[T] = Future()

        async def run() -> None:
            try:
                outcome.set_result(await function())
            except (Exception, SystemExit) as error:  # It may be a user's function.
                with suppress(InvalidStateError):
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
            with suppress(InvalidStateError):  # It may have begun just before the loop stopped.
                outcome.set_exception(stopped)
        return outcome

    def _on_readable(self, receiver: socket.socket) -> None:
        receiver.recv(4096)
        self._run_calls()

    def _run_calls(self) -> None:
        while self._calls:
            asyncio.get_running_loop().call_soon(self._calls.popleft())


async def cross(
    here: LoopCalls, there: LoopCalls, function: Callable[[], Coroutine[Any, Any, T]]
) -> T:
    """Run function() there, to its end. Raises what it does, or RequestError if that loop stops."""
    tasks: list[asyncio.Task[T]] = []
    done = asyncio.Event()

    def begin() -> None:
        tasks.append(asyncio.create_task(function()))
        tasks[0].add_done_callback(lambda _: here.call(done.set))

    if there.call(begin):
        await done.wait()
        if not tasks[0].cancelled():
            return tasks[0].result()
    raise RequestError("The server has stopped.", 503)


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

    NamedThread("admin-request", run).start()
    return await result_of(outcome, calls)


class Inbox(Generic[T]):
    """Items from any thread for a task on the loop, which is woken once for many."""

    def __init__(self, calls: LoopCalls) -> None:
        self.has_news = asyncio.Event()  # The loop may set it too, for reasons of its own.
        self._calls = calls
        self._items: deque[T] = deque()
        self._is_woken = False

    def put(self, item: T) -> None:
        self._items.append(item)
        if not self._is_woken:  # The loop clears it before it looks at the items.
            self._is_woken = True
            self._calls.call(self.has_news.set)

    def take_all(self) -> list[T]:
        """On the loop."""
        self.has_news.clear()
        self._is_woken = False
        return [self._items.popleft() for _ in range(len(self._items))]
