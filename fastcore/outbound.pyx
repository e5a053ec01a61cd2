"""The part of a connection that threads share: its pending frames, its replies and its socket.

Replies leave whole and in request order. After a frame that failed, none leaves at all, and the
first that cannot leave has the connection drained and closed. Sending and closing both hold the
lock, and closing clears the descriptor, so a late reply can never reach a connection that has
reused it. Nothing here blocks; what the socket will not take is left to the reader.

Under UDP there is no stream to keep in order. Each reply leaves at once, as one datagram, and a
frame that fails costs only its own.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.errno cimport EPIPE, ETIMEDOUT, errno
from libc.stdlib cimport free
from libc.string cimport memcpy, strncpy
from posix cimport unistd

from bucketwheel.fastcore.buffer cimport (
    allocate, buffer_append, buffer_clear, buffer_consume, buffer_extend
)
from bucketwheel.fastcore.frame cimport (
    ANSWERED, FAILED, MESSAGE, UNFINISHED, chain_of, chain_pop, frame_cost, frame_hash, free_frame,
    new_frame
)
from bucketwheel.fastcore.framers.framing cimport as_bytes
from bucketwheel.fastcore.lifecycle cimport (
    CLOSE, CLOSED, DRAINING, GREETED, GREETED_FOR_LOGIN, HANDSHAKE_DONE, HANDSHAKE_READ,
    HANDSHAKE_STEP_DONE, INPUT_ENDED, INVALID, LOGIN_ACCEPTED, LOGIN_READ, OWNERSHIP_GRANTED,
    OWNERSHIP_REFUSED, PREDECESSOR_DONE, PREDECESSOR_FOUND, is_held, next_state
)
from bucketwheel.fastcore.links cimport (
    is_linked, link_extend, link_init, link_last, link_remove, pop_first
)
from bucketwheel.fastcore.native cimport (
    exchange, fetch_add, load, lock, mutex_destroy, mutex_init, now, peek, poke, sched_yield, store,
    tally, unlock
)
from bucketwheel.fastcore.sockets cimport (
    SHUT_WR, peer_has_closed, reset_on_close, round_trip, send, send_datagram, shutdown, silence,
    unread, would_block
)
from bucketwheel.fastcore.tap cimport SENT, record

from bucketwheel.fastcore.framers.framing import Raw
from bucketwheel.fastcore.framers.lines import Lines

cdef enum:
    MAX_UNSENT_BYTES = 1 << 20  # Past this, the connection's frames wait.
    MAX_SEND_BACKLOG_BYTES = 16 << 20  # send() cannot wait, so it gets more room and then raises.
    EAGER_FLUSH_BYTES = 64 << 10  # More than this is not worth saving up for the end of the turn.


@cython.no_gc_clear  # __dealloc__ needs the hub.
@cython.final
cdef class Outbound:
    def __cinit__(self, Hub hub not None, int fd):
        """Takes over the descriptor, which the reader will close."""
        self.hub = hub
        self.fd = fd
        self.call_reader_at = -1
        mutex_init(&self.mutex, NULL)
        link_init(&self.frames, NULL)
        link_init(&self.parked, NULL)
        link_init(&self.unflushed, <void*>self)
        link_init(&self.reader_call, NULL)

    def __dealloc__(self):
        if self.hub is None:
            return
        lock(&self.hub.unflushed_mutex)
        while self.hub.being_flushed == <void*>self:  # For one call of send, at most.
            unlock(&self.hub.unflushed_mutex)
            sched_yield()
            lock(&self.hub.unflushed_mutex)
        link_remove(&self.unflushed)
        unlock(&self.hub.unflushed_mutex)
        while is_linked(&self.frames):  # Only after an abandoned drain.
            free_frame(<Frame*>pop_first(&self.frames))
        free(self.return_path)
        mutex_destroy(&self.mutex)

    # For turns

    cdef bint park(self, Frame* frame, Mailbox mailbox) noexcept nogil:
        """Take over the mailbox, if its next frame would add to output that is backed up."""
        if not peek(&self.backed_up):
            return False
        mailbox.settle_length()
        lock(&self.mutex)
        # Early replies wait for the oldest frame, so parking that frame would deadlock. So would
        # parking a handover, for which the oldest frame may be waiting on another node.
        cdef bint goes_first = self.frames.next == &frame.on_outbound or peek(&mailbox.hurried)
        cdef bint parked = (
            self.status.output == OPEN and not self.status.superseded
            and not load(&mailbox.has_ahead)  # The oldest frame may be among those.
            and self.is_full(0 if goes_first else self.early_bytes)
        )
        if parked:
            link_last(&self.parked, &mailbox.entry.link)
        unlock(&self.mutex)
        return parked

    cdef object checked(self, object reply):
        """The reply in a form for which answer() cannot raise. Raises as answer() would."""
        if reply is None or type(reply) is bytes and self.framer.only_wraps:
            return reply
        return Raw(self.encode(reply))

    cdef int answer(self, Frame* frame, object reply, bint was_handled, bint waits) except -1:
        """Finish a frame, which may free it. If this raises, the frame is still unfinished.

        was_handled says that the reply is the handler's, and not a login or error hook's. If it
        waits for a sink, the frame keeps its reply and stays unfinished until release().
        """
        cdef bytes prefix = b"", suffix = b""
        cdef Py_ssize_t size
        cdef char* target
        if type(reply) is bytes and self.framer.only_wraps:
            prefix, suffix = self.framer.prefix, self.framer.suffix
        else:
            reply = b"" if reply is None else self.encode(reply)
        size = len(prefix) + PyBytes_GET_SIZE(reply) + len(suffix)

        lock(&self.mutex)
        if was_handled and self.status.delivery != ONE_WAY:
            self.status.delivery = ACKNOWLEDGED if size else ONE_WAY
        if not waits and (self.frames.next == &frame.on_outbound or not self.replies_in_order):
            if size and self.takes_reply():
                target = buffer_extend(&self.plaintext if self.is_encrypted else &self.unsent, size)
                copy_in(copy_in(copy_in(target, prefix), <bytes>reply), suffix)
                self.end_reply(size)
            self.retire(frame)
            self.release_replies()
        else:
            frame.progress, frame.outcome = UNFINISHED if waits else ANSWERED, ANSWERED
            frame.reply_size = size
            frame.reply = <char*>allocate(size + 1)
            copy_in(copy_in(copy_in(frame.reply, prefix), <bytes>reply), suffix)
            self.early_bytes += size
            self.update()
        unlock(&self.mutex)
        return 0

    cdef void release(self, Chain* frames) noexcept nogil:
        """Finish the held frames at the start of the chain that are ours, and send their replies.

        It sends before it unlocks, since with no frame left the connection may then be freed.
        """
        cdef Frame* frame
        lock(&self.mutex)
        while frames.length and frames.first.outbound == <void*>self:
            frame = chain_pop(frames)
            frame.progress = frame.outcome
            if frame.progress == ANSWERED and not self.replies_in_order:
                if frame.reply_size and self.takes_reply():
                    self.queue(frame.reply, frame.reply_size)
                self.retire(frame)
        self.release_replies()
        self.write()
        unlock(&self.mutex)

    cdef void forget_reply(self, Frame* frame) noexcept nogil:
        """Of a held frame that is to get another."""
        lock(&self.mutex)
        self.early_bytes -= frame.reply_size
        free(frame.reply)
        frame.reply, frame.reply_size = NULL, 0
        unlock(&self.mutex)

    cdef void fail(self, Frame* frame) noexcept nogil:
        """Finish a frame without a reply, so that no later one can pass for its."""
        lock(&self.mutex)
        frame.progress = FAILED
        self.release_replies()
        unlock(&self.mutex)

    cdef void flush(self) noexcept nogil:
        lock(&self.mutex)
        self.write()
        unlock(&self.mutex)

    cdef void flush_soon(self) noexcept nogil:
        """Leave it to the watchdog, which comes within a millisecond or two."""
        if not load(&self.will_flush) and not exchange(&self.will_flush, True):
            lock(&self.hub.unflushed_mutex)
            link_last(&self.hub.unflushed, &self.unflushed)
            unlock(&self.hub.unflushed_mutex)
            self.hub.waking.watchdog.wake_one()

    cdef bytes encode(self, object reply):
        if type(reply) is bytes:
            reply = self.framer.encoded(reply)
        elif not isinstance(reply, (bytes, bytearray, memoryview)):
            advice = ', such as b"OK" or text.encode()' if isinstance(reply, str) else ""
            raise TypeError(f"cannot send {type(reply).__name__}: return bytes{advice}")
        elif not isinstance(reply, Raw):
            reply = self.framer.encoded(bytes(reply))
        return as_bytes(reply)

    # For the server

    def send(self, data):
        """Send at once, between whole replies. Raises ConnectionError if that cannot be done."""
        cdef bytes wire = self.encode(data)
        cdef bint backed_up = False, is_queued = True, accepted = False
        lock(&self.mutex)
        if self.status.output == OPEN:
            backed_up = self.output_bytes() >= (
                MAX_UNSENT_BYTES if self.hub.over_budget() else MAX_SEND_BACKLOG_BYTES
            )
            if not backed_up:
                is_queued = self.queue(PyBytes_AS_STRING(wire), PyBytes_GET_SIZE(wire))
                self.write()
                accepted = self.status.output == OPEN
        unlock(&self.mutex)
        if not is_queued:
            raise ConnectionError(f"the system would not send a datagram of {len(wire)} bytes")
        if not accepted:
            raise ConnectionError("the peer does not read" if backed_up else "it is offline")

    def wire_form(self, reply):
        """The reply as the present framing would send it. Raises as sending it would."""
        return Raw(self.encode(reply))

    def expect_answers(self, change):
        """While any are expected, the reader first offers each frame to the pending command."""
        fetch_add(&self.pending_commands, change)

    def record_as(self, int64_t stream):
        """Give it a number in a tap's records. The negated number pauses it, and 0 ends that."""
        store(&self.tap_stream, stream)

    def stop_sending(self):
        self.shut_output()

    def drain(self, reason):
        """Read until nothing would be lost by closing, handle it, flush and close."""
        self.ask_to_stop(DRAIN, reason.encode())

    def cut_short(self, reason):
        """Read what has arrived by now, handle it, flush and close."""
        self.ask_to_stop(READ_WHAT_ARRIVED, reason.encode())

    def stop_reading(self, reason):
        """Handle what has been read, flush and close."""
        self.ask_to_stop(READ_NO_MORE, reason.encode())

    def refuse(self, reason):
        """Discard what has been read, flush and close."""
        self.ask_to_stop(REFUSE_INPUT, reason.encode())

    def close_socket_early(self, reason):
        """Read the rest into memory and close the socket. Its frames run later, with no replies."""
        cdef bytes text = reason.encode()
        lock(&self.mutex)
        self.status.must_close_socket = True
        self.request_stop(DRAIN, text)
        self.call_reader()
        unlock(&self.mutex)

    def hand_over(self, Outbound successor):
        """Drain. A newer connection of the same device waits until our frames are posted."""
        if successor is not None:
            successor.require(PREDECESSOR_FOUND)
        lock(&self.mutex)
        cdef bint reading = self.status.state < DRAINING
        if reading and successor is not None:
            self.successor = <void*>successor
        self.status.superseded = True
        self.update()
        unlock(&self.mutex)
        self.ask_to_stop(DRAIN, b"superseded")
        if not reading and successor is not None:
            successor.require(PREDECESSOR_DONE)

    # The events of lifecycle.pxd that come from Python

    def begin_handshake_step(self):
        self.require(HANDSHAKE_READ)

    def end_handshake_step(self):
        self.require(HANDSHAKE_STEP_DONE)

    def end_handshake(self):
        self.require(HANDSHAKE_DONE)

    def end_greeting(self):
        self.require(GREETED_FOR_LOGIN if self.uses_login else GREETED)

    def accept_login(self):
        self.require(LOGIN_ACCEPTED)

    def grant_ownership(self):
        self.require(OWNERSHIP_GRANTED)

    def refuse_ownership(self):
        self.require(OWNERSHIP_REFUSED)

    def look_again(self):
        """Wake the reader and the parked mailboxes, after a halt or for a handover."""
        lock(&self.mutex)
        self.update()
        self.call_reader()
        unlock(&self.mutex)

    @property
    def last_heard_at(self):
        """When the peer's latest bytes reached the kernel, on CLOCK_MONOTONIC."""
        lock(&self.mutex)
        cdef double seconds = silence(self.fd) / 1e3
        unlock(&self.mutex)
        return now() / 1e9 - seconds

    @property
    def can_send(self):
        return self.look().output == OPEN

    @property
    def will_resend(self):
        """Whether its replies so far show that the peer sends an unanswered frame again."""
        return self.look().delivery == ACKNOWLEDGED

    @property
    def can_receive(self):
        """Whether another frame may yet come."""
        return self.look().state < DRAINING

    @property
    def has_socket(self):
        lock(&self.mutex)
        cdef bint has_socket = self.fd >= 0
        unlock(&self.mutex)
        return has_socket

    @property
    def peer_has_closed(self):
        """Whether the peer's end of input has reached the kernel, read or not."""
        lock(&self.mutex)
        cdef bint has_closed = self.fd >= 0 and peer_has_closed(self.fd)
        unlock(&self.mutex)
        return has_closed

    @property
    def round_trip(self):
        """Seconds to the peer and back, as TCP has measured. 0 if that is not known."""
        lock(&self.mutex)
        cdef double seconds = round_trip(self.fd) if self.fd >= 0 else 0
        unlock(&self.mutex)
        return seconds

    @property
    def buffered(self):
        """Its share of max_buffered, in bytes."""
        lock(&self.mutex)
        cdef Py_ssize_t charged = self.charged
        unlock(&self.mutex)
        return charged

    @property
    def longest_wait(self):
        """For how many seconds its oldest unanswered frame has waited."""
        lock(&self.mutex)
        cdef Frame* oldest = <Frame*>self.frames.next.member
        cdef int64_t wait = 0 if oldest == NULL else now() - oldest.arrived_at
        unlock(&self.mutex)
        return wait / 1e9

    @property
    def pending(self):
        """How many frames have been read and not yet answered."""
        return self.look().pending

    @property
    def has_work(self):
        """Whether closing it now would lose input or replies."""
        lock(&self.mutex)
        cdef bint is_reading = self.status.state < DRAINING
        cdef bint has_work = self.charged or self.status.pending or is_reading and (
            unread(self.fd)
            or self.status.delivery == ONE_WAY and silence(self.fd) < DRAIN_SILENCE_MILLISECONDS
        )
        unlock(&self.mutex)
        return has_work

    @property
    def reason(self):
        """Why it closed or is closing, or an empty string."""
        cdef char[24] reason
        lock(&self.mutex)
        reason = self.close_reason
        unlock(&self.mutex)
        return reason.decode()

    cdef void ask_to_stop(self, Stop stop, const char* reason) noexcept nogil:
        lock(&self.mutex)
        self.request_stop(stop, reason)
        self.call_reader()
        unlock(&self.mutex)

    cdef bint notify(self, Event event) noexcept nogil:
        """Apply an event from another thread, and wake the reader if it may now go on."""
        lock(&self.mutex)
        cdef bint was_held = self.status.is_held
        cdef bint is_allowed = self.apply(event)
        if was_held and not self.status.is_held:
            self.call_reader()
        unlock(&self.mutex)
        return is_allowed

    cdef int require(self, Event event) except -1:
        if not self.notify(event):
            raise RuntimeError(f"event {event} is not allowed in state {self.look().state}")
        return 0

    # For the reader

    cdef void send_datagrams(self, int fd, Route route) noexcept:
        self.return_path = <ReturnPath*>allocate(sizeof(ReturnPath))
        self.return_path.fd, self.return_path.route = fd, route
        poke(&self.return_path.heard_at, now())

    cdef void attach_reader(self) noexcept nogil:
        # Until now no call reached the reader. If one had, the reader could have closed the
        # connection already, and this call would queue an Inbound that is about to be freed.
        lock(&self.mutex)
        self.has_reader = True
        self.call_reader()
        unlock(&self.mutex)

    cdef Status look(self) noexcept nogil:
        lock(&self.mutex)
        cdef Status status = self.status
        unlock(&self.mutex)
        return status

    cdef Status expect(self, Chain frames, Py_ssize_t input_bytes, bint is_login) noexcept nogil:
        """Give frames their place in the order of replies, before they go to a mailbox."""
        cdef Frame* frame = frames.first
        lock(&self.mutex)
        while frame != NULL:
            link_last(&self.frames, &frame.on_outbound)
            self.status.pending_bytes += frame_cost(frame)
            frame = frame.next_in_mailbox
        self.status.pending += frames.length
        if is_login:
            self.apply(LOGIN_READ)
        self.input_bytes = input_bytes
        self.update()
        cdef Status status = self.status
        unlock(&self.mutex)
        return status

    cdef void call_reader_when(self, Py_ssize_t pending) noexcept nogil:
        lock(&self.mutex)
        self.call_reader_at = pending
        self.release_replies()
        unlock(&self.mutex)

    cdef int encrypt(self, object stream_filter) except -1:
        """Pass waiting replies through the filter and send them, with whatever it has to say."""
        lock(&self.mutex)
        cdef Buffer plain = self.plaintext
        cdef bint last = self.is_encrypted and self.status.output == MUTED
        self.plaintext = Buffer(NULL, NULL, 0, 0)
        self.being_encrypted = plain.size
        self.status.wants_encryption = False
        unlock(&self.mutex)
        cdef bytes wire
        try:
            wire = stream_filter.outgoing(plain.data[:plain.size] if plain.size else b"", last)
        finally:
            buffer_clear(&plain)
        lock(&self.mutex)
        self.being_encrypted = 0
        if self.status.output < SHUT:
            buffer_append(&self.unsent, PyBytes_AS_STRING(wire), PyBytes_GET_SIZE(wire))
        if last:
            self.is_encrypted = False
        self.write()
        unlock(&self.mutex)
        return 0

    cdef void shut_output(self) noexcept nogil:
        """Take no more replies, and shut the sending side once the earlier ones have left."""
        lock(&self.mutex)
        self.mute()
        self.write()
        unlock(&self.mutex)

    cdef void release_successor(self) noexcept nogil:
        lock(&self.mutex)
        cdef void* successor = self.successor
        self.successor = NULL
        unlock(&self.mutex)
        if successor != NULL:
            (<Outbound>successor).notify(PREDECESSOR_DONE)

    cdef void end_input(self, const char* reason) noexcept nogil:
        """Every frame has been posted."""
        lock(&self.mutex)
        self.note_reason(reason)
        self.apply(INPUT_ENDED)
        self.input_bytes = 0
        self.update()
        unlock(&self.mutex)
        self.release_successor()

    cdef Status finish(self) noexcept nogil:
        """After the end of input: shut the sending side once every frame has its answer."""
        lock(&self.mutex)
        if self.status.pending:
            self.call_reader_at = 0
        elif self.status.output <= MUTED:
            # Also if a failed frame has muted it: its turn's flush would not call us back.
            self.mute()
            self.write()
        cdef Status status = self.status
        unlock(&self.mutex)
        return status

    cdef void give_up(self, const char* reason) noexcept nogil:
        """Stop waiting for the peer. Frames that have arrived are still handled."""
        lock(&self.mutex)
        reset_on_close(self.fd)
        if self.unsent.size:
            self.close_reason[0] = 0  # Lost replies matter more than why it began to close.
        self.note_reason(reason)
        self.kill()
        self.update()
        unlock(&self.mutex)
        self.ask_to_stop(READ_WHAT_ARRIVED, reason)

    cdef void close_socket(self) noexcept nogil:
        lock(&self.mutex)
        unistd.close(self.fd)
        self.fd = -1
        self.kill()
        self.update()
        unlock(&self.mutex)

    cdef void close(self) noexcept nogil:
        """After close_socket(). No call reaches the reader from here on."""
        lock(&self.mutex)
        self.has_reader = False
        self.kill()  # Under UDP there was no socket to close.
        self.apply(CLOSE)
        self.update()  # A flush that the watchdog still owes may never come.
        unlock(&self.mutex)
        self.hub.reader_wakeups.withdraw(&self.reader_call)

    # With the lock held

    cdef bint apply(self, Event event) noexcept nogil:
        """The only place where the state changes. False, with no change, if it is not allowed."""
        cdef State state = next_state(self.status.state, event)
        if state != INVALID:
            self.status.state, self.status.is_held = state, is_held(state)
        return state != INVALID

    cdef void request_stop(self, Stop stop, const char* reason) noexcept nogil:
        self.note_reason(reason)
        if stop > self.status.stop:
            self.status.stop = stop
            self.call_reader()

    cdef bint queue(self, const char* data, Py_ssize_t size) noexcept nogil:
        buffer_append(&self.plaintext if self.is_encrypted else &self.unsent, data, size)
        return self.end_reply(size)

    cdef bint end_reply(self, Py_ssize_t size) noexcept nogil:
        """A whole reply has joined the output. False if it is a datagram that could not leave."""
        cdef Buffer* output
        if peek(&self.hub.is_tapped) and size:
            output = &self.plaintext if self.is_encrypted else &self.unsent
            record(self.hub, peek(&self.tap_stream), SENT, output.data + output.size - size, size,
                   NULL, 0)
        if self.return_path == NULL or not self.unsent.size:
            return True
        cdef bint is_sent = send_datagram(self.return_path.fd, &self.return_path.route,
                                          self.unsent.data, self.unsent.size)
        buffer_clear(&self.unsent)
        tally(&self.hub.dropped_replies, not is_sent)
        return is_sent

    cdef bint takes_reply(self) noexcept nogil:
        if self.status.superseded and self.is_full(0):
            self.mute()  # Its frames cannot wait for it to read: the new connection is behind them.
        if self.status.output != OPEN and self.reader_call.member != NULL:  # Or it is a stand-in.
            tally(&self.hub.dropped_replies, 1)
        if self.status.output == MUTED or self.status.output == SHUT:
            # The peer waits for a reply that cannot come. Only a new connection can give it one.
            self.request_stop(DRAIN, b"handler-error")
        return self.status.output == OPEN

    cdef void note_failure(self, Frame* frame) noexcept nogil:
        """Send no more. Close, if this shows that the peer is waiting for a reply all the same."""
        if self.return_path != NULL:
            return
        cdef uint64_t failed_hash = frame_hash(frame)
        cdef bint is_resent = (self.status.delivery == UNKNOWN
                               and failed_hash == self.last_failed_hash)
        self.last_failed_hash = failed_hash
        if self.status.output != OPEN and (is_resent or self.status.delivery == ACKNOWLEDGED):
            self.request_stop(DRAIN, b"handler-error")
        self.mute()

    cdef void retire(self, Frame* frame) noexcept nogil:
        link_remove(&frame.on_outbound)
        self.status.pending -= 1
        self.status.pending_bytes -= frame_cost(frame)
        self.early_bytes -= frame.reply_size
        free_frame(frame)

    cdef void release_replies(self) noexcept nogil:
        """Queue the replies that were waiting for the frame just finished."""
        cdef Frame* frame = <Frame*>self.frames.next.member
        while frame != NULL and frame.progress != UNFINISHED:
            if frame.progress == FAILED:
                self.note_failure(frame)
            elif frame.reply_size and self.takes_reply():
                self.queue(frame.reply, frame.reply_size)
            self.retire(frame)
            frame = <Frame*>self.frames.next.member
        if self.status.pending <= self.call_reader_at:
            self.call_reader_at = -1
            self.call_reader()
        if self.output_bytes() >= EAGER_FLUSH_BYTES:
            self.write()

    cdef void write(self) noexcept nogil:
        cdef Py_ssize_t sent
        cdef bint was_blocked = self.status.blocked_since != 0
        if self.unsent.size:
            sent = send(self.fd, self.unsent.data, self.unsent.size)
            if sent < 0 and not would_block():
                self.status.was_reset = errno != EPIPE  # EPIPE: the peer had closed in good order.
                if errno == ETIMEDOUT:
                    self.note_reason(b"keepalive-timeout")
                self.kill()
                self.call_reader()
            else:
                buffer_consume(&self.unsent, max(sent, 0))
                if not self.unsent.size:
                    self.status.blocked_since = 0
                elif sent > 0 or not was_blocked:
                    self.status.blocked_since = now()
                if self.unsent.size and not was_blocked:
                    self.call_reader()
        if self.is_encrypted:
            if self.plaintext.size or self.status.output == MUTED:
                self.status.wants_encryption = True
                self.call_reader()
        elif self.status.output == MUTED and not self.unsent.size:
            shutdown(self.fd, SHUT_WR)
            self.status.output = SHUT
        self.update()

    cdef void mute(self) noexcept nogil:
        if self.status.output == OPEN:
            self.status.output = MUTED

    cdef void kill(self) noexcept nogil:
        if self.unsent.size or self.plaintext.size:
            tally(&self.hub.dropped_replies, 1)  # At least: their boundaries are not kept.
        self.status.output = DEAD
        self.status.blocked_since = 0
        buffer_clear(&self.unsent)
        buffer_clear(&self.plaintext)

    cdef void update(self) noexcept nogil:
        """Bring what follows from the sizes up to date: the budget, and the parked mailboxes."""
        cdef Py_ssize_t output = self.output_bytes() + self.early_bytes
        cdef Py_ssize_t total = self.input_bytes + self.status.pending_bytes + output
        if total != self.charged:
            tally(&self.hub.buffered.value, total - self.charged)
            self.charged = total
        poke(&self.backed_up, self.status.blocked_since != 0 or output >= EAGER_FLUSH_BYTES)
        if is_linked(&self.parked) and (
            self.status.output != OPEN or self.status.superseded or not self.is_full(0)
        ):
            while is_linked(&self.parked):
                (<Mailbox>pop_first(&self.parked)).requeue()

    cdef Py_ssize_t output_bytes(self) noexcept nogil:
        return self.unsent.size + self.plaintext.size + self.being_encrypted

    cdef bint is_full(self, Py_ssize_t early_bytes) noexcept nogil:
        return self.output_bytes() + early_bytes >= MAX_UNSENT_BYTES or (
            # Under TLS the socket has yet to be offered what waits to be encrypted.
            (self.status.blocked_since != 0 or self.output_bytes() >= EAGER_FLUSH_BYTES)
            and self.hub.over_budget()
        )

    cdef void note_reason(self, const char* reason) noexcept nogil:
        if not self.close_reason[0]:
            strncpy(self.close_reason, reason, sizeof(self.close_reason) - 1)

    cdef void call_reader(self) noexcept nogil:
        if self.has_reader:
            self.hub.reader_wakeups.notify(&self.reader_call)


