"""What all parts of one server share: the table, the limits, the counters and wake-ups."""

from bucketwheel.fastcore.buffer cimport buffer_clear
from bucketwheel.fastcore.histogram cimport BUCKETS, upper_bound
from bucketwheel.fastcore.links cimport link_init
from bucketwheel.fastcore.native cimport NEVER, duration, mutex_destroy, mutex_init, peek, store

cdef enum:
    RESERVE_STEPS = 8
    LARGEST_RATION_BYTES = 1 << 20

# In seconds. The last bucket also takes all that is longer.
BUCKET_BOUNDS = tuple([upper_bound(bucket) / 1e9 for bucket in range(<int>BUCKETS)])


cdef class Hub:
    def __cinit__(self):
        store(&self.halts_at, NEVER)
        mutex_init(&self.mutex, NULL)
        link_init(&self.pass_marker, NULL)
        link_init(&self.logins, NULL)
        link_init(&self.grown, NULL)
        link_init(&self.grant_queue, NULL)
        mutex_init(&self.written_mutex, NULL)
        link_init(&self.written, NULL)
        mutex_init(&self.unflushed_mutex, NULL)
        link_init(&self.unflushed, NULL)
        mutex_init(&self.tap_mutex, NULL)

    def __dealloc__(self):
        mutex_destroy(&self.mutex)
        mutex_destroy(&self.written_mutex)
        mutex_destroy(&self.unflushed_mutex)
        mutex_destroy(&self.tap_mutex)
        buffer_clear(&self.recorded)

    def __init__(self, *, buckets, max_buffered, device_backlog, drain_timeout):
        self.table = Table(buckets)
        self.max_buffered = max_buffered
        self.device_backlog = device_backlog
        self.drain_timeout = duration(drain_timeout)
        self.waking = WakePolicy(self.table)
        self.reader_wakeups = WakeupQueue()
        self.loop_wakeups = WakeupQueue()

    cdef bint over_budget(self) noexcept nogil:
        return peek(&self.buffered.value) >= self.max_buffered

    cdef Py_ssize_t frame_ration(self) noexcept nogil:
        """How much of an unfinished frame any connection may hold, now that the budget is spent.

        A quarter of the budget again is kept in reserve, and the ration halves with each eighth of
        that in use. So peers with large frames stop early, and leave the rest to smaller ones.
        """
        cdef int64_t step = self.max_buffered // (4 * RESERVE_STEPS) + 1
        cdef int64_t steps_used = max(peek(&self.buffered.value) - self.max_buffered, 0) // step
        if steps_used >= RESERVE_STEPS:
            return RATION_BYTES
        return max(min(step, LARGEST_RATION_BYTES) >> steps_used, RATION_BYTES)

    def halt_at(self, double time):
        """A time on CLOCK_MONOTONIC, not a flag: a process that was frozen must see it at once."""
        store(&self.halts_at, <int64_t>(time * 1e9))

    @property
    def is_over_budget(self):
        return self.over_budget()

    def counters(self):
        return {
            "frames": peek(&self.frames),
            "discarded_bytes": peek(&self.discarded_bytes),
            "dropped_replies": peek(&self.dropped_replies),
            "paused_connections": peek(&self.paused_connections),
            "buffered_bytes": peek(&self.buffered.value),
            "table_depth": len(self.table) + peek(&self.table.held),
            "deadline_misses": peek(&self.deadline_misses),
        }

    def histograms(self):
        """For each name: (the count in each of BUCKET_BOUNDS, the sum of seconds)."""
        return {"waiting_time": read(&self.waiting_time), "handler_time": read(&self.handler_time)}

    def close(self):
        self.table.close()
        self.reader_wakeups.close()
        self.loop_wakeups.close()


cdef tuple read(Histogram* histogram):
    counts = [peek(&histogram.counts[bucket]) for bucket in range(<int>BUCKETS)]
    return tuple(counts), peek(&histogram.total) / 1e9
