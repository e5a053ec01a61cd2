"""A turn: one thread runs a few of one device's frames, then lets other devices go first.

It ends after 64 frames or 2 ms, but never interrupts a handler. Replies are saved up and leave in
one call at its end, unless the watchdog comes by first. Nothing that an app raises
gets out of a turn.

A call that must wait, for a coroutine or after Retry, goes on as an AsyncTurn: see tasks.pyx. The
server's code around the other hooks is written as generators, which yield what they wait for.
"""

from collections.abc import Coroutine
from types import GeneratorType

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_DECREF, Py_INCREF

from libc.stdlib cimport free

from bucketwheel.fastcore.frame cimport (
    BARRIER, CALL, FAILED, FAILED_EARLIER, LOGIN, MESSAGE, REFUSED, chain_extend, chain_of,
    frame_data
)
from bucketwheel.fastcore.histogram cimport end_run, observe
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    MILLISECOND, load, lock, mutex_destroy, mutex_init, now, peek, store, tally, unlock
)
from bucketwheel.fastcore.table cimport Entry
from bucketwheel.fastcore.writes cimport hold, must_hold, submit

from bucketwheel.fastcore.errors import Retry
from bucketwheel.fastcore.framers.framing import FramingError

cdef extern from *:
    "static _Thread_local void *this_threads_turn;"
    void* this_threads_turn
    bint PyCoro_CheckExact(object)

cdef Py_ssize_t TURN_FRAMES = 64
cdef int64_t TURN_TIME = 2 * MILLISECOND


cdef class Handler:
    """One app's message hook, and how it is called."""

    def __init__(self, function, batch, bint ordered):
        self.function = function
        self.batch = batch or 0
        self.ordered = ordered

    cdef Turn blank_turn(self):
        return Turn.__new__(Turn)


cdef class Runner:
    """What the turns of one server share: its code around the hooks, and who is running now.

    on_login(request) and on_failure(request, error) return generators that finish the request.

    For a guarded mailbox, or any once the hub has halted, check_frame(mailbox, connection,
    arrived_at, is_call) returns True to run the next frame, an exception to fail it with, or False
    if it has parked the mailbox.
    """

    def __cinit__(self, Hub hub not None, *, on_login, on_failure, check_frame, queues,
                  new_async_turn):
        self.hub = hub
        self.on_login = on_login
        self.on_failure = on_failure
        self.check_frame = check_frame
        self.queues = queues
        self.new_async_turn = new_async_turn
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
        (<Mailbox>entry.link.member).take_ahead()
        cdef Frame* oldest = (<Mailbox>entry.link.member).oldest()
        cdef Handler handler = <Handler>(<Outbound>oldest.outbound).handler
        cdef Turn turn = handler.blank_turn()
        turn.runner, turn.handler = self, handler
        turn.options = options
        turn.options.overlap &= not handler.ordered
        turn.mailbox = <Mailbox>entry.link.member
        turn.device = turn.mailbox.device
        turn.outbound = <Outbound>oldest.outbound
        turn.oldest_arrival = oldest.arrived_at
        turn.ticket, turn.inserted_at = entry.ticket, entry.inserted_at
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

    cdef Py_ssize_t count_running(self) noexcept nogil:
        lock(&self.mutex)
        cdef Py_ssize_t count = self.running_count
        unlock(&self.mutex)
        return count

    def has_waiting_turns(self):
        """Whether any turn has been fetched and has not begun, as at a busy thread's desk."""
        lock(&self.mutex)
        cdef bint found = is_linked(&self.issued)
        unlock(&self.mutex)
        return found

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
        kept.writes, running_turn().writes = running_turn().writes, None
        return kept

    def submit_records(self, Mailbox mailbox not None):
        """Queue what the hook had put before keep(), as records of that mailbox's device."""
        writes, self.writes = self.writes, None
        submit(writes, mailbox, Chain(NULL, NULL, 0), None)

    def flush(self):
        self.outbound.flush()

    def answer(self, reply):
        """If this raises, the request is still open."""
        if self.frame == NULL:
            raise RuntimeError("this request is already finished")
        reply = self.outbound.checked(reply)
        cdef bint is_held = self.must_be_held()
        self.outbound.answer(self.frame, reply, False, is_held)
        if is_held:
            hold(self.mailbox, self.frame)
        self.frame = NULL

    def fail(self):
        """Harmless once the request is finished."""
        if self.frame == NULL:
            return
        if self.must_be_held():
            self.frame.outcome = FAILED
            hold(self.mailbox, self.frame)
        else:
            self.outbound.fail(self.frame)
        self.frame = NULL

    cdef bint must_be_held(self) except -1:
        """Submits what the hook has put, for which the frame then waits."""
        if self.mailbox is None:
            return False
        running_turn().submit_writes(chain_of(self.frame))
        return must_hold(self.mailbox, self.frame)


cdef Turn running_turn():
    return None if this_threads_turn == NULL else <Turn>this_threads_turn


cdef void set_running_turn(void* turn) noexcept:
    global this_threads_turn
    this_threads_turn = turn


