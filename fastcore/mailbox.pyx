"""One device's waiting frames.

    idle --first frame--> scheduled --end of a turn with no frame left--> idle

A scheduled mailbox is in exactly one place: in the table, parked, or with the one thread that
fetched it. That is all it takes to run a device's frames in order and never two at once.

The table borrows a mailbox. Its owner keeps it alive until it is idle and nothing can post to it.
"""

from cpython.ref cimport Py_INCREF

from bucketwheel.fastcore.frame cimport CALL, chain_extend, chain_of, new_frame
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    duration, load, lock, mutex_destroy, mutex_init, now, peek, poke, store, tally, unlock
)


cdef class Mailbox:
    def __cinit__(self, Hub hub not None):
        self.hub = hub
        mutex_init(&self.mutex, NULL)
        link_init(&self.entry.link, <void*>self)
        link_init(&self.grown, <void*>self)

    def __dealloc__(self):
        mutex_destroy(&self.mutex)

    cdef void post(self, Chain frames) noexcept nogil:
        """Add frames, from any thread. The caller then wakes a sleeper."""
        tally(&self.length, frames.length)
        lock(&self.mutex)
        chain_extend(&self.arrivals, frames)
        cdef bint was_idle = not self.scheduled
        self.scheduled = True
        if self.watched:
            lock(&self.hub.mutex)
            if not is_linked(&self.grown):
                link_last(&self.hub.grown, &self.grown)
            unlock(&self.hub.mutex)
        if was_idle and self.last_desk_sleeper != NULL:
            self.hub.waking.wake_owner_early(self.last_desk_sleeper)
        unlock(&self.mutex)
        if was_idle:
            self.hub.table.put(&self.entry)

    def post_call(self, function, outbound):
        """Have function() run as a turn, after the frames now waiting, for that connection."""
        payload = function, outbound
        cdef Frame* frame = new_frame(CALL, <void*>outbound, NULL, 0, now(), 0)
        Py_INCREF(payload)
        frame.payload = <void*>payload
        self.post(chain_of(frame))
        self.hub.waking.one_id_queued()

    cdef Frame* first(self) noexcept nogil:
        """The oldest frame, or NULL. Takes all arrivals at once, to lock once for many frames."""
        if self.taken == NULL:
            lock(&self.mutex)
            self.taken = self.arrivals.first
            self.arrivals = Chain(NULL, NULL, 0)
            unlock(&self.mutex)
        return self.taken

    cdef Frame* oldest(self) noexcept nogil:
        """The oldest frame that is not finished, or NULL."""
        return self.first() if self.in_flight == NULL else self.in_flight

    cdef void remember_desk(self, object desk, Sleeper** sleeper) noexcept:
        lock(&self.mutex)
        desk, self.last_desk = self.last_desk, desk  # The old one is let go outside the lock.
        self.last_desk_sleeper = sleeper
        unlock(&self.mutex)

    cdef void watch(self, bint watched) noexcept nogil:
        """While it is watched, next_grown() tells of its new frames."""
        lock(&self.mutex)
        self.watched = watched
        lock(&self.hub.mutex)
        link_remove(&self.grown)
        unlock(&self.hub.mutex)
        unlock(&self.mutex)

    cdef Frame* pop(self) noexcept nogil:
        """Remove the frame that first() returned."""
        cdef Frame* frame = self.taken
        self.taken = frame.next_in_mailbox
        self.popped += 1
        return frame

    cdef void settle_length(self) noexcept nogil:
        if self.popped:
            tally(&self.length, -self.popped)
            self.popped = 0

    cdef void end_turn(self) noexcept nogil:
        self.settle_length()
        # A poster that sees `scheduled` leaves its frame to us. Looking and going idle under one
        # lock keeps a late arrival from being stranded.
        lock(&self.mutex)
        cdef bint more = self.taken != NULL or self.in_flight != NULL or self.arrivals.length
        self.scheduled = more
        unlock(&self.mutex)
        if more:
            self.requeue()

    cdef void requeue(self) noexcept nogil:
        """Go to the back of the table, behind every other device."""
        self.hub.table.put(&self.entry)
        self.hub.waking.one_id_queued()

    def guard(self, bint guarded):
        """While it is guarded, the runner asks check_frame() before each call."""
        store(&self.guarded, guarded)

    def hurry(self, bint hurried):
        """Follow with look_again() on its connections, whose locks order this with park()."""
        poke(&self.hurried, hurried)

    def unpark(self):
        """Call once for each time that check_frame() has parked it."""
        self.requeue()

    @property
    def is_halted(self):
        return now() > load(&self.hub.halts_at)

    @property
    def idle(self):
        lock(&self.mutex)
        cdef bint scheduled = self.scheduled
        unlock(&self.mutex)
        return not scheduled

    @property
    def waiting(self):
        """How many frames wait, counting those of a turn that is running."""
        return peek(&self.length)

    @property
    def frames(self):
        """How many have been handled."""
        return peek(&self.handled)

    def set_deadline(self, seconds):
        """Count each frame that is finished later than this after its arrival."""
        poke(&self.deadline, 0 if seconds is None else max(duration(seconds), 1))


cdef Mailbox next_grown(Hub hub):
    lock(&hub.mutex)
    cdef void* mailbox = pop_first(&hub.grown)
    unlock(&hub.mutex)
    return None if mailbox == NULL else <Mailbox>mailbox