def post_replay(Mailbox mailbox not None, Outbound stand_in not None, handler, bytes data not None):
    """Post a frame that was read long ago. `stand_in` has no socket, and carries nothing else."""
    cdef Frame* frame = new_frame(MESSAGE, <void*>stand_in, data, len(data), now(), 0)
    stand_in.handler = handler
    stand_in.framer = Lines()  # Any will do, since its reply is dropped.
    stand_in.status.output, stand_in.status.state = DEAD, CLOSED
    stand_in.expect(chain_of(frame), 0, False)
    mailbox.post(chain_of(frame))
    mailbox.hub.waking.one_id_queued()


cdef void flush_deferred(Hub hub) noexcept nogil:
    cdef Link waiting
    cdef void* outbound
    link_init(&waiting, NULL)
    lock(&hub.unflushed_mutex)
    link_extend(&waiting, &hub.unflushed)
    while is_linked(&waiting):
        outbound = pop_first(&waiting)
        # Cleared first: whoever queues a reply and still sees it set knows this flush is to come.
        store(&(<Outbound>outbound).will_flush, False)
        hub.being_flushed = outbound
        unlock(&hub.unflushed_mutex)
        (<Outbound>outbound).flush()
        lock(&hub.unflushed_mutex)
        hub.being_flushed = NULL
    unlock(&hub.unflushed_mutex)


cdef inline char* copy_in(char* target, bytes data) noexcept:
    if PyBytes_GET_SIZE(data):
        memcpy(target, PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))
    return target + PyBytes_GET_SIZE(data)