def current_turn():
    """The turn that the calling thread is running, or None."""
    return running_turn()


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
    def may_overlap(self):
        """Whether its device may have other turns meanwhile."""
        return self.options.overlap

    @property
    def seconds(self):
        """How long it has been running."""
        return (now() - self.started_at) / 1e9

    @property
    def thread(self):
        """The ident of the thread that runs it."""
        return self.thread_id

    def drop_records(self):
        """Forget what the present call has put, since it has raised."""
        self.writes = None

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
                if self.has_failed or self.is_retried:
                    self.count_failure(time - self.call_started_at)
                self.call_started_at = time
                if (finished < 0 or self.options.one_call or not self.holds_mailbox
                        or max(frames, calls) >= TURN_FRAMES or time - self.started_at > TURN_TIME
                        or self.heir is not None or peek(&self.mailbox.has_ahead)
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
            self.thread_number = this_threads_number()
            self.started_at = self.call_started_at = time
            link_remove(&self.link)
            link_last(&self.runner.running, &self.link)
            self.runner.running_count += 1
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
        self.count(frames)
        if peek(&hub.table.is_traced):
            hub.trace_turn(self, frames)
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
        self.runner.running_count -= 1
        unlock(&self.runner.mutex)
        hub.waking.switch_interval.apply()

    cdef void count_failure(self, int64_t length) noexcept:
        tally(&self.runner.hub.retried_time if self.is_retried else &self.runner.hub.failed_time,
              length)
        tally(&self.runner.hub.retries, self.is_retried)
        self.has_failed = self.is_retried = False

    cdef void count(self, Py_ssize_t frames) noexcept:
        end_run(&self.runner.hub.waiting_time, &self.waits)
        end_run(&self.runner.hub.handler_time, &self.handlings)
        tally(&self.runner.hub.frames, frames)
        tally(&self.mailbox.handled, frames)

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
        return self.run_batch(self.pop()) if self.handler.batch else self.run_message(self.pop())

    cdef bint may_run(self, Frame* frame) except -1:
        """Get ready to make a call for this frame. False if the turn has to end instead."""
        if frame.outbound != <void*>self.outbound:
            if self.options.one_connection or not self.is_of_our_app(frame):
                return False
            self.switch_to(<Outbound>frame.outbound)
        if frame.kind < FAILED_EARLIER and self.outbound.park(frame, self.mailbox) or (
            frame.kind == BARRIER and self.mailbox.wait_at_barrier()
        ):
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
            self.mailbox, self.outbound.connection, frame.arrived_at / 1e9,
            frame.kind >= FAILED_EARLIER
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
            or self.is_of_our_app(frame)
            and not (self.options.one_connection or peek(&(<Outbound>frame.outbound).backed_up))
        )

    cdef bint is_of_our_app(self, Frame* frame) noexcept:
        return (<Outbound>frame.outbound).handler is self.handler

    cdef Frame* pop(self) noexcept:
        cdef Frame* frame = self.mailbox.pop()
        observe(&self.runner.hub.waiting_time, &self.waits, self.call_started_at - frame.arrived_at)
        return frame

    cdef Py_ssize_t run_message(self, Frame* frame) except -2:
        if self.options.overlap:
            self.release_mailbox()
        try:
            reply = self.handler.function(self.device, frame_data(frame)[:frame.size])
        except BaseException as error:
            return self.conclude(chain_of(frame), None, error)
        if self.writes is None and (reply is None or type(reply) is bytes):
            self.answer(frame, reply)
            return 1
        return self.conclude(chain_of(frame), reply, None)

    cdef Py_ssize_t run_batch(self, Frame* first) except -2:
        cdef Chain frames = chain_of(first)
        cdef list data = [frame_data(first)[:first.size]]
        # A batch is from one connection, so that device.connection is right for all its frames.
        # But under identify many sockets may feed one device, and batches would then be tiny.
        while frames.length < self.handler.batch and self.may_add(self.mailbox.first()) and (
            self.mailbox.first().outbound == first.outbound or self.outbound.uses_identify
        ):
            chain_extend(&frames, chain_of(self.pop()))
            data.append(frame_data(frames.last)[:frames.last.size])
        if self.options.overlap:
            self.release_mailbox()
        try:
            replies = self.handler.function(self.device, data)
        except BaseException as error:
            return self.conclude(frames, None, error)
        return self.conclude(frames, replies, None)

    cdef Py_ssize_t conclude(self, Chain frames, object result, object error) except -2:
        """Act on what the handler returned or raised. Returns as call() does."""
        if error is None and is_coroutine(result):
            self.suspend(result, frames, None, None)
            return -1
        if error is None:
            try:
                if self.handler.batch:
                    result = one_result_each(result, frames.length)
                elif self.writes is not None:
                    result = self.outbound.checked(result)
            except BaseException as raised:
                error = raised
        if error is None:
            self.submit_writes(frames)
        else:
            self.writes = None
            if isinstance(error, Retry):
                self.is_retried = True
                self.suspend(error.after, frames, None, None)
                return -1

        cdef Frame* frame = frames.first
        cdef Frame* following
        cdef Py_ssize_t index
        for index in range(frames.length):
            following = frame.next_in_mailbox  # Finishing a frame may free it.
            self.switch_to(<Outbound>frame.outbound)
            if error is not None:
                self.fail(frame, error)
            else:
                self.answer(frame, (<tuple>result)[index] if self.handler.batch else result)
            frame = following
        return frames.length

    cdef int submit_writes(self, Chain frames) except -1:
        cdef Write writes = self.writes
        if writes is not None:
            self.writes = None
            submit(writes, self.mailbox, frames, self.runner)
        return 0

    cdef int run_other(self, Frame* frame) except -1:
        if frame.kind == LOGIN:
            return self.call_hook(self.runner.on_login, frame, None)
        if frame.payload == NULL:
            return self.fail(frame, FramingError((frame_data(frame) + frame.size).decode()))
        payload = take_payload(self.mailbox, frame)
        if frame.kind < CALL:
            return self.fail(frame, payload)
        free(frame)
        steps = payload[0]()
        if isinstance(steps, GeneratorType):
            return self.drive(steps, None, None)
        return self.submit_writes(Chain(NULL, NULL, 0))

    cdef int answer(self, Frame* frame, object reply) except -1:
        cdef bint is_held = must_hold(self.mailbox, frame)
        if not is_held:
            self.mailbox.check_deadline(frame)
            self.owes_flush = True
        try:
            self.outbound.answer(frame, reply, True, is_held)
        except BaseException as error:
            return self.fail(frame, error)
        if is_held:
            hold(self.mailbox, frame)
        return 0

    cdef int fail(self, Frame* frame, object error) except -1:
        cdef bint had_failed = frame.has_failed and frame.kind == REFUSED
        frame.is_message |= frame.kind == MESSAGE
        if frame.kind == MESSAGE:
            self.has_failed = True
            tally(&self.runner.hub.failed_frames, 1)
        take_payload(self.mailbox, frame, True)  # Whatever a write of its own may have left.
        if not self.defers_failures:
            return self.call_hook(self.runner.on_failure, frame, error, had_failed)
        Py_INCREF(error)
        frame.kind, frame.payload = FAILED_EARLIER, <void*>error
        self.mailbox.post_ahead(chain_of(frame), False)
        self.owes_flush = True
        return 0

    cdef int call_hook(self, object hook, Frame* frame, object error,
                       bint had_failed=False) except -1:
        cdef Request request = Request.__new__(Request)
        request.frame = frame
        request.outbound = self.outbound
        request.mailbox = None if frame.kind == LOGIN else self.mailbox
        request.data = frame_data(frame)[:frame.size]
        request.is_message, request.was_refused = frame.is_message, frame.kind == REFUSED
        request.had_failed = had_failed
        self.flush()  # The hook may be slow.
        self.owes_flush = True
        return self.drive(hook(request) if error is None else hook(request, error), request, None)

    cdef int drive(self, object steps, Request request, object outcome) except -1:
        """Run a generator until it yields what it waits for. At its end, the request is closed."""
        awaited = None
        try:
            awaited = steps.send(outcome)
        except StopIteration:
            pass
        finally:
            if awaited is None and request is not None:
                request.fail()
        if awaited is None:
            return self.submit_writes(Chain(NULL, NULL, 0))
        return self.suspend(awaited, Chain(NULL, NULL, 0), steps, request)

    cdef int suspend(self, object awaited, Chain frames, object steps, Request request) except -1:
        cdef Turn heir = self.runner.new_async_turn()
        heir.take_over(self, awaited, frames, steps, request)
        may_overlap = steps is None and not self.handler.ordered and not isinstance(awaited, float)
        if not self.holds_mailbox or may_overlap:
            return heir.launch()
        self.heir, self.defers_failures = heir, True
        return 0

    cdef int take_over(self, Turn turn, object awaited, Chain frames, object steps,
                       Request request) except -1:
        raise NotImplementedError

    cdef int launch(self) except -1:
        raise NotImplementedError

    cdef void release_mailbox(self) noexcept:
        if not self.holds_mailbox:
            return
        self.holds_mailbox = False
        if self.heir is None:
            self.mailbox.end_turn()
        else:
            self.mailbox.settle_length()
            self.heir.holds_mailbox = True
            self.heir.launch()
            self.heir = None

    cdef void switch_to(self, Outbound outbound) noexcept:
        if outbound is not self.outbound:
            self.flush()
            self.outbound = outbound

    cdef void flush(self) noexcept:
        if self.owes_flush:
            self.owes_flush = False
            self.outbound.flush()


cdef inline bint is_coroutine(object result) except -1:
    if result is None or type(result) is bytes or type(result) is list:
        return False
    return PyCoro_CheckExact(result) or isinstance(result, Coroutine)


cdef object take_payload(Mailbox mailbox, Frame* frame, bint has_failed=False):
    """Under the lock, since a write that fails may be marking the frame."""
    lock(&mailbox.mutex)
    cdef void* taken = frame.payload
    frame.payload = NULL
    frame.has_failed |= has_failed
    unlock(&mailbox.mutex)
    if taken == NULL:
        return None
    payload = <object>taken
    Py_DECREF(payload)
    return payload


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
