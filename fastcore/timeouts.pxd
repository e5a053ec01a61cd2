from libc.stdint cimport int64_t

from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.inbound cimport Inbound
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic


cdef class Timeouts:
    cdef Hub hub
    cdef int64_t login_timeout, frame_timeout, idle_timeout, sender_timeout
    cdef Atomic write_timeout
    cdef bint under_memory_pressure  # Someone waited for room at the last sweep.

    cdef int64_t sweep(self, Link* everyone, Link* due, int64_t time) noexcept nogil
    cdef bint inspect(self, Inbound inbound, int64_t time) noexcept nogil
    cdef bint may_close(self, Inbound inbound, int64_t time) noexcept nogil
    cdef bint has_stopped_reading(self, Inbound inbound, int64_t time) noexcept nogil
    cdef bint is_stalled(self, Inbound inbound, int64_t time) noexcept nogil
    cdef bint has_lingered(self, Inbound inbound) noexcept nogil
