"""The input of one connection: read, frame and post, for as long as there is room.

    socket -> stream filter (PROXY, TLS) -> framer -> identify -> mailbox

Only the reader thread runs this. It needs no GIL, except in steps that are written in Python.
Overload pauses reading and never drops. A connection pauses when

- its device has device_backlog frames waiting, or it has 1 MiB of them itself;
- the server's budget is spent and it has any frame waiting. One with none still gets a
  ration, so that those who filled the budget do not stall the rest;
- its state waits for a handshake thread, a hook, a cluster, or an older connection of the device;
- the hub has halted.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from cpython.ref cimport Py_INCREF
from libc.errno cimport ETIMEDOUT, errno
from libc.stdio cimport snprintf
from libc.stdlib cimport free
from libc.string cimport memcpy, strcpy, strlen

from bucketwheel.fastcore.buffer cimport buffer_append, buffer_clear, buffer_consume
from bucketwheel.fastcore.outbound cimport (
    ACKNOWLEDGED, DRAIN, DRAIN_SILENCE_MILLISECONDS, ONE_WAY, READ_NO_MORE, READ_WHAT_ARRIVED,
    REFUSE_INPUT, SHUT, UNKNOWN
)
from bucketwheel.fastcore.frame cimport (
    FAULT, LOGIN, MESSAGE, Slab, chain_extend, chain_of, frame_data, frame_hash, new_frame,
    new_message
)
from bucketwheel.fastcore.framers.framing cimport (
    BROKEN, CLEAN_END, FRAME, MORE_MAY_COME, NEED_MORE, NOISE, TIMED_OUT, Framer, Outcome,
    for_one_stream
)
from bucketwheel.fastcore.hub cimport RATION_BYTES
from bucketwheel.fastcore.lifecycle cimport AWAITING_LOGIN, HANDSHAKE, LOGIN_RETURNED, READING
from bucketwheel.fastcore.links cimport link_init, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    MILLISECOND, SECOND, exchange, fetch_add, load, lock, now, peek, store, tally, unlock
)
from bucketwheel.fastcore.sockets cimport (
    MSG_PEEK, is_readable, recv, refuse_more_input, segment_size, unread, would_block
)
from bucketwheel.fastcore.tap cimport (
    FRAGMENT, LEFTOVER, LOGIN_FRAME, NAMED, RECEIVED, UNDECIDED, WAITING, WHOLE_FRAME, record
)

cdef enum:
    MAX_PENDING_BYTES = 1 << 20
    DEVICE_RATION_BYTES = 32 << 10  # A quarter of what the kernel holds for a socket anyway.
    SMALLEST_SEGMENT_BYTES = 512
    RATION_FRAMES = 16
    REPORTS_AT_ONCE = 512

cdef int64_t DRAIN_SILENCE = <int64_t>DRAIN_SILENCE_MILLISECONDS * MILLISECOND
cdef int64_t DRAIN_STEADY = 2 * SECOND


cdef class Inbound:
    def __init__(self, Outbound outbound not None, Mailbox login_mailbox not None,
                 stream_filter=None):
        """Call serve() before the reader has it. A stream filter may call it again."""
        self.hub = outbound.hub
        self.outbound = outbound
        self.login_mailbox = self.mailbox = login_mailbox
        self.stream_filter = stream_filter
        outbound.is_encrypted = stream_filter is not None and stream_filter.encrypts
        self.left_to_read = -1
        self.needs_input = True
        self.reason = b"closed"
        self.watch.owner = outbound.reader_call.member = <void*>self
        link_init(&self.everyone, <void*>self)
        link_init(&self.login, <void*>self)
        link_init(&self.due, <void*>self)
        link_init(&self.grant_link, <void*>self)
        self.progress_report.inbound = self.close_report.inbound = <void*>self
        self.close_report.closed = True
        link_init(&self.progress_report.link, &self.progress_report)
        link_init(&self.close_report.link, &self.close_report)

    def __dealloc__(self):
        buffer_clear(&self.input)

    def serve(self, handler, Framer framer not None, *, bint uses_login, bint resends,
              bint replies_in_order, identify, bint identifies_once, bint reports_first_bytes,
              bint has_secrets=False):
        """Frames go to login_mailbox until admit(), or to the mailbox that identify() returns."""
        cdef Outbound outbound = self.outbound
        outbound.framer = for_one_stream(framer)
        outbound.handler = handler
        outbound.uses_login = uses_login
        outbound.uses_identify = identify is not None and not identifies_once
        outbound.replies_in_order = replies_in_order
        self.identify, self.identifies_once = identify, identifies_once
        self.reports_first_bytes = reports_first_bytes
        self.has_secrets = has_secrets
        lock(&outbound.mutex)
        outbound.status.delivery = UNKNOWN if resends else ONE_WAY
        unlock(&outbound.mutex)

    def prepare(self, Framer framer not None):
        """Copy the framer now, because that can raise and switch_framing() must not."""
        self.other_framer = for_one_stream(framer)

    def switch_framing(self):
        """Leave the login's framing, if it had its own. Call before reading resumes."""
        if self.other_framer is not None:
            self.outbound.framer, self.other_framer = self.other_framer, self.outbound.framer
            self.cursor.mode = 0

    def admit(self, Mailbox mailbox not None, bytes first_frame):
        """Send later frames to the device's mailbox. Call before reading resumes."""
        self.mailbox = mailbox
        if peek(&self.hub.is_tapped):
            self.tap_name(NULL)
        if first_frame is not None:
            self.first_frame = new_frame(MESSAGE, <void*>self.outbound, first_frame,
                                         len(first_frame), self.read_at, 0)

    def same_logins_ahead(self):
        """How many logins with the same bytes were read before ours, and have yet to return."""
        cdef Py_ssize_t count = 0
        lock(&self.hub.mutex)
        cdef Link* link = self.hub.logins.next  # Few are ahead, since logins start in this order.
        while link != &self.login:
            count += (<Inbound>link.member).login_hash == self.login_hash
            link = link.next
        unlock(&self.hub.mutex)
        return count

    @property
    def last_login_hash(self):
        """Of the bytes, and the same in every process. None until a login has been read."""
        lock(&self.hub.mutex)
        cdef bint has_one = self.login_number != 0
        cdef uint64_t login_hash = self.login_hash
        unlock(&self.hub.mutex)
        return login_hash if has_one else None

    @property
    def was_cut_off(self):
        """Once it has closed: whether the peer ended its input before we stopped reading."""
        return self.source == CUT_OFF and not self.is_shutting

    @property
    def lost_input(self):
        """Once it has closed: whether a drain discarded frames that the peer will not resend."""
        return (self.status.stop == DRAIN and self.status.delivery != ACKNOWLEDGED
                and self.last_state == READING
                and self.thrown_away > self.unfinished + self.withheld)

    @property
    def first_bytes(self):
        """The start of what the device has sent, by which its protocol can be told."""
        return self.first[:load(&self.first_size)]

    @property
    def has_filter(self):
        """Only before the reader has it."""
        return self.stream_filter is not None

    @property
    def finished_handshake(self):
        """Once it has closed."""
        return self.last_state != HANDSHAKE

    def end_login(self):
        """Call this when the login hook has returned, whatever it said."""
        lock(&self.hub.mutex)
        link_remove(&self.login)
        unlock(&self.hub.mutex)
        self.outbound.notify(LOGIN_RETURNED)

    cdef void advance(self, bint readable, char* scratch) noexcept nogil:
        """Do all that can be done now, with at most one read."""
        cdef Frame* first_frame
        cdef Py_ssize_t allowance = 0
        self.status = self.outbound.look()
        if self.filter_is_busy and not self.status.is_held:
            self.resume_filter()
        if self.login_is_late and self.status.state == AWAITING_LOGIN:
            self.login_is_late = False
            self.outbound.ask_to_stop(REFUSE_INPUT, b"login-timeout")
            self.status = self.outbound.look()
        self.apply_stop_request()
        if not self.status.is_held:
            self.needs_gil = (self.stream_filter is not None or self.identify is not None
                              or self.outbound.framer.needs_gil
                              or peek(&self.outbound.pending_commands))
            if self.first_frame != NULL:
                first_frame, self.first_frame = self.first_frame, NULL
                self.route(first_frame, self.input.size)
            if not self.needs_input:
                self.frame_input()

        if self.grant == USED and (
            not self.status.pending or self.hub.frame_ration() > RATION_BYTES
        ):
            self.release_grant()  # Its frame's memory is free again, or there is more to be had.

        if self.needs_input and self.source == FLOWING:
            allowance = self.allowance()
            if allowance and (readable or self.left_to_read == 0):
                self.read(allowance, scratch)
                self.apply_stop_request()

        if self.filter_is_busy:
            self.set_paused(True)  # The end of the step calls the reader.
        elif self.needs_input and self.source != FLOWING and not self.status.is_held:
            self.end()
        else:
            self.set_paused(not (self.needs_input and self.source == FLOWING and self.allowance()))
            if self.paused and not self.status.is_held and self.status.pending:
                self.outbound.call_reader_when(self.status.pending // 2)
            elif not self.status.is_held and (not self.needs_input or self.left_to_read == 0
                                              and not self.paused):
                self.hub.reader_wakeups.notify(&self.outbound.reader_call)

    cdef void resume_filter(self) noexcept nogil:
        self.read_at = self.clock  # The peer was waiting for us, so it has not been silent.
        with gil:
            self.unfilter(b"", 0)
        self.needs_input = not self.input.size
        self.status = self.outbound.look()  # The filter may have started the connect hook.

    cdef void apply_stop_request(self) noexcept nogil:
        """Act on what other threads have asked for."""
        if self.status.stop == DRAIN:
            if self.source == FLOWING:
                self.follow_drain()
        elif self.status.stop == READ_WHAT_ARRIVED and self.left_to_read < 0:
            self.left_to_read = unread(self.outbound.fd)
        elif self.status.stop >= READ_NO_MORE and self.source == FLOWING:
            self.source = STOPPED
        if self.status.stop == REFUSE_INPUT:
            self.source = STOPPED
            self.needs_input = True

    cdef void follow_drain(self) noexcept nogil:
        """Decide when to stop reading. A peer that will resend loses nothing, whenever that is.

        Any other is read until it closes, falls silent, or proves to be a steady sender with
        nothing queued. Then the socket is shut, which makes its next write but one fail, and what
        had arrived by then is read too.
        """
        cdef int fd = self.outbound.fd
        if not self.draining_since:
            if self.status.is_held:
                return
            self.draining_since = self.clock
        if (self.clock - self.draining_since > self.hub.drain_timeout
                or self.status.delivery == ACKNOWLEDGED and not self.is_shutting):
            if self.left_to_read < 0:
                self.left_to_read = unread(fd)
            return
        if not self.is_shutting:
            self.left_to_read = -1  # It may have seemed to resend, until a frame got no reply.
            if (not self.needs_input or self.status.is_held or not self.drain_may_end(self.clock)
                    or is_readable(fd)):
                return
            if self.status.pending and self.clock - self.read_at >= DRAIN_SILENCE:
                # Stay open for the replies, but let a newer connection's frames follow ours.
                self.outbound.release_successor()
                return
            self.is_shutting = True
            self.outbound.shut_output()
        # Under TLS close_notify has to leave first.
        if self.left_to_read < 0 and self.outbound.look().output >= SHUT:
            refuse_more_input(fd)
            self.left_to_read = unread(fd)

    cdef void observe_pace(self, int64_t gap, Py_ssize_t size, Py_ssize_t most) noexcept nogil:
        """Tell a steady sender from an upload on a slow link, by a read and the gap before it.

        A steady sender writes whole frames, so the gaps fall between frames. An upload is cut into
        full segments wherever they end, so the gaps fall in mid-frame.
        """
        cdef int segment = segment_size(self.outbound.fd)
        if size == most or self.was_paused and size >= RATION_BYTES or (
            segment and size % segment == 0
        ):
            self.idleness = -DRAIN_SILENCE
        else:
            self.idleness += -gap if self.input.size or self.withheld else gap
            self.idleness = max(-DRAIN_SILENCE, min(self.idleness, DRAIN_SILENCE))

    cdef bint drain_may_end(self, int64_t time) noexcept nogil:
        """Whether the peer is silent or a steady sender, provided that nothing is unread."""
        if time - self.read_at >= DRAIN_SILENCE:
            return True
        cdef int64_t overdue = time - self.draining_since - DRAIN_STEADY
        if overdue < 0:
            return False
        if self.status.state == HANDSHAKE or self.status.state == AWAITING_LOGIN:
            return True
        if self.idleness <= 0 or self.input.size or self.withheld:
            return False
        # A moment with no reply owed is best, but its handler may never be idle.
        return not self.status.pending or (
            self.status.delivery == ONE_WAY and overdue > DRAIN_SILENCE
        )

    cdef bint read_ahead(self, char* scratch) noexcept nogil:
        """Read into memory, with or without room to post. Returns whether the socket can close."""
        cdef Py_ssize_t size
        cdef int fd = self.outbound.fd
        while self.source == FLOWING:
            if is_readable(fd):
                if self.hub.over_budget() or self.input.size >= MAX_READ_AHEAD_BYTES:
                    return False
                size = self.receive(READ_BYTES, scratch)
                self.keep(scratch, size)
                self.needs_input &= not size
                self.outbound.expect(Chain(NULL, NULL, 0), self.input.size, False)
                if self.input.size >= MAX_READ_AHEAD_BYTES:
                    self.hub.loop_wakeups.notify(&self.progress_report.link)
            elif self.is_shutting:
                self.source = STOPPED
            elif self.clock - self.bulk_read_at < DRAIN_SILENCE:  # More may be on its way.
                return False
            else:
                self.is_shutting = True
                refuse_more_input(fd)
        return True

    cdef Py_ssize_t room(self) noexcept nogil:
        """How many more frames may be posted."""
        cdef Py_ssize_t pending = self.status.pending
        if (self.status.is_held or self.status.pending_bytes >= MAX_PENDING_BYTES
                or self.status.stop == REFUSE_INPUT):
            return 0
        cdef Py_ssize_t of_device = peek(&self.mailbox.length) + peek(&self.mailbox.held_frames)
        cdef Py_ssize_t room = self.hub.device_backlog - max(pending, of_device)
        if self.hub.over_budget():
            room = 0 if pending else min(room, RATION_FRAMES)
        # Allow one frame even if other connections have filled the mailbox, because only the end of
        # one of this connection's own frames resumes its reading.
        return max(room, 0 if pending else 1)

    cdef Py_ssize_t ration(self) noexcept nogil:
        """How much of an unfinished frame it may hold while the budget is spent."""
        cdef Py_ssize_t least = DEVICE_RATION_BYTES if self.status.state == READING else 0
        return max(self.hub.frame_ration(), least)

    cdef Py_ssize_t allowance(self) noexcept nogil:
        """How many bytes may be read."""
        if not self.room() or self.clock > load(&self.hub.halts_at) and self.left_to_read != 0:
            return 0
        if self.status.state == HANDSHAKE and self.outbound.is_encrypted:
            return RATION_BYTES  # What waits for a handshake thread is outside the budget.
        if not self.hub.over_budget():
            self.release_grant()
            return READ_BYTES
        if self.input.size < RATION_BYTES:
            return RATION_BYTES
        cdef Py_ssize_t left = self.ration() - self.input.size
        if left > 0 and self.grant == WANTED:
            self.release_grant()
        elif left <= 0 and self.grant == NOT_WANTED:
            # With all memory spent on unfinished frames, none would finish. So one at a time may.
            if self.hub.grant_holder == NULL:
                self.take_grant()
            else:
                self.grant = WANTED
                link_last(&self.hub.grant_queue, &self.grant_link)
        if self.grant == GRANTED:
            left = READ_BYTES
        # Reads grow with the frame, so that little is read beyond its end.
        return 0 if left <= 0 else min(max(left, RATION_BYTES), self.input.size, READ_BYTES)

    cdef void take_grant(self) noexcept nogil:
        self.hub.grant_holder = <void*>self
        self.grant = GRANTED
        self.grant_progress_bytes, self.grant_progress_at = self.received, now()

    cdef void release_grant(self) noexcept nogil:
        """Stop waiting for the grant, or pass it to the connection that has waited longest."""
        if self.grant == NOT_WANTED:
            return
        self.grant = NOT_WANTED
        link_remove(&self.grant_link)
        if self.hub.grant_holder != <void*>self:
            return
        cdef void* following = pop_first(&self.hub.grant_queue)
        self.hub.grant_holder = NULL
        if following != NULL:
            (<Inbound>following).take_grant()
            self.hub.reader_wakeups.notify(&(<Inbound>following).outbound.reader_call)

    cdef void read(self, Py_ssize_t most, char* scratch) noexcept nogil:
        cdef Py_ssize_t size, used
        if self.left_to_read == 0:
            # All that had arrived is read. Only look whether the peer's own end had arrived too.
            size = 1 if self.is_shutting else recv(self.outbound.fd, scratch, 1, MSG_PEEK)
            if size > 0 or (size < 0 and would_block()):
                self.source = STOPPED
            else:
                self.peer_ended(size)
            return
        if self.left_to_read > 0:
            most = min(most, self.left_to_read)
        size = self.receive(most, scratch)
        if not size:
            return
        self.set_paused(False)
        self.heard_at = self.clock
        if self.left_to_read > 0:
            self.left_to_read -= size
        if self.stream_filter is None and not self.input.size:
            used = self.cut_frames(scratch, size)
            buffer_append(&self.input, scratch + used, size - used)
            return
        cdef bint is_filtered = self.stream_filter is not None
        self.keep(scratch, size)
        if is_filtered:
            self.status = self.outbound.look()  # The filter may have started the connect hook.
        self.frame_input()

    cdef Py_ssize_t receive(self, Py_ssize_t most, char* scratch) noexcept nogil:
        """Returns how many bytes came, which is 0 at the end of input too."""
        cdef Py_ssize_t size = recv(self.outbound.fd, scratch, most, 0)
        if size <= 0:
            if size == 0 or not would_block():
                self.peer_ended(size)
            return 0
        if self.stream_filter is None:
            if self.received < FIRST_BYTES:
                self.note_first_bytes(scratch, size)
            self.received += size
            if peek(&self.hub.is_tapped):
                self.tap(RECEIVED, scratch, size)
        cdef int64_t time = now()
        if self.draining_since:
            self.observe_pace(time - self.read_at, size, most)
        self.read_at = time
        if size >= SMALLEST_SEGMENT_BYTES:
            self.bulk_read_at = time
        self.was_paused = False
        return size

    cdef void note_first_bytes(self, const char* data, Py_ssize_t size) noexcept nogil:
        cdef Py_ssize_t known = peek(&self.first_size)
        size = min(size, FIRST_BYTES - known)
        memcpy(self.first + known, data, size)
        store(&self.first_size, known + size)
        if self.reports_first_bytes and size and not known:
            self.hub.loop_wakeups.notify(&self.progress_report.link)

    cdef void keep(self, const char* data, Py_ssize_t size) noexcept nogil:
        """Add bytes from the socket to the input, through the filter if there is one."""
        if self.stream_filter is None:
            buffer_append(&self.input, data, size)
        elif size:
            with gil:
                self.unfilter(data, size)

    cdef void peer_ended(self, Py_ssize_t result) noexcept nogil:
        """Given what recv() returned: 0, or -1 with errno set."""
        cdef bint has_timed_out = result and errno == ETIMEDOUT
        self.peer_is_done = True
        if self.is_shutting:  # The end that a read sees now is our own doing.
            self.source = STOPPED
            return
        self.source = CUT_OFF
        if result or self.outbound.look().was_reset:
            self.reason = b"reset"
            if has_timed_out:
                self.reason = b"keepalive-timeout"
            self.outbound.give_up(self.reason)
            return
        self.reason = b"eof"
        # Under TLS only close_notify is a clean end: anyone on the way can forge a FIN.
        if self.stream_filter is None:
            self.ending = CLEAN_END
            if self.input.size and self.needs_input:
                self.frame_input()

    cdef void unfilter(self, const char* data, Py_ssize_t size) noexcept:
        cdef bytes plain = self.stream_filter.incoming(data[:size])
        buffer_append(&self.input, PyBytes_AS_STRING(plain), PyBytes_GET_SIZE(plain))
        self.note_first_bytes(plain, len(plain))
        if peek(&self.hub.is_tapped):
            self.tap(RECEIVED, plain, len(plain))
        self.received += len(plain)  # A header or a handshake alone is still only a probe.
        self.withheld = self.stream_filter.withheld
        self.filter_is_busy = self.stream_filter.is_busy
        if self.stream_filter.encrypts:
            self.outbound.encrypt(self.stream_filter)
        if self.stream_filter.failure:
            self.check_filter_failure()
        elif self.stream_filter.ended:
            self.source, self.ending, self.reason = CUT_OFF, CLEAN_END, b"eof"
            self.peer_is_done = True
        elif self.stream_filter.ready and not self.stream_filter.encrypts:
            self.stream_filter = None

    cdef void check_filter_failure(self) noexcept:
        if self.stream_filter.failure and self.source == FLOWING:
            self.outbound.stop_reading(self.stream_filter.failure)
            self.source, self.reason = CUT_OFF, b"the stream broke"
        if self.stream_filter.failure and self.outbound.is_encrypted:
            self.outbound.stop_sending()  # No reply can be encrypted now, so count them as dropped.

    cdef void discard(self, const char* data, Py_ssize_t size) noexcept nogil:
        """Count what comes after the end of input. Under TLS that may be only close_notify."""
        if self.stream_filter is not None and self.last_state != HANDSHAKE:
            with gil:
                if not self.stream_filter.failure:
                    plain = <bytes>self.stream_filter.incoming(data[:size])
                    size, self.withheld = len(plain), self.stream_filter.withheld
                    if peek(&self.hub.is_tapped):
                        self.tap(FRAGMENT, plain, size)
        elif self.stream_filter is None and peek(&self.hub.is_tapped):
            self.tap(FRAGMENT, data, size)
        self.throw_away(size)

    cdef void frame_input(self) noexcept nogil:
        buffer_consume(&self.input, self.cut_frames(self.input.data, self.input.size))
        if self.needs_input and self.ending == TIMED_OUT:
            self.ending = MORE_MAY_COME
            if self.input.size:  # The framer could not resynchronise.
                self.source, self.reason = CUT_OFF, b"frame-timeout"

    cdef Py_ssize_t cut_frames(self, const char* data, Py_ssize_t size) noexcept nogil:
        """Post the frames in data for which there is room. Returns how many bytes that used."""
        cdef Chain frames = Chain(NULL, NULL, 0)
        cdef Py_ssize_t room = self.room(), used = 0
        cdef bint is_login, asked = load(&self.outbound.pending_commands)
        cdef bint taps_cuts = self.has_secrets and peek(&self.hub.is_tapped)
        cdef Outcome outcome = FRAME
        cdef Frame* frame
        cdef Slab* slab = NULL
        cdef Cut cut
        while used < size and frames.length < room:
            outcome = self.outbound.framer.cut(&self.cursor, data + used, size - used, self.ending,
                                               &cut)
            if outcome == NEED_MORE or outcome == BROKEN:
                break
            if taps_cuts:
                self.tap_cut(outcome, data + used, &cut)
            used += cut.used
            if outcome == NOISE:
                tally(&self.hub.discarded_bytes, cut.used)
                if not fetch_add(&self.skipped, cut.used):
                    self.hub.loop_wakeups.notify(&self.progress_report.link)
            elif outcome == FRAME:
                if self.grant != NOT_WANTED:
                    if self.grant == GRANTED:
                        self.grant = USED
                    elif self.grant == WANTED:
                        self.release_grant()
                is_login = self.status.state == AWAITING_LOGIN
                if is_login or self.identify is not None or asked:
                    frame = new_frame(LOGIN if is_login else MESSAGE, <void*>self.outbound,
                                      cut.frame, cut.size, self.read_at, 0)
                    self.route(frame, size - used)
                    room = self.room()
                else:
                    frame = new_message(
                        &slab, min(room - frames.length, 1 + (size - used) // cut.used),
                        <void*>self.outbound, cut.frame, cut.size, self.read_at
                    )
                    chain_extend(&frames, chain_of(frame))
        if frames.length:
            self.post(frames, self.mailbox, size - used)
        elif not self.status.is_held:
            self.status = self.outbound.expect(frames, size - used, False)
        if taps_cuts and outcome == NEED_MORE:
            self.tap_waiting(size - used)
        elif taps_cuts and outcome == BROKEN:
            self.tap(LEFTOVER, data + used, size - used)
        if outcome == BROKEN:
            self.break_off(data + used, size - used, &cut)
            used = size
        self.needs_input = used == size or outcome == NEED_MORE
        return used

    cdef void route(self, Frame* frame, Py_ssize_t input_bytes) noexcept nogil:
        if frame.kind == LOGIN:
            self.logins += 1
            self.note_login(frame)
            self.post(chain_of(frame), self.login_mailbox, input_bytes)
        elif self.identify is None and not load(&self.outbound.pending_commands):
            self.post(chain_of(frame), self.mailbox, input_bytes)
        else:
            with gil:
                if self.find_mailbox(frame):
                    self.post(chain_of(frame), self.mailbox, input_bytes)
                else:
                    free(frame)
                    self.status = self.outbound.look()  # The app may have closed it too.

    cdef bint find_mailbox(self, Frame* frame) noexcept:
        """Set `mailbox`. False if the app refuses the frame, or it is a command's answer."""
        try:
            if self.identify is not None:
                mailbox = self.identify(frame_data(frame)[:frame.size])
                if mailbox is None:
                    return False
                self.mailbox, self.has_named_device = mailbox, True
                if peek(&self.hub.is_tapped):
                    self.tap_name(frame)
                if self.identifies_once:
                    self.identify = None
        except BaseException as error:
            self.mailbox = self.login_mailbox
            frame.kind = FAULT
            frame.payload = <void*>error
            Py_INCREF(error)
        return frame.kind != MESSAGE or not self.is_answer(frame)

    cdef bint is_answer(self, Frame* frame) noexcept:
        with cython.critical_section(self.mailbox):
            pending_command = self.mailbox.pending_command
        return pending_command is not None and pending_command(
            self.outbound.connection, frame_data(frame)[:frame.size], frame.arrived_at / 1e9
        )

    cdef void note_login(self, Frame* frame) noexcept nogil:
        cdef uint64_t login_hash = frame_hash(frame)
        lock(&self.hub.mutex)
        self.login_hash = login_hash
        self.hub.logins_read += 1
        self.login_number = self.hub.logins_read
        link_last(&self.hub.logins, &self.login)
        unlock(&self.hub.mutex)

    cdef void post(self, Chain frames, Mailbox mailbox, Py_ssize_t input_bytes) noexcept nogil:
        self.status = self.outbound.expect(frames, input_bytes, frames.first.kind == LOGIN)
        mailbox.post(frames)

    cdef void post_fault(self, const char* data, Py_ssize_t size, const char* problem,
                         void* error) noexcept nogil:
        """Hand bytes that make no frame to the error hook, behind the frames before them."""
        cdef Frame* frame = new_frame(FAULT, <void*>self.outbound, data, size, self.clock,
                                      strlen(problem) + 1)
        strcpy(frame_data(frame) + size, problem)
        frame.payload = error
        self.had_fault = True
        tally(&self.hub.discarded_bytes, size)
        # Under identify they are no device's, and the last one named may have gone offline.
        if self.identify is None:
            self.post(chain_of(frame), self.mailbox, 0)
        else:
            self.post(chain_of(frame), self.login_mailbox, 0)

    cdef void break_off(self, const char* data, Py_ssize_t size, Cut* cut) noexcept nogil:
        self.source = STOPPED
        self.outbound.ask_to_stop(READ_NO_MORE, b"framing-error")
        if not self.outbound.framer.needs_gil:
            self.post_fault(data, size, cut.problem, NULL)
            return
        with gil:
            error = self.outbound.framer.failure(cut)
            Py_INCREF(error)
            self.post_fault(data, size, b"", <void*>error)

    cdef void end(self) noexcept nogil:
        cdef char[96] problem
        if peek(&self.hub.is_tapped):
            self.tap(LEFTOVER, self.input.data, self.input.size)
            if self.withheld:
                with gil:
                    undecided = <bytes>self.stream_filter.undecided
                    self.tap(UNDECIDED, undecided, len(undecided))
        if self.input.size and self.source == CUT_OFF:
            snprintf(problem, sizeof(problem), "the last frame is unfinished after %zd bytes (%s)",
                     self.input.size, self.reason)
            self.post_fault(self.input.data, self.input.size, problem, NULL)
        else:
            self.unfinished = self.input.size if self.status.stop == DRAIN else 0
            self.throw_away(self.input.size)
        buffer_clear(&self.input)
        self.set_paused(False)
        self.release_grant()
        self.ended, self.last_state = True, self.status.state
        self.outbound.end_input(self.reason)
        if load(&self.outbound.pending_commands):
            with gil:
                self.outbound.connection._input_ended()

    cdef void throw_away(self, Py_ssize_t size) noexcept nogil:
        self.thrown_away += size
        tally(&self.hub.discarded_bytes, size)

    cdef void set_paused(self, bint paused) noexcept nogil:
        if paused == self.paused:
            return
        self.paused = paused
        tally(&self.hub.paused_connections, 1 if paused else -1)
        if paused:
            self.paused_at = self.clock
            self.was_paused = True
        else:
            # Time in which reading was paused does not count towards the peer's time-outs.
            if self.logins <= FREE_LOGINS:
                self.opened_at += self.clock - self.paused_at
            self.heard_at += self.clock - self.paused_at

    # Only while the hub is tapped

    cdef void tap(self, Recorded kind, const char* data, Py_ssize_t size) noexcept nogil:
        """Input is recorded once: as it is read or, if it may hold a secret, as it is cut."""
        if not size or kind == (RECEIVED if self.has_secrets else LEFTOVER):
            return
        record(self.hub, peek(&self.outbound.tap_stream), kind, data, size, NULL, 0)

    cdef void tap_cut(self, Outcome outcome, const char* data, Cut* cut) noexcept nogil:
        cdef int64_t stream = peek(&self.outbound.tap_stream)
        if outcome == FRAME:
            record(self.hub, stream, WHOLE_FRAME if self.status.state == READING else LOGIN_FRAME,
                   data, cut.used, cut.frame, cut.size)
        else:  # The padding between frames holds nothing secret.
            record(self.hub, stream, FRAGMENT if outcome == NOISE else RECEIVED, data, cut.used,
                   NULL, 0)

    cdef void tap_waiting(self, Py_ssize_t size) noexcept nogil:
        cdef char[24] digits
        record(self.hub, peek(&self.outbound.tap_stream), WAITING, NULL, 0, digits,
               snprintf(digits, sizeof(digits), "%zd", size))

    cdef void tap_name(self, Frame* frame) noexcept:
        """Record the device of `mailbox`, which `frame` has named unless that is NULL."""
        cdef int64_t stream = peek(&self.outbound.tap_stream)
        cdef Recorded kind = WHOLE_FRAME if self.outbound.return_path == NULL else LOGIN_FRAME
        device = self.mailbox.device if stream else None
        if device is None:
            return
        if stream < 0 and frame != NULL and self.hub.tap_wants(self.outbound.connection, device.id):
            stream = -stream
            store(&self.outbound.tap_stream, stream)
            # Its read went by while the stream was paused.
            record(self.hub, stream, kind, frame_data(frame), frame.size, frame_data(frame),
                   frame.size)
        cdef bytes id = device.id.encode(errors="surrogatepass")
        record(self.hub, stream, NAMED, id, len(id), NULL, 0)


def take_reports(Hub hub not None):
    """Drain the loop's wake-ups: a list of (Inbound, bytes skipped, whether it has closed)."""
    cdef void* callers[REPORTS_AT_ONCE]
    cdef Report* report
    cdef Inbound inbound
    reports = []
    for index in range(hub.loop_wakeups.drain(callers, REPORTS_AT_ONCE)):
        report = <Report*>callers[index]
        inbound = <Inbound>report.inbound
        reports.append((inbound, exchange(&inbound.skipped, 0), report.closed))
    return reports
