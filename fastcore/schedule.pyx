"""Turns in the order of a strategy: the table is drained into its ready set, under one lock.

Ids that a ready set holds still count as waiting in the table, so the waking rules are the same.
Logins have no device for a strategy to judge; they alternate with its picks, oldest first.
"""

from collections import deque

from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock
)

from bucketwheel.fastcore.buffer cimport checked
from bucketwheel.fastcore.mailbox cimport Mailbox, next_grown
from bucketwheel.fastcore.native cimport fetch_add, now
from bucketwheel.fastcore.turn cimport ISSUED


cdef inline void acquire(PyThread_type_lock lock) noexcept:
    """Keep the lock only once we have the GIL too.

    A waiter that kept it while it queued for the GIL would make the running worker wait at its next
    pick, and that one the next. From then on, every turn would cost a switch of threads.
    """
    while not PyThread_acquire_lock(lock, NOWAIT_LOCK):
        with nogil:
            PyThread_acquire_lock(lock, WAIT_LOCK)
            PyThread_release_lock(lock)


cdef class Schedule:
    def __cinit__(self):
        self.lock = <PyThread_type_lock>checked(PyThread_allocate_lock())

    def __dealloc__(self):
        PyThread_free_lock(self.lock)

    def __init__(self, Runner runner not None, new_ready_set, *, one_call, watches_growth):
        """A ready set has add(turn, now), grew(turn, now), pick(now) and len(); none raises."""
        self.runner = runner
        self.new_ready_set = new_ready_set
        self.one_call = one_call
        self.watches_growth = watches_growth
        self.ready = new_ready_set()
        self.waiting_logins = deque()
        self.watched = {}

    cdef Turn take(self, void* issuer, TurnOptions options):
        cdef Turn turn
        cdef object time  # A float, made once for all calls.
        options.one_call |= self.one_call
        acquire(self.lock)
        try:
            time = now() / 1e9
            while not self.closed:
                # Counted before it leaves the table, or a worker could see no work in between.
                fetch_add(&self.runner.hub.table.held, 1)
                turn = self.runner.issue(issuer, options)
                if turn is None:
                    fetch_add(&self.runner.hub.table.held, -1)
                    break
                if turn.device is None:
                    self.waiting_logins.append(turn)
                else:
                    self.add(self.ready, turn, time)
            if self.closed or not (self.waiting_logins or self.ready):
                return None
            self.login_is_next = (
                bool(self.waiting_logins) and not (self.login_is_next and self.ready)
            )
            fetch_add(&self.runner.hub.table.held, -1)
            if self.login_is_next:
                return self.waiting_logins.popleft()
            return self.pick(self.ready, time)
        finally:
            PyThread_release_lock(self.lock)

    cdef Turn choose(self, object ready, object inbox):
        """Among the turns of one thread that owns several devices, which has its own ready set."""
        cdef Turn turn
        cdef object time  # A float, made once for all calls.
        acquire(self.lock)
        try:
            time = now() / 1e9
            while inbox:
                turn = inbox.popleft()
                if self.closed or turn.device is None or turn.phase != ISSUED:
                    return turn
                self.add(ready, turn, time)
            return None if self.closed or not ready else self.pick(ready, time)
        finally:
            PyThread_release_lock(self.lock)

    cdef int add(self, object ready, Turn turn, object time) except -1:
        if self.watches_growth:
            self.watched[turn.mailbox] = turn, ready
            turn.mailbox.watch(True)
        ready.add(turn, time)
        return 0

    cdef Turn pick(self, object ready, object time):
        cdef Mailbox mailbox = next_grown(self.runner.hub) if self.watches_growth else None
        cdef Py_ssize_t most = len(self.watched)  # The reader could keep them coming.
        while mailbox is not None:
            grown, holder = self.watched[mailbox]
            holder.grew(grown, time)
            most -= 1
            mailbox = next_grown(self.runner.hub) if most else None
        cdef Turn turn = ready.pick(time)
        if self.watches_growth and self.watched.pop(turn.mailbox, None):
            turn.mailbox.watch(False)
        return turn

    cdef int close(self) except -1:
        """The caller then revokes the turns that it held."""
        acquire(self.lock)
        try:
            if not self.closed:
                self.closed = True
                fetch_add(&self.runner.hub.table.held, -len(self.ready) - len(self.waiting_logins))
                while self.watched:
                    (<Mailbox>self.watched.popitem()[0]).watch(False)
        finally:
            PyThread_release_lock(self.lock)
        return 0
