"""The bucket table: one first-in, first-out queue, made of a ring of buckets with a lock each.

An insert takes a ticket from the insertion index and a fetch takes one from the fetch index. The
ticket modulo the bucket count names the only bucket that either of them locks:

    ticket    4   5   6   7   8          fetch index 4, insertion index 9
    bucket  [ 4, 8 ] [ 5 ] [ 6 ] [ 7 ]

Table is the C side, which borrows its entries. BucketTable holds Python objects. Both are made of
the steps below, each of which takes `is_parallel`: whether another thread can be in the table at
this moment. That is always so for a Table, since the reader inserts without the GIL. Every user of
a BucketTable holds the GIL if there is one, and then its steps compile to plain loads and stores.
"""

from queue import Empty

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_New
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdlib cimport free
from libc.string cimport memset
from posix.stdlib cimport posix_memalign
from posix.unistd cimport usleep

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove
from bucketwheel.fastcore.native cimport (
    NEVER, SECOND, compare_swap, deadline_after, duration, exchange, fetch_add, fetch_or, load, now,
    peek, poke, sched_yield, store
)
from bucketwheel.fastcore.waking cimport Sleeper

cdef extern from * nogil:
    """
    #define bw_store_release(cell, value) atomic_store_explicit(cell, value, memory_order_release)
    """
    void store_release "bw_store_release" (Atomic*, int64_t)
    const bint HAS_NO_GIL "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object)
    void Py_SET_SIZE(PyObject*, Py_ssize_t)

cdef enum:
    CLOSED = 1
    STEP = 2
    SPINS = 100  # Looks at a locked bucket before its holder is taken to be descheduled.
    LEAST_ROOM = 256  # In the list of fetch_many(), for ids that arrive after it has been made.
    BLOCK_IDS = 58  # A Block then takes 512 bytes.
    BACK_OFF_MICROSECONDS = 50
    LOST_RACE = -1

MAX_BUCKETS = 1 << 20


# An entry of a BucketTable: ids that came to one bucket on successive rounds of the ring. So an id
# needs no allocation of its own, and no stored ticket.
cdef struct Block:
    Entry entry  # Its ticket is that of ids[first].
    uint64_t next_ticket  # The only one that may be added.
    int first, end  # Never equal while it is in a bucket.
    PyObject* ids[BLOCK_IDS]


# The steps of an insert and a fetch

cdef inline uint64_t add(Atomic* counter, int64_t amount, bint is_parallel) noexcept nogil:
    """Returns the value before."""
    if is_parallel:
        return fetch_add(counter, amount)
    cdef uint64_t before = peek(counter)
    poke(counter, before + amount)
    return before


cdef inline Bucket* lock_bucket(Table table, uint64_t index, bint is_parallel) noexcept nogil:
    """A spin lock, since it is held for a few stores, and a mutex costs more than those."""
    cdef uint64_t ticket = index >> 1, mask = table.bucket_count - 1
    cdef bint is_power_of_two = not table.bucket_count & mask  # Then no division is needed.
    cdef Bucket* bucket = &table.buckets[
        ticket & mask if is_power_of_two else ticket % table.bucket_count
    ].bucket
    while is_parallel and exchange(&bucket.is_locked, True):
        wait_until_unlocked(bucket)
    return bucket


cdef void wait_until_unlocked(Bucket* bucket) noexcept nogil:
    cdef uint64_t looks = 0
    while peek(&bucket.is_locked):
        looks += 1
        if looks > SPINS:
            sched_yield()


cdef inline void unlock_bucket(Bucket* bucket, bint is_parallel) noexcept nogil:
    if is_parallel:
        # Release pairs with the exchange in lock_bucket(): the next holder sees our stores.
        store_release(&bucket.is_locked, False)


cdef inline int64_t reserve(Table table, int64_t most, bint is_parallel) noexcept nogil:
    """Returns how many, or LOST_RACE. This keeps the fetch index behind the insertion index."""
    cdef Atomic* counter = &table.published.value
    cdef int64_t published = load(counter), count = min(published, most)
    if not is_parallel:
        poke(counter, published - count)
    elif count and not compare_swap(counter, &published, published - count):
        return LOST_RACE
    return count


