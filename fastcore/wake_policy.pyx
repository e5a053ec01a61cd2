"""Every decision about when to wake a thread. waking.pyx has the mechanism. Any thread may call it.

A wake-up costs more than a quick handler, and woken threads fight for the GIL. So the policy tracks
two facts, and all else follows from them:

    turns are quick   One worker reads the sockets and runs the turns, and nobody is woken.
    computing         A handler holds the GIL for long. It gets it back only after every thread that
                      has queued for it, so many workers are woken at once.

Otherwise one worker at a time is woken, and each wakes the next once it has the GIL.
"""

import os
import sys

cimport cython

from bucketwheel.fastcore.native cimport (
    MICROSECOND, MILLISECOND, cpu_time, load, now, peek, poke, tally
)

cdef int64_t QUICK_CALL = 100 * MICROSECOND
# With many turns waiting, calls longer than this gain from a second core for reading and sending.
cdef int64_t QUICK_CALL_UNDER_LOAD = 20 * MICROSECOND
cdef int64_t QUICK_STREAK = 8
cdef int64_t WAKE_BATCH = 128
cdef int64_t OWNERS_AHEAD = 2  # Waking an owner takes longer than a quick turn.
cdef int64_t LONG_QUEUE = 16
cdef int64_t WORTH_SHARING = 4
cdef int64_t GIL_WAS_FREE = 500 * MICROSECOND
cdef int64_t TICK = MILLISECOND
cdef int64_t COMPUTING_TICK = 300 * MICROSECOND  # So that replies catch the next switch.
cdef int64_t COMPUTING_MEMORY = 15 * MILLISECOND  # A few of Python's thread switches.


@cython.final
cdef class WakePolicy:
    def __init__(self, Table table not None):
        self.table = table
        self.workers = table.sleepers
        self.watchdog = Sleepers()
        self.standby = Sleepers()
        self.switch_interval = SwitchInterval()
        self.has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()

    # When ids enter the table

    cdef void one_id_queued(self) noexcept nogil:
        self.workers.wake_one()
        self.watchdog.wake_one()

    cdef void ids_queued(self) noexcept nogil:
        self.wake_workers()
        self.watchdog.wake_one()

    cdef void wake_workers(self) noexcept nogil:
        cdef int64_t most = WAKE_BATCH if peek(&self.computing) else 1
        self.workers.wake_up_to(min(self.table.waiting(), most))

    cdef void wake_owner_early(self, Sleeper** address) noexcept nogil:
        """Beside a computing handler, let a device's thread queue for the GIL before its fetch."""
        if peek(&self.computing) and peek(&self.workers.on_their_way) < WAKE_BATCH:
            self.workers.wake_at(address)

    # Around a turn

    cdef void turn_began(self) noexcept nogil:
        tally(&self.turns_begun, 1)
        self.watchdog.wake_one()

    cdef void turn_ended(self, int64_t length, Py_ssize_t calls, bint hands_over) noexcept nogil:
        # Giving up the GIL after each turn is slow too, if a computing handler takes it.
        self.note_pace(self.is_quick(length, max(calls, 1))
                       and not (hands_over and peek(&self.computing)))

    cdef bint is_quick(self, int64_t length, Py_ssize_t calls) noexcept nogil:
        return length < QUICK_CALL_UNDER_LOAD * calls or (
            length < QUICK_CALL * calls and (not self.has_gil or self.table.waiting() <= LONG_QUEUE)
        )

    cdef void note_pace(self, bint is_quick) noexcept nogil:
        cdef int64_t streak = peek(&self.quick_turns)
        if streak != (QUICK_STREAK if is_quick else 0):
            poke(&self.quick_turns, streak + 1 if is_quick else 0)
        if not is_quick:
            self.wake_workers()  # The worker that read the waiting frames meant to run them all.

    cdef bint turns_are_quick(self) noexcept nogil:
        """Whether the next handler will probably be done before another thread could be woken."""
        return peek(&self.quick_turns) == QUICK_STREAK

    cdef bint should_defer_flush(self, bint hands_over) noexcept nogil:
        """Whether many threads wait for the GIL. The watchdog then sends replies, without it."""
        return (hands_over or not self.turns_are_quick()) and (
            self.table.waiting() + peek(&self.workers.on_their_way) > LONG_QUEUE
        )

    # For threads that fetch turns

    cdef void share_if_parallel(self) noexcept nogil:
        """With no GIL, a worker that has read several frames wakes another to run some."""
        if not self.has_gil and self.table.waiting() > WORTH_SHARING:
            self.workers.wake_one()

    cdef int64_t owners_to_wake(self) noexcept nogil:
        """How many threads that own their turns should be on their way at once."""
        return 2 * WAKE_BATCH if peek(&self.computing) else OWNERS_AHEAD

    cdef int64_t threads_to_start(self) noexcept nogil:
        """Beside a computing handler, starting them one by one would take 5 ms each."""
        return 1 + (min(self.table.waiting(), WAKE_BATCH) if peek(&self.computing) else 0)

    cdef bint needs_thread(self, int64_t woken_at, int64_t turns_then, object threads) except -1:
        """Whether one more worker would help. The caller has just waited for the GIL.

        If the GIL came at once, the workers are blocked. If it did not, and they began no turn
        meanwhile, they compute at length. Otherwise they are simply busy, and another thread would
        only queue for the GIL or, without one, for a core.
        """
        return self.table.lacks_workers() and (
            turns_then == peek(&self.turns_begun)
            or now() - woken_at < GIL_WAS_FREE and not self.turns_are_quick()
            or not self.has_gil and threads.alive < os.process_cpu_count()
        )

    # For the watchdog, around each of its sleeps

    cdef int64_t begin_tick(self) noexcept nogil:
        """Returns how long to sleep."""
        self.tick_length = COMPUTING_TICK if peek(&self.computing) else TICK
        self.turns_at_tick = peek(&self.turns_begun)
        self.were_waiting = self.table.waiting() or load(&self.workers.on_their_way)
        return self.tick_length

    cdef bint is_stalled(self) noexcept nogil:
        """Whether ids have waited for the whole tick, and no turn has begun."""
        return self.were_waiting and self.turns_at_tick == peek(&self.turns_begun)

    cdef void end_tick(self, bint is_stalled, Py_ssize_t running) noexcept nogil:
        cdef int64_t time = now()
        if is_stalled:
            if self.has_gil:
                self.note_stall(time, running > 0)
            self.note_pace(False)
        else:
            self.cpu_at_stall = 0
        poke(&self.computing, time < self.computing_until)
        if self.has_gil:
            if peek(&self.computing):  # Then every turn that waits may get a thread at once.
                running += self.table.waiting() + peek(&self.workers.on_their_way)
            self.switch_interval.choose(peek(&self.computing), running)
        if self.table.lacks_workers():
            self.standby.wake_one()

    cdef void note_stall(self, int64_t time, bint is_turn_running) noexcept nogil:
        # Turns also stall when the machine is busy with other processes, and then a batch of woken
        # threads would make it worse. Only a handler that computes uses the processor meanwhile.
        cdef int64_t cpu = cpu_time()
        if is_turn_running and 0 < self.cpu_at_stall < cpu - self.tick_length // 2:
            self.computing_until = time + COMPUTING_MEMORY
            poke(&self.computing, True)
        if not self.cpu_at_stall and peek(&self.computing):
            # Python asks for the GIL only for a thread that has waited an interval for one holder.
            # Those that were already waiting can take twice that, so add a fresh one.
            self.workers.wake_up_to(load(&self.workers.on_their_way) + 1)
        self.cpu_at_stall = cpu
