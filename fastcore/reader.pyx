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

cimport cython
from libc.errno cimport errno
from posix.unistd cimport usleep

from bucketwheel.fastcore.outbound cimport DEAD, SHUT
from bucketwheel.fastcore.inbound cimport NOT_WANTED, make_due, waits_to_close
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    MILLISECOND, NEVER, exchange, fetch_add, load, now, store, tally
)
from bucketwheel.fastcore.poller cimport (
    MAX_EVENTS, READABLE, WRITABLE, Event, poller_close, poller_open, poller_set, poller_wait
)
from bucketwheel.fastcore.sockets cimport recv, unread, would_block
from bucketwheel.fastcore.waking cimport Sleeper
from bucketwheel.fastcore.writes cimport release_written, set_has_reader

cdef extern from *:
    "static _Thread_local int is_reading;"
    bint is_reading

cdef int64_t SOON = 25 * MILLISECOND
# catch_up() sends a marker through the wake-up queue three times. The queue and the poller are both
# first in, first out. After the first pass, new sockets are watched. The second pass may end just
# before they are read, and the third ends after they all are.
cdef int64_t PASSES_TO_CATCH_UP = 3


def is_in_reader():
    """Whether the caller holds up all reading, as `identify` and a framer do."""
    return is_reading


cdef void set_is_reading(bint value) noexcept nogil:
    global is_reading
    is_reading = value


