"""Thread per request: every call of a handler gets a new thread, which is never used again.

At the limit, frames wait in their mailboxes.
"""

from bucketwheel.paradigms.base import Paradigm


class ThreadPerRequest(Paradigm):
    default_threads = 256
    one_call_per_turn = True
    overlaps = True

    def run(self) -> None:
        while self.threads.wait_for_room() and (turn := self.turns.fetch()):
            self.threads.start(turn.run)
            del turn
