"""The thread that makes up for slow handlers, every millisecond, without ever taking the GIL.

- It sends replies that wait behind a later, slow handler.
- If ids wait and none was fetched, a handler is computing: it wakes a batch of sleepers, since
  each thread that queues for the GIL is another chance to win it from that handler.
- If ids wait and nobody is left to wake, it tells the thread that can start more.

While the server is idle it sleeps.
"""

from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.native cimport NEVER, Atomic, load, now, poke, store
from bucketwheel.fastcore.turn cimport Runner
from bucketwheel.fastcore.waking cimport Sleeper

cdef enum:
    TICK_MICROSECONDS = 1000
    IDLE_TICKS = 5
    WAKE_BATCH = 32


cdef class Watchdog:
    cdef Runner runner
    cdef Hub hub
    cdef Atomic stopping

    def __init__(self, Runner runner not None):
        self.runner = runner
        self.hub = runner.hub

    def stop(self):
        store(&self.stopping, True)
        self.hub.watchdog.wake_one()

    def run(self):
        cdef int64_t fetched
        cdef bint were_waiting
        cdef int idle_ticks = 0
        with nogil:
            while not load(&self.stopping):
                fetched = load(&self.hub.table.fetches.value)
                were_waiting = self.hub.table.waiting()
                usleep(TICK_MICROSECONDS)
                if fetched != load(&self.hub.table.fetches.value) or self.runner.is_busy():
                    idle_ticks = 0
                self.tick(were_waiting and fetched == load(&self.hub.table.fetches.value))
                idle_ticks += 1
                if idle_ticks > IDLE_TICKS:
                    self.sleep()
                    idle_ticks = 0

    cdef void tick(self, bint stalled) noexcept nogil:
        self.runner.flush_late_replies(now())
        if stalled:
            poke(&self.hub.stalled, True)
            self.hub.table.sleepers.wake_up_to(min(self.hub.table.waiting(), WAKE_BATCH))
        if self.hub.table.lacks_workers():
            self.hub.standby.wake_one()

    cdef void sleep(self) noexcept nogil:
        cdef Sleeper* sleeper = self.hub.watchdog.join(NULL)
        cdef bint needed = self.hub.table.waiting() or self.runner.is_busy() or load(&self.stopping)
        if self.hub.watchdog.sleep(sleeper, 0 if needed else NEVER):
            self.hub.watchdog.arrive()
