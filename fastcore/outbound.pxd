cimport cython
from libc.stdint cimport int64_t, uint64_t

from bucketwheel.fastcore.buffer cimport Buffer
from bucketwheel.fastcore.frame cimport Chain, Frame
from bucketwheel.fastcore.framers.framing cimport NativeFramer
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.lifecycle cimport Event, State
from bucketwheel.fastcore.links cimport Link
from bucketwheel.fastcore.mailbox cimport Mailbox
from bucketwheel.fastcore.native cimport Atomic, Mutex
from bucketwheel.fastcore.sockets cimport Route

cdef enum:
    DRAIN_SILENCE_MILLISECONDS = 250  # A peer with more queued would have sent it by then.


# Each only ever gives way to a later one.
cdef enum Output:
    OPEN
    MUTED  # Takes no more replies; shuts once the earlier ones have left.
    SHUT
    DEAD  # Nothing more can be sent, and what was unsent is gone.


cdef enum Stop:
    KEEP_READING
    DRAIN  # Until the peer has no more to send: see Inbound.follow_drain().
    READ_WHAT_ARRIVED  # Up to what the kernel holds when the reader first sees this.
    READ_NO_MORE  # Whole frames already read are still handled.
    REFUSE_INPUT  # Even those are discarded.


# What the replies to a connection's frames show about its peer. It only ever moves down the list.
cdef enum Delivery:
    UNKNOWN  # No frame has been handled yet.
    ACKNOWLEDGED  # Each got a reply, so the peer will resend one that gets none.
    ONE_WAY  # One got no reply, or the app says that its devices never resend.


# What the reader needs to know, copied under the lock.
cdef struct Status:
    Py_ssize_t pending  # Frames read and not yet answered.
    Py_ssize_t pending_bytes
    State state
    bint is_held  # Follows from the state.
    Stop stop
    Output output
    Delivery delivery
    bint must_close_socket  # Now, although frames are still to be handled.
    bint superseded
    bint was_reset  # A send found out; the next read will look like a clean end.
    bint wants_encryption
    int64_t blocked_since  # When the socket, now full, last took a byte. 0 if it is not full.


# Under UDP: the socket that all senders share, and the way back to this one.
cdef struct ReturnPath:
    int fd
    Route route
    Atomic heard_at  # When its last datagram came.


@cython.final
cdef class Outbound:
    cdef Hub hub
    cdef public object connection
    cdef NativeFramer framer  # Changes only while a login pauses reading.
    # These are set before its first frame is cut.
    cdef object handler  # Its app's Handler, of turn.pyx.
    cdef bint uses_login, uses_identify, replies_in_order
    cdef ReturnPath* return_path  # NULL unless its frames are datagrams.

    cdef Link reader_call  # Guarded by the lock of reader_wakeups.
    cdef Link unflushed  # Guarded by the hub's unflushed_mutex.
    cdef Atomic will_flush
    cdef Atomic pending_commands  # How many of its devices are being asked something.
    cdef Atomic backed_up  # A hint that park() is worth its lock.
    cdef Atomic tap_stream  # Its number in a tap's records. 0 if it has none; negated while paused.

    cdef Mutex mutex  # Guards all that follows.
    cdef int fd  # Only the reader closes it, so it alone may use it without the lock.
    cdef bint has_reader  # From Reader.add() until the reader has closed the connection.
    cdef Status status
    cdef Link frames  # The pending ones, in request order.
    cdef Link parked  # Mailboxes whose next frame waits for our output to drain.
    cdef Buffer unsent
    cdef Buffer plaintext  # Under TLS replies wait here, for the reader to encrypt them.
    cdef Py_ssize_t being_encrypted
    cdef bint is_encrypted
    cdef Py_ssize_t early_bytes  # Replies that wait for an earlier frame's.
    cdef Py_ssize_t input_bytes
    cdef Py_ssize_t charged  # Our share of hub.buffered.
    cdef Py_ssize_t call_reader_at  # When pending has fallen to this; -1 for never.
    cdef uint64_t last_failed_hash
    cdef void* successor  # Borrowed: it is held, so it cannot close.
    cdef char[24] close_reason

    # For turns.
    cdef bint park(self, Frame* frame, Mailbox mailbox) noexcept nogil
    cdef object checked(self, object reply)
    cdef int answer(self, Frame* frame, object reply, bint was_handled, bint waits) except -1
    cdef void release(self, Chain* frames) noexcept nogil
    cdef void forget_reply(self, Frame* frame) noexcept nogil
    cdef void fail(self, Frame* frame) noexcept nogil
    cdef void flush(self) noexcept nogil
    cdef void flush_soon(self) noexcept nogil

    # For the reader.
    cdef void send_datagrams(self, int fd, Route route) noexcept
    cdef void attach_reader(self) noexcept nogil
    cdef Status look(self) noexcept nogil
    cdef Status expect(self, Chain frames, Py_ssize_t input_bytes, bint is_login) noexcept nogil
    cdef void call_reader_when(self, Py_ssize_t pending) noexcept nogil
    cdef int encrypt(self, object stream_filter) except -1
    cdef void shut_output(self) noexcept nogil
    cdef void release_successor(self) noexcept nogil
    cdef void end_input(self, const char* reason) noexcept nogil
    cdef Status finish(self) noexcept nogil
    cdef void give_up(self, const char* reason) noexcept nogil
    cdef void close_socket(self) noexcept nogil
    cdef void close(self) noexcept nogil

    cdef void ask_to_stop(self, Stop stop, const char* reason) noexcept nogil
    cdef bint notify(self, Event event) noexcept nogil
    cdef int require(self, Event event) except -1
    cdef bytes encode(self, object reply)

    # With the lock held.
    cdef bint apply(self, Event event) noexcept nogil
    cdef void request_stop(self, Stop stop, const char* reason) noexcept nogil
    cdef bint queue(self, const char* data, Py_ssize_t size) noexcept nogil
    cdef bint end_reply(self, Py_ssize_t size) noexcept nogil
    cdef bint takes_reply(self) noexcept nogil
    cdef void note_failure(self, Frame* frame) noexcept nogil
    cdef void retire(self, Frame* frame) noexcept nogil
    cdef void release_replies(self) noexcept nogil
    cdef void write(self) noexcept nogil
    cdef void mute(self) noexcept nogil
    cdef void kill(self) noexcept nogil
    cdef void update(self) noexcept nogil
    cdef Py_ssize_t output_bytes(self) noexcept nogil
    cdef bint is_full(self, Py_ssize_t early_bytes) noexcept nogil
    cdef void note_reason(self, const char* reason) noexcept nogil
    cdef void call_reader(self) noexcept nogil


cdef void flush_deferred(Hub hub) noexcept nogil
