from libc.stdint cimport int64_t

from bucketwheel.fastcore.native cimport Atomic, tally

cdef extern from *:
    int __builtin_clzll(unsigned long long) nogil

cdef enum:
    BUCKETS = 120
    UNIT_BITS = 8  # Of 256 ns.


cdef struct Histogram:
    Atomic[BUCKETS] counts
    Atomic total


# Durations, with four buckets to each doubling, from 256 ns to about 9 minutes.

cdef inline void observe(Histogram* histogram, int64_t nanoseconds) noexcept nogil:
    cdef int64_t units = max(nanoseconds, 0) >> UNIT_BITS
    cdef int shift = 61 - __builtin_clzll(units | 4)
    tally(&histogram.counts[min(4 * shift + (units >> shift), BUCKETS - 1)], 1)
    tally(&histogram.total, max(nanoseconds, 0))


cdef inline int64_t upper_bound(int bucket) noexcept nogil:
    cdef int shift = max(bucket // 4 - 1, 0)
    return <int64_t>(bucket - 4 * shift + 1) << (shift + UNIT_BITS)
