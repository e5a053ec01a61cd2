"""Thread pool: any worker runs any turn.

The pool grows while turns wait behind blocked handlers, and shrinks when workers stay idle.
"""

from bucketwheel.paradigms.base import Paradigm


class ThreadPool(Paradigm):
    """Any worker runs any turn."""

    default_threads = 64
    overlaps = True
    idle_seconds = 10.0

    def run(self) -> None:
        for _ in range(min(self.options.min_threads, self.threads.limit)):
            self.threads.start(self._work)
        while self.threads.wait_for_room() and self.turns.wait_for_shortage(self.threads):
            self.threads.start(self._work)

    def _work(self) -> None:
        while True:
            if turn := self.turns.fetch(self.idle_seconds):
                turn.run()
                del turn  # Or an idle worker would keep a departed device's state alive.
            elif self.turns.closed or self.threads.retire(keep=self.options.min_threads):
                return
