"""Thread pool: any worker runs any turn.

The pool grows while turns wait behind blocked handlers, and shrinks when workers stay idle. Without
--threads, a PoolSizer moves its limit.
"""

import time

from bucketwheel.paradigms.base import Paradigm
from bucketwheel.paradigms.pool_sizer import PoolSample, PoolSizer


class ThreadPool(Paradigm):
    """Any worker runs any turn."""

    default_threads = 64
    most_threads = 1024
    overlaps = True
    idle_seconds = 10.0
    _sizer: PoolSizer | None = None

    def __init_subclass__(cls) -> None:
        """A subclass that names its own limit is held to it, unless it gives most_threads too."""
        super().__init_subclass__()
        if "default_threads" in vars(cls) and "most_threads" not in vars(cls):
            cls.most_threads = 0

    def run(self) -> None:
        threads = self.threads
        for _ in range(min(self.options.min_threads, threads.limit)):
            threads.start(self._work)
        while not self.turns.closed:
            timeout = self._resize()
            if threads.wait_for_room(timeout) and self.turns.wait_for_shortage(threads, timeout):
                threads.start(self._work)

    def _resize(self) -> float | None:
        """Move the limit, and start or end workers to match. Returns when to do so again."""
        threads, sizer, before = self.threads, self._sizer, self.threads.limit
        self.turns.dismiss(threads.alive - before)
        if threads.least == threads.most or (threads.room and before == threads.least):
            return None
        sample = PoolSample(time.monotonic(), *self.turns.progress(), threads.alive)
        if not sizer or (sizer.least, sizer.most) != (threads.least, threads.most):
            sizer = self._sizer = PoolSizer(threads.least, threads.most, before, sample)
        if (limit := sizer.update(sample)) != before:
            threads.move_limit(limit)
            for _ in range(min(limit - before, sample.waiting)):
                if not threads.try_start(self._work):
                    break
        return sizer.sample_seconds

    def _work(self) -> None:
        while True:
            if turn := self.turns.fetch(self.idle_seconds):
                turn.run()
                del turn  # Or an idle worker would keep a departed device's state alive.
            elif self.turns.closed or self.threads.retire(keep=self.options.min_threads):
                return
