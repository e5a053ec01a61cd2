from libc.stdint cimport int64_t

from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.intake cimport Intake
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic


cdef class Patience:
    cdef Hub hub
    cdef int64_t login_timeout, frame_timeout, idle_timeout
    cdef Atomic write_timeout
    cdef bint crowded  # Someone waited for room at the last sweep.

    cdef int64_t sweep(self, Link* everyone, Link* due, int64_t time) noexcept nogil
    cdef bint inspect(self, Intake intake, int64_t time) noexcept nogil
    cdef bint may_close(self, Intake intake, int64_t time) noexcept nogil
    cdef bint has_stopped_reading(self, Intake intake, int64_t time) noexcept nogil
    cdef bint hoards(self, Intake intake, int64_t time) noexcept nogil
    cdef bint has_lingered(self, Intake intake) noexcept nogil
