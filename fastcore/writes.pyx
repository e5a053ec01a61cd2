"""Records on their way to a sink, and the replies that wait for them.

    a call's records -> Write -> WriteQueue -> the sink's writer -> settle() -> replies leave

A device's writes are numbered. A frame that is finished while any is unsettled is held, with the
number of the latest, and its reply leaves once every write up to that number is settled. A held
frame is still pending on its connection, so it counts towards the limits and delays a close.

A write that fails marks its frames. When a marked frame is the first that is held, it goes back to
the front of its mailbox for the error hook, and the frames behind it stay held until that returns.

Any thread may call this module. Only take() blocks.
"""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport free

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.frame cimport REFUSED, chain_extend, chain_of, chain_pop, chain_prepend
from bucketwheel.fastcore.links cimport (
    is_linked, link_extend, link_init, link_last, link_remove, pop_first
)
from bucketwheel.fastcore.native cimport (
    deadline_after, duration, fetch_add, lock, mutex_destroy, mutex_init, now, store, unlock
)
from bucketwheel.fastcore.outbound cimport Outbound
from bucketwheel.fastcore.waking cimport Sleeper

cdef enum:
    FEW_WRITES = 8  # Their replies cost the writer less than waking the reader would.
    RELEASED_AT_ONCE = 512  # Between these the reader reads, so that the sink's next batch fills.


@cython.final
cdef class Receipt:
    """What became of the records that one call of a hook put to one sink."""

    @property
    def is_pending(self):
        """Whether they are still on their way. Ask this first."""
        return load(&self.fate) == PENDING

    @property
    def is_written(self):
        """Whether the sink has written them."""
        return load(&self.fate) == WRITTEN


@cython.final
@cython.no_gc  # It lets go of its records when it is settled, so no cycle through it lasts.
cdef class Write:
    """What one call put to one sink."""

    def __dealloc__(self):
        free(self.more_frames)

    @property
    def device(self):
        """Equal for the writes that must stay in order."""
        return self if self.mailbox is None else self.mailbox

    @property
    def device_id(self):
        """None for a write from outside a device's turn."""
        device = None if self.mailbox is None else self.mailbox.device
        return None if device is None else device.id

    @property
    def has_frames(self):
        return self.frame_count > 0

    @property
    def is_awaited(self):
        return self.outcome is not None

    cdef int add(self, object record) except -1:
        if self.more_records is None:
            self.more_records = []
        self.more_records.append(self.queue.prepared(record))
        self.size += 1
        return 0

    cdef void set_fate(self, Fate fate) noexcept:
        if self.receipt is not None:
            store(&self.receipt.fate, fate)

    cdef void abandon(self) noexcept:
        """Never settle it. Its mailbox goes on listing it, which keeps the later replies back."""
        Py_INCREF(self)
        self.set_fate(NOT_WRITTEN)
        self.record = self.more_records = self.owner = self.mailbox = None

    cdef void fail(self, object error) noexcept:
        cdef Frame* frame
        cdef Py_ssize_t index
        lock(&self.mailbox.mutex)
        for index in range(self.frame_count):
            frame = self.more_frames[index - 1] if index else self.frame
            # A frame that has failed since, in a later stage, does not fail a second time.
            if frame.payload == NULL and frame.has_failed == self.is_from_error_hook:
                Py_INCREF(error)
                frame.payload = <void*>error
        unlock(&self.mailbox.mutex)


cdef Write new_write(WriteQueue queue, object record):
    cdef Write write = Write.__new__(Write)
    write.queue, write.record, write.size = queue, queue.prepared(record), 1
    link_init(&write.on_mailbox, <void*>write)
    link_init(&write.on_queue, <void*>write)
    return write