@cython.final
cdef class Reader:
    def __init__(self, Hub hub not None, Timeouts timeouts not None):
        self.hub = hub
        self.timeouts = timeouts
        self.resting = Sleepers()
        link_init(&self.everyone, NULL)
        link_init(&self.due, NULL)
        if not (poller_open(&self.poller)
                and poller_set(&self.poller, &self.wakeups, hub.reader_wakeups.fd, READABLE)):
            raise OSError(errno, os.strerror(errno))

    def add(self, Inbound inbound not None):
        """Hand over a connection. The caller keeps it alive until it is reported closed."""
        inbound.outbound.attach_reader()

    def catch_up(self):
        """Wake the loop once each socket that has input now, and room, has had a read."""
        store(&self.passes_left, PASSES_TO_CATCH_UP)
        self.hub.reader_wakeups.notify(&self.hub.pass_marker)

    @property
    def has_caught_up(self):
        return not load(&self.passes_left)

    def stop(self):
        """Have run() close what is still open, as it is, and return."""
        store(&self.stopping, True)
        self.hub.reader_wakeups.notify(NULL)
        self.resting.wake_one()

    def run(self):
        with nogil:
            set_has_reader(self.hub, True)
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
                self.hub.reader_wakeups.notify(NULL)
                usleep(100)
            set_has_reader(self.hub, False)
            while self.take_wakeups():
                pass
            while is_linked(&self.everyone):
                self.close(<Inbound>self.everyone.next.member)
            poller_close(&self.poller)

    cdef bint borrow(self) noexcept nogil:
        return not load(&self.in_use) and not exchange(&self.in_use, True)

    cdef void give_back(self) noexcept nogil:
        store(&self.in_use, False)
        self.hub.waking.watchdog.wake_one()  # It sees to it that somebody reads again.

    cdef void run_round(self, int64_t deadline) noexcept nogil:
        """Wait for something to do until the deadline, which may be 0, and do it."""
        if load(&self.hub.has_written):
            release_written(self.hub)
        self.gather(0 if load(&self.hub.has_written) else deadline)
        if self.round_needs_gil():
            with gil:
                self.serve_round()
        else:
            self.serve_round()
        tally(&self.rounds, 1)
        if self.has_passed:
            self.end_pass()

    cdef void end_pass(self) noexcept nogil:
        self.has_passed = False
        if fetch_add(&self.passes_left, -1) > 1:
            self.hub.reader_wakeups.notify(&self.hub.pass_marker)
        else:
            self.hub.loop_wakeups.notify(NULL)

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
                self.take_wakeups()
            else:
                (<Inbound>events[index].owner).ready = events[index].ready
                make_due(<Inbound>events[index].owner, &self.due)
        if self.clock >= self.next_sweep:
            self.next_sweep = self.timeouts.sweep(&self.everyone, &self.due, self.clock)

    cdef int take_wakeups(self) noexcept nogil:
        cdef void* callers[MAX_EVENTS]
        cdef int index, count = self.hub.reader_wakeups.drain(callers, MAX_EVENTS)
        for index in range(count):
            if callers[index] == NULL:
                self.has_passed = True
                continue
            if not is_linked(&(<Inbound>callers[index]).everyone):
                link_last(&self.everyone, &(<Inbound>callers[index]).everyone)
                # Not from the accept, since it may have waited for a thread.
                (<Inbound>callers[index]).opened_at = self.clock
                (<Inbound>callers[index]).heard_at = self.clock
                (<Inbound>callers[index]).read_at = self.clock
            make_due(<Inbound>callers[index], &self.due)
        return count

    cdef bint round_needs_gil(self) noexcept nogil:
        cdef Link* link = self.due.next
        while link != &self.due and not (<Inbound>link.member).needs_gil:
            link = link.next
        return link != &self.due

    cdef void serve_round(self) noexcept nogil:
        set_is_reading(True)
        while is_linked(&self.due):
            self.serve(<Inbound>pop_first(&self.due))
        set_is_reading(False)

    cdef void serve(self, Inbound inbound) noexcept nogil:
        cdef int ready = inbound.ready, interest = 0
        inbound.ready = 0
        inbound.clock = self.clock
        if inbound.status.pending or inbound.status.blocked_since:
            inbound.busy_at = self.clock
        if ready & WRITABLE:
            inbound.outbound.flush()
        if not inbound.ended:
            inbound.advance(ready & READABLE, self.scratch)
        if inbound.ended:
            inbound.status = inbound.outbound.finish()
        if inbound.status.wants_encryption:
            with gil:
                inbound.outbound.encrypt(inbound.stream_filter)
                inbound.check_filter_failure()
            inbound.status = inbound.outbound.look()
        if (inbound.status.must_close_socket and inbound.outbound.fd >= 0
                and inbound.read_ahead(self.scratch)):
            self.close_socket(inbound)
            self.hub.loop_wakeups.notify(&inbound.progress_report.link)
            # For what has just been read.
            self.hub.reader_wakeups.notify(&inbound.outbound.reader_call)
            return

        if not inbound.ended:
            # Most pauses end before the peer sends again, so stop watching only once it has.
            interest = (READABLE if not inbound.paused else
                        0 if ready & READABLE else inbound.watch.interest & READABLE)
        elif not inbound.status.pending and inbound.status.output >= SHUT:
            if (inbound.peer_is_done or inbound.is_shutting or inbound.status.output == DEAD
                    or not self.linger(inbound)):
                self.close(inbound)
                return
            interest = READABLE
        if inbound.status.blocked_since:
            interest |= WRITABLE
        if waits_to_close(inbound) or inbound.grant != NOT_WANTED or inbound.status.blocked_since:
            self.next_sweep = min(self.next_sweep, self.clock + SOON)
        if inbound.outbound.fd >= 0 and not poller_set(
            &self.poller, &inbound.watch, inbound.outbound.fd, interest
        ):
            inbound.outbound.give_up(b"poll-failed")

    cdef bint linger(self, Inbound inbound) noexcept nogil:
        """Discard what the peer still sends. Returns whether to go on."""
        if not inbound.lingering_since:
            inbound.lingering_since = inbound.heard_at = self.clock
        cdef Py_ssize_t size = recv(inbound.outbound.fd, self.scratch, READ_BYTES, 0)
        if size > 0:
            inbound.discard(self.scratch, size)
            inbound.heard_at = self.clock
        elif size == 0 or not would_block():
            return False
        return not self.timeouts.has_lingered(inbound)

    cdef void close_socket(self, Inbound inbound) noexcept nogil:
        cdef Py_ssize_t size
        if inbound.stream_filter is not None and unread(inbound.outbound.fd):
            size = recv(inbound.outbound.fd, self.scratch, READ_BYTES, 0)
            inbound.discard(self.scratch, max(size, 0))
        inbound.throw_away(inbound.withheld + unread(inbound.outbound.fd))
        poller_set(&self.poller, &inbound.watch, inbound.outbound.fd, 0)
        inbound.outbound.close_socket()

    cdef void close(self, Inbound inbound) noexcept nogil:
        if inbound.outbound.fd >= 0:
            self.close_socket(inbound)
        inbound.throw_away(inbound.input.size)
        inbound.set_paused(False)
        inbound.release_grant()
        link_remove(&inbound.everyone)
        link_remove(&inbound.due)
        inbound.outbound.close()
        # The loop may free the Inbound from here on.
        self.hub.loop_wakeups.notify(&inbound.close_report.link)
