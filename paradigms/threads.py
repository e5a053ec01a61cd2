"""A bounded set of worker threads. Any thread may call any method.

A thread that the system cannot start counts as the limit: it is logged, and tried again.
"""

import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from bucketwheel.fastcore.thread_start import start_thread
from bucketwheel.fastcore.waking import prepare_for_threads
from bucketwheel.paradigms.os_threads import LightThread, NamedThread, run_on_bare_thread

log = logging.getLogger("bucketwheel")

RETRY_SECONDS = 0.1

Work = Callable[..., object]


class Threads:
    """Starts a paradigm's threads, and keeps their number within `limit`."""

    def __init__(
        self, limit: int, on_room: Callable[[], None] = lambda: None, *, most: int = 0
    ) -> None:
        """on_room is called when a thread that ends takes the count below the limit."""
        self.limit = limit
        self.least, self.most = limit, max(limit, most)  # What move_limit() may choose between.
        self.are_many = False  # Set by a paradigm whose threads come and go with connections.
        self._on_room = on_room
        self._refused = threading.Event()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()  # Guards all that follows.
        self._changed = threading.Condition(self._lock)
        self._counted = 0
        self._running = 0  # Counted or not.
        self._retired: set[int] = set()
        self._owed: deque[Work] = deque()
        self._ending: deque[threading.Thread] = deque(maxlen=256)  # Older ones are long gone.
        self._closed = False

    @property
    def alive(self) -> int:
        return self._counted

    @property
    def room(self) -> int:
        return max(0, self.limit - self._counted)

    def try_start(self, work: Work, *args: object, counted: bool = True, name: str = "") -> bool:
        """Run work(*args) on a new thread, if that can be done now. `name` says what it owns."""
        role = name or f"worker-{next(self._numbers)}"
        thread = (LightThread if self.are_many else NamedThread)(
            role, self._run, work, args, counted
        )
        return self._launch(counted, thread.start_without_waiting)

    def start(self, work: Work, *args: object, counted: bool = True, name: str = "") -> bool:
        """Like try_start, but waits until it can. False only if the server stopped first."""
        while not self.try_start(work, *args, counted=counted, name=name):
            with self._lock:
                if self._closed:
                    return False
                self._changed.wait(RETRY_SECONDS)
        return True

    def start_brief(self, work: Work) -> None:
        """Run work() on a new thread, now or as soon as there is room. Needs retry_brief().

        It is a bare thread, since a threading.Thread would add half to the cost of a short job.
        """
        with self._lock:
            self._owed.append(work)
        self._start_owed()

    def retry_brief(self) -> None:
        """Until the server stops, try again for brief threads that the system refused."""
        while self._refused.wait():
            self._refused.clear()
            with self._lock:
                if self._changed.wait_for(lambda: self._closed, RETRY_SECONDS):
                    return
            self._start_owed()

    def wait_for_room(self, timeout: float | None = None) -> bool:
        """Wait for a change, unless the count is below the limit. Returns whether it now is."""
        with self._lock:
            if not (self.room or self._closed):
                self._changed.wait(timeout)
            return self.room > 0 and not self._closed

    def move_limit(self, limit: int) -> None:
        prepare_for_threads(limit)
        with self._lock:
            self.limit = min(max(limit, self.least), self.most)

    def try_set_range(self, least: int, most: int) -> bool:
        """Give the limit a new range, unless that would lower it."""
        with self._lock:
            if most < self.limit:
                return False
            self.least, self.most, self.limit = least, most, max(self.limit, least)
            self._changed.notify_all()
        self._start_owed()
        self._on_room()
        return True

    def retire(self, *, keep: int) -> bool:
        """Count the calling thread out, unless that would leave too few. If so, it must end."""
        with self._lock:
            if self._counted <= keep:
                return False
            self._counted -= 1
            self._retired.add(threading.get_ident())
            return True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        self._refused.set()

    def join(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._lock:
            self._changed.wait_for(lambda: not self._running, timeout)
            ending = list(self._ending)
        for thread in ending:
            thread.join(max(0, deadline - time.monotonic()))

    def _launch(self, counted: bool, start: Work, *args: object) -> bool:
        with self._lock:
            if counted and self._counted >= self.limit:
                return False
            self._counted += counted
            self._running += 1
        try:
            start(*args)
        except RuntimeError as error:
            with self._lock:
                self._counted -= counted
                self._running -= 1
            log.warning("cannot start a thread beside the %d running (%s)", self.alive, error)
            return False
        return True

    def _start_owed(self) -> None:
        while self._owed and self._counted < self.limit and not self._closed:
            try:
                work = self._owed.popleft()
            except IndexError:
                break
            if not self._launch(True, start_thread, partial(self._run_bare, work)):
                self._owed.append(work)
                self._refused.set()
                break

    def _run(self, work: Work, args: tuple[object, ...], counted: bool) -> None:
        try:
            work(*args)
        finally:
            with self._lock:
                self._ending.append(threading.current_thread())
            self._end(counted)

    def _run_bare(self, work: Work) -> None:
        try:
            run_on_bare_thread(b"request", work)
        finally:
            self._end(True)

    def _end(self, counted: bool) -> None:
        with self._lock:
            was_full = self._counted >= self.limit
            if self._retired and threading.get_ident() in self._retired:
                self._retired.remove(threading.get_ident())
            else:
                self._counted -= counted
        self._start_owed()
        with self._lock:
            self._running -= 1
            self._changed.notify_all()
        if was_full:
            self._on_room()
