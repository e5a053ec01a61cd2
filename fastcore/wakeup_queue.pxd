from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Mutex


cdef class WakeupQueue:
    cdef readonly int fd  # Readable while callers wait.
    cdef int write_fd
    cdef Mutex mutex  # Guards the rest, and every caller's link.
    cdef Link callers
    cdef bint is_notified

    cdef void notify(self, Link* caller) noexcept nogil
    cdef void withdraw(self, Link* caller) noexcept nogil
    cdef int drain(self, void** callers, int most) noexcept nogil
