"""Accept many connections in one call without the GIL.

Beside a computing handler it takes 5 ms to get the GIL back, so accepting from Python, which gives
it up for every connection, would manage 200 a second.
"""

import os

from libc.errno cimport ECONNABORTED, EPROTO, errno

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

cdef struct Accepted:
    int fd
    char[64] host
    char[8] port


def accept_batch(int listener, Py_ssize_t most):
    """Return up to `most` of (descriptor, (host, port)); the caller owns the descriptors.

    Raises OSError only if it accepted none, so that none is lost.
    """
    cdef Accepted[BATCH] batch
    cdef sockaddr_storage peer
    cdef int count = 0, error = 0
    with nogil:
        while count < min(most, BATCH):
            batch[count].fd = accept(listener, &peer)
            if batch[count].fd >= 0:
                describe(&peer, &batch[count])
                count += 1
            elif errno != ECONNABORTED and errno != EPROTO:  # Those end one peer only.
                error = 0 if would_block() else errno
                break
    if error and not count:
        raise OSError(error, os.strerror(error))
    return [(batch[index].fd, (batch[index].host.decode(), int(batch[index].port.decode())))
            for index in range(count)]


cdef void describe(sockaddr_storage* peer, Accepted* accepted) noexcept nogil:
    if getnameinfo(<sockaddr*>peer,
                   sizeof(sockaddr_in) if peer.ss_family == AF_INET else sizeof(sockaddr_in6),
                   accepted.host, sizeof(accepted.host), accepted.port, sizeof(accepted.port),
                   NI_NUMERICHOST | NI_NUMERICSERV):
        accepted.host[0] = accepted.port[1] = 0
        accepted.port[0] = b"0"
