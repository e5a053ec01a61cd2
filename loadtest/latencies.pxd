# Durations in nanoseconds, each kept to within 0.4%. All zeroes is empty. For one thread.
#
# The server's own histogram has four buckets to a doubling, too few to tell two servers apart.

from libc.stdint cimport int64_t

cdef extern from *:
    int __builtin_clzll(unsigned long long) nogil

cdef enum:
    STEPS = 128  # Buckets to each doubling.
    BUCKETS = 57 * STEPS  # Enough for any int64_t.


cdef struct Latencies:
    int64_t[BUCKETS] counts
    int64_t count
    int64_t longest
    double total


cdef inline void record(Latencies* latencies, int64_t nanoseconds) noexcept nogil:
    cdef int shift = 56 - __builtin_clzll(nanoseconds | STEPS)
    latencies.counts[STEPS * shift + (nanoseconds >> shift)] += 1
    latencies.count += 1
    latencies.total += nanoseconds
    latencies.longest = max(latencies.longest, nanoseconds)


cdef inline double percentile(Latencies* latencies, double share) noexcept nogil:
    """The middle of the first bucket by which this share of the durations has been seen."""
    cdef int bucket = 0, shift
    cdef int64_t seen = latencies.counts[0]
    while seen < share * latencies.count:
        bucket += 1
        seen += latencies.counts[bucket]
    shift = max(bucket // STEPS - 1, 0)
    return min((bucket - STEPS * shift + 0.5) * (<int64_t>1 << shift), <double>latencies.longest)
