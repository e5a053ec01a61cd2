cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.wakeup_queue cimport WakeupQueue
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.native cimport Atomic, Condition, Mutex


cdef struct Sleeper:
    Link link
    Condition condition
    bint woken
    void* wakeups  # The WakeupQueue that wakes it, while it waits in poll instead; else NULL.
    Sleeper** address  # Where others can find this sleeper to wake it by name, or NULL.


@cython.final
cdef class Sleepers:
    cdef Mutex mutex  # Guards both lists, every Sleeper and every address.
    cdef Link stack
    cdef Link spare  # Kept until the end, so a signal sent after unlocking never hits freed memory.
    cdef Atomic count  # The length of the stack.
    cdef Atomic on_their_way  # Woken, and not yet arrived.

    cdef Sleeper* join(self, Sleeper** address) noexcept nogil
    cdef bint listen_to(self, Sleeper* sleeper, WakeupQueue wakeups) noexcept nogil
    cdef bint sleep(self, Sleeper* sleeper, int64_t deadline) noexcept nogil
    cdef bint doze(self, Sleeper* sleeper, int64_t deadline) noexcept
    cdef void arrive(self) noexcept nogil
    cdef void wake_one(self) noexcept nogil
    cdef void wake_up_to(self, int64_t wanted) noexcept nogil
    cdef bint wake_at(self, Sleeper** address) noexcept nogil
    cdef void wake_and_unlock(self, Sleeper* sleeper) noexcept nogil
