from bucketwheel.fastcore.frame cimport Chain, Frame
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.native cimport Atomic, Mutex
from bucketwheel.fastcore.table cimport Entry
from bucketwheel.fastcore.waking cimport Sleeper


cdef class Mailbox:
    cdef Hub hub
    cdef public object device  # None for a lobby, where a connection waits for its login.
    cdef Entry entry  # In the table, in a list of parked mailboxes, or in neither during a turn.
    cdef Atomic length

    cdef Mutex mutex  # Guards the next two.
    cdef Chain arrivals
    cdef bint scheduled

    # These belong to whoever fetched the id.
    cdef Frame* taken  # Older than every arrival.
    cdef Py_ssize_t popped
    cdef bint may_greet
    cdef object last_desk  # Where its last turn went, if threads own their turns.
    cdef Sleeper** last_desk_sleeper

    cdef void post(self, Chain frames) noexcept nogil
    cdef Frame* first(self) noexcept nogil
    cdef Frame* pop(self) noexcept nogil
    cdef void settle_length(self) noexcept nogil
    cdef void end_turn(self) noexcept nogil
    cdef void requeue(self) noexcept nogil
