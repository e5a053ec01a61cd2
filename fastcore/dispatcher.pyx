"""Where a paradigm gets its turns: the bucket table, under the waking rules.

Threads that will run any turn call fetch(). Threads that each own some of the work call
serve(desk): whichever of them is awake fetches the next id and wakes its owner.
"""

from collections import deque

cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.native cimport (
    NEVER, Atomic, compare_swap, deadline_after, exchange, fetch_add, load, now, peek, store
)
from bucketwheel.fastcore.reader cimport Reader
from bucketwheel.fastcore.schedule cimport Schedule
from bucketwheel.fastcore.table cimport Table
from bucketwheel.fastcore.turn cimport TurnOptions, Runner, Turn
from bucketwheel.fastcore.wake_policy cimport WakePolicy
from bucketwheel.fastcore.waking cimport Sleeper, Sleepers

# A desk's thread counts as on its way while it is still starting with a turn waiting for it.
cdef enum:
    STARTING
    EXPECTED
    ARRIVED


@cython.final
cdef class Desk:
    """Where one thread receives the turns that it owns."""

    cdef object inbox
    cdef Sleeper* sleeper  # Guarded by the lock of the sleepers.
    cdef Atomic closed
    cdef Atomic arrival
    # Its own thread's alone: the turns that wait here, if there are several and a strategy.
    cdef object ready
    cdef Schedule ready_for

    def __cinit__(self):
        self.inbox = deque()


