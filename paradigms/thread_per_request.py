"""Thread per request: every call of a handler gets a new thread, which is never used again.

Starting a thread is slow, so one is always started ahead. It waits for a turn, orders its own
replacement, runs the turn and ends. At the limit, frames wait in their mailboxes.
"""

import threading

from bucketwheel.fastcore.dispatcher import Turns
from bucketwheel.paradigms.base import Options, Paradigm
from bucketwheel.paradigms.threads import Threads


class ThreadPerRequest(Paradigm):
    """Every call of a handler gets a new thread."""

    default_threads = 256
    one_call_per_turn = True
    overlaps = True

    def __init__(self, turns: Turns, threads: Threads, options: Options) -> None:
        super().__init__(turns, threads, options)
        self._lock = threading.Lock()
        self._ahead = 1  # Threads that are ordered and have no turn yet.

    def run(self) -> None:
        self.threads.start_brief(self._run_one_turn)
        self.threads.retry_brief()

    def _run_one_turn(self) -> None:
        if turn := self.turns.fetch():
            with self._lock:
                missing = max(0, self.turns.threads_wanted - (self._ahead - 1))
                self._ahead += missing - 1
            for _ in range(missing):
                self.threads.start_brief(self._run_one_turn)
            turn.run()
