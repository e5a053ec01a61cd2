cimport cython
from libc.stdint cimport int64_t

from bucketwheel.fastcore.channel cimport Channel
from bucketwheel.fastcore.frame cimport Frame
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.mailbox cimport Mailbox
from bucketwheel.fastcore.native cimport Mutex


# How a paradigm wants its turns cut.
cdef struct Manner:
    bint one_call
    bint one_connection
    bint overlap
    bint hands_over  # The thread goes to sleep or ends after a turn, rather than take the next.


cdef class Runner:
    cdef Hub hub
    cdef object handler, on_login, on_failure
    cdef Py_ssize_t batch  # 0 if the handler takes one frame rather than a list.
    cdef bint ordered

    cdef Mutex mutex  # Guards what follows.
    cdef Link running  # Turns.
    cdef Py_ssize_t greetings, max_greetings  # Turns of lobbies.
    cdef Link lobbies  # Mailboxes that wait for one of those to end.

    cdef bint let_greet(self, Mailbox lobby) noexcept
    cdef void end_greeting(self) noexcept
    cdef bint is_busy(self) noexcept nogil


@cython.final
cdef class Turn:
    cdef Runner runner
    cdef Mailbox mailbox
    cdef Manner manner
    cdef readonly object device  # None for a connection that has none yet, as in a login.
    cdef Channel channel  # The one that carried the present frame.
    cdef bint holds_mailbox, owes_flush
    cdef Link running
    cdef int64_t started_at
    cdef unsigned long thread_id

    cdef void begin(self) noexcept
    cdef void end(self) noexcept
    cdef Frame* next_frame(self) noexcept
    cdef int run_message(self, Frame* frame) except -1
    cdef Py_ssize_t run_batch(self, Frame* first) except -1
    cdef int run_other(self, Frame* frame) except -1
    cdef int answer(self, Frame* frame, object reply) except -1
    cdef int fail(self, Frame* frame, object error) except -1
    cdef int call_hook(self, object hook, Frame* frame, object error) except -1
    cdef void release_mailbox(self) noexcept
    cdef void switch_to(self, Channel channel) noexcept
    cdef void flush(self) noexcept


cdef Turn new_turn(Runner runner, Mailbox mailbox, Manner manner)
