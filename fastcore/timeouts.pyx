"""Every rule about how long the server waits for a peer. The reader applies them in sweeps.

One sweep over all connections, a few times a second, costs less than a timer for each. While the
server itself has paused a connection's reading, only the write time-out runs.
"""

from bucketwheel.fastcore.outbound cimport READ_NO_MORE, Status
from bucketwheel.fastcore.framers.framing cimport TIMED_OUT
from bucketwheel.fastcore.hub cimport RATION_BYTES
from bucketwheel.fastcore.inbound cimport (
    FLOWING, FREE_LOGINS, GRANTED, USED, WANTED, make_due, waits_to_close
)
from bucketwheel.fastcore.lifecycle cimport AWAITING_LOGIN, HANDSHAKE
from bucketwheel.fastcore.links cimport is_linked
from bucketwheel.fastcore.native cimport MILLISECOND, SECOND, duration, peek, poke
from bucketwheel.fastcore.sockets cimport unacknowledged, unread

cdef int64_t CALM_SWEEP = SECOND
cdef int64_t BRISK_SWEEP = 25 * MILLISECOND
# For a peer that holds what another needs: memory, or the device's place.
cdef int64_t CONTENDED_TIMEOUT = 3 * SECOND
# Closing with input unread resets the connection, which can destroy the last reply on its way.
cdef int64_t LINGER_QUIET = 100 * MILLISECOND
cdef int64_t LINGER_DELIVERED = SECOND
cdef int64_t LINGER_MOST = 5 * SECOND


