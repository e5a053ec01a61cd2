"""Where a paradigm gets its turns: the bucket table, under the waking rules.

Threads that will run any turn call fetch(). Threads that each own some of the work call
serve(desk): whichever of them is awake fetches the next id and wakes its owner.
"""

from collections import deque

cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.mailbox cimport Mailbox
from bucketwheel.fastcore.native cimport (
    MILLISECOND, NEVER, Atomic, deadline_after, exchange, load, now, peek, store
)
from bucketwheel.fastcore.table cimport Entry, Table
from bucketwheel.fastcore.turn cimport Manner, Runner, Turn, new_turn
from bucketwheel.fastcore.waking cimport Sleeper, Sleepers


@cython.final
cdef class Desk:
    """Where one thread receives the turns that it owns."""

    cdef object inbox
    cdef Sleeper* sleeper  # Guarded by the lock of the sleepers.
    cdef Atomic closed

    def __cinit__(self):
        self.inbox = deque()


@cython.final
cdef class Turns:
    cdef Runner runner
    cdef Hub hub
    cdef Table table
    cdef Sleepers sleepers
    cdef Manner manner
    cdef Atomic is_closed

    def __init__(self, Runner runner not None, *, one_call, one_connection, overlap):
        self.runner = runner
        self.hub = runner.hub
        self.table = self.hub.table
        self.sleepers = self.table.sleepers
        self.manner = Manner(one_call, one_connection, overlap and not runner.ordered)

    @property
    def closed(self):
        return load(&self.is_closed) != 0

    def close(self):
        """Hand out no more turns, and wake every thread that waits for one."""
        store(&self.is_closed, True)
        self.sleepers.wake_up_to(NEVER)
        self.hub.standby.wake_up_to(NEVER)

    cdef Turn take(self):
        cdef Entry* entry
        cdef Mailbox mailbox
        while not load(&self.is_closed):
            entry = self.table.take()
            if entry == NULL:
                break
            mailbox = <Mailbox>entry.link.member
            if mailbox.device is not None or self.runner.let_greet(mailbox):
                return new_turn(self.runner, mailbox, self.manner)
        return None

    def fetch(self, timeout=None):
        """Return the next turn, or None after timeout seconds or once closed."""
        cdef Turn turn = self.take()
        if turn is not None:
            return turn
        cdef int64_t deadline = deadline_after(timeout)
        cdef Sleeper* sleeper
        cdef bint woken
        while turn is None and not load(&self.is_closed) and now() < deadline:
            sleeper = self.sleepers.join(NULL)
            woken = self.sleepers.doze(
                sleeper, 0 if self.table.waiting() or load(&self.is_closed) else deadline
            )
            turn = self.take()
            if woken:
                self.table.arrive()
        return turn

    def serve(self, Desk desk not None, owner_of):
        """Run the desk's turns on the calling thread, until it is closed.

        owner_of(turn) returns the desk for a turn, or None if it has seen to the turn itself. Any
        thread that is in this method may call it.
        """
        cdef Sleeper* sleeper
        while not load(&self.is_closed):
            self.pass_on(desk, owner_of)
            if desk.inbox:
                desk.inbox.popleft().run()
                continue
            if load(&desk.closed):
                return
            sleeper = self.sleepers.join(&desk.sleeper)
            if self.sleepers.doze(sleeper, 0 if self.must_stay_awake(desk) else NEVER):
                self.sleepers.arrive()

    cdef bint must_stay_awake(self, Desk desk) except -1:
        return bool(desk.inbox) or load(&desk.closed) or load(&self.is_closed) or (
            self.table.waiting() and not load(&self.sleepers.on_their_way)
        )

    cdef int pass_on(self, Desk desk, object owner_of) except -1:
        """Hand out turns until one owner is on its way, who will carry on from there."""
        cdef Turn turn
        cdef Desk owner
        # Beside a computing handler each step of that chain waits for the GIL, so wake them all.
        cdef bint hurry = peek(&self.hub.stalled) and exchange(&self.hub.stalled, False)
        while load(&self.sleepers.on_their_way) < (32 if hurry else 1):
            turn = self.take()
            if turn is None:
                break
            owner = owner_of(turn)
            if owner is not None:
                owner.inbox.append(turn)
                if owner is not desk:
                    self.sleepers.wake_at(&owner.sleeper)
        return 0

    def close_desk(self, Desk desk not None):
        """Have serve(desk) return once the desk's turns have run out."""
        store(&desk.closed, True)
        self.sleepers.wake_at(&desk.sleeper)

    def wait_for_shortage(self):
        """Block until another thread would help, and return True. Returns False once closed."""
        cdef Sleepers standby = self.hub.standby
        cdef Sleeper* sleeper
        cdef int64_t woken_at, fetched
        while not load(&self.is_closed):
            with nogil:
                sleeper = standby.join(NULL)
                if standby.sleep(sleeper, 0 if load(&self.is_closed) else NEVER):
                    standby.arrive()
                woken_at, fetched = now(), load(&self.table.fetches.value)
            # If the GIL came at once, the workers are blocked. If it did not and they fetched
            # nothing meanwhile, they compute at length. Otherwise they are simply busy, and
            # another thread would only queue for the GIL.
            if self.table.lacks_workers() and (
                now() - woken_at < MILLISECOND or fetched == load(&self.table.fetches.value)
            ):
                return not load(&self.is_closed)
        return False
