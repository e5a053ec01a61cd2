"""An echo on one thread, with no Python in its loop: one read and one send for each ready socket.

It shows what the kernel and the load generator cost, and so the most that one thread can reach.
It keeps no output buffer, and closes a connection whose socket will not take an echo whole.
"""

from libc.stdlib cimport calloc, free
from posix.unistd cimport close

from bucketwheel.fastcore.poller cimport (
    MAX_EVENTS, READABLE, Event, Poller, Watch, poller_open, poller_set, poller_wait
)
from bucketwheel.fastcore.sockets cimport accept, recv, send, sockaddr_storage, would_block


cdef struct Client:
    Watch watch
    int fd


def echo_forever(int listener):
    """Serve a non-blocking listening socket until the process is ended."""
    cdef Poller poller
    cdef Watch listening = Watch(owner=NULL, interest=0)
    cdef Event[MAX_EVENTS] events
    cdef int index
    if not (poller_open(&poller) and poller_set(&poller, &listening, listener, READABLE)):
        raise OSError("cannot watch the listening socket")
    with nogil:
        while True:
            for index in range(poller_wait(&poller, events, -1)):
                if events[index].owner == NULL:
                    admit(&poller, listener)
                else:
                    echo(&poller, <Client*>events[index].owner)


cdef void admit(Poller* poller, int listener) noexcept nogil:
    cdef sockaddr_storage peer
    cdef Client* client
    cdef int fd = accept(listener, &peer)
    while fd >= 0:
        client = <Client*>calloc(1, sizeof(Client))
        if client == NULL:
            close(fd)
            return
        client.watch.owner = client
        client.fd = fd
        if not poller_set(poller, &client.watch, fd, READABLE):
            dismiss(poller, client)
        fd = accept(listener, &peer)


cdef void echo(Poller* poller, Client* client) noexcept nogil:
    cdef char[16384] data
    cdef Py_ssize_t size = recv(client.fd, data, sizeof(data), 0)
    if size < 0 and would_block():
        return
    if size <= 0 or send(client.fd, data, size) != size:
        dismiss(poller, client)


cdef void dismiss(Poller* poller, Client* client) noexcept nogil:
    poller_set(poller, &client.watch, client.fd, 0)
    close(client.fd)
    free(client)
