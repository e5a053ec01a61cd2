from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Mutex


cdef class Doorbell:
    cdef readonly int fd  # Readable while callers wait.
    cdef int button
    cdef Mutex mutex  # Guards the rest, and every caller's link.
    cdef Link callers
    cdef bint rung

    cdef void ring(self, Link* caller) noexcept nogil
    cdef void withdraw(self, Link* caller) noexcept nogil
    cdef int answer(self, void** callers, int most) noexcept nogil
