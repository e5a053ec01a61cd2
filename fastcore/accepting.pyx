"""Accept many connections in one call without the GIL.

Beside a computing handler it takes 5 ms to get the GIL back, so accepting from Python, which gives
it up for every connection, would manage 200 a second.
"""

import os

from libc.errno cimport ECONNABORTED, EPROTO, errno
from libc.stdint cimport int64_t
from posix.unistd cimport F_TLOCK, F_ULOCK, lockf, usleep

from bucketwheel.fastcore.native cimport duration, now
from bucketwheel.fastcore.sockets cimport accept, sockaddr_storage, would_block

cdef extern from "<netdb.h>" nogil:
    cdef struct sockaddr:
        pass
    const int NI_NUMERICHOST, NI_NUMERICSERV
    int getnameinfo(sockaddr* address, unsigned size, char* host, unsigned host_size,
                    char* port, unsigned port_size, int flags)

cdef extern from "<netinet/in.h>" nogil:
    const int AF_INET
    cdef struct sockaddr_in:
        pass
    cdef struct sockaddr_in6:
        pass

cdef enum:
    BATCH = 512
    RETRY_MICROSECONDS = 50

cdef struct Accepted:
    int fd
    char[64] host
    char[8] port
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
    """Return up to `most` of (descriptor, (host, port), when); the caller owns the descriptors.

    Raises OSError only if it accepted none, so that none is lost.
    """
    cdef Accepted[BATCH] batch
    cdef sockaddr_storage peer
    cdef int count = 0, error = 0
    with nogil:
        if accept_lock is not None:
            accept_lock.enter()
        while count < min(most, BATCH):
            batch[count].fd = accept(listener, &peer)
            if batch[count].fd >= 0:
                batch[count].at = now()
                describe(&peer, &batch[count])
                count += 1
            elif errno != ECONNABORTED and errno != EPROTO:  # Those end one peer only.
                error = 0 if would_block() else errno
                break
        if accept_lock is not None:
            accept_lock.leave()
    if error and not count:
        raise OSError(error, os.strerror(error))
    return [(batch[index].fd, (batch[index].host.decode(), int(batch[index].port.decode())),
             batch[index].at) for index in range(count)]


cdef void describe(sockaddr_storage* peer, Accepted* accepted) noexcept nogil:
    if getnameinfo(<sockaddr*>peer,
                   sizeof(sockaddr_in) if peer.ss_family == AF_INET else sizeof(sockaddr_in6),
                   accepted.host, sizeof(accepted.host), accepted.port, sizeof(accepted.port),
                   NI_NUMERICHOST | NI_NUMERICSERV):
        accepted.host[0] = accepted.port[1] = 0
        accepted.port[0] = b"0"
