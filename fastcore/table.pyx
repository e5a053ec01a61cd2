"""The bucket table: one first-in, first-out queue, made of a ring of buckets with a lock each.

An insert takes a ticket from the insertion index and a fetch takes one from the fetch index. The
ticket modulo the bucket count names the only bucket that either of them locks:

    ticket    4   5   6   7   8          fetch index 4, insertion index 9
    bucket  [ 4, 8 ] [ 5 ] [ 6 ] [ 7 ]

Table is the C side, which borrows its entries. BucketTable holds Python objects.
"""

from queue import Empty

from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.links cimport link_init, link_last, link_remove
from bucketwheel.fastcore.native cimport (
    NEVER, SECOND, compare_swap, deadline_after, fetch_add, fetch_or, load, lock, mutex_destroy,
    mutex_init, now, sched_yield, store, unlock
)
from bucketwheel.fastcore.waking cimport Sleeper

cdef enum:
    CLOSED = 1
    STEP = 2

MAX_BUCKETS = 1 << 20


cdef class Table:
    def __cinit__(self, buckets=64, first_ticket=0):
        if not isinstance(buckets, int) or not 1 <= buckets <= MAX_BUCKETS:
            raise ValueError(
                f"buckets must be a whole number from 1 to {MAX_BUCKETS}, not {buckets!r}"
            )
        if posix_memalign(<void**>&self.buckets, sizeof(PaddedBucket),
                          buckets * sizeof(PaddedBucket)):
            raise MemoryError
        self.bucket_count = buckets
        for index in range(self.bucket_count):
            mutex_init(&self.buckets[index].bucket.mutex, NULL)
            link_init(&self.buckets[index].bucket.entries, NULL)
        store(&self.inserts.value, <uint64_t>first_ticket * STEP)
        store(&self.fetches.value, <uint64_t>first_ticket * STEP)
        self.sleepers = Sleepers()

    def __dealloc__(self):
        for index in range(self.bucket_count):
            mutex_destroy(&self.buckets[index].bucket.mutex)
        free(self.buckets)

    cdef bint put(self, Entry* entry) noexcept nogil:
        """Publish an entry, unless the table is closed. The caller then wakes a sleeper."""
        cdef uint64_t index = fetch_add(&self.inserts.value, STEP)
        if index & CLOSED:
            return False
        entry.ticket = index >> 1
        entry.inserted_at = now() if load(&self.is_traced) else 0
        cdef Bucket* bucket = &self.buckets[entry.ticket % self.bucket_count].bucket
        lock(&bucket.mutex)
        link_last(&bucket.entries, &entry.link)
        unlock(&bucket.mutex)
        fetch_add(&self.published.value, 1)
        return True

    cdef Entry* take(self) noexcept:
        """Remove and return the oldest entry, or NULL. Needs the GIL, and seldom lets it go."""
        # Reserving first keeps the fetch index from passing the insertion index.
        cdef int64_t published = load(&self.published.value)
        while published and not compare_swap(&self.published.value, &published, published - 1):
            pass
        if not published:
            return NULL
        cdef uint64_t ticket = <uint64_t>fetch_add(&self.fetches.value, STEP) >> 1
        cdef Entry* entry = self.unlink(ticket)
        if entry == NULL:
            # What we reserved was published by a later insert. Ours has its ticket and is on its
            # way to the bucket; giving up now would strand it.
            with nogil:
                while entry == NULL:
                    sched_yield()
                    entry = self.unlink(ticket)
        return entry

    cdef Entry* unlink(self, uint64_t ticket) noexcept nogil:
        cdef Bucket* bucket = &self.buckets[ticket % self.bucket_count].bucket
        lock(&bucket.mutex)
        # Nearly always the first, but inserts can reach a bucket out of ticket order.
        cdef Link* link = bucket.entries.next
        while link != &bucket.entries and (<Entry*>link).ticket != ticket:
            link = link.next
        if link == &bucket.entries:
            link = NULL
        else:
            link_remove(link)
        unlock(&bucket.mutex)
        return <Entry*>link

    cdef int64_t waiting(self) noexcept nogil:
        return 0 if load(&self.paused) else load(&self.published.value) + load(&self.held)

    cdef bint lacks_workers(self) noexcept nogil:
        return self.waiting() and not (
            load(&self.sleepers.count) or load(&self.sleepers.on_their_way)
        )

    cdef void arrive(self) noexcept nogil:
        """What a woken thread does once it has tried to take an id, whether or not it got one."""
        self.sleepers.arrive()
        if self.waiting():
            self.sleepers.wake_one()

    def close(self):
        """Refuse further inserts. One that races with this either raises or is delivered."""
        cdef int64_t index = fetch_or(&self.inserts.value, CLOSED)
        if not index & CLOSED:
            store(&self.end, index | CLOSED)
            self.sleepers.wake_up_to(NEVER)

    def __len__(self):
        return load(&self.published.value)

    @property
    def insertion_index(self):
        """The ticket that the next insert gets."""
        return <uint64_t>(load(&self.end) or load(&self.inserts.value)) >> 1

    @property
    def fetch_index(self):
        """The ticket that the next fetch gets."""
        return <uint64_t>load(&self.fetches.value) >> 1


cdef class BucketTable(Table):
    """An unbounded first-in, first-out queue of ids, for any number of threads."""

    def __dealloc__(self):
        cdef Entry* entry = self.take()
        while entry != NULL:
            unwrap(entry)
            entry = self.take()

    def insert(self, id):
        """Add an id, which may be any object. Raises RuntimeError after close()."""
        cdef Entry* entry = <Entry*>allocate(sizeof(Entry))
        Py_INCREF(id)
        link_init(&entry.link, <void*>id)
        if not self.put(entry):
            unwrap(entry)
            raise RuntimeError("the bucket table is closed")
        self.sleepers.wake_one()

    def fetch(self, timeout=None):
        """Remove and return the oldest id.

        Raises queue.Empty after timeout seconds, or once the table is closed and drained.
        """
        cdef int64_t deadline = deadline_after(timeout)
        cdef int64_t end
        cdef Sleeper* sleeper
        cdef bint woken
        cdef Entry* entry = self.take()
        while entry == NULL:
            PyErr_CheckSignals()
            end = load(&self.end)
            if end == load(&self.fetches.value) | CLOSED or now() >= deadline:
                raise Empty
            woken = False
            if end:
                with nogil:
                    sched_yield()  # An insert that beat close() has yet to publish.
            else:
                sleeper = self.sleepers.join(NULL)
                # Short naps, because nothing else lets Ctrl-C through to a waiting main thread.
                woken = self.sleepers.doze(sleeper, 0 if self.waiting() or load(&self.end) else
                                           min(deadline, now() + SECOND // 2))
            entry = self.take()
            if woken:
                self.arrive()
        return unwrap(entry)


cdef object unwrap(Entry* entry):
    id = <object>entry.link.member
    Py_DECREF(id)
    free(entry)
    return id
