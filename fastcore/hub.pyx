"""What all parts of one server share: the table, the limits, the counters and the bells."""

from bucketwheel.fastcore.links cimport link_init
from bucketwheel.fastcore.native cimport mutex_destroy, mutex_init, peek


cdef class Hub:
    def __cinit__(self):
        mutex_init(&self.mutex, NULL)
        link_init(&self.logins, NULL)

    def __dealloc__(self):
        mutex_destroy(&self.mutex)

    def __init__(self, *, buckets, max_buffered, device_backlog, replies_in_order):
        self.table = Table(buckets)
        self.max_buffered = max_buffered
        self.device_backlog = device_backlog
        self.replies_in_order = replies_in_order
        self.watchdog = Sleepers()
        self.standby = Sleepers()
        self.reader_bell = Doorbell()
        self.loop_bell = Doorbell()

    cdef bint over_budget(self) noexcept nogil:
        return peek(&self.buffered.value) >= self.max_buffered

    def counters(self):
        return {
            "frames": peek(&self.frames),
            "discarded_bytes": peek(&self.discarded_bytes),
            "dropped_replies": peek(&self.dropped_replies),
            "paused_connections": peek(&self.paused_connections),
            "buffered_bytes": peek(&self.buffered.value),
            "table_depth": self.table.waiting(),
        }

    def close(self):
        self.table.close()
        self.reader_bell.close()
        self.loop_bell.close()