cdef class Timeouts:
    def __init__(self, Hub hub not None, *, login_timeout=None, frame_timeout=None,
                 write_timeout=None, idle_timeout=None, sender_timeout=None):
        """In seconds; None is no limit. Under UDP only sender_timeout runs, as an idle time-out."""
        self.hub = hub
        self.login_timeout = duration(login_timeout)
        self.frame_timeout = duration(frame_timeout)
        self.idle_timeout = duration(idle_timeout)
        self.sender_timeout = duration(sender_timeout)
        poke(&self.write_timeout, duration(write_timeout))

    def shorten_write_timeout(self, seconds):
        poke(&self.write_timeout, min(peek(&self.write_timeout), duration(seconds)))
        self.hub.reader_wakeups.notify(NULL)

    cdef int64_t sweep(self, Link* everyone, Link* due, int64_t time) noexcept nogil:
        """Add the Inbounds that need attention to `due`. Returns when to sweep again."""
        cdef Link* link = everyone.next
        cdef bint is_closing = False
        self.under_memory_pressure = is_linked(&self.hub.grant_queue)
        while link != everyone:
            if (self.inspect(<Inbound>link.member, time)
                    or self.may_close(<Inbound>link.member, time)):
                make_due(<Inbound>link.member, due)
            is_closing |= waits_to_close(<Inbound>link.member)
            link = link.next
        if is_closing or self.hub.grant_holder != NULL:
            return time + BRISK_SWEEP
        cdef int64_t shortest = min(self.login_timeout, self.frame_timeout, self.idle_timeout,
                                    self.sender_timeout, peek(&self.write_timeout))
        return time + max(BRISK_SWEEP, min(CALM_SWEEP, shortest // 4))

    cdef bint inspect(self, Inbound inbound, int64_t time) noexcept nogil:
        """Act on a time-out that has passed. Returns whether the reader should look at it."""
        if inbound.lingering_since:
            return True
        if inbound.outbound.return_path != NULL:
            if (inbound.source == FLOWING
                    and time - peek(&inbound.outbound.return_path.heard_at) > self.sender_timeout):
                inbound.outbound.ask_to_stop(READ_NO_MORE, b"idle-timeout")
            return False
        # The reader sees every frame and is called when the socket fills, so only these go stale.
        if inbound.status.blocked_since or inbound.status.pending:
            inbound.busy_at = time
            inbound.status = inbound.outbound.look()
        cdef Status status = inbound.status
        if status.blocked_since and self.has_stopped_reading(inbound, time):
            inbound.outbound.give_up(b"write-timeout")

        if inbound.grant == USED or inbound.grant == WANTED and (
            not self.hub.over_budget() or inbound.input.size < inbound.ration()
        ):
            return True
        if inbound.source != FLOWING:
            return False
        cdef bint login_is_late = time - inbound.opened_at > self.login_timeout
        if inbound.logins > FREE_LOGINS:
            # It may be held at every sweep, so the Inbound acts on this between two attempts.
            inbound.login_is_late = login_is_late
        if status.is_held:
            return False

        cdef int64_t silence = time - inbound.heard_at
        if self.under_memory_pressure and self.is_stalled(inbound, time):
            inbound.outbound.ask_to_stop(READ_NO_MORE, b"buffer-full")
        elif inbound.paused:
            pass
        elif login_is_late and (status.state == HANDSHAKE or status.state == AWAITING_LOGIN):
            inbound.outbound.ask_to_stop(READ_NO_MORE, b"login-timeout")
        elif inbound.withheld:
            if silence > self.frame_timeout and not unread(inbound.outbound.fd):
                inbound.outbound.ask_to_stop(READ_NO_MORE, b"frame-timeout")
        elif inbound.input.size:
            if silence > self.frame_timeout and not unread(inbound.outbound.fd):
                inbound.ending = TIMED_OUT
                inbound.needs_input = False
                return True
        elif min(silence, time - inbound.busy_at) > self.idle_timeout:
            if not unread(inbound.outbound.fd):
                inbound.outbound.ask_to_stop(READ_NO_MORE, b"idle-timeout")
        return False

    cdef bint may_close(self, Inbound inbound, int64_t time) noexcept nogil:
        """Whether a connection that waits for its peer to finish may have waited long enough."""
        if inbound.source != FLOWING:
            return False
        return inbound.status.must_close_socket or inbound.draining_since and (
            inbound.is_shutting or time - inbound.draining_since > self.hub.drain_timeout
            or inbound.needs_input and inbound.drain_may_end(time)
        )

    cdef bint has_stopped_reading(self, Inbound inbound, int64_t time) noexcept nogil:
        # The kernel asks for more only when a third of its buffer is free, which can take a slow
        # reader minutes. What the peer acknowledges shows its progress sooner.
        cdef int in_flight = unacknowledged(inbound.outbound.fd)
        if in_flight != inbound.in_flight:
            inbound.in_flight, inbound.took_at = in_flight, time
        cdef int64_t limit = peek(&self.write_timeout)
        if inbound.status.superseded or self.under_memory_pressure:
            limit = min(limit, CONTENDED_TIMEOUT)
        return time - max(inbound.status.blocked_since, inbound.took_at) > limit

    cdef bint is_stalled(self, Inbound inbound, int64_t time) noexcept nogil:
        """Whether it has stalled in a large frame, or only trickles while it holds the grant."""
        cdef int64_t progress_at = inbound.heard_at
        if inbound.grant == GRANTED:
            if inbound.received - inbound.grant_progress_bytes >= RATION_BYTES:
                inbound.grant_progress_bytes, inbound.grant_progress_at = inbound.received, time
            progress_at = inbound.grant_progress_at
        return (inbound.input.size >= RATION_BYTES and inbound.needs_input
                and time - progress_at > CONTENDED_TIMEOUT and not unread(inbound.outbound.fd))

    cdef bint has_lingered(self, Inbound inbound) noexcept nogil:
        """Whether a connection whose sending side we have shut can now be closed."""
        cdef int64_t lingered = inbound.clock - inbound.lingering_since
        return lingered > LINGER_MOST or (
            (lingered > LINGER_DELIVERED or inbound.clock - inbound.heard_at > LINGER_QUIET)
            and not unacknowledged(inbound.outbound.fd)
        )
