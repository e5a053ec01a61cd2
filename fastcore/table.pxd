from libc.stdint cimport int64_t, uint64_t

from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic, Mutex
from bucketwheel.fastcore.waking cimport Sleepers


cdef struct Entry:
    Link link  # Its member is the id.
    uint64_t ticket
    int64_t inserted_at  # 0 unless a trace was recording.


cdef struct Bucket:
    Mutex mutex
    Link entries


# Two 64-byte lines, since processors fetch them in pairs.
cdef union PaddedBucket:
    Bucket bucket
    char[128] padding


cdef struct PaddedAtomic:
    Atomic value
    char[120] padding


cdef class Table:
    cdef PaddedBucket* buckets
    cdef uint64_t bucket_count
    cdef Sleepers sleepers
    cdef Atomic is_traced  # See trace.pyx.
    cdef Atomic end  # The insertion index at close(), closed bit included; 0 until then.
    # Both indexes count in twos, so a ticket is index >> 1 and wraps around without touching the
    # lowest bit, which in the insertion index means closed.
    cdef PaddedAtomic inserts
    cdef PaddedAtomic fetches
    cdef PaddedAtomic published  # Ids that are in a bucket and that no fetch has reserved.
    cdef Atomic held  # Ids that a strategy has fetched and that still wait for a worker.
    cdef Atomic paused  # Workers are to see no ids, and so to sleep.

    cdef bint put(self, Entry* entry) noexcept nogil
    cdef Entry* take(self) noexcept
    cdef Entry* unlink(self, uint64_t ticket) noexcept nogil
    cdef int64_t waiting(self) noexcept nogil
    cdef bint lacks_workers(self) noexcept nogil
    cdef void arrive(self) noexcept nogil
