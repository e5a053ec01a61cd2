cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.inbound cimport READ_BYTES, Inbound
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic
from bucketwheel.fastcore.timeouts cimport Timeouts
from bucketwheel.fastcore.poller cimport Poller, Watch
from bucketwheel.fastcore.waking cimport Sleepers


@cython.final
cdef class Reader:
    cdef Hub hub
    cdef Timeouts timeouts
    cdef Sleepers resting  # The reader's own thread, while it leaves the reading to workers.
    cdef Atomic stopping
    cdef Atomic rounds
    cdef Atomic passes_left
    cdef Atomic in_use  # Whoever sets it owns all that follows, and every Inbound.

    cdef Poller poller
    cdef Watch wakeups
    cdef Link everyone, due
    cdef bint has_passed
    cdef int64_t clock, next_sweep
    cdef char[READ_BYTES] scratch

    cdef bint borrow(self) noexcept nogil
    cdef void give_back(self) noexcept nogil
    cdef void run_round(self, int64_t deadline) noexcept nogil

    cdef void end_pass(self) noexcept nogil
    cdef void rest(self) noexcept nogil
    cdef void gather(self, int64_t deadline) noexcept nogil
    cdef int take_wakeups(self) noexcept nogil
    cdef bint round_needs_gil(self) noexcept nogil
    cdef void serve_round(self) noexcept nogil
    cdef void serve(self, Inbound inbound) noexcept nogil
    cdef bint linger(self, Inbound inbound) noexcept nogil
    cdef void close_socket(self, Inbound inbound) noexcept nogil
    cdef void close(self, Inbound inbound) noexcept nogil


cdef void set_is_reading(bint value) noexcept nogil
