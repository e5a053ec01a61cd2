"""A bounded set of worker threads. Any thread may call any method.

A thread that the system cannot start counts as the limit: it is logged, and tried again.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

log = logging.getLogger("bucketwheel")

RETRY_SECONDS = 0.1


class _NotWaitedFor(threading.Event):
    """Thread.start() waits for the new thread to run, which gives up the GIL twice. Beside a
    computing handler that is 10 ms for each thread, so ours do not wait."""

    def wait(self, timeout: float | None = None) -> bool:
        return True


class Threads:
    def __init__(self, limit: int, on_room: Callable[[], None] = lambda: None) -> None:
        """on_room is called when a thread that ends takes the count below the limit."""
        self.limit = limit
        self._on_room = on_room
        self._changed = threading.Condition(threading.Lock())  # Guards all that follows.
        self._counted: set[threading.Thread] = set()
        self._running: set[threading.Thread] = set()
        self._ending: deque[threading.Thread] = deque(maxlen=256)  # Older ones are long gone.
        self._started = 0
        self._closed = False

    @property
    def alive(self) -> int:
        return len(self._counted)

    @property
    def room(self) -> int:
        return max(0, self.limit - len(self._counted))

    def try_start(self, work: Callable[..., object], *args: object, counted: bool = True) -> bool:
        """Run work(*args) on a new thread, if that can be done now."""
        thread = threading.Thread(target=self._run, args=(work, args), name="new", daemon=True)
        thread._started = _NotWaitedFor()  # type: ignore[attr-defined]
        with self._changed:
            if counted:
                if len(self._counted) >= self.limit:
                    return False
                self._counted.add(thread)
            self._running.add(thread)
            self._started += 1
            thread.name = f"bucketwheel-worker-{self._started}"
        try:
            thread.start()
        except RuntimeError as error:
            with self._changed:
                self._counted.discard(thread)
                self._running.discard(thread)
            log.warning("cannot start a thread beside the %d running (%s)", self.alive, error)
            return False
        return True

    def start(self, work: Callable[..., object], *args: object, counted: bool = True) -> bool:
        """Like try_start, but waits until it can. False only if the server stopped first."""
        while not self.try_start(work, *args, counted=counted):
            with self._changed:
                if self._closed:
                    return False
                self._changed.wait(RETRY_SECONDS)
        return True

    def wait_for_room(self) -> bool:
        """Block until the count is below the limit. False once the server has stopped."""
        with self._changed:
            while len(self._counted) >= self.limit and not self._closed:
                self._changed.wait()
            return not self._closed

    def retire(self, *, keep: int) -> bool:
        """Count the calling thread out, unless that would leave too few. If so, it must end."""
        with self._changed:
            if len(self._counted) <= keep:
                return False
            self._counted.discard(threading.current_thread())
            return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout)
            ending = list(self._ending)
        for thread in ending:
            thread.join(max(0, deadline - time.monotonic()))

    def _run(self, work: Callable[..., object], args: tuple[object, ...]) -> None:
        thread = threading.current_thread()
        try:
            work(*args)
        finally:
            with self._changed:
                was_full = len(self._counted) >= self.limit
                self._counted.discard(thread)
                self._running.discard(thread)
                self._ending.append(thread)
                self._changed.notify_all()
            if was_full:
                self._on_room()
