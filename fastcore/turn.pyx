"""A turn: one thread runs a few of one device's frames, then lets other devices go first.

It ends after 64 frames or 2 ms, but never interrupts a handler. Replies are saved up and leave in
one call at its end, unless the watchdog comes by first. Nothing that an app raises
gets out of a turn.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF

from libc.stdlib cimport free

from bucketwheel.fastcore.frame cimport CALL, LOGIN, MESSAGE, frame_data
from bucketwheel.fastcore.histogram cimport end_run, observe
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    MILLISECOND, load, lock, mutex_destroy, mutex_init, now, peek, store, tally, unlock
)
from bucketwheel.fastcore.table cimport Entry

from bucketwheel.fastcore.framers.framing import FramingError

cdef extern from *:
    "static _Thread_local void *this_threads_turn;"
    void* this_threads_turn

cdef Py_ssize_t TURN_FRAMES = 64
cdef int64_t TURN_TIME = 2 * MILLISECOND


cdef class Runner:
    """What the turns of one server share: the app's functions, and who is running now.

    on_login(request) and on_failure(request, error) each finish the request they are given.

    For a guarded mailbox, or any once the hub has halted, check_frame(mailbox, connection,
    arrived_at, is_call) returns True to run the next frame, an exception to fail it with, or False
    if it has parked the mailbox.
    """

    def __cinit__(self, Hub hub not None, *, handler, batch, ordered, on_login, on_failure,
                  check_frame):
        self.hub = hub
        self.handler = handler
        self.batch = batch or 0
        self.ordered = ordered
        self.on_login = on_login
        self.on_failure = on_failure
        self.check_frame = check_frame
        mutex_init(&self.mutex, NULL)
        link_init(&self.issued, NULL)
        link_init(&self.running, NULL)
        link_init(&self.waiting_logins, NULL)

    def __dealloc__(self):
        mutex_destroy(&self.mutex)

    cdef Turn issue(self, void* issuer, TurnOptions options):
        """Fetch the next id from the table and make its turn. None if there is none to be had."""
        cdef Entry* entry = self.hub.table.take()
        while entry != NULL and (<Mailbox>entry.link.member).device is None and not (
            self.acquire_login_slot(<Mailbox>entry.link.member)
        ):
            entry = self.hub.table.take()
        if entry == NULL:
            return None
        cdef Turn turn = self.blank_turn()
        turn.runner = self
        turn.options = options
        turn.mailbox = <Mailbox>entry.link.member
        turn.device = turn.mailbox.device
        turn.outbound = <Outbound>turn.mailbox.oldest().outbound
        turn.oldest_arrival = turn.mailbox.oldest().arrived_at
        turn.holds_mailbox = True
        link_init(&turn.link, <void*>turn)
        lock(&self.mutex)
        cdef bint allowed = issuer == self.issuer
        if allowed:
            link_last(&self.issued, &turn.link)
        else:
            revoke(<void*>turn)
        unlock(&self.mutex)
        return turn if allowed else None

    cdef Turn blank_turn(self):
        return Turn.__new__(Turn)

    cdef void set_issuer(self, void* issuer) noexcept:
        """Revoke every turn that has not begun, wherever it is kept. With NULL, issue no more."""
        lock(&self.mutex)
        self.issuer = issuer
        store(&self.hub.table.paused, issuer == NULL)
        while is_linked(&self.issued):
            revoke(self.issued.next.member)
        unlock(&self.mutex)
        self.hub.waking.ids_queued()

    cdef void revoke_at_desks(self, void* connection) noexcept:
        lock(&self.mutex)
        cdef Link* link = self.issued.next
        cdef void* turn
        while link != &self.issued:
            turn, link = link.member, link.next
            if load(&(<Turn>turn).is_at_desk) and (
                <void*>(<Turn>turn).outbound.connection == connection
            ):
                revoke(turn)
        unlock(&self.mutex)

    def limit_logins(self, Py_ssize_t most):
        lock(&self.mutex)
        self.max_login_turns = most
        while self.login_turns < most and is_linked(&self.waiting_logins):
            self.login_turns += 1
            pass_login_slot(<Mailbox>pop_first(&self.waiting_logins))
        unlock(&self.mutex)

    cdef bint acquire_login_slot(self, Mailbox login_mailbox) noexcept:
        """Take a login slot, or queue this mailbox until one is free."""
        if login_mailbox.has_login_slot:
            login_mailbox.has_login_slot = False
            return True
        lock(&self.mutex)
        cdef bint has_room = self.login_turns < self.max_login_turns
        if has_room:
            self.login_turns += 1
        else:
            link_last(&self.waiting_logins, &login_mailbox.entry.link)
        unlock(&self.mutex)
        return has_room

    cdef void release_login_slot(self) noexcept:
        lock(&self.mutex)
        if is_linked(&self.waiting_logins) and self.login_turns <= self.max_login_turns:
            pass_login_slot(<Mailbox>pop_first(&self.waiting_logins))
        else:
            self.login_turns -= 1
        unlock(&self.mutex)

    cdef bint is_busy(self) noexcept nogil:
        lock(&self.mutex)
        cdef bint busy = is_linked(&self.running)
        unlock(&self.mutex)
        return busy

    def running_turns(self):
        """The turns that are running now, oldest first."""
        turns = []  # Growing it starts no collection, so no Python code runs under the lock.
        lock(&self.mutex)
        cdef Link* link = self.running.next
        try:
            while link != &self.running:
                turns.append(<Turn>link.member)
                link = link.next
        finally:
            unlock(&self.mutex)
        return turns


cdef inline void pass_login_slot(Mailbox login_mailbox) noexcept nogil:
    login_mailbox.has_login_slot = True  # So that a later login cannot take the slot.
    login_mailbox.requeue()


cdef inline void revoke(void* turn) noexcept nogil:
    """With the runner's lock held. It takes no reference, since the turn may be in __dealloc__."""
    link_remove(&(<Turn>turn).link)
    (<Turn>turn).phase = REVOKED
    (<Turn>turn).mailbox.has_login_slot = (<Turn>turn).device is None
    (<Turn>turn).mailbox.requeue()


