"""The one thread that polls, reads and closes every socket.

Each round it gathers the connections that are due (ready, called by another thread, or picked by a
sweep) and brings each up to date. It takes the GIL only for a round with a step in Python, and
then once for the whole round.

A connection always closes the same way: its input ends, its frames are answered, the replies
leave, the sending side is shut, and what the peer still sends is discarded for a short while.
"""

import os

from libc.errno cimport errno
from libc.stdint cimport int64_t

from bucketwheel.fastcore.channel cimport DEAD, SHUT
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.intake cimport READ_BYTES, WANTED, Intake, make_due
from bucketwheel.fastcore.links cimport (
    Link, is_linked, link_init, link_last, link_remove, pop_first
)
from bucketwheel.fastcore.native cimport MILLISECOND, Atomic, load, now, store
from bucketwheel.fastcore.patience cimport Patience
from bucketwheel.fastcore.poller cimport (
    MAX_EVENTS, READABLE, WRITABLE, Event, Poller, Watch, poller_close, poller_open, poller_set,
    poller_wait
)
from bucketwheel.fastcore.sockets cimport recv, unread, would_block

cdef int64_t SOON = 25 * MILLISECOND


cdef class Reader:
    cdef Hub hub
    cdef Patience patience
    cdef Atomic stopping
    # The rest belongs to the thread in run().
    cdef Poller poller
    cdef Watch bell
    cdef Link everyone, due
    cdef int64_t clock, next_sweep
    cdef char[READ_BYTES] scratch

    def __init__(self, Hub hub not None, Patience patience not None):
        self.hub = hub
        self.patience = patience
        link_init(&self.everyone, NULL)
        link_init(&self.due, NULL)
        if not (poller_open(&self.poller)
                and poller_set(&self.poller, &self.bell, hub.reader_bell.fd, READABLE)):
            raise OSError(errno, os.strerror(errno))

    def add(self, Intake intake not None):
        """Hand over a connection. The caller keeps it alive until it is reported closed."""
        self.hub.reader_bell.ring(&intake.channel.reader_call)

    def stop(self):
        """Have run() close what is still open, as it is, and return."""
        store(&self.stopping, True)
        self.hub.reader_bell.ring(NULL)

    def run(self):
        with nogil:
            while not load(&self.stopping):
                self.gather()
                if self.round_needs_gil():
                    with gil:
                        self.serve_round()
                else:
                    self.serve_round()
                self.wake_workers()
            while self.answer_bell():
                pass
            while is_linked(&self.everyone):
                self.close(<Intake>self.everyone.next.member)
            poller_close(&self.poller)

    cdef void gather(self) noexcept nogil:
        cdef Event[MAX_EVENTS] events
        cdef int index, count = poller_wait(
            &self.poller, events, max(self.next_sweep - self.clock, 0) // MILLISECOND + 1
        )
        self.clock = now()
        for index in range(count):
            if events[index].owner == NULL:
                self.answer_bell()
            else:
                (<Intake>events[index].owner).ready = events[index].ready
                make_due(<Intake>events[index].owner, &self.due)
        if self.clock >= self.next_sweep:
            self.next_sweep = self.patience.sweep(&self.everyone, &self.due, self.clock)

    cdef int answer_bell(self) noexcept nogil:
        cdef void* callers[MAX_EVENTS]
        cdef int index, count = self.hub.reader_bell.answer(callers, MAX_EVENTS)
        for index in range(count):
            if not is_linked(&(<Intake>callers[index]).everyone):
                link_last(&self.everyone, &(<Intake>callers[index]).everyone)
            make_due(<Intake>callers[index], &self.due)
        return count

    cdef bint round_needs_gil(self) noexcept nogil:
        cdef Link* link = self.due.next
        while link != &self.due and not (<Intake>link.member).needs_gil:
            link = link.next
        return link != &self.due

    cdef void serve_round(self) noexcept nogil:
        while is_linked(&self.due):
            self.serve(<Intake>pop_first(&self.due))

    cdef void wake_workers(self) noexcept nogil:
        if self.hub.table.waiting():
            self.hub.table.sleepers.wake_one()
            self.hub.watchdog.wake_one()

    cdef void serve(self, Intake intake) noexcept nogil:
        cdef int ready = intake.ready, interest = 0
        intake.ready = 0
        intake.clock = self.clock
        if ready & WRITABLE:
            intake.channel.flush()
        if not intake.ended:
            intake.advance(ready & READABLE, self.scratch)
        if intake.ended:
            intake.status = intake.channel.finish()
        if intake.status.wants_sealing:
            with gil:
                intake.channel.seal(intake.stream_filter)
            intake.status = intake.channel.look()

        if not intake.ended:
            # Most pauses end before the peer sends again, so stop watching only once it has.
            interest = (READABLE if not intake.paused else
                        0 if ready & READABLE else intake.watch.interest & READABLE)
        elif not intake.status.pending and not intake.status.holds and intake.status.output >= SHUT:
            if intake.peer_is_done or intake.status.output == DEAD or not self.linger(intake):
                self.close(intake)
                return
            interest = READABLE
        if intake.status.blocked_since:
            interest |= WRITABLE
        if intake.lingering_since or intake.favour == WANTED or intake.status.blocked_since:
            self.next_sweep = min(self.next_sweep, self.clock + SOON)
        if not poller_set(&self.poller, &intake.watch, intake.channel.fd, interest):
            intake.channel.give_up(b"poll-failed")

    cdef bint linger(self, Intake intake) noexcept nogil:
        """Discard what the peer still sends. Returns whether to go on."""
        if not intake.lingering_since:
            intake.lingering_since = intake.heard_at = self.clock
        cdef Py_ssize_t size = recv(intake.channel.fd, self.scratch, READ_BYTES, 0)
        if size > 0:
            intake.throw_away(size)
            intake.heard_at = self.clock
        elif size == 0 or not would_block():
            return False
        return not self.patience.has_lingered(intake)

    cdef void close(self, Intake intake) noexcept nogil:
        intake.throw_away(intake.input.size + unread(intake.channel.fd))
        intake.set_paused(False)
        poller_set(&self.poller, &intake.watch, intake.channel.fd, 0)
        link_remove(&intake.everyone)
        link_remove(&intake.due)
        intake.channel.close()
        # The loop may free the intake from here on.
        self.hub.loop_bell.ring(&intake.close_report.link)
