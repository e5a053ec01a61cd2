cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.frame cimport Chain, Frame
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic, Mutex
from bucketwheel.fastcore.table cimport Entry
from bucketwheel.fastcore.waking cimport Sleeper


@cython.final
cdef class Mailbox:
    cdef Hub hub
    cdef public object device  # None in a connection's login mailbox.
    # Called with each frame while an answer is expected, or None.
    cdef public object pending_command
    cdef Entry entry  # In the table, in a list of parked mailboxes, or in neither during a turn.
    cdef Atomic guarded  # The runner's check_frame() must allow each call.
    cdef Atomic hurried  # Another node waits for its frames, so early replies do not park it.
    cdef Atomic length
    cdef Atomic handled
    # These three change only under the lock.
    cdef Atomic writes_left, held_frames  # See writes.pyx.
    cdef Atomic has_ahead
    cdef Atomic deadline  # In nanoseconds from a frame's arrival; 0 for none.
    cdef Link grown  # Guarded by the hub's lock.

    cdef Mutex mutex  # Guards this group. Taken before the hub's.
    cdef Chain arrivals
    cdef Chain ahead  # To run before all others, from the next turn on.
    cdef Link writes  # Unsettled, by number.
    cdef int64_t writes_made
    cdef Chain held  # Finished, and waiting for writes.
    cdef bint has_refused_frame  # The first that was held is with the error hook.
    cdef int async_calls
    cdef bint is_at_barrier
    cdef bint scheduled
    cdef bint watched
    cdef object last_desk  # Where its last turn went, if threads own their turns.
    cdef Sleeper** last_desk_sleeper

    # These belong to whoever fetched the id.
    cdef Frame* taken  # Older than every arrival.
    cdef Py_ssize_t popped
    cdef bint has_login_slot
    cdef list buffers  # Of a pipeline's stages, while it has items in them.
    cdef Frame* in_flight  # The oldest of those items' frames.

    cdef void post(self, Chain frames) noexcept nogil
    cdef void post_ahead(self, Chain frames, bint goes_first) noexcept nogil
    cdef void take_ahead(self) noexcept nogil
    cdef bint is_settled(self) noexcept nogil
    cdef bint wait_at_barrier(self) noexcept nogil
    cdef void leave_barrier(self) noexcept nogil
    cdef void begin_async_call(self) noexcept nogil
    cdef void end_async_call(self) noexcept nogil
    cdef void check_deadline(self, Frame* frame) noexcept nogil
    cdef Frame* first(self) noexcept nogil
    cdef Frame* oldest(self) noexcept nogil
    cdef void remember_desk(self, object desk, Sleeper** sleeper) noexcept
    cdef void watch(self, bint watched) noexcept nogil
    cdef Frame* pop(self) noexcept nogil
    cdef void settle_length(self) noexcept nogil
    cdef void end_turn(self) noexcept nogil
    cdef void requeue(self) noexcept nogil


cdef Mailbox next_grown(Hub hub)
