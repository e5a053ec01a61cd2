"""Every rule about how long the server waits for a peer. The reader applies them in sweeps.

One sweep over all connections, a few times a second, costs less than a timer for each. While the
server itself has paused a connection's reading, only the write time-out runs.
"""

from bucketwheel.fastcore.channel cimport READ_NO_MORE, Status
from bucketwheel.fastcore.framing cimport TIMED_OUT
from bucketwheel.fastcore.hub cimport RATION_BYTES
from bucketwheel.fastcore.intake cimport (
    FLOWING, FREE_LOGINS, GRANTED, USED, WANTED, make_due, waits_to_close
)
from bucketwheel.fastcore.lifecycle cimport AWAITING_LOGIN, HANDSHAKE
from bucketwheel.fastcore.links cimport is_linked
from bucketwheel.fastcore.native cimport MILLISECOND, SECOND, duration, peek, poke
from bucketwheel.fastcore.sockets cimport unacknowledged, unread

cdef int64_t CALM_SWEEP = SECOND
cdef int64_t BRISK_SWEEP = 25 * MILLISECOND
# For a peer that holds what another needs: memory, or the device's place.
cdef int64_t SHORT_PATIENCE = 3 * SECOND
# Closing with input unread resets the connection, which can destroy the last reply on its way.
cdef int64_t LINGER_QUIET = 100 * MILLISECOND
cdef int64_t LINGER_DELIVERED = SECOND
cdef int64_t LINGER_MOST = 5 * SECOND


cdef class Patience:
    def __init__(self, Hub hub not None, *, login_timeout=None, frame_timeout=None,
                 write_timeout=None, idle_timeout=None):
        """In seconds; None is no limit."""
        self.hub = hub
        self.login_timeout = duration(login_timeout)
        self.frame_timeout = duration(frame_timeout)
        self.idle_timeout = duration(idle_timeout)
        poke(&self.write_timeout, duration(write_timeout))

    def shorten_write_timeout(self, seconds):
        poke(&self.write_timeout, min(peek(&self.write_timeout), duration(seconds)))
        self.hub.reader_bell.ring(NULL)

    cdef int64_t sweep(self, Link* everyone, Link* due, int64_t time) noexcept nogil:
        """Add the intakes that need attention to `due`. Returns when to sweep again."""
        cdef Link* link = everyone.next
        cdef bint is_closing = False
        self.crowded = is_linked(&self.hub.wanting_favour)
        while link != everyone:
            if self.inspect(<Intake>link.member, time) or self.may_close(<Intake>link.member, time):
                make_due(<Intake>link.member, due)
            is_closing |= waits_to_close(<Intake>link.member)
            link = link.next
        if is_closing or self.hub.favoured != NULL:
            return time + BRISK_SWEEP
        cdef int64_t shortest = min(self.login_timeout, self.frame_timeout, self.idle_timeout,
                                    peek(&self.write_timeout))
        return time + max(BRISK_SWEEP, min(CALM_SWEEP, shortest // 4))

    cdef bint inspect(self, Intake intake, int64_t time) noexcept nogil:
        """Act on a time-out that has passed. Returns whether the reader should look at it."""
        if intake.lingering_since:
            return True
        # The reader sees every frame and is called when the socket fills, so only these go stale.
        if intake.status.blocked_since or intake.status.pending:
            intake.busy_at = time
            intake.status = intake.channel.look()
        cdef Status status = intake.status
        if status.blocked_since and self.has_stopped_reading(intake, time):
            intake.channel.give_up(b"write-timeout")

        if intake.favour == USED or intake.favour == WANTED and (
            not self.hub.over_budget() or intake.input.size < intake.ration()
        ):
            return True
        if intake.source != FLOWING:
            return False
        cdef bint login_is_late = time - intake.opened_at > self.login_timeout
        if intake.logins > FREE_LOGINS:
            # It may be held at every sweep, so the intake acts on this between two attempts.
            intake.login_is_late = login_is_late
        if status.is_held:
            return False

        cdef int64_t silence = time - intake.heard_at
        if self.crowded and self.hoards(intake, time):
            intake.channel.ask_to_stop(READ_NO_MORE, b"buffer-full")
        elif intake.paused:
            pass
        elif login_is_late and (status.state == HANDSHAKE or status.state == AWAITING_LOGIN):
            intake.channel.ask_to_stop(READ_NO_MORE, b"login-timeout")
        elif intake.withheld:
            if silence > self.frame_timeout and not unread(intake.channel.fd):
                intake.channel.ask_to_stop(READ_NO_MORE, b"frame-timeout")
        elif intake.input.size:
            if silence > self.frame_timeout and not unread(intake.channel.fd):
                intake.ending = TIMED_OUT
                intake.starved = False
                return True
        elif min(silence, time - intake.busy_at) > self.idle_timeout:
            if not unread(intake.channel.fd):
                intake.channel.ask_to_stop(READ_NO_MORE, b"idle-timeout")
        return False

    cdef bint may_close(self, Intake intake, int64_t time) noexcept nogil:
        """Whether a connection that waits for its peer to finish may have waited long enough."""
        if intake.source != FLOWING:
            return False
        return intake.status.must_close_socket or intake.draining_since and (
            intake.is_shutting or time - intake.draining_since > self.hub.drain_timeout
            or intake.starved and intake.drain_may_end(time)
        )

    cdef bint has_stopped_reading(self, Intake intake, int64_t time) noexcept nogil:
        # The kernel asks for more only when a third of its buffer is free, which can take a slow
        # reader minutes. What the peer acknowledges shows its progress sooner.
        cdef int in_flight = unacknowledged(intake.channel.fd)
        if in_flight != intake.in_flight:
            intake.in_flight, intake.took_at = in_flight, time
        cdef int64_t limit = peek(&self.write_timeout)
        if intake.status.superseded or self.crowded:
            limit = min(limit, SHORT_PATIENCE)
        return time - max(intake.status.blocked_since, intake.took_at) > limit

    cdef bint hoards(self, Intake intake, int64_t time) noexcept nogil:
        """Whether it has stalled in a large frame, or only trickles while it has the favour."""
        cdef int64_t progress_at = intake.heard_at
        if intake.favour == GRANTED:
            if intake.received - intake.favoured_bytes >= RATION_BYTES:
                intake.favoured_bytes, intake.favoured_at = intake.received, time
            progress_at = intake.favoured_at
        return (intake.input.size >= RATION_BYTES and intake.starved
                and time - progress_at > SHORT_PATIENCE and not unread(intake.channel.fd))

    cdef bint has_lingered(self, Intake intake) noexcept nogil:
        """Whether a connection whose sending side we have shut can now be closed."""
        cdef int64_t lingered = intake.clock - intake.lingering_since
        return lingered > LINGER_MOST or (
            (lingered > LINGER_DELIVERED or intake.clock - intake.heard_at > LINGER_QUIET)
            and not unacknowledged(intake.channel.fd)
        )
