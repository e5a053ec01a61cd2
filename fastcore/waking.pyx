"""Threads that wait for work, and the rule for waking them. Any thread may call any method.

Waking a thread for every id makes them all fight for the GIL. So a woken thread is marked as on
its way, and while one is, wake_one() wakes no other. Once it has the GIL it takes its work, calls
arrive(), and wakes the next if work remains.

No wake-up is lost, because each side writes first and reads second, sequentially consistent:

    producer                            consumer
    1. publish the work                 1. join() or arrive()
    2. wake_one(): read both counts     2. look for work again
"""

cimport cython
from libc.stdlib cimport free

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport (
    condition_destroy, condition_init, expect_many_waiters, fetch_add, load, lock, mutex_destroy,
    mutex_init, notify, unlock, wait_until
)

MANY_THREADS = 256


@cython.final
cdef class Sleepers:
    def __cinit__(self):
        mutex_init(&self.mutex, NULL)
        link_init(&self.stack, NULL)
        link_init(&self.spare, NULL)

    def __dealloc__(self):
        cdef Sleeper* sleeper
        while is_linked(&self.spare):
            sleeper = <Sleeper*>pop_first(&self.spare)
            condition_destroy(&sleeper.condition)
            free(sleeper)
        mutex_destroy(&self.mutex)

    cdef Sleeper* join(self, Sleeper** address) noexcept nogil:
        """Become wakeable. The caller looks for work once more, then must sleep() or doze()."""
        lock(&self.mutex)
        cdef Sleeper* sleeper = <Sleeper*>pop_first(&self.spare)
        if sleeper == NULL:
            sleeper = <Sleeper*>allocate(sizeof(Sleeper))
            link_init(&sleeper.link, sleeper)
            condition_init(&sleeper.condition)
        sleeper.woken = False
        sleeper.wakeups = NULL
        sleeper.address = address
        if address != NULL:
            address[0] = sleeper
        link_last(&self.stack, &sleeper.link)
        fetch_add(&self.count, 1)
        unlock(&self.mutex)
        return sleeper

    cdef bint listen_to(self, Sleeper* sleeper, WakeupQueue wakeups) noexcept nogil:
        """Be woken through this queue from now on. False if the wake-up has come already."""
        lock(&self.mutex)
        sleeper.wakeups = <void*>wakeups
        cdef bint woken = sleeper.woken
        unlock(&self.mutex)
        return not woken

    cdef bint sleep(self, Sleeper* sleeper, int64_t deadline) noexcept nogil:
        """Wait, or with a deadline of 0 just leave. If this returns True, call arrive()."""
        lock(&self.mutex)
        while deadline and not sleeper.woken:
            if not wait_until(&sleeper.condition, &self.mutex, deadline):
                break
        # A waker may have chosen us just as the wait timed out; only the lock can say.
        cdef bint woken = sleeper.woken
        if not woken:
            link_remove(&sleeper.link)
            fetch_add(&self.count, -1)
        if sleeper.address != NULL:
            sleeper.address[0] = NULL
        link_last(&self.spare, &sleeper.link)
        unlock(&self.mutex)
        return woken

    cdef bint doze(self, Sleeper* sleeper, int64_t deadline) noexcept:
        """sleep(), for a thread that has the GIL and gives it up only if it has to wait."""
        cdef bint woken
        if deadline == 0:
            return self.sleep(sleeper, 0)
        with nogil:
            woken = self.sleep(sleeper, deadline)
        return woken

    cdef void arrive(self) noexcept nogil:
        fetch_add(&self.on_their_way, -1)

    cdef void wake_one(self) noexcept nogil:
        self.wake_up_to(1)

    cdef void wake_up_to(self, int64_t wanted) noexcept nogil:
        """Wake sleepers until this many threads are on their way."""
        while load(&self.count) and load(&self.on_their_way) < wanted:
            lock(&self.mutex)
            if is_linked(&self.stack) and load(&self.on_their_way) < wanted:
                # The last to sleep has the warmest cache, and the first can time out and retire.
                self.wake_and_unlock(<Sleeper*>self.stack.previous.member)
            else:
                unlock(&self.mutex)

    cdef bint wake_at(self, Sleeper** address) noexcept nogil:
        """Wake the thread that joined with this address. False if it is not asleep."""
        lock(&self.mutex)
        if address[0] == NULL or address[0].woken:
            unlock(&self.mutex)
            return False
        self.wake_and_unlock(address[0])
        return True

    cdef void wake_and_unlock(self, Sleeper* sleeper) noexcept nogil:
        sleeper.woken = True
        link_remove(&sleeper.link)
        fetch_add(&self.on_their_way, 1)
        fetch_add(&self.count, -1)
        cdef void* wakeups = sleeper.wakeups
        unlock(&self.mutex)
        # After unlocking, or it would wake only to wait for the lock.
        if wakeups == NULL:
            notify(&sleeper.condition)
        else:
            (<WakeupQueue>wakeups).notify(NULL)


def prepare_for_threads(count):
    """Keep wake-ups cheap in a process with thousands of sleepers. Can block for 20 ms, once."""
    if count > MANY_THREADS:
        with nogil:
            expect_many_waiters()
