"""The thread that makes up for slow handlers, every millisecond, without ever taking the GIL.

- It sends the replies that turns have left to it, such as those ahead of a slow handler.
- If the worker that was reading has not come back to it, it wakes the reader's own thread.
- If ids wait and no turn has begun, it wakes a worker; or a batch, if a handler is computing.
- If ids wait and nobody is left to wake, it tells the thread that can start more.

While the server is idle it sleeps.
"""

from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from bucketwheel.fastcore.channel cimport flush_waiting_channels
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.native cimport (
    MILLISECOND, NEVER, Atomic, cpu_time, load, now, peek, poke, store
)
from bucketwheel.fastcore.reader cimport Reader
from bucketwheel.fastcore.turn cimport Runner
from bucketwheel.fastcore.waking cimport Sleeper

cdef int TICK_MICROSECONDS = 1000
cdef int IDLE_TICKS = 5
cdef int64_t COMPUTING_MEMORY = 15 * MILLISECOND  # A few of Python's thread switches.


cdef class Watchdog:
    cdef Runner runner
    cdef Reader reader
    cdef Hub hub
    cdef Atomic stopping
    # As of the last tick.
    cdef int64_t turns_begun, rounds
    cdef bint were_waiting
    cdef int64_t cpu_at_stall  # 0 if turns were not stalled.
    cdef int64_t computing_until

    def __init__(self, Runner runner not None, Reader reader not None):
        self.runner = runner
        self.reader = reader
        self.hub = runner.hub

    def stop(self):
        store(&self.stopping, True)
        self.hub.watchdog.wake_one()

    def run(self):
        cdef int idle_ticks = 0
        with nogil:
            while not load(&self.stopping):
                self.turns_begun = peek(&self.hub.turns_begun)
                self.rounds = peek(&self.reader.rounds)
                self.were_waiting = self.hub.table.waiting() or self.woken()
                usleep(TICK_MICROSECONDS)
                self.tick(now())
                idle_ticks += 1
                if self.turns_begun != peek(&self.hub.turns_begun):
                    idle_ticks = 0
                elif idle_ticks > IDLE_TICKS:
                    self.sleep()
                    idle_ticks = 0

    cdef void tick(self, int64_t time) noexcept nogil:
        flush_waiting_channels(self.hub)
        if self.rounds == peek(&self.reader.rounds) and not load(&self.reader.in_use):
            self.reader.resting.wake_one()
        if self.were_waiting and self.turns_begun == peek(&self.hub.turns_begun):
            if self.hub.has_gil:
                self.note_stall(time)
            self.hub.note_turn(False)
        else:
            self.cpu_at_stall = 0
        poke(&self.hub.computing, time < self.computing_until)
        if self.hub.table.lacks_workers():
            self.hub.standby.wake_one()

    cdef void note_stall(self, int64_t time) noexcept nogil:
        # Turns also stall when the machine is busy with other processes, and then a batch of woken
        # threads would make it worse. Only a handler that computes uses the processor meanwhile.
        cdef int64_t cpu = cpu_time()
        if (self.cpu_at_stall and cpu - self.cpu_at_stall > MILLISECOND // 2
                and self.runner.is_busy()):
            self.computing_until = time + COMPUTING_MEMORY
            poke(&self.hub.computing, True)
        if not self.cpu_at_stall and peek(&self.hub.computing):
            # Python asks for the GIL only for a thread that has waited 5 ms for the same holder.
            # Those that were already waiting can take twice that, so add a fresh one.
            self.hub.table.sleepers.wake_up_to(self.woken() + 1)
        self.cpu_at_stall = cpu

    cdef int64_t woken(self) noexcept nogil:
        return load(&self.hub.table.sleepers.on_their_way)

    cdef void sleep(self) noexcept nogil:
        cdef Sleeper* sleeper = self.hub.watchdog.join(NULL)
        cdef bint needed = (self.hub.table.waiting() or self.runner.is_busy()
                            or not load(&self.reader.in_use) or peek(&self.hub.computing)
                            or load(&self.stopping))
        flush_waiting_channels(self.hub)  # Any that come after this will wake us.
        if self.hub.watchdog.sleep(sleeper, 0 if needed else NEVER):
            self.hub.watchdog.arrive()