cdef inline Entry* find(Bucket* bucket, uint64_t ticket) noexcept nogil:
    # Nearly always the first, but inserts can reach a bucket out of ticket order.
    cdef Link* link = bucket.entries.next
    while link != &bucket.entries:
        if (<Entry*>link).ticket == ticket:
            return <Entry*>link
        link = link.next
    return NULL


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
        memset(self.buckets, 0, self.bucket_count * sizeof(PaddedBucket))
        for index in range(self.bucket_count):
            link_init(&self.buckets[index].bucket.entries, NULL)
        store(&self.inserts.value, <uint64_t>first_ticket * STEP)
        store(&self.fetches.value, <uint64_t>first_ticket * STEP)
        self.sleepers = Sleepers()

    def __dealloc__(self):
        free(self.buckets)

    cdef bint put(self, Entry* entry) noexcept nogil:
        """Publish an entry, unless the table is closed. The caller then wakes a sleeper."""
        cdef uint64_t index = fetch_add(&self.inserts.value, STEP)
        if index & CLOSED:
            return False
        entry.ticket = index >> 1
        entry.inserted_at = now() if load(&self.is_traced) else 0
        cdef Bucket* bucket = lock_bucket(self, index, True)
        link_last(&bucket.entries, &entry.link)
        unlock_bucket(bucket, True)
        fetch_add(&self.published.value, 1)
        return True

    cdef Entry* take(self) noexcept:
        """Remove and return the oldest entry, or NULL. Needs the GIL, and seldom lets it go."""
        cdef int64_t reserved = LOST_RACE
        while reserved == LOST_RACE:
            reserved = reserve(self, 1, True)
        if not reserved:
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
        cdef Bucket* bucket = lock_bucket(self, ticket * STEP, True)
        cdef Entry* entry = find(bucket, ticket)
        if entry != NULL:
            link_remove(&entry.link)
        unlock_bucket(bucket, True)
        return entry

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


# Without binding, its methods are built-in functions, which the interpreter calls faster.
@cython.binding(False)
@cython.embedsignature(True)
cdef class BucketTable(Table):
    """An unbounded first-in, first-out queue of ids, for any number of threads."""

    def __dealloc__(self):
        cdef PyObject* id
        while take_ids(self, &id, 1):
            Py_XDECREF(id)
        for index in range(self.bucket_count):
            free(self.buckets[index].bucket.spare)

    def insert(self, id):
        """Add an id, which may be any object. Raises RuntimeError after close()."""
        cdef PyObject* only = <PyObject*>id
        put_ids(self, &only, 1)

    def insert_many(self, ids):
        """Add the ids in order, with no other between them.

        After close() it raises RuntimeError, and adds none.
        """
        if isinstance(ids, (str, bytes)):
            raise TypeError(f"insert_many takes several ids, not the one id {ids!r:.80}")
        if HAS_NO_GIL or type(ids) is not list:  # Without a GIL, a list can change as we read it.
            ids = tuple(ids)
        put_ids(self, PySequence_Fast_ITEMS(ids), len(ids))

    def fetch(self, timeout=None):
        """Remove and return the oldest id.

        Raises queue.Empty after timeout seconds, or once the table is closed and drained.
        """
        cdef PyObject* only
        if timeout is not None:
            duration(timeout)  # A bad one is refused even if there is no need to wait.
        if not take_ids(self, &only, 1):
            wait_for_ids(self, deadline_after(timeout), &only, 1)
        id = <object>only
        Py_XDECREF(only)
        return id

    def fetch_many(self, Py_ssize_t most, timeout=None):
        """Remove and return the oldest ids, as a list of 1 to `most`.

        It waits only while there is none, and raises queue.Empty as fetch() does.
        """
        if most < 1:
            raise ValueError(f"most must be 1 or more, not {most}")
        if timeout is not None:
            duration(timeout)
        # The list is made first, since a fetch that has reserved may not fail.
        most = min(most, max(load(&self.published.value), LEAST_ROOM))
        cdef list ids = PyList_New(most)
        Py_SET_SIZE(<PyObject*>ids, 0)
        cdef PyObject** room = PySequence_Fast_ITEMS(ids)
        cdef Py_ssize_t count = take_ids(self, room, most)
        if not count:
            count = wait_for_ids(self, deadline_after(timeout), room, most)
        Py_SET_SIZE(<PyObject*>ids, count)
        return ids


