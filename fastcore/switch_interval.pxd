cimport cython

from bucketwheel.fastcore.native cimport Atomic


@cython.final
cdef class SwitchInterval:
    cdef Atomic chosen, applied  # In microseconds.

    cdef void choose(self, bint is_computing, Py_ssize_t turns) noexcept nogil
    cdef void apply(self) noexcept
