"""Fits Python's switch interval to the load. The watchdog chooses it, and a worker applies it.

A thread that waits for the GIL wakes once in each interval, and asks for the GIL if nobody has let
it go meanwhile. So a short interval serves the others sooner beside a computing handler. But with
hundreds of threads waiting, their wake-ups take the processor from the one that has the GIL.

The interval is the whole process's. It is changed only after allow_tuning(), and only until the app
sets one of its own.
"""

import sys

cimport cython

from bucketwheel.fastcore.native cimport exchange, peek, poke

cdef enum:
    SHORT_MICROSECONDS = 2_000
    USUAL_MICROSECONDS = 5_000  # Python's own.
    LONG_MICROSECONDS = 25_000
    MANY_TURNS = 128

cdef Atomic is_allowed


def allow_tuning():
    """For a process that is there to run one server."""
    poke(&is_allowed, True)


@cython.final
cdef class SwitchInterval:
    def __cinit__(self):
        poke(&self.chosen, USUAL_MICROSECONDS)
        poke(&self.applied, USUAL_MICROSECONDS)

    cdef void choose(self, bint is_computing, Py_ssize_t turns) noexcept nogil:
        if not peek(&is_allowed):
            return
        if turns > MANY_TURNS:
            poke(&self.chosen, USUAL_MICROSECONDS if is_computing else LONG_MICROSECONDS)
        else:
            poke(&self.chosen, SHORT_MICROSECONDS if is_computing else USUAL_MICROSECONDS)

    cdef void apply(self) noexcept:
        chosen = peek(&self.chosen)
        if chosen == peek(&self.applied):
            return
        # Python keeps whole microseconds, and rounds down.
        if abs(sys.getswitchinterval() * 1e6 - exchange(&self.applied, chosen)) < 2:
            sys.setswitchinterval(chosen / 1e6)
        else:
            poke(&is_allowed, False)
