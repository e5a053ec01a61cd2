"""The threads that jobs and polls share. They are not the paradigm's, so no handler waits for them.

Any thread may call, and nothing blocks. Work comes in lanes, one for each job or poll, and a free
thread serves the lane that has fewest running. Whoever submits bounds what its lane holds.
Threads start as they are needed.
"""

import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.logs import log

Lanes = dict[Hashable, deque[Callable[[], object]]]  # The one served longest ago comes first.


class Pool:
    def __init__(self, threads: int) -> None:
        self.places = range(threads)  # A place is a thread's number.
        self._here = threading.local()
        self._lock = threading.Lock()  # Guards the rest.
        self._shared: Lanes = {}
        self._pinned: dict[int, Lanes] = {}  # For each thread that has started.
        self._idle: dict[int, threading.Condition] = {}  # Longest idle first.
        self._running: Counter[Hashable] = Counter()
        self._turns = itertools.count()
        self._closed = False

    @property
    def here(self) -> int:
        """The place of the calling thread, which must be one of the pool's."""
        place: int = self._here.place
        return place

    @property
    def running(self) -> int:
        with self._lock:
            return self._running.total()

    def submit(
        self,
        lane: Hashable,
        function: Callable[[], object],
        place: int | None = None,
        *,
        spread: bool = False,
    ) -> bool:
        """Have function() run at that place, or any. False if closed, or if it has no thread.

        `spread` prefers a new thread to an idle one. It is for a key that will stay on its thread,
        so that a slow key holds up as few others as possible.
        """
        with self._lock:
            if self._closed:
                return False
            if place is None:
                self._wake_or_start(spread=spread)
                if not self._pinned:
                    return False
            elif place in self._idle:
                self._wake(place)
            elif place not in self._pinned and not self._start(place):
                return False
            lanes = self._shared if place is None else self._pinned[place]
            lanes.setdefault(lane, deque()).append(function)
            return True

    def close(self) -> None:
        """Drop what has not begun. Each thread ends once its function has."""
        with self._lock:
            self._closed = True
            for place in list(self._idle):
                self._wake(place)

    def _wake_or_start(self, *, spread: bool = False) -> None:
        if len(self._pinned) < len(self.places) and (spread or not self._idle):
            self._start(next(each for each in self.places if each not in self._pinned))
        elif self._idle:
            self._wake(next(iter(self._idle)))

    def _start(self, place: int) -> bool:
        name = f"job-{place}"
        try:
            NamedThread(name, self._work, place).start()
        except RuntimeError as error:
            log.warning("cannot start a job thread: %s", error)
            if self._idle:
                self._wake(next(iter(self._idle)))
            return False
        self._pinned[place] = {}
        return True

    def _wake(self, place: int) -> None:
        self._idle.pop(place).notify()

    def _work(self, place: int) -> None:
        self._here.place = place
        woken = threading.Condition(self._lock)
        while taken := self._take(place, woken):
            lane, function = taken
            try:
                function()
            except BaseException:
                log.exception("a function on a job thread failed")
            del taken, function
            with self._lock:
                self._running[lane] -= 1
                if not self._running[lane]:
                    del self._running[lane]

    def _take(
        self, place: int, woken: threading.Condition
    ) -> tuple[Hashable, Callable[[], object]] | None:
        with self._lock:
            own = self._pinned[place]
            while not (own or self._shared or self._closed):
                self._idle[place] = woken
                woken.wait()
            if self._closed:
                return None
            sources = (own, self._shared) if next(self._turns) % 2 else (self._shared, own)
            lane = min(itertools.chain(*sources), key=self._running.__getitem__)
            lanes = own if lane in own else self._shared
            waiting = lanes.pop(lane)
            function = waiting.popleft()
            if waiting:
                lanes[lane] = waiting
            if lanes is own and self._shared:
                self._wake_or_start()  # This one may have been woken for shared work.
            self._running[lane] += 1
            return lane, function
