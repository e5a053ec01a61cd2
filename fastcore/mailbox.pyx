"""One device's waiting frames.

    idle --first frame--> scheduled --end of a turn with no frame left--> idle

A scheduled mailbox is in exactly one place: in the table, parked, or with the one turn that
fetched it. That is all it takes to run a device's frames in order and never two at once.

The table borrows a mailbox. Its owner keeps it alive until it is idle and nothing can post to it.
"""

cimport cython

from bucketwheel.fastcore.frame cimport BARRIER, chain_extend, chain_of, chain_prepend, new_call
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    duration, load, lock, mutex_destroy, mutex_init, now, peek, poke, store, tally, unlock
)


@cython.final
cdef class Mailbox:
    def __cinit__(self, Hub hub not None):
        self.hub = hub
        mutex_init(&self.mutex, NULL)
        link_init(&self.entry.link, <void*>self)
        link_init(&self.grown, <void*>self)
        link_init(&self.writes, NULL)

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

    def post_call(self, function, outbound, *, after_writes=False):
        """Have function() run as a turn, after the frames now waiting, for that connection.

        With after_writes, it and all behind it also wait for the device's writes and async calls.
        """
        cdef Frame* frame = new_call(function, outbound)
        if after_writes:
            frame.kind = BARRIER
        self.post(chain_of(frame))
        self.hub.waking.one_id_queued()

    cdef void post_ahead(self, Chain frames, bint goes_first) noexcept nogil:
        """Put frames back, from any thread, to run before those that have not begun."""
        frames.last.next_in_mailbox = NULL
        tally(&self.length, frames.length)
        lock(&self.mutex)
        if goes_first:
            chain_prepend(&self.ahead, frames)
        else:
            chain_extend(&self.ahead, frames)
        store(&self.has_ahead, True)
        cdef bint must_queue = not self.scheduled or self.is_at_barrier
        self.scheduled, self.is_at_barrier = True, False
        unlock(&self.mutex)
        if must_queue:
            self.requeue()

    cdef void take_ahead(self) noexcept nogil:
        """Only between turns, so that first() never changes during one."""
        if not load(&self.has_ahead):
            return
        lock(&self.mutex)
        self.ahead.last.next_in_mailbox = self.taken
        self.taken = self.ahead.first
        self.ahead = Chain(NULL, NULL, 0)
        store(&self.has_ahead, False)
        unlock(&self.mutex)

    cdef bint is_settled(self) noexcept nogil:
        """With the lock held."""
        return not (peek(&self.writes_left) or peek(&self.held_frames) or self.async_calls)

    cdef bint wait_at_barrier(self) noexcept nogil:
        """Returns whether the barrier must wait, in which case the caller's turn is over."""
        self.settle_length()
        lock(&self.mutex)
        cdef bint must_queue = self.ahead.length, must_wait = not self.is_settled()
        self.is_at_barrier = must_wait and not must_queue
        unlock(&self.mutex)
        if must_queue:
            self.requeue()
        return must_wait or must_queue

    cdef void leave_barrier(self) noexcept nogil:
        lock(&self.mutex)
        cdef bint must_queue = self.is_at_barrier and self.is_settled()
        if must_queue:
            self.is_at_barrier = False
        unlock(&self.mutex)
        if must_queue:
            self.requeue()

    cdef void begin_async_call(self) noexcept nogil:
        lock(&self.mutex)
        self.async_calls += 1
        unlock(&self.mutex)

    cdef void end_async_call(self) noexcept nogil:
        lock(&self.mutex)
        self.async_calls -= 1
        cdef bint is_at_barrier = self.is_at_barrier
        unlock(&self.mutex)
        if is_at_barrier:
            self.leave_barrier()

    cdef void check_deadline(self, Frame* frame) noexcept nogil:
        cdef int64_t deadline = peek(&self.deadline)
        if deadline and now() - frame.arrived_at > deadline:
            tally(&self.hub.deadline_misses, 1)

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
        cdef bint more = (self.taken != NULL or self.in_flight != NULL or self.arrivals.length
                          or self.ahead.length)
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
    def is_hurried(self):
        return peek(&self.hurried) != 0

    @property
    def is_halted(self):
        return now() > load(&self.hub.halts_at)

    @property
    def idle(self):
        """Whether it has nothing to run, and nothing that waits for a sink or an async call."""
        lock(&self.mutex)
        cdef bint is_idle = not self.scheduled and self.is_settled()
        unlock(&self.mutex)
        return is_idle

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
