"""A sink as an app sees it, and the thread that writes its records while a server runs.

put() in a turn is in fastcore/sink.pyx, and fastcore/writes.pyx holds the replies.
"""

import asyncio
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from bucketwheel.fastcore.reader import is_in_reader
from bucketwheel.fastcore.sink import RecordCollector
from bucketwheel.fastcore.writes import Write, WriteQueue
from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.app_loop import AppLoop, awaited, is_on_app_loop
from bucketwheel.server.logs import log
from bucketwheel.server.sinks.batch_writer import BatchWriter

DEFAULT_BATCH = 10_000
JOIN_SECONDS = 1.0
SUSPECTS_SHOWN = 20

R = TypeVar("R")
WriteFunction = Callable[[list[Any]], object]

_is_in_sink = ContextVar("is_in_sink", default=False)


class SinkTimeout(TimeoutError):
    """A frame's records were not written within the sink's time-out. They may yet be."""


class Sink(RecordCollector, Generic[R]):
    """What @app.sink returns. Calling it calls the function, so a test can."""

    def __init__(
        self,
        function: Callable[[list[R]], object] | None,
        name: str,
        *,
        batch: int = DEFAULT_BATCH,
        timeout: float | None = None,
    ) -> None:
        """A built-in sink has no function: each server gives it one."""
        self.function = function
        self.name = name
        self.batch = batch
        self.timeout = timeout
        self.is_required = False
        """For app.readings: open the store at the start, and refuse to start without one."""
        self._writers: list[SinkWriter] = []  # One for each running server.
        self._calling = threading.Lock()  # One call at a time, even if several servers run the app.

    if TYPE_CHECKING:

        def put(self, record: R) -> None:
            """Have the record written.

            In a hook this never blocks: the record joins the queue when the hook returns, and the
            reply waits for it. Anywhere else it returns once the record is written.
            """

    async def put_async(self, record: R) -> None:
        """For a task that is not a hook. Returns once the record is written."""
        if self._writers:
            await awaited(self._queue(record))
        elif inspect.isawaitable(result := self([record])):
            await result

    def __call__(self, records: list[R]) -> Any:
        if self.function is None:
            raise RuntimeError(f"app.{self.name} needs a running Server that has a data_dir")
        return self.function(records)

    def _put_and_wait(self, record: R) -> None:
        if is_on_app_loop() and not _is_in_sink.get():
            raise RuntimeError(
                f"{self.name}.put() would block the app's loop here, since this task is not a "
                f"hook. Use `await {self.name}.put_async(...)`."
            )
        if is_in_reader():
            raise RuntimeError(
                f"{self.name}.put() would stop all reading here. Put from a handler."
            )
        if self._writers:
            self._queue(record).result()
        elif inspect.iscoroutine(result := self([record])):  # A test calls a handler directly.
            asyncio.run(result)

    def _queue(self, record: R) -> Future[None]:
        if _is_in_sink.get():
            raise RuntimeError(f"a sink cannot put to {self.name}: it could wait for itself")
        outcome: Future[None] = Future()
        self._writers[0].queue.put(record, outcome)
        return outcome

    @contextmanager
    def _served_by(self, writer: "SinkWriter") -> Iterator[None]:
        self._writers.append(writer)
        try:
            yield
        finally:
            self._writers.remove(writer)


class _LoggingQueue:
    """A WriteQueue that logs the lost records of which no frame and no caller will hear."""

    def __init__(self, name: str, queue: WriteQueue) -> None:
        self.take, self.interrupt, self.records = queue.take, queue.interrupt, queue.records
        self._name = name
        self._queue = queue

    def settle(self, writes: list[Write], error: BaseException | None = None) -> list[Write]:
        if error is not None and (
            lost := self._queue.records([x for x in writes if not (x.has_frames or x.is_awaited)])
        ):
            shown = f"{len(lost)} records that no frame put, {lost!r:.1000}"
            log.error("the sink %s dropped %s: %r", self._name, shown, error)
        return self._queue.settle(writes, error)