cdef int submit(Write write, Mailbox mailbox, Chain frames, object owner) except -1:
    """Queue the writes of a call that has returned. None of `frames` is finished yet."""
    cdef Write following
    cdef Frame* frame
    cdef Py_ssize_t index
    cdef bint is_refused = frames.length and frames.first.kind == REFUSED
    while write is not None:
        write.mailbox, write.owner = mailbox, owner
        write.set_fate(PENDING)
        if frames.length and write.queue.fails_frames:
            frame = write.frame = frames.first
            write.frame_count, write.is_from_error_hook = frames.length, frame.has_failed
            if frames.length > 1:
                write.more_frames = <Frame**>allocate((frames.length - 1) * sizeof(Frame*))
            for index in range(frames.length - 1):
                frame = write.more_frames[index] = frame.next_in_mailbox
        lock(&mailbox.mutex)
        if is_refused:  # It takes the failed write's place, so later replies wait for it too.
            write.number = frames.first.last_write
            link_last(mailbox.writes.next, &write.on_mailbox)
        else:
            mailbox.writes_made += 1
            write.number = mailbox.writes_made
            link_last(&mailbox.writes, &write.on_mailbox)
        fetch_add(&mailbox.writes_left, 1)
        unlock(&mailbox.mutex)
        following, write.next_of_call = write.next_of_call, None
        if not write.queue.append(write):
            write.abandon()
        write = following
    return 0


cdef void hold(Mailbox mailbox, Frame* frame) noexcept:
    """Take a frame whose outcome is set, and release it once its device's writes are settled."""
    frame.next_in_mailbox = NULL
    lock(&mailbox.mutex)
    if frame.kind == REFUSED:
        chain_prepend(&mailbox.held, chain_of(frame))
        mailbox.has_refused_frame = False
    else:
        frame.last_write = mailbox.writes_made
        chain_extend(&mailbox.held, chain_of(frame))
        fetch_add(&mailbox.held_frames, 1)
    release_and_unlock(mailbox, 0)


cdef inline bint may_release(Mailbox mailbox) noexcept nogil:
    """With the mailbox's lock held: whether its first held frame waits for nothing."""
    return mailbox.held.length and not mailbox.has_refused_frame and (
        not is_linked(&mailbox.writes)
        or (<Write>mailbox.writes.next.member).number > mailbox.held.first.last_write
    )


cdef void release_and_unlock(Mailbox mailbox, int writes_settled) noexcept nogil:
    cdef Chain released = Chain(NULL, NULL, 0)
    cdef Frame* refused = NULL
    cdef Frame* frame
    while may_release(mailbox):
        frame = chain_pop(&mailbox.held)
        if frame.payload == NULL:
            mailbox.check_deadline(frame)
            chain_extend(&released, chain_of(frame))
        else:
            refused, mailbox.has_refused_frame = frame, True
    if released.length:
        fetch_add(&mailbox.held_frames, -released.length)
    if writes_settled:
        fetch_add(&mailbox.writes_left, -writes_settled)
    cdef bint must_wake = mailbox.is_at_barrier
    unlock(&mailbox.mutex)

    while released.length:
        (<Outbound>released.first.outbound).release(&released)
    if refused != NULL:
        with gil:
            send_to_error_hook(mailbox, refused)
    elif must_wake:
        mailbox.leave_barrier()


cdef void send_to_error_hook(Mailbox mailbox, Frame* frame) noexcept:
    cdef Outbound outbound = <Outbound>frame.outbound
    lock(&mailbox.mutex)
    cdef Outbound latest = <Outbound>(mailbox.held.last if mailbox.held.length else frame).outbound
    unlock(&mailbox.mutex)
    outbound.forget_reply(frame)
    frame.is_message |= not frame.has_failed
    frame.kind = REFUSED
    mailbox.post_ahead(chain_of(frame), False)
    # A flush frees a mailbox that is parked behind its own held replies.
    outbound.flush()
    latest.flush()


cdef bint hand_to_reader(Link* writes) noexcept:
    """Have the reader release them while the sink's next call runs. False if no reader runs."""
    cdef Hub hub = (<Write>writes.next.member).mailbox.hub
    lock(&hub.written_mutex)
    cdef bint has_reader = hub.has_reader
    if has_reader:
        link_extend(&hub.written, writes)
        store(&hub.has_written, True)
    unlock(&hub.written_mutex)
    if has_reader:
        hub.reader_wakeups.notify(NULL)
    return has_reader


cdef void set_has_reader(Hub hub, bint has_reader) noexcept nogil:
    lock(&hub.written_mutex)
    hub.has_reader = has_reader
    unlock(&hub.written_mutex)
    while not has_reader and load(&hub.has_written):
        release_written(hub)


