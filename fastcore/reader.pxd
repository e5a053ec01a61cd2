from libc.stdint cimport int64_t

from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.intake cimport READ_BYTES, Intake
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic
from bucketwheel.fastcore.patience cimport Patience
from bucketwheel.fastcore.poller cimport Poller, Watch
from bucketwheel.fastcore.waking cimport Sleepers


cdef class Reader:
    cdef Hub hub
    cdef Patience patience
    cdef Sleepers resting  # The reader's own thread, while it leaves the reading to workers.
    cdef Atomic stopping
    cdef Atomic rounds
    cdef Atomic laps_left
    cdef Atomic in_use  # Whoever sets it owns all that follows, and every intake.

    cdef Poller poller
    cdef Watch bell
    cdef Link everyone, due
    cdef bint has_lapped
    cdef int64_t clock, next_sweep
    cdef char[READ_BYTES] scratch

    cdef bint borrow(self) noexcept nogil
    cdef void give_back(self) noexcept nogil
    cdef void run_round(self, int64_t deadline) noexcept nogil

    cdef void end_lap(self) noexcept nogil
    cdef void rest(self) noexcept nogil
    cdef void gather(self, int64_t deadline) noexcept nogil
    cdef int answer_bell(self) noexcept nogil
    cdef bint round_needs_gil(self) noexcept nogil
    cdef void serve_round(self) noexcept nogil
    cdef void serve(self, Intake intake) noexcept nogil
    cdef bint linger(self, Intake intake) noexcept nogil
    cdef void close_socket(self, Intake intake) noexcept nogil
    cdef void close(self, Intake intake) noexcept nogil
