"""Accept many connections in one call without the GIL.

Beside a computing handler it takes 5 ms to get the GIL back, so accepting from Python, which gives
it up for every connection, would manage 200 a second.
"""

import os

from libc.errno cimport ECONNABORTED, EPROTO, errno
from libc.stdint cimport int64_t
from posix.unistd cimport F_TLOCK, F_ULOCK, lockf, usleep

from bucketwheel.fastcore.native cimport duration, now
from bucketwheel.fastcore.sockets cimport (
    HOST_BYTES, accept, getsockname, numeric_address, sockaddr_storage, would_block
)

cdef enum:
    BATCH = 512
    RETRY_MICROSECONDS = 50

cdef struct Accepted:
    int fd
    char[HOST_BYTES] host, local_host
    int port
    int64_t at


cdef class AcceptLock:
    """Processes that share a listener accept one at a time, so that their times give its order.

    It is a lock on a file that they all have, and so ends with its holder. One that is frozen is
    waited for once, and then passed by until it lets go. One thread of a process may use it.
    """

    cdef int fd
    cdef int64_t timeouts
    cdef bint is_stuck

    def __init__(self, int fd, timeouts):
        self.fd = fd
        self.timeouts = duration(timeouts)

    cdef void enter(self) noexcept nogil:
        cdef int64_t deadline = 0 if self.is_stuck else now() + self.timeouts
        while lockf(self.fd, F_TLOCK, 0):
            if now() >= deadline:
                self.is_stuck = True
                return
            usleep(RETRY_MICROSECONDS)
        self.is_stuck = False

    cdef void leave(self) noexcept nogil:
        lockf(self.fd, F_ULOCK, 0)


def accept_batch(int listener, Py_ssize_t most, AcceptLock accept_lock):
    """Return up to `most` of (descriptor, the peer's (host, port), our host, when).

    The caller owns the descriptors. Raises OSError only if it accepted none, so that none is lost.
    """
    cdef Accepted[BATCH] batch
    cdef sockaddr_storage address
    cdef int count = 0, error = 0
    with nogil:
        if accept_lock is not None:
            accept_lock.enter()
        while count < min(most, BATCH):
            batch[count].fd = accept(listener, &address)
            if batch[count].fd >= 0:
                batch[count].at = now()
                batch[count].port = numeric_address(&address, batch[count].host)
                getsockname(batch[count].fd, &address)
                numeric_address(&address, batch[count].local_host)
                count += 1
            elif errno != ECONNABORTED and errno != EPROTO:  # Those end one peer only.
                error = 0 if would_block() else errno
                break
        if accept_lock is not None:
            accept_lock.leave()
    if error and not count:
        raise OSError(error, os.strerror(error))
    return [(batch[index].fd, (batch[index].host.decode(), batch[index].port),
             batch[index].local_host.decode(), batch[index].at) for index in range(count)]