@cython.final
cdef class Request:
    """A frame in the hands of Python code, which answers it or fails it, once."""

    cdef Frame* frame
    cdef Outbound outbound
    cdef readonly bytes data

    @property
    def connection(self):
        return self.outbound.connection

    @property
    def arrived_at(self):
        """When it was read, on CLOCK_MONOTONIC. Only while it is open."""
        return self.frame.arrived_at / 1e9 if self.frame != NULL else None

    def keep(self):
        """Return a request that outlives the hook, in place of this. Finish it, then flush it."""
        cdef Request kept = Request.__new__(Request)
        kept.frame, kept.outbound, kept.data = self.frame, self.outbound, self.data
        self.frame = NULL
        return kept

    def flush(self):
        self.outbound.flush()

    def answer(self, reply):
        """If this raises, the request is still open."""
        if self.frame == NULL:
            raise RuntimeError("this request is already finished")
        self.outbound.answer(self.frame, reply, False)
        self.frame = NULL

    def fail(self):
        """Harmless once the request is finished."""
        if self.frame != NULL:
            self.outbound.fail(self.frame)
            self.frame = NULL


def current_turn():
    """The turn that the calling thread is running, or None."""
    return None if this_threads_turn == NULL else <Turn>this_threads_turn


@cython.no_gc_clear  # __dealloc__ needs the runner and the mailbox.
cdef class Turn:
    """The right to run a few frames of one device, on whichever thread calls run()."""

    def __dealloc__(self):
        if self.runner is not None and self.started_at == 0:
            lock(&self.runner.mutex)
            if self.phase == ISSUED:  # A paradigm has dropped it, and the device must not hang.
                revoke(<void*>self)
            unlock(&self.runner.mutex)

    @property
    def arrived_at(self):
        """When the device's oldest unfinished frame was read, on the monotonic clock."""
        return self.oldest_arrival / 1e9

    @property
    def backlog(self):
        """How many frames are in the device's mailbox."""
        return peek(&self.mailbox.length)

    @property
    def runnable(self):
        """For each stage, how many items it could take now. A message hook is one stage."""
        return (self.backlog,)

    @property
    def connection(self):
        """The connection that carried the frame."""
        return self.outbound.connection

    @property
    def seconds(self):
        """How long it has been running."""
        return (now() - self.started_at) / 1e9

    @property
    def thread(self):
        """The ident of the thread that runs it."""
        return self.thread_id

    def run(self):
        """Run it on the calling thread. Every turn that is fetched must be run, once."""
        cdef Py_ssize_t finished, frames = 0, calls = 0
        cdef int64_t time
        if not self.begin():
            return
        try:
            while True:
                finished = self.call()
                time = now()
                if finished >= 0:
                    observe(&self.runner.hub.handler_time, &self.handlings,
                            time - self.call_started_at)
                    frames += finished
                    calls += 1
                self.call_started_at = time
                if (finished < 0 or self.options.one_call or not self.holds_mailbox
                        or max(frames, calls) >= TURN_FRAMES or time - self.started_at > TURN_TIME
                        or self.mailbox.oldest() == NULL):
                    break
        finally:
            self.end(frames, calls)

    cdef bint begin(self) except -1:
        """False if it was revoked."""
        global this_threads_turn
        cdef int64_t time = now()
        lock(&self.runner.mutex)
        cdef Phase phase = self.phase
        if phase == ISSUED:
            self.phase = BEGUN
            self.thread_id = PyThread_get_thread_ident()
            self.started_at = self.call_started_at = time
            link_remove(&self.link)
            link_last(&self.runner.running, &self.link)
        unlock(&self.runner.mutex)
        if phase == BEGUN:
            raise RuntimeError("this turn has already been run")
        if phase == ISSUED:
            this_threads_turn = <void*>self
            self.runner.hub.waking.turn_began()
        return phase == ISSUED

    cdef void end(self, Py_ssize_t frames, Py_ssize_t calls) noexcept:
        global this_threads_turn
        this_threads_turn = NULL
        cdef Hub hub = self.runner.hub
        end_run(&hub.waiting_time, &self.waits)
        end_run(&hub.handler_time, &self.handlings)
        tally(&hub.frames, frames)
        tally(&self.mailbox.handled, frames)
        hub.waking.turn_ended(
            self.call_started_at - self.started_at, calls, self.options.hands_over
        )
        if self.owes_flush and hub.waking.should_defer_flush(self.options.hands_over):
            self.outbound.flush_soon()
        else:
            self.flush()
        self.release_mailbox()
        if self.device is None:
            self.runner.release_login_slot()
        lock(&self.runner.mutex)
        link_remove(&self.link)
        unlock(&self.runner.mutex)

    cdef Py_ssize_t call(self) except -2:
        """Call the handler once. Returns how many frames that finished, or -1 to end the turn."""
        cdef Frame* frame = self.mailbox.first()
        if not self.may_run(frame):
            return -1
        if frame.kind != MESSAGE:
            self.run_other(self.mailbox.pop())
            return -1
        if self.refusal is not None:
            return self.fail(self.pop(), self.refusal)
        return self.run_batch(self.pop()) if self.runner.batch else self.run_message(self.pop())

    cdef bint may_run(self, Frame* frame) except -1:
        """Get ready to make a call for this frame. False if the turn has to end instead."""
        if frame.outbound != <void*>self.outbound:
            if self.options.one_connection:
                return False
            self.switch_to(<Outbound>frame.outbound)
        if frame.kind != CALL and self.outbound.park(frame, self.mailbox):
            self.holds_mailbox = False
            return False
        if self.owes_flush:
            self.outbound.flush_soon()  # The next handler may be slow.
        if self.refusal is not None:
            self.refusal = None
        # In this order, since whoever ends a halt has guarded the mailboxes first.
        if self.call_started_at > load(&self.runner.hub.halts_at) or load(&self.mailbox.guarded):
            return self.passes_check(frame)
        return True

    cdef bint passes_check(self, Frame* frame) except -1:
        self.mailbox.settle_length()
        decision = self.runner.check_frame(
            self.mailbox, self.outbound.connection, frame.arrived_at / 1e9, frame.kind == CALL
        )
        if decision is False:
            self.holds_mailbox = False
        elif decision is not True:
            self.refusal = decision
        return self.holds_mailbox

    cdef bint may_add(self, Frame* frame) noexcept:
        """Whether a later frame may join the one that may_run() allowed."""
        return frame != NULL and frame.kind == MESSAGE and not peek(&self.mailbox.guarded) and (
            frame.outbound == <void*>self.outbound
            or not (self.options.one_connection or peek(&(<Outbound>frame.outbound).backed_up))
        )

    cdef Frame* pop(self) noexcept:
        cdef Frame* frame = self.mailbox.pop()
        observe(&self.runner.hub.waiting_time, &self.waits, self.call_started_at - frame.arrived_at)
        return frame

    cdef int run_message(self, Frame* frame) except -1:
        if self.options.overlap:
            self.release_mailbox()
        try:
            reply = self.runner.handler(self.device, frame_data(frame)[:frame.size])
        except BaseException as error:
            self.fail(frame, error)
        else:
            self.answer(frame, reply)
        return 1

    cdef Py_ssize_t run_batch(self, Frame* first) except -1:
        cdef Frame* frame = first
        cdef Frame* following
        cdef Py_ssize_t index, count = 1
        cdef list data = [frame_data(first)[:first.size]]
        # A batch is from one connection, so that device.connection is right for all its frames.
        # But under identify many sockets may feed one device, and batches would then be tiny.
        while count < self.runner.batch and self.may_add(self.mailbox.first()) and (
            self.mailbox.first().outbound == first.outbound or self.outbound.uses_identify
        ):
            following = self.pop()
            frame.next_in_mailbox = following
            frame = following
            data.append(frame_data(frame)[:frame.size])
            count += 1
        if self.options.overlap:
            self.release_mailbox()

        failure = None
        try:
            replies = one_result_each(self.runner.handler(self.device, data), count)
        except BaseException as error:
            failure = error
        frame = first
        for index in range(count):
            following = frame.next_in_mailbox  # Finishing a frame frees it.
            self.switch_to(<Outbound>frame.outbound)
            if failure is None:
                self.answer(frame, replies[index])
            else:
                self.fail(frame, failure)
            frame = following
        return count

    cdef int run_other(self, Frame* frame) except -1:
        if frame.kind == LOGIN:
            return self.call_hook(self.runner.on_login, frame, None)
        if frame.payload == NULL:
            return self.fail(frame, FramingError((frame_data(frame) + frame.size).decode()))
        payload = <object>frame.payload
        Py_DECREF(payload)
        if frame.kind != CALL:
            return self.fail(frame, payload)
        free(frame)
        payload[0]()
        return 0

    cdef int answer(self, Frame* frame, object reply) except -1:
        cdef int64_t deadline = peek(&self.mailbox.deadline)
        if deadline and now() - frame.arrived_at > deadline:
            tally(&self.runner.hub.deadline_misses, 1)
        self.owes_flush = True
        try:
            self.outbound.answer(frame, reply, True)
        except BaseException as error:
            self.fail(frame, error)
        return 0

    cdef int fail(self, Frame* frame, object error) except -1:
        return self.call_hook(self.runner.on_failure, frame, error)

    cdef int call_hook(self, object hook, Frame* frame, object error) except -1:
        cdef Request request = Request.__new__(Request)
        request.frame = frame
        request.outbound = self.outbound
        request.data = frame_data(frame)[:frame.size]
        self.flush()  # The hook may be slow.
        self.owes_flush = True
        try:
            hook(request) if error is None else hook(request, error)
        finally:
            request.fail()
        return 0

    cdef void release_mailbox(self) noexcept:
        if self.holds_mailbox:
            self.holds_mailbox = False
            self.mailbox.end_turn()

    cdef void switch_to(self, Outbound outbound) noexcept:
        if outbound is not self.outbound:
            self.flush()
            self.outbound = outbound

    cdef void flush(self) noexcept:
        if self.owes_flush:
            self.owes_flush = False
            self.outbound.flush()


cdef tuple one_result_each(object replies, Py_ssize_t count):
    if replies is None:
        return (None,) * count
    if not isinstance(replies, (list, tuple)):
        raise TypeError(
            f"a batch handler must return a list of replies, not {type(replies).__name__}"
        )
    replies = tuple(replies)
    if len(replies) != count:
        raise ValueError(f"a batch handler returned {len(replies)} replies for {count} frames")
    return replies
