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


# One thread's latest observations, which fell in one bucket. It saves two atomics for each.
cdef struct Run:
    int bucket
    int64_t count, total


# Durations, with four buckets to each doubling, from 256 ns to about 9 minutes.

cdef inline void observe(Histogram* histogram, Run* run, int64_t nanoseconds) noexcept nogil:
    cdef int64_t units = max(nanoseconds, 0) >> UNIT_BITS
    cdef int shift = 61 - __builtin_clzll(units | 4)
    cdef int bucket = min(4 * shift + (units >> shift), BUCKETS - 1)
    if bucket != run.bucket:
        end_run(histogram, run)
        run.bucket = bucket
    run.count += 1
    run.total += max(nanoseconds, 0)


cdef inline void end_run(Histogram* histogram, Run* run) noexcept nogil:
    if run.count:
        tally(&histogram.counts[run.bucket], run.count)
        tally(&histogram.total, run.total)
        run.count = run.total = 0


cdef inline int64_t upper_bound(int bucket) noexcept nogil:
    cdef int shift = max(bucket // 4 - 1, 0)
    return <int64_t>(bucket - 4 * shift + 1) << (shift + UNIT_BITS)
