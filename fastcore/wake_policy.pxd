cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.native cimport Atomic
from bucketwheel.fastcore.switch_interval cimport SwitchInterval
from bucketwheel.fastcore.table cimport Table
from bucketwheel.fastcore.waking cimport Sleeper, Sleepers


@cython.final
cdef class WakePolicy:
    cdef Table table
    cdef Sleepers workers  # The table's.
    cdef Sleepers watchdog  # Asleep while the server is idle.
    cdef Sleepers standby  # The thread that starts workers, waiting to hear that there are too few.
    cdef SwitchInterval switch_interval
    cdef bint has_gil
    cdef Atomic computing  # A handler has lately kept the GIL from the others.
    cdef Atomic turns_begun
    cdef Atomic quick_turns  # How many in a row, up to QUICK_STREAK.

    # The watchdog's alone, as of the start of its tick.
    cdef int64_t tick_length, turns_at_tick
    cdef bint were_waiting
    cdef int64_t cpu_at_stall  # 0 if turns were not stalled.
    cdef int64_t computing_until

    cdef void one_id_queued(self) noexcept nogil
    cdef void ids_queued(self) noexcept nogil
    cdef void wake_workers(self) noexcept nogil
    cdef void wake_owner_early(self, Sleeper** address) noexcept nogil
    cdef void turn_began(self) noexcept nogil
    cdef void turn_ended(self, int64_t length, Py_ssize_t calls, bint hands_over) noexcept nogil
    cdef bint is_quick(self, int64_t length, Py_ssize_t calls) noexcept nogil
    cdef void note_pace(self, bint is_quick) noexcept nogil
    cdef bint turns_are_quick(self) noexcept nogil
    cdef bint should_defer_flush(self, bint hands_over) noexcept nogil
    cdef void share_if_parallel(self) noexcept nogil
    cdef int64_t owners_to_wake(self) noexcept nogil
    cdef int64_t threads_to_start(self) noexcept nogil
    cdef bint needs_thread(self, int64_t woken_at, int64_t turns_then, object threads) except -1
    cdef int64_t begin_tick(self) noexcept nogil
    cdef bint is_stalled(self) noexcept nogil
    cdef void end_tick(self, bint is_stalled, Py_ssize_t running) noexcept nogil
    cdef void note_stall(self, int64_t time, bint is_turn_running) noexcept nogil
