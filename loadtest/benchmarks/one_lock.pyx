"""The bucket table's plainest rival: a native linked queue behind one lock, for any thread.

It allocates a node for each item. Like the table, it gives the GIL up only to wait.
"""

from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdlib cimport free

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.links cimport Link, link_init, link_last, link_remove
from bucketwheel.fastcore.native cimport (
    NEVER, Condition, Mutex, condition_destroy, condition_init, lock, mutex_destroy, mutex_init,
    notify, unlock, wait_until
)


cdef class OneLockQueue:
    cdef Mutex mutex
    cdef Condition filled
    cdef Link items

    def __cinit__(self):
        mutex_init(&self.mutex, NULL)
        condition_init(&self.filled)
        link_init(&self.items, NULL)

    def __dealloc__(self):
        while self.items.next != &self.items:
            unwrap(self.take())
        condition_destroy(&self.filled)
        mutex_destroy(&self.mutex)

    def put(self, item):
        cdef Link* link = <Link*>allocate(sizeof(Link))
        Py_INCREF(item)
        link_init(link, <void*>item)
        lock(&self.mutex)
        link_last(&self.items, link)
        unlock(&self.mutex)
        notify(&self.filled)

    def get(self):
        """Remove and return the oldest item, waiting for as long as there is none."""
        lock(&self.mutex)
        cdef Link* link = self.take()
        unlock(&self.mutex)
        if link == NULL:
            with nogil:
                lock(&self.mutex)
                while self.items.next == &self.items:
                    wait_until(&self.filled, &self.mutex, NEVER)
                link = self.take()
                unlock(&self.mutex)
        return unwrap(link)

    cdef Link* take(self) noexcept nogil:
        cdef Link* link = self.items.next
        if link == &self.items:
            return NULL
        link_remove(link)
        return link


cdef object unwrap(Link* link):
    item = <object>link.member
    Py_DECREF(item)
    free(link)
    return item