cdef inline int put_ids(BucketTable table, PyObject** ids, Py_ssize_t count) except -1:
    """Borrows the references."""
    cdef uint64_t index = add(&table.inserts.value, count * STEP, HAS_NO_GIL)
    if index & CLOSED:
        raise RuntimeError("the bucket table is closed")
    cdef Bucket* bucket
    cdef Py_ssize_t number
    for number in range(count):
        Py_INCREF(<object>ids[number])
        bucket = lock_bucket(table, index, HAS_NO_GIL)
        push_id(bucket, index >> 1, ids[number], table.bucket_count)
        unlock_bucket(bucket, HAS_NO_GIL)
        index += STEP
    add(&table.published.value, count, HAS_NO_GIL)
    if load(&table.sleepers.count):
        table.sleepers.wake_one()
    return 0


cdef inline Py_ssize_t take_ids(BucketTable table, PyObject** ids, Py_ssize_t most) noexcept:
    """Returns how many it has stored in `ids`. The caller owns those references."""
    cdef Py_ssize_t number, count = reserve(table, most, HAS_NO_GIL)
    while count == LOST_RACE:
        # Cores that take turns at the counters spend their time passing cache lines around. They
        # move several times as many ids if the loser leaves the table to the winner for a moment.
        with nogil:
            usleep(BACK_OFF_MICROSECONDS)
        count = reserve(table, most, HAS_NO_GIL)
    if not count:
        return 0
    cdef uint64_t index = add(&table.fetches.value, count * STEP, HAS_NO_GIL)
    for number in range(count):
        ids[number] = pop_id(table, index)
        while ids[number] == NULL:
            # As in Table.take(). Or the fetch of the id before ours in its block has yet to come.
            with nogil:
                sched_yield()
            ids[number] = pop_id(table, index)
        index += STEP
    return count


cdef inline void push_id(Bucket* bucket, uint64_t ticket, PyObject* id, uint64_t buckets) noexcept:
    cdef Block* block = <Block*>bucket.entries.previous
    if not is_linked(&bucket.entries) or block.next_ticket != ticket or block.end == BLOCK_IDS:
        block = <Block*>(bucket.spare if bucket.spare != NULL else allocate(sizeof(Block)))
        bucket.spare = NULL
        block.entry.ticket, block.first, block.end = ticket, 0, 0
        link_last(&bucket.entries, &block.entry.link)
    block.ids[block.end] = id
    block.end += 1
    block.next_ticket = ticket + buckets


cdef inline PyObject* pop_id(BucketTable table, uint64_t index) noexcept:
    """NULL if no block begins with that ticket yet."""
    cdef PyObject* id = NULL
    cdef Bucket* bucket = lock_bucket(table, index, HAS_NO_GIL)
    cdef Block* block = <Block*>find(bucket, index >> 1)
    if block != NULL:
        id = block.ids[block.first]
        block.first += 1
        block.entry.ticket += table.bucket_count
        if block.first == block.end:
            link_remove(&block.entry.link)
            if bucket.spare == NULL:
                bucket.spare = block
            else:
                free(block)
    unlock_bucket(bucket, HAS_NO_GIL)
    return id


cdef Py_ssize_t wait_for_ids(
    BucketTable table, int64_t deadline, PyObject** ids, Py_ssize_t most
) except -1:
    """take_ids(), once it gives at least one. Raises Empty."""
    cdef int64_t end
    cdef Sleeper* sleeper
    cdef bint woken
    cdef Py_ssize_t count = 0
    while not count:
        PyErr_CheckSignals()
        end = load(&table.end)
        if end == load(&table.fetches.value) | CLOSED or now() >= deadline:
            raise Empty
        woken = False
        if end:
            with nogil:
                sched_yield()  # An insert that beat close() has yet to publish.
        else:
            sleeper = table.sleepers.join(NULL)
            # Short naps, because nothing else lets Ctrl-C through to a waiting main thread.
            woken = table.sleepers.doze(sleeper, 0 if table.waiting() or load(&table.end) else
                                        min(deadline, now() + SECOND // 2))
        count = take_ids(table, ids, most)
        if woken:
            table.arrive()
    return count
