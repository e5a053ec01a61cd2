"""A strategy, kept from starving a device or, by a fault of its own, from losing one."""

cimport cython
from libc.math cimport INFINITY

import logging
from collections import OrderedDict

from bucketwheel.paradigms.strategies.base import Tuning
from bucketwheel.paradigms.strategies.round_robin import RoundRobin

log = logging.getLogger("bucketwheel")

# Only one turn in four, so that overload does not turn every strategy into round robin.
cdef Py_ssize_t OVERDUE_EVERY = 4


@cython.final
@cython.binding(False)  # Which makes its methods quicker to call.
cdef class ReadySet:
    cdef object strategy
    cdef object since  # When each began to wait, oldest first.
    cdef double max_wait
    cdef double earliest  # None began to wait before this, so most picks need not look.
    cdef Py_ssize_t picks_since_overdue

    def __init__(self, new_strategy, double max_wait):
        """A max_wait of 0 leaves every pick to the strategy."""
        self.max_wait = max_wait
        self.since = OrderedDict()
        self.earliest = -INFINITY
        try:
            self.strategy = new_strategy()
        except BaseException:
            self.fall_back()

    def __len__(self):
        return len(self.since)

    def add(self, waiting, now):
        self.since[waiting] = now
        try:
            self.strategy.add(waiting, now)
        except BaseException:
            self.fall_back()

    def grew(self, waiting, now):
        try:
            self.strategy.grew(waiting, now)
        except BaseException:
            self.fall_back()

    def pick(self, now):
        try:
            return self.choose(now)
        except BaseException:
            self.fall_back()
            return self.choose(now)

    cdef object choose(self, object now):
        cdef double time = now
        self.picks_since_overdue += 1
        cdef bint for_overdue = self.max_wait != 0 and self.picks_since_overdue >= OVERDUE_EVERY
        if for_overdue and time - self.earliest > self.max_wait:
            oldest, self.earliest = next(iter(self.since.items()))
            if time - self.earliest > self.max_wait:
                self.picks_since_overdue = 0
                self.strategy.remove(oldest)
                oldest.stage = None
                del self.since[oldest]
                return oldest
        picked = self.strategy.pick(now)
        del self.since[picked]
        if for_overdue and time - <double>picked.arrived_at > self.max_wait:
            # It gets turns, but they may all be going to stages that its oldest item has passed.
            self.picks_since_overdue = 0
            picked.stage = None
        return picked

    cdef int fall_back(self) except -1:
        log.exception("the strategy failed, so turns go by round robin until it is set again")
        self.strategy = RoundRobin(Tuning())
        for waiting, since in self.since.items():
            self.strategy.add(waiting, since)
        return 0