@cython.final
cdef class Turns:
    """A paradigm's source of turns. Use fetch() or serve(), from any number of threads."""
    cdef Runner runner
    cdef Reader reader
    cdef Hub hub
    cdef WakePolicy waking
    cdef Table table
    cdef Sleepers sleepers
    cdef TurnOptions options
    cdef Schedule schedule
    cdef Atomic is_closed
    cdef Atomic surplus  # How many calls of fetch() are to return None.

    def __init__(self, Runner runner not None, Reader reader not None, *, one_call, one_connection,
                 overlap):
        self.runner = runner
        self.reader = reader
        self.hub = runner.hub
        self.waking = self.hub.waking
        self.table = self.hub.table
        self.sleepers = self.table.sleepers
        self.options = TurnOptions(one_call, one_connection, overlap, one_call)

    @property
    def closed(self):
        return load(&self.is_closed) != 0

    @property
    def threads_wanted(self):
        """How many new threads should be on their way, where each runs one turn."""
        return self.waking.threads_to_start()

    def progress(self):
        """Calls ended, their seconds, those in failures, good frames, and turns that wait."""
        cdef Hub hub = self.hub
        calls, seconds = hub.histograms()["handler_time"]
        return (
            sum(calls) + peek(&hub.retries), seconds + peek(&hub.retried_time) / 1e9,
            (peek(&hub.failed_time) + peek(&hub.retried_time)) / 1e9,
            peek(&hub.frames) - peek(&hub.failed_frames), self.table.waiting()
        )

    def resume(self, Schedule schedule):
        """Hand out turns, as the schedule picks them or with None in the table's own order."""
        self.pause()
        with cython.critical_section(self):
            self.schedule = schedule
        # A thread that is still fetching by an earlier schedule must not be issued a turn.
        self.runner.set_issuer(<void*>self if schedule is None else <void*>schedule)

    def pause(self):
        """Let no more turns begin, and put those that were handed out back into the table."""
        if self.schedule is not None:
            self.schedule.close()
        self.runner.set_issuer(NULL)

    def close(self):
        """After pause(): wake every thread that waits for a turn, to find there are no more."""
        store(&self.is_closed, True)
        self.sleepers.wake_up_to(NEVER)
        self.waking.standby.wake_up_to(NEVER)

    cdef Schedule present_schedule(self):
        if self.schedule is None:
            return None
        with cython.critical_section(self):  # Without a GIL, resume() could free it as we read.
            return self.schedule

    cdef Turn take(self):
        if load(&self.is_closed) or load(&self.table.paused):
            return None
        cdef Schedule schedule = self.present_schedule()
        if schedule is None:
            return self.runner.issue(<void*>self, self.options)
        return schedule.take(<void*>schedule, self.options)

    cdef bint wait(self, Sleeper* sleeper, int64_t deadline) noexcept:
        """Sleep until woken, or read the sockets meanwhile. Returns whether it was woken."""
        if deadline == 0 or load(&self.sleepers.on_their_way):
            return self.sleepers.doze(sleeper, deadline)
        if not (self.waking.turns_are_quick() and self.reader.borrow()):
            if not load(&self.reader.in_use):
                self.reader.resting.wake_one()
            return self.sleepers.doze(sleeper, deadline)
        # First keeping the GIL, which a computing handler would take. But a sink needs it now.
        if not load(&self.hub.has_written):
            self.reader.run_round(0)
        if self.table.waiting() or not self.sleepers.listen_to(sleeper, self.hub.reader_wakeups):
            self.reader.give_back()
        else:
            with nogil:
                self.reader.run_round(deadline)
                self.reader.give_back()
        return self.sleepers.sleep(sleeper, 0)

    # For threads that run any turn

    def fetch(self, timeout=None):
        """Return the next turn, or None after timeout seconds or once closed."""
        if peek(&self.surplus) > 0 and fetch_add(&self.surplus, -1) > 0:
            self.waking.wake_workers()  # For the turns that this thread would have run.
            return None
        cdef Turn turn = self.take()
        if turn is not None:
            return turn
        cdef int64_t deadline = deadline_after(timeout)
        cdef Sleeper* sleeper
        cdef bint woken
        while turn is None and not load(&self.is_closed) and now() < deadline:
            sleeper = self.sleepers.join(NULL)
            woken = self.wait(
                sleeper, 0 if self.table.waiting() or load(&self.is_closed) else deadline
            )
            turn = self.take()
            if woken:
                self.table.arrive()
            else:
                self.waking.share_if_parallel()
        return turn

    def dismiss(self, int64_t count):
        """Have the next `count` calls of fetch() return None, as if they had timed out."""
        store(&self.surplus, count)

    def wait_for_shortage(self, threads, timeout=None):
        """Block until one more of these threads would help. False on a time-out, or once closed."""
        cdef Sleepers standby = self.waking.standby
        cdef Sleeper* sleeper
        cdef int64_t woken_at, begun, deadline = deadline_after(timeout)
        while not load(&self.is_closed) and now() < deadline:
            with nogil:
                sleeper = standby.join(NULL)
                if standby.sleep(sleeper, 0 if load(&self.is_closed) else deadline):
                    standby.arrive()
                woken_at, begun = now(), peek(&self.waking.turns_begun)
            if self.waking.needs_thread(woken_at, begun, threads):
                return not load(&self.is_closed)
        return False

    # For threads that own their turns

    def serve(self, Desk desk not None, owner_of):
        """Run the desk's turns on the calling thread, until it is closed.

        owner_of(turn) returns the desk for a turn, or None if it has seen to the turn itself. Any
        thread that is in this method may call it.
        """
        if exchange(&desk.arrival, ARRIVED) == EXPECTED:
            self.sleepers.arrive()
        while not load(&self.is_closed):
            if desk.inbox or desk.ready:
                # Others should not wait for a slow turn, and a strategy should see all our own.
                if not self.waking.turns_are_quick() or self.schedule is not None:
                    self.hand_out(desk, owner_of, False)
                self.run_next(desk)
            elif load(&desk.closed):
                break
            else:
                self.hand_out_and_wait(desk, owner_of)
        self.waking.wake_workers()

    def close_desk(self, Desk desk not None):
        """Have serve(desk) return once the desk's turns have run out."""
        store(&desk.closed, True)
        self.sleepers.wake_at(&desk.sleeper)

    def take_back(self, connection):
        """Have owner_of() asked again about each turn of the connection that has not begun.

        For a desk that closes while turns may be on their way to it.
        """
        self.runner.revoke_at_desks(<void*>connection)

    cdef int run_next(self, Desk desk) except -1:
        cdef Schedule schedule = self.present_schedule()
        cdef Turn turn
        if desk.ready_for is not schedule:
            desk.ready, desk.ready_for = None, schedule  # What it held has been revoked.
        if schedule is not None and (desk.ready is not None or len(desk.inbox) > 1):
            if desk.ready is None:
                desk.ready = schedule.new_ready_set()
            turn = schedule.choose(desk.ready, desk.inbox)
            if turn is None:
                desk.ready = None
        else:
            turn = desk.inbox.popleft() if desk.inbox else None
        if turn is not None:
            turn.run()
        return 0

    cdef int hand_out_and_wait(self, Desk desk, object owner_of) except -1:
        cdef Desk last = self.hand_out(desk, owner_of, True)
        if last is None and desk.inbox:
            return 0
        cdef Sleeper* sleeper = self.sleepers.join(&desk.sleeper)
        cdef bint needed = bool(desk.inbox) or load(&desk.closed) or load(&self.is_closed)
        cdef bint woken
        if last is None:
            needed |= self.table.waiting() and not load(&self.sleepers.on_their_way)
            woken = self.wait(sleeper, 0 if needed else NEVER)
        else:
            with nogil:  # Or that owner would wake only to wait for the GIL.
                self.call(last)
                needed |= not load(&self.sleepers.on_their_way)
                woken = self.sleepers.sleep(sleeper, 0 if needed else NEVER)
        if woken:
            self.sleepers.arrive()
        return 0

    cdef Desk hand_out(self, Desk desk, object owner_of, bint keep_last):
        """Hand out turns until enough owners are on their way, who will carry on from there."""
        cdef Turn turn
        cdef Desk owner
        cdef int64_t wanted = self.waking.owners_to_wake()
        while load(&self.sleepers.on_their_way) < wanted:
            turn = self.take()
            if turn is None:
                break
            turn.options.hands_over = True
            store(&turn.is_at_desk, True)
            owner = owner_of(turn)
            if owner is None:
                if not (desk.inbox or desk.ready):
                    continue
                # Logins call no owner, so in a storm of them our own turns would wait for its end.
                self.waking.wake_workers()
                break
            turn.mailbox.remember_desk(owner, &owner.sleeper)
            owner.inbox.append(turn)
            if owner is not desk:
                if keep_last and load(&self.sleepers.on_their_way) + 1 >= wanted:
                    return owner
                self.call(owner)
        return None

    cdef void call(self, Desk desk) noexcept nogil:
        cdef int64_t arrival = STARTING
        if not self.sleepers.wake_at(&desk.sleeper) and load(&desk.arrival) == STARTING:
            fetch_add(&self.sleepers.on_their_way, 1)
            if not compare_swap(&desk.arrival, &arrival, EXPECTED):
                self.sleepers.arrive()
