"""Polls, reads and closes every socket, on one thread at a time.

Each round it gathers the connections that are due (ready, called by another thread, or picked by a
sweep) and brings each up to date. It takes the GIL only for a round with a step in Python, and
then once for the whole round.

The reader has a thread of its own. But while handlers are quick, waking a worker costs more than
its turn does. So then that thread rests, and a worker with nothing to do borrows the reader for a
round and runs the turns itself. If one proves slow, the watchdog wakes the reader's thread.

A connection always closes the same way: its input ends, its frames are answered, the replies
leave, the sending side is shut, and what the peer still sends is discarded for a short while. Only
the socket may go sooner: when a drain has shut it, or when its device has too many.
"""

import os

from libc.errno cimport errno
from posix.unistd cimport usleep

from bucketwheel.fastcore.channel cimport DEAD, SHUT
from bucketwheel.fastcore.intake cimport NO_FAVOUR, make_due, waits_to_close
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    MILLISECOND, NEVER, exchange, fetch_add, load, now, store, tally
)
from bucketwheel.fastcore.poller cimport (
    MAX_EVENTS, READABLE, WRITABLE, Event, poller_close, poller_open, poller_set, poller_wait
)
from bucketwheel.fastcore.sockets cimport recv, unread, would_block
from bucketwheel.fastcore.waking cimport Sleeper

cdef int64_t SOON = 25 * MILLISECOND
# Both the bell and the poller serve in turn. So after one lap of a marker through the bell, new
# sockets are watched. The second may end just ahead of them, and the third ends behind them all.
cdef int64_t LAPS_TO_CATCH_UP = 3