cdef void release_written(Hub hub) noexcept nogil:
    """For the reader: release the frames of some of the writes that it was handed."""
    cdef Link writes
    cdef void* mailbox = NULL
    cdef int count = 0
    link_init(&writes, NULL)
    lock(&hub.written_mutex)
    while is_linked(&hub.written) and (
        count < RELEASED_AT_ONCE or <void*>(<Write>hub.written.next.member).mailbox == mailbox
    ):
        mailbox, count = <void*>(<Write>hub.written.next.member).mailbox, count + 1
        link_last(&writes, &(<Write>pop_first(&hub.written)).on_queue)
    store(&hub.has_written, is_linked(&hub.written))
    unlock(&hub.written_mutex)
    release_all(&writes)


cdef void release_all(Link* writes) noexcept nogil:
    cdef void* first
    cdef int count
    cdef Link turn
    link_init(&turn, NULL)
    while is_linked(writes):
        # The writes of one turn are next to each other, so their replies leave in one send.
        first, count = writes.next.member, 0
        lock(&(<Write>first).mailbox.mutex)
        while is_linked(writes) and (
            (<Write>writes.next.member).mailbox is (<Write>first).mailbox
            and (<Write>writes.next.member).queue is (<Write>first).queue
        ):
            link_remove(&(<Write>writes.next.member).on_mailbox)
            link_last(&turn, &(<Write>pop_first(writes)).on_queue)
            count += 1
        release_and_unlock((<Write>first).mailbox, count)
        keep_for_freeing(<void*>(<Write>first).queue, &turn)


cdef inline void keep_for_freeing(void* queue, Link* writes) noexcept nogil:
    lock(&(<WriteQueue>queue).mutex)
    link_extend(&(<WriteQueue>queue).spent, writes)
    unlock(&(<WriteQueue>queue).mutex)


