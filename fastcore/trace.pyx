"""Records turns for `bucketwheel trace`: which thread ran which device, and after what wait.

With no trace, an insert and the end of a turn each load `table.is_traced` and go on. With one, an
insert reads the clock, and a turn that ends is copied into each open Recording, under a lock that
is taken last of all. It never waits for room: what does not fit is counted. Any thread may open,
close and read a Recording. Times are nanoseconds on the monotonic clock.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.hub cimport Hub
from bucketwheel.fastcore.links cimport Link, is_linked, link_init, link_last, link_remove
from bucketwheel.fastcore.native cimport (
    MILLISECOND, NEVER, Mutex, lock, mutex_destroy, mutex_init, now, store, unlock
)
from bucketwheel.fastcore.table cimport Table
from bucketwheel.fastcore.turn cimport Turn

# The last tenth of a recording's room is kept for slow turns, which a flood of quick ones would
# otherwise push out, and for the turns that were under way when the rest filled up.
cdef Py_ssize_t RESERVED_PART = 10
cdef int64_t SLOW_TURN = 100 * MILLISECOND


cdef struct Span:
    void* device  # Its id, or None. A recording owns a reference.
    uint64_t thread, ticket
    int64_t inserted_at, started_at, ended_at
    Py_ssize_t frames


@cython.final
cdef class Tracer:
    """Passes the turns of one server to the recordings that are open."""

    cdef Table table
    cdef Mutex mutex  # Guards the list, and each recording while it is in the list.
    cdef Link recordings

    def __cinit__(self, Hub hub not None):
        """Make it before the server's threads start."""
        mutex_init(&self.mutex, NULL)
        link_init(&self.recordings, NULL)
        self.table = hub.table
        hub.trace_turn = self.add

    def __dealloc__(self):
        mutex_destroy(&self.mutex)

    def add(self, Turn turn not None, Py_ssize_t frames):
        """On the thread of a turn that is ending, while it still counts as running."""
        device = id_of(turn)
        cdef Span span = span_of(turn, device, turn.call_started_at, frames)
        lock(&self.mutex)
        turn.was_traced = True
        cdef Link* link = self.recordings.next
        while link != &self.recordings:
            (<Recording>link.member).add(span)
            link = link.next
        unlock(&self.mutex)


@cython.final
@cython.no_gc_clear  # __dealloc__ needs the tracer.
cdef class Recording:
    """The turns that run at any time from now until `ends_at`. Read it after close()."""

    cdef Tracer tracer
    cdef Link link
    cdef Span* spans
    cdef Py_ssize_t count, most
    cdef list unfinished  # The rows of the turns that were still running at close().
    cdef int64_t starts_at, ends_at
    cdef int64_t first_drop  # The earliest start of a turn that was dropped.
    cdef readonly int64_t dropped

    def __cinit__(self, Tracer tracer not None, int64_t ends_at, Py_ssize_t most):
        """It keeps at most that many finished turns."""
        self.tracer, self.ends_at, self.most = tracer, ends_at, max(most, 1)
        self.spans = <Span*>allocate(self.most * sizeof(Span))
        self.unfinished = []
        self.first_drop = NEVER
        link_init(&self.link, <void*>self)
        Py_INCREF(self)  # The tracer's, until close().
        lock(&tracer.mutex)
        link_last(&tracer.recordings, &self.link)
        store(&tracer.table.is_traced, True)
        self.starts_at = now()
        unlock(&tracer.mutex)

    def __dealloc__(self):
        for index in range(self.count):
            Py_DECREF(<object>self.spans[index].device)
        free(self.spans)

    cdef void add(self, Span span) noexcept:
        """With the tracer's lock held."""
        if span.started_at >= self.ends_at or span.ended_at < self.starts_at:
            return
        cdef bint has_room = self.count < self.most - self.most // RESERVED_PART
        cdef bint is_wanted = (
            span.ended_at - span.started_at >= SLOW_TURN
            or self.dropped and span.started_at < self.first_drop
        )
        if has_room or is_wanted and self.count < self.most:
            Py_INCREF(<object>span.device)
            self.spans[self.count] = span
            self.count += 1
        else:
            self.dropped += 1
            self.first_drop = min(self.first_drop, span.started_at)

    def close(self, list running not None):
        """Call it once. `running` has the turns that were running a moment ago.

        A turn is traced before it stops counting as running. So each that began in time is in
        that list or has been added, and `was_traced` tells which of the list are both.
        """
        cdef Turn turn
        cdef list missed = []  # Growing it starts no collection, so no Python code runs locked.
        lock(&self.tracer.mutex)
        cdef bint was_open = is_linked(&self.link)
        link_remove(&self.link)
        store(&self.tracer.table.is_traced, is_linked(&self.tracer.recordings))
        try:
            for turn in running:
                if not turn.was_traced and turn.started_at < self.ends_at:
                    missed.append(turn)
        finally:
            unlock(&self.tracer.mutex)
        if was_open:
            Py_DECREF(self)
        for turn in missed:
            device = id_of(turn)
            self.unfinished.append(self.row(span_of(turn, device, NEVER, 0)))

    @property
    def complete_until(self):
        """No turn that began before this time was dropped. None if none was."""
        return self.first_drop if self.dropped else None

    def __len__(self):
        return self.count + len(self.unfinished)

    def rows(self, Py_ssize_t start, Py_ssize_t stop):
        """A slice of (device, thread, bucket, inserted_at, started_at, ended_at, frames).

        The thread is 0 for a call of an async hook. A turn that outlasted the recording ends at
        `ends_at`, with no frames.
        """
        finished = [
            self.row(self.spans[index]) for index in range(max(start, 0), min(stop, self.count))
        ]
        return finished + self.unfinished[max(start - self.count, 0):max(stop - self.count, 0)]

    cdef tuple row(self, Span span):
        if span.thread == 0:  # It was the worker's turn, which began the call, that waited.
            span.inserted_at = span.started_at
        elif span.inserted_at == 0:  # Before any trace, so only this much of the wait is known.
            span.inserted_at = min(self.starts_at, span.started_at)
        if span.ended_at >= self.ends_at:
            span.ended_at, span.frames = self.ends_at, 0
        return (
            <object>span.device, span.thread, span.ticket % self.tracer.table.bucket_count,
            span.inserted_at, span.started_at, span.ended_at, span.frames
        )


cdef object id_of(Turn turn):
    return None if turn.device is None else turn.device.id


cdef Span span_of(Turn turn, object device, int64_t ended_at, Py_ssize_t frames) noexcept:
    return Span(
        <void*>device, turn.thread_number, turn.ticket, turn.inserted_at, turn.started_at, ended_at,
        frames
    )
