"""The thread that makes up for slow handlers, at least every millisecond, without the GIL.

- It sends the replies that turns have left to it, such as those ahead of a slow handler.
- If the worker that was reading has not come back to it, it wakes the reader's own thread.
- It gives the WakePolicy its ticks, by which that notices stalled turns and too few workers.

While the server is idle it sleeps.
"""

from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from bucketwheel.fastcore.outbound cimport flush_deferred
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.native cimport MICROSECOND, NEVER, Atomic, load, peek, store
from bucketwheel.fastcore.reader cimport Reader
from bucketwheel.fastcore.turn cimport Runner
from bucketwheel.fastcore.wake_policy cimport WakePolicy
from bucketwheel.fastcore.waking cimport Sleeper

cdef int IDLE_TICKS = 5


cdef class Watchdog:
    cdef Runner runner
    cdef Reader reader
    cdef Hub hub
    cdef Atomic stopping
    cdef WakePolicy waking

    def __init__(self, Runner runner not None, Reader reader not None):
        self.runner = runner
        self.reader = reader
        self.hub = runner.hub
        self.waking = runner.hub.waking

    def stop(self):
        store(&self.stopping, True)
        self.waking.watchdog.wake_one()

    def run(self):
        cdef int idle_ticks = 0
        with nogil:
            while not load(&self.stopping):
                self.tick()
                idle_ticks += 1
                if self.waking.turns_at_tick != peek(&self.waking.turns_begun):
                    idle_ticks = 0
                elif idle_ticks > IDLE_TICKS:
                    self.sleep()
                    idle_ticks = 0

    cdef void tick(self) noexcept nogil:
        cdef int64_t rounds = peek(&self.reader.rounds)
        usleep(self.waking.begin_tick() // MICROSECOND)
        flush_deferred(self.hub)
        if rounds == peek(&self.reader.rounds) and not load(&self.reader.in_use):
            self.reader.resting.wake_one()
        self.waking.end_tick(self.waking.is_stalled(), self.runner.count_running())

    cdef void sleep(self) noexcept nogil:
        cdef Sleeper* sleeper = self.waking.watchdog.join(NULL)
        cdef bint needed = (self.hub.table.waiting() or self.runner.count_running()
                            or not load(&self.reader.in_use) or peek(&self.waking.computing)
                            or load(&self.stopping))
        flush_deferred(self.hub)  # Any that come after this will wake us.
        if self.waking.watchdog.sleep(sleeper, 0 if needed else NEVER):
            self.waking.watchdog.arrive()
