cimport cython
from libc.stdint cimport uint64_t


@cython.final
cdef class HeapNode:
    cdef object item, rank
    cdef double number  # The rank if it is a number that a double holds exactly, or else NaN.
    cdef uint64_t ticket  # Breaks ties.
    cdef Py_ssize_t index  # In the heap.


@cython.final
cdef class Ranking:
    cdef list heap  # Of nodes. None goes before its parent, at (index - 1) // 2.
    cdef dict nodes  # By item.
    cdef uint64_t tickets

    cpdef put(self, item, rank)
    cpdef pop(self)
    cpdef remove(self, item)
    cdef int settle(self, HeapNode node, Py_ssize_t index) except -1
