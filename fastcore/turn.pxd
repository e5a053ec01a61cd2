cimport cython
from libc.stdint cimport int64_t, uint64_t

from bucketwheel.fastcore.outbound cimport Outbound
from bucketwheel.fastcore.frame cimport Chain, Frame
from bucketwheel.fastcore.histogram cimport Run
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.mailbox cimport Mailbox
from bucketwheel.fastcore.native cimport Atomic, Mutex
from bucketwheel.fastcore.writes cimport Write


# How a paradigm and a strategy want their turns cut.
cdef struct TurnOptions:
    bint one_call
    bint one_connection
    bint overlap
    bint hands_over  # The thread goes to sleep or ends after a turn, rather than take the next.


cdef enum Phase:
    ISSUED
    BEGUN
    REVOKED  # Its mailbox is back in the table.


cdef class Turn


cdef class Handler:
    cdef object function
    cdef Py_ssize_t batch  # 0 if the function takes one frame rather than a list.
    cdef bint ordered

    cdef Turn blank_turn(self)


cdef class Runner:
    cdef Hub hub
    cdef object on_login, on_failure, check_frame, new_async_turn
    cdef dict queues  # Each sink's WriteQueue.

    cdef Mutex mutex  # Guards what follows, and each turn's phase and link.
    cdef void* issuer  # Who may issue turns now, or NULL.
    cdef Link issued, running  # Turns.
    cdef Py_ssize_t running_count
    cdef Py_ssize_t login_turns, max_login_turns  # Turns of login mailboxes.
    cdef Link waiting_logins  # Mailboxes that wait for one of those to end.

    cdef Turn issue(self, void* issuer, TurnOptions options)
    cdef void set_issuer(self, void* issuer) noexcept
    cdef void revoke_at_desks(self, void* connection) noexcept
    cdef bint acquire_login_slot(self, Mailbox login_mailbox) noexcept
    cdef void release_login_slot(self) noexcept
    cdef Py_ssize_t count_running(self) noexcept nogil


@cython.final
cdef class Request:
    cdef Frame* frame
    cdef Outbound outbound
    cdef Mailbox mailbox  # None for a login, whose reply waits for no sink.
    cdef Write writes  # Of a request that is kept.
    cdef readonly bytes data
    cdef readonly bint is_message  # And not a login, or bytes that made no device's frame.
    cdef readonly bint was_refused  # By a sink.
    cdef readonly bint had_failed  # Before: it is the error hook's own records that were refused.

    cdef bint must_be_held(self) except -1


cdef class Turn:
    cdef Runner runner
    cdef Handler handler  # A turn runs the frames of one app.
    cdef Mailbox mailbox
    cdef TurnOptions options
    cdef readonly object device  # None for a connection that has none yet, as in a login.
    cdef public object stage  # A strategy's choice among a pipeline's stages, or None.
    cdef Outbound outbound  # The one that carried the present frame.
    cdef object refusal  # The exception from check_frame() for the present frame, or None.
    cdef Write writes  # What the present call has put, or None.
    cdef Turn heir  # An AsyncTurn that gets the mailbox when this ends, or None.
    cdef bint defers_failures  # No error hook may run now, so a frame that fails is put back.
    cdef bint has_failed, is_retried  # What the present call has raised, if anything.
    cdef Phase phase
    cdef Link link
    cdef Atomic is_at_desk  # Or is about to be given to one.
    cdef bint holds_mailbox, owes_flush
    cdef int64_t oldest_arrival, started_at, call_started_at
    cdef unsigned long thread_id
    # For trace.pyx. The first two are copies, since the id may be inserted again during the turn.
    cdef uint64_t ticket
    cdef int64_t inserted_at
    cdef uint64_t thread_number
    cdef bint was_traced  # Guarded by the tracer's lock.
    cdef Run waits, handlings

    cdef bint begin(self) except -1
    cdef void end(self, Py_ssize_t frames, Py_ssize_t calls) noexcept
    cdef void count_failure(self, int64_t length) noexcept
    cdef void count(self, Py_ssize_t frames) noexcept
    cdef Py_ssize_t call(self) except -2
    cdef bint may_run(self, Frame* frame) except -1
    cdef bint passes_check(self, Frame* frame) except -1
    cdef bint may_add(self, Frame* frame) noexcept
    cdef bint is_of_our_app(self, Frame* frame) noexcept
    cdef Frame* pop(self) noexcept
    cdef Py_ssize_t run_message(self, Frame* frame) except -2
    cdef Py_ssize_t run_batch(self, Frame* first) except -2
    cdef Py_ssize_t conclude(self, Chain frames, object result, object error) except -2
    cdef int submit_writes(self, Chain frames) except -1
    cdef int drive(self, object steps, Request request, object outcome) except -1
    cdef int suspend(self, object awaited, Chain frames, object steps, Request request) except -1
    cdef int take_over(self, Turn turn, object awaited, Chain frames, object steps,
                       Request request) except -1
    cdef int launch(self) except -1
    cdef int run_other(self, Frame* frame) except -1
    cdef int answer(self, Frame* frame, object reply) except -1
    cdef int fail(self, Frame* frame, object error) except -1
    cdef int call_hook(self, object hook, Frame* frame, object error,
                       bint had_failed=*) except -1
    cdef void release_mailbox(self) noexcept
    cdef void switch_to(self, Outbound outbound) noexcept
    cdef void flush(self) noexcept


cdef Turn running_turn()
cdef void set_running_turn(void* turn) noexcept
cdef tuple one_result_each(object results, Py_ssize_t count)


cdef extern from "Python.h":
    void* PyThreadState_Get()
    uint64_t PyThreadState_GetID(void* state)


cdef inline uint64_t this_threads_number() noexcept:
    """Unlike a thread's ident, it is never given to a later thread."""
    return PyThreadState_GetID(PyThreadState_Get())
