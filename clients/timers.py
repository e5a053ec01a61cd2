"""Wake trio tasks at their times, but only a few in each round of the scheduler. For one trio run.

trio runs every ready task before it looks at the sockets again. If thousands of overdue devices
woke together, a round would take a second, and so would the answer to every command. Woken a few
at a time, oldest first, they get as much done, and rounds stay short.
"""

import heapq
import itertools
import math
from typing import NoReturn

import trio

ALARMS_AT_ONCE = 8


class Alarms:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, trio.CancelScope]] = []
        self._order = itertools.count()
        self._nap = trio.CancelScope()

    def at(self, moment: float) -> trio.CancelScope:
        """As trio.move_on_at, while run() runs."""
        scope = trio.CancelScope()
        heapq.heappush(self._heap, (moment, next(self._order), scope))
        self._nap.deadline = min(self._nap.deadline, moment)
        return scope

    async def run(self) -> NoReturn:
        while True:
            if self._next() > trio.current_time():
                with trio.CancelScope(deadline=self._next()) as self._nap:
                    await trio.sleep_forever()
            now = trio.current_time()
            for _ in range(ALARMS_AT_ONCE):
                if self._next() <= now:
                    heapq.heappop(self._heap)[2].cancel()
            await trio.lowlevel.checkpoint()

    def _next(self) -> float:
        return self._heap[0][0] if self._heap else math.inf