class SinkWriter:
    """One sink's queue and thread, in one server."""

    def __init__(
        self,
        sink: Sink[Any],
        write: WriteFunction,
        *,
        is_built_in: bool,
        fails_frames: bool = True,
        aliases: Sequence[Sink[Any]] = (),
        prepare: Callable[[Any], object] | None = None,
    ) -> None:
        """`aliases` are other apps' sinks, whose records join the same queue."""
        self.sink = sink
        self.sinks = [sink, *aliases]
        self.queue = WriteQueue(fails_frames=fails_frames, prepare=prepare)
        self._source = _LoggingQueue(sink.name, self.queue) if fails_frames else self.queue
        self.is_built_in = is_built_in
        self.batches = BatchWriter[Write](
            f"the sink {sink.name}",
            self._source,
            write,
            batch=sink.batch,
            infers=not is_built_in,
            may_reorder_devices=True,
        )
        self._timed_out = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = NamedThread(f"sink-{self.sink.name}", self._run)
        thread.start()
        try:
            with ExitStack() as serving:
                for sink in self.sinks:
                    serving.enter_context(sink._served_by(self))
                yield
        finally:
            self.close()
            thread.join(JOIN_SECONDS)  # After an abandoned drain, its call may never return.
            self.queue.free_spent()

    def close(self) -> None:
        """Start no more calls. Records that are not written by now get no reply."""
        self.batches.stop()
        self.queue.close()

    def tick(self) -> None:
        self.queue.free_spent()
        self.expire()

    def expire(self) -> None:
        """Fail what has waited past the time-out, even while a call hangs."""
        if (timeout := self.sink.timeout) is None:
            return
        if late := self.queue.older_than(timeout):
            cause = self.batches.error or f"{self.sink.name} took over {timeout:g} s"
            self._timed_out += len(self._source.settle(late, SinkTimeout(cause)))

    def figures(self) -> dict[str, Any]:
        batches = self.batches
        return {
            "name": self.sink.name,
            "calls": batches.calls,
            "records": batches.records,
            "batch": batches.recent_batch,
            "backlog": self.queue.backlog,
            "lag": self.queue.lag,
            "failures": batches.failures,
            "set_aside": batches.set_aside,
            "timed_out": self._timed_out,
            "error": batches.error,
            "suspects": [write.device_id for write in batches.suspects[:SUSPECTS_SHOWN]],
        }

    def _run(self) -> None:
        _is_in_sink.set(True)
        self.batches.run()


class SinkWriters:
    """All those of one server."""

    def __init__(self, app_loop: AppLoop, resources: ExitStack) -> None:
        self._app_loop = app_loop
        self._resources = resources
        self._writers: list[SinkWriter] = []
        self._other_skips: list[Callable[[], int]] = []

    def start(self, writer: SinkWriter) -> None:
        self._resources.enter_context(writer.running())
        self._writers.append(writer)

    def start_own(self, sink: Sink[Any]) -> None:
        """For a sink that has a user's function, which may be async."""

        async def finish(call: Any) -> None:
            _is_in_sink.set(True)
            await call

        def write(records: list[Any]) -> None:
            with sink._calling:
                if inspect.isawaitable(call := sink(records)):
                    self._app_loop.run(lambda: finish(call))

        self.start(SinkWriter(sink, write, is_built_in=False))

    @property
    def queues(self) -> dict[Sink[Any], WriteQueue]:
        return {sink: writer.queue for writer in self._writers for sink in writer.sinks}

    @property
    def lag(self) -> float:
        """For how many seconds the oldest unwritten record of any sink has waited."""
        return max((writer.queue.lag for writer in self._writers), default=0)

    def figures(self) -> list[dict[str, Any]]:
        """A built-in sink is left out until it is used."""
        shown, seen = [], Counter[str]()
        for writer in self._writers:
            figures = writer.figures()
            seen[name := figures["name"]] += 1
            if seen[name] > 1:  # Another app's has the name, and a metric's label must be unique.
                figures["name"] = f"{name}#{seen[name]}"
            if (
                figures["calls"] + figures["failures"] + figures["backlog"]
                or not writer.is_built_in
            ):
                shown.append(figures)
        return shown

    def tick(self) -> None:
        for writer in self._writers:
            writer.tick()

    def also_skip(self, skip: Callable[[], int]) -> None:
        """For what has suspects and is not a sink, as forwarding is."""
        self._other_skips.append(skip)

    def skip(self) -> int:
        skips = [writer.batches.skip for writer in self._writers] + self._other_skips
        return sum(skip() for skip in skips)

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
