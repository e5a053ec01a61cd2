"""Get the attention of a thread that sleeps in poll, from any thread, without the GIL.

A caller is listed once however often it notifies, so the list is bounded and notify() never blocks.
"""

import os

from posix.unistd cimport read, write

from bucketwheel.fastcore.links cimport is_linked, link_init, link_last, link_remove, pop_first
from bucketwheel.fastcore.native cimport lock, mutex_destroy, mutex_init, unlock


cdef class WakeupQueue:
    def __cinit__(self):
        self.fd = self.write_fd = -1
        mutex_init(&self.mutex, NULL)
        link_init(&self.callers, NULL)
        self.fd, self.write_fd = os.pipe()

    def __dealloc__(self):
        mutex_destroy(&self.mutex)

    cdef void notify(self, Link* caller) noexcept nogil:
        """With NULL, only wake the thread."""
        lock(&self.mutex)
        if caller != NULL and not is_linked(caller):
            link_last(&self.callers, caller)
        if not self.is_notified and self.write_fd >= 0:
            self.is_notified = write(self.write_fd, b"!", 1) == 1
        unlock(&self.mutex)

    cdef void withdraw(self, Link* caller) noexcept nogil:
        lock(&self.mutex)
        link_remove(caller)
        unlock(&self.mutex)

    cdef int drain(self, void** callers, int most) noexcept nogil:
        """Take up to `most` callers, oldest first. `fd` stays readable while any are left."""
        cdef int count = 0
        cdef char byte
        lock(&self.mutex)
        while count < most and is_linked(&self.callers):
            callers[count] = pop_first(&self.callers)
            count += 1
        if self.is_notified and not is_linked(&self.callers):
            self.is_notified = read(self.fd, &byte, 1) != 1
        unlock(&self.mutex)
        return count

    def close(self):
        lock(&self.mutex)
        cdef int fd = self.fd, write_fd = self.write_fd
        self.fd = self.write_fd = -1
        self.is_notified = False
        unlock(&self.mutex)
        if fd >= 0:
            os.close(fd)
            os.close(write_fd)