cdef class Reader:
    def __init__(self, Hub hub not None, Patience patience not None):
        self.hub = hub
        self.patience = patience
        self.resting = Sleepers()
        link_init(&self.everyone, NULL)
        link_init(&self.due, NULL)
        if not (poller_open(&self.poller)
                and poller_set(&self.poller, &self.bell, hub.reader_bell.fd, READABLE)):
            raise OSError(errno, os.strerror(errno))

    def add(self, Intake intake not None):
        """Hand over a connection. The caller keeps it alive until it is reported closed."""
        intake.channel.attach_reader()

    def catch_up(self):
        """Ring the loop's bell once each socket that has input now, and room, has had a read."""
        store(&self.laps_left, LAPS_TO_CATCH_UP)
        self.hub.reader_bell.ring(&self.hub.lap_marker)

    @property
    def has_caught_up(self):
        return not load(&self.laps_left)

    def stop(self):
        """Have run() close what is still open, as it is, and return."""
        store(&self.stopping, True)
        self.hub.reader_bell.ring(NULL)
        self.resting.wake_one()

    def run(self):
        with nogil:
            while not load(&self.stopping):
                if not self.borrow():
                    self.rest()
                    continue
                while not load(&self.stopping):
                    self.run_round(NEVER)
                    if self.hub.table.waiting():
                        self.hub.waking.ids_queued()
                        if self.hub.waking.turns_are_quick():
                            break
                self.give_back()
                self.rest()
            while not self.borrow():
                self.hub.reader_bell.ring(NULL)
                usleep(100)
            while self.answer_bell():
                pass
            while is_linked(&self.everyone):
                self.close(<Intake>self.everyone.next.member)
            poller_close(&self.poller)

    cdef bint borrow(self) noexcept nogil:
        return not load(&self.in_use) and not exchange(&self.in_use, True)

    cdef void give_back(self) noexcept nogil:
        store(&self.in_use, False)
        self.hub.waking.watchdog.wake_one()  # It sees to it that somebody reads again.

    cdef void run_round(self, int64_t deadline) noexcept nogil:
        """Wait for something to do until the deadline, which may be 0, and do it."""
        self.gather(deadline)
        if self.round_needs_gil():
            with gil:
                self.serve_round()
        else:
            self.serve_round()
        tally(&self.rounds, 1)
        if self.has_lapped:
            self.end_lap()

    cdef void end_lap(self) noexcept nogil:
        self.has_lapped = False
        if fetch_add(&self.laps_left, -1) > 1:
            self.hub.reader_bell.ring(&self.hub.lap_marker)
        else:
            self.hub.loop_bell.ring(NULL)

    cdef void rest(self) noexcept nogil:
        cdef Sleeper* sleeper = self.resting.join(NULL)
        if self.resting.sleep(sleeper, 0 if load(&self.stopping) else NEVER):
            self.resting.arrive()

    cdef void gather(self, int64_t deadline) noexcept nogil:
        cdef Event[MAX_EVENTS] events
        cdef int64_t wait = deadline and max(min(deadline, self.next_sweep) - now(), 0)
        cdef int index, count = poller_wait(&self.poller, events, wait and wait // MILLISECOND + 1)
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
            if callers[index] == NULL:
                self.has_lapped = True
                continue
            if not is_linked(&(<Intake>callers[index]).everyone):
                link_last(&self.everyone, &(<Intake>callers[index]).everyone)
                # Not from the accept, since it may have waited for a thread.
                (<Intake>callers[index]).opened_at = (<Intake>callers[index]).heard_at = self.clock
                (<Intake>callers[index]).read_at = self.clock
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

    cdef void serve(self, Intake intake) noexcept nogil:
        cdef int ready = intake.ready, interest = 0
        intake.ready = 0
        intake.clock = self.clock
        if intake.status.pending or intake.status.blocked_since:
            intake.busy_at = self.clock
        if ready & WRITABLE:
            intake.channel.flush()
        if not intake.ended:
            intake.advance(ready & READABLE, self.scratch)
        if intake.ended:
            intake.status = intake.channel.finish()
        if intake.status.wants_sealing:
            with gil:
                intake.channel.seal(intake.stream_filter)
                intake.heed_failure()
            intake.status = intake.channel.look()
        if (intake.status.must_close_socket and intake.channel.fd >= 0
                and intake.read_ahead(self.scratch)):
            self.close_socket(intake)
            self.hub.loop_bell.ring(&intake.progress_report.link)
            self.hub.reader_bell.ring(&intake.channel.reader_call)  # For what has just been read.
            return

        if not intake.ended:
            # Most pauses end before the peer sends again, so stop watching only once it has.
            interest = (READABLE if not intake.paused else
                        0 if ready & READABLE else intake.watch.interest & READABLE)
        elif not intake.status.pending and intake.status.output >= SHUT:
            if (intake.peer_is_done or intake.is_shutting or intake.status.output == DEAD
                    or not self.linger(intake)):
                self.close(intake)
                return
            interest = READABLE
        if intake.status.blocked_since:
            interest |= WRITABLE
        if waits_to_close(intake) or intake.favour != NO_FAVOUR or intake.status.blocked_since:
            self.next_sweep = min(self.next_sweep, self.clock + SOON)
        if intake.channel.fd >= 0 and not poller_set(
            &self.poller, &intake.watch, intake.channel.fd, interest
        ):
            intake.channel.give_up(b"poll-failed")

    cdef bint linger(self, Intake intake) noexcept nogil:
        """Discard what the peer still sends. Returns whether to go on."""
        if not intake.lingering_since:
            intake.lingering_since = intake.heard_at = self.clock
        cdef Py_ssize_t size = recv(intake.channel.fd, self.scratch, READ_BYTES, 0)
        if size > 0:
            intake.discard(self.scratch, size)
            intake.heard_at = self.clock
        elif size == 0 or not would_block():
            return False
        return not self.patience.has_lingered(intake)

    cdef void close_socket(self, Intake intake) noexcept nogil:
        cdef Py_ssize_t size
        if intake.stream_filter is not None and unread(intake.channel.fd):
            size = recv(intake.channel.fd, self.scratch, READ_BYTES, 0)
            intake.discard(self.scratch, max(size, 0))
        intake.throw_away(intake.withheld + unread(intake.channel.fd))
        poller_set(&self.poller, &intake.watch, intake.channel.fd, 0)
        intake.channel.close_socket()

    cdef void close(self, Intake intake) noexcept nogil:
        if intake.channel.fd >= 0:
            self.close_socket(intake)
        intake.throw_away(intake.input.size)
        intake.set_paused(False)
        intake.give_up_favour()
        link_remove(&intake.everyone)
        link_remove(&intake.due)
        intake.channel.close()
        # The loop may free the intake from here on.
        self.hub.loop_bell.ring(&intake.close_report.link)
