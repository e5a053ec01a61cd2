"""A strategy, kept from starving a device or, by a fault of its own, from losing one."""

import logging
from collections import OrderedDict
from collections.abc import Callable

from bucketwheel.paradigms.strategies.base import Strategy, Tuning, Waiting
from bucketwheel.paradigms.strategies.round_robin import RoundRobin

log = logging.getLogger("bucketwheel")

# Only one turn in four, so that overload does not turn every strategy into round robin.
OVERDUE_EVERY = 4


class ReadySet:
    def __init__(self, new_strategy: Callable[[], Strategy], max_wait: float) -> None:
        """A max_wait of 0 leaves every pick to the strategy."""
        self._max_wait = max_wait
        self._since: OrderedDict[Waiting, float] = OrderedDict()  # Oldest first.
        self._picks_since_overdue = 0
        try:
            self._strategy = new_strategy()
        except BaseException:
            self._fall_back()

    def __len__(self) -> int:
        return len(self._since)

    def add(self, waiting: Waiting, now: float) -> None:
        self._since[waiting] = now
        try:
            self._strategy.add(waiting, now)
        except BaseException:
            self._fall_back()

    def grew(self, waiting: Waiting, now: float) -> None:
        try:
            self._strategy.grew(waiting, now)
        except BaseException:
            self._fall_back()

    def pick(self, now: float) -> Waiting:
        try:
            return self._pick(now)
        except BaseException:
            self._fall_back()
            return self._pick(now)

    def _pick(self, now: float) -> Waiting:
        self._picks_since_overdue += 1
        for_overdue = self._max_wait and self._picks_since_overdue >= OVERDUE_EVERY
        if for_overdue:
            oldest, since = next(iter(self._since.items()))
            if now - since > self._max_wait:
                self._picks_since_overdue = 0
                self._strategy.remove(oldest)
                oldest.stage = None
                del self._since[oldest]
                return oldest
        picked = self._strategy.pick(now)
        del self._since[picked]
        if for_overdue and now - picked.arrived_at > self._max_wait:
            # It gets turns, but they may all be going to stages that its oldest item has passed.
            self._picks_since_overdue = 0
            picked.stage = None
        return picked

    def _fall_back(self) -> None:
        log.exception("the strategy failed, so turns go by round robin until it is set again")
        self._strategy = RoundRobin(Tuning())
        for waiting, since in self._since.items():
            self._strategy.add(waiting, since)