@cython.final
cdef class WriteQueue:
    """One sink's unsettled writes, in the order in which they were put. It has one writer.

    The frames that wait for the writes bound it, as does the number of threads that block on one.
    """

    def __cinit__(self, *, fails_frames=True, prepare=None):
        """With fails_frames=False, a write that fails lets its frames' replies leave.

        prepare(record) runs as a record is put, and the writer gets what it returns.
        """
        self.prepare = prepare
        self.fails_frames = fails_frames
        self.writer = Sleepers()
        mutex_init(&self.mutex, NULL)
        link_init(&self.waiting, NULL)
        link_init(&self.taken, NULL)
        link_init(&self.spent, NULL)

    def __dealloc__(self):
        mutex_destroy(&self.mutex)

    cdef object prepared(self, object record):
        return record if self.prepare is None else self.prepare(record)

    cdef int append(self, Write write) except -1:
        """Returns whether the queue is open."""
        write.put_at = now()
        lock(&self.mutex)
        cdef bint is_open = not self.is_closed
        if is_open:
            Py_INCREF(write)
            link_last(&self.waiting, &write.on_queue)
            self.records_left += write.size
        unlock(&self.mutex)
        self.writer.wake_one()
        return is_open

    def put(self, record, outcome):
        """From outside a turn. The Future is done once the record is written, or cannot be."""
        cdef Write write = new_write(self, record)
        write.outcome = outcome
        if not self.append(write):
            raise ConnectionError("the server has stopped")

    def take(self, Py_ssize_t most, timeout):
        """Return the oldest writes, with up to `most` records unless the first alone has more.

        Waits for the first until the time-out, or interrupt().
        """
        cdef int64_t deadline = deadline_after(timeout)
        cdef Py_ssize_t records = 0
        cdef void* write
        self.free_spent()
        writes = []  # Growing it starts no collection, so no Python code runs under the lock.
        lock(&self.mutex)
        if timeout != 0 and not is_linked(&self.waiting):
            unlock(&self.mutex)
            with nogil:
                self.sleep(deadline)
            lock(&self.mutex)
        try:
            while is_linked(&self.waiting):
                write = self.waiting.next.member
                if records and records + (<Write>write).size > most:
                    break
                writes.append(<Write>write)
                records += (<Write>write).size
                link_remove(&(<Write>write).on_queue)
                link_last(&self.taken, &(<Write>write).on_queue)
        finally:
            unlock(&self.mutex)
        return writes

    cdef void sleep(self, int64_t deadline) noexcept nogil:
        cdef Sleeper* sleeper = self.writer.join(NULL)
        lock(&self.mutex)
        if is_linked(&self.waiting) or self.is_closed or self.is_interrupted:
            deadline = 0
        self.is_interrupted = False
        unlock(&self.mutex)
        if self.writer.sleep(sleeper, deadline):
            self.writer.arrive()

    def interrupt(self):
        lock(&self.mutex)
        self.is_interrupted = True
        unlock(&self.mutex)
        self.writer.wake_one()

    def records(self, list writes not None):
        """Those of the writes that have not been settled meanwhile, in one list."""
        cdef Py_ssize_t index
        cdef void* write
        records = []
        lock(&self.mutex)
        try:
            for index in range(len(writes)):
                write = <void*><Write?>writes[index]
                if not (<Write>write).is_settled:
                    records.append((<Write>write).record)
                    if (<Write>write).more_records is not None:
                        records.extend((<Write>write).more_records)
        finally:
            unlock(&self.mutex)
        return records

    def settle(self, list writes not None, error=None):
        """They are written, or with an error never will be. Returns those not settled before."""
        cdef Write write
        settled = []
        lock(&self.mutex)
        try:
            for write in writes:
                if not write.is_settled:
                    settled.append(write)
                    write.is_settled = True
                    link_remove(&write.on_queue)
                    self.records_left -= write.size
        finally:
            unlock(&self.mutex)

        cdef Link written
        link_init(&written, NULL)
        for write in settled:
            write.record = write.more_records = None
            if write.mailbox is None:
                outcome = write.outcome
                outcome.set_result(None) if error is None else outcome.set_exception(error)
                Py_DECREF(write)
                continue
            write.set_fate(WRITTEN if error is None else NOT_WRITTEN)
            if error is not None:
                write.fail(error)
            link_last(&written, &write.on_queue)
        if is_linked(&written) and (len(settled) <= FEW_WRITES or not hand_to_reader(&written)):
            with nogil:
                release_all(&written)
        return settled

    def free_spent(self):
        """Let go of the writes whose frames have been released. take() does this too."""
        cdef Link spent
        link_init(&spent, NULL)
        lock(&self.mutex)
        link_extend(&spent, &self.spent)
        unlock(&self.mutex)
        while is_linked(&spent):
            Py_DECREF(<object>pop_first(&spent))

    def older_than(self, seconds):
        """The unsettled writes that were put so long ago, taken or not."""
        cdef int64_t put_before = now() - duration(seconds)
        cdef Link* lists[2]
        cdef Link* link
        lists[0], lists[1] = &self.taken, &self.waiting
        writes = []
        lock(&self.mutex)
        try:
            for index in range(2):
                link = lists[index].next
                while link != lists[index] and (<Write>link.member).put_at <= put_before:
                    writes.append(<Write>link.member)
                    link = link.next
        finally:
            unlock(&self.mutex)
        return writes

    def close(self):
        """Abandon what is unsettled. Its frames get no reply, and whoever waits gets an error."""
        cdef Link abandoned
        cdef Write write
        link_init(&abandoned, NULL)
        writes = []
        lock(&self.mutex)
        self.is_closed, self.records_left = True, 0
        link_extend(&abandoned, &self.taken)
        link_extend(&abandoned, &self.waiting)
        while is_linked(&abandoned):
            write = <Write>pop_first(&abandoned)
            write.is_settled = True
            writes.append(write)
            Py_DECREF(write)
        unlock(&self.mutex)
        self.writer.wake_one()
        for write in writes:
            write.record = write.more_records = None
            if write.mailbox is None:
                write.outcome.set_exception(ConnectionError("the server has stopped"))
            else:
                write.abandon()

    @property
    def backlog(self):
        """How many records are unsettled."""
        lock(&self.mutex)
        cdef Py_ssize_t records = self.records_left
        unlock(&self.mutex)
        return records

    @property
    def lag(self):
        """For how many seconds the oldest has waited."""
        lock(&self.mutex)
        cdef void* oldest = (self.taken if is_linked(&self.taken) else self.waiting).next.member
        cdef int64_t wait = 0 if oldest == NULL else now() - (<Write>oldest).put_at
        unlock(&self.mutex)
        return wait / 1e9
