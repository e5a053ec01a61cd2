cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.frame cimport Chain, Frame
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.mailbox cimport Mailbox
from bucketwheel.fastcore.native cimport Atomic, Mutex, load
from bucketwheel.fastcore.waking cimport Sleepers


cdef class WriteQueue


cdef enum Fate:
    NOT_WRITTEN
    PENDING
    WRITTEN


@cython.final
cdef class Receipt:
    cdef Atomic fate


@cython.final
cdef class Write:
    cdef WriteQueue queue
    cdef object record  # The first,
    cdef list more_records  # and any others, or None.
    cdef Py_ssize_t size
    cdef Receipt receipt  # None unless the call asked for one.
    cdef Write next_of_call  # Until it is submitted: what the same call put to another sink.
    cdef Mailbox mailbox  # None if it was put outside a turn,
    cdef object outcome  # and then this Future tells whoever waits.
    cdef object owner  # Keeps the frames' connections alive, even after an abandoned drain.
    # The frames that fail if it does. They are not freed before it is settled.
    cdef Frame* frame
    cdef Frame** more_frames
    cdef Py_ssize_t frame_count
    cdef bint is_from_error_hook
    cdef int64_t number  # Among the writes of its mailbox.
    cdef int64_t put_at
    cdef Link on_mailbox  # Guarded by the mailbox's lock.
    cdef Link on_queue  # Guarded by the queue's lock, as is the next.
    cdef bint is_settled

    cdef int add(self, object record) except -1
    cdef void set_fate(self, Fate fate) noexcept
    cdef void abandon(self) noexcept
    cdef void fail(self, object error) noexcept


@cython.final
cdef class WriteQueue:
    cdef bint fails_frames
    cdef object prepare
    cdef Sleepers writer
    cdef Mutex mutex  # Guards the rest. Each list owns a reference to its members.
    cdef Link waiting, taken
    cdef Link spent  # For a thread that has the GIL to free.
    cdef Py_ssize_t records_left
    cdef bint is_closed, is_interrupted

    cdef object prepared(self, object record)
    cdef int append(self, Write write) except -1
    cdef void sleep(self, int64_t deadline) noexcept nogil


cdef inline bint must_hold(Mailbox mailbox, Frame* frame) noexcept nogil:
    """Whether a finished frame has to go through hold()."""
    # In this order, since a write marks its frames and holds them before it stops counting.
    return load(&mailbox.writes_left) or load(&mailbox.held_frames) or frame.payload != NULL


cdef Write new_write(WriteQueue queue, object record)
cdef int submit(Write write, Mailbox mailbox, Chain frames, object owner) except -1
cdef void set_has_reader(Hub hub, bint has_reader) noexcept nogil
cdef void release_written(Hub hub) noexcept nogil
cdef void hold(Mailbox mailbox, Frame* frame) noexcept
