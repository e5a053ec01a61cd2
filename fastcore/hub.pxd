from libc.stdint cimport int64_t

from bucketwheel.fastcore.buffer cimport Buffer
from bucketwheel.fastcore.wakeup_queue cimport WakeupQueue
from bucketwheel.fastcore.histogram cimport Histogram
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic, Mutex
from bucketwheel.fastcore.table cimport PaddedAtomic, Table
from bucketwheel.fastcore.wake_policy cimport WakePolicy

cdef enum:
    RATION_BYTES = 4 << 10  # What a connection may hold unfinished, however much is buffered.


cdef class Hub:
    cdef readonly Table table
    cdef WakePolicy waking
    cdef WakeupQueue reader_wakeups  # Inbounds that the reader should look at.
    cdef Link pass_marker  # In reader_wakeups while the reader catches up.
    cdef readonly WakeupQueue loop_wakeups  # Inbounds that have closed or discarded bytes.
    cdef Atomic halts_at  # From then on nothing is read, and each call needs check_frame().

    cdef Mutex mutex  # Guards the next three.
    cdef Link logins  # Inbounds whose login has been read and has not returned, oldest first.
    cdef int64_t logins_read
    cdef Link grown  # Watched mailboxes that have had more frames.

    cdef Mutex written_mutex  # Guards the next two.
    cdef bint has_reader
    cdef Link written  # Settled Writes, whose frames the reader is to release.
    cdef Atomic has_written

    cdef Mutex unflushed_mutex  # Taken before an Outbound's, never after.
    cdef Link unflushed  # Outbounds for the watchdog to flush at its next tick.
    cdef void* being_flushed

    # Only the reader uses these. While the budget is spent, one connection at a time holds the
    # grant, which lets it finish a large frame.
    cdef void* grant_holder
    cdef Link grant_queue  # Inbounds, longest waiting first.

    cdef int64_t max_buffered
    cdef int64_t drain_timeout
    cdef int64_t device_backlog
    cdef Atomic is_tapped  # See tap.pyx. It stands among the fields that are seldom written.

    cdef PaddedAtomic buffered  # Bytes of input, waiting frames and unsent replies.
    cdef Atomic frames, discarded_bytes, dropped_replies, paused_connections, deadline_misses
    cdef Atomic failed_frames, failed_time  # The part of `frames` and `handler_time` that raised.
    cdef Atomic retries, retried_time  # Calls that raised Retry, which are in neither.
    cdef Histogram waiting_time, handler_time

    cdef object trace_turn  # See trace.pyx. Set before any thread starts.
    cdef object tap_wants, tap_describe  # Set before any thread starts.
    cdef Mutex tap_mutex  # Guards the next two. No other lock is taken under it.
    cdef Buffer recorded
    cdef int64_t unrecorded

    cdef bint over_budget(self) noexcept nogil
    cdef Py_ssize_t frame_ration(self) noexcept nogil
