"""UDP. Each address that sends to a port is served as a connection, which has no socket of its own.

    port -> receive_batch() -> SenderInbound.deliver() -> the reader -> identify -> mailbox

The server's loop runs the first steps. deliver() stands in for the kernel's buffer of a TCP socket,
so from the reader on, a datagram takes the way of any frame. A sender cannot be paused: what that
buffer has no room for is dropped.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint32_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from bucketwheel.fastcore.buffer cimport (
    Buffer, allocate, buffer_append, buffer_clear, buffer_consume
)
from bucketwheel.fastcore.framers.framing cimport FRAME, Cursor, Cut, Ending, NativeFramer, Outcome
from bucketwheel.fastcore.inbound cimport STOPPED, Inbound
from bucketwheel.fastcore.native cimport lock, now, peek, tally, unlock
from bucketwheel.fastcore.outbound cimport KEEP_READING, READ_NO_MORE, REFUSE_INPUT
from bucketwheel.fastcore.sockets cimport (
    DATAGRAMS_A_CALL, HOST_BYTES, Datagram, Route, ask_for_local_addresses, numeric_address,
    receive_datagrams
)

cdef enum:
    BATCH_BYTES = 256 << 10  # Read for one release of the GIL, which can take 5 ms to get back.
    MAX_WAITING_BYTES = 4 << 20  # Of one sender.


cpdef enum Delivered:
    QUEUED
    NO_ROOM
    TOO_LATE  # It is closing, so the datagram needs a new connection.


@cython.final
cdef class DatagramPort:
    """Reads a UDP socket, which stays the caller's. One thread may use it."""

    cdef readonly int fd
    cdef Datagram* datagrams  # Only the pages that datagrams reach take memory.

    def __cinit__(self, int fd, int family):
        self.fd = fd
        self.datagrams = <Datagram*>allocate(DATAGRAMS_A_CALL * sizeof(Datagram))
        ask_for_local_addresses(fd, family)

    def __dealloc__(self):
        free(self.datagrams)

    def receive_batch(self):
        """A list of (route, datagram). The route is bytes, the same for each of one sender."""
        cdef Buffer read = Buffer(NULL, NULL, 0, 0)
        cdef int index, count = DATAGRAMS_A_CALL
        cdef Datagram* datagram
        cdef uint32_t size
        with nogil:
            while count == DATAGRAMS_A_CALL and read.size < BATCH_BYTES:
                count = receive_datagrams(self.fd, self.datagrams)
                for index in range(count):
                    datagram = &self.datagrams[index]
                    buffer_append(&read, <char*>&datagram.route, sizeof(Route))
                    append_with_size(&read, datagram.data, datagram.size)
        cdef char* place = read.data
        batch = []
        try:
            while place != read.data + read.size:
                memcpy(&size, place + sizeof(Route), sizeof(size))
                route = PyBytes_FromStringAndSize(place, sizeof(Route))
                place += sizeof(Route) + sizeof(size)
                batch.append((route, PyBytes_FromStringAndSize(place, size)))
                place += size
        finally:
            buffer_clear(&read)
        return batch


def ends_of(bytes route not None):
    """The sender's (host, port), and the host that it sent to, which is empty if it is unknown."""
    cdef Route ends = unpacked(route)
    cdef char[HOST_BYTES] peer, local
    cdef int port = numeric_address(&ends.peer, peer)
    numeric_address(&ends.local, local)
    return (peer.decode(), port), local.decode()


cdef Route unpacked(bytes route) except *:
    cdef Route ends
    if len(route) != sizeof(Route):
        raise ValueError("a route must come from receive_batch()")
    memcpy(&ends, <char*>route, sizeof(Route))
    return ends


cdef inline void append_with_size(Buffer* buffer, const char* data, uint32_t size) noexcept nogil:
    buffer_append(buffer, <char*>&size, sizeof(size))
    buffer_append(buffer, data, size)


@cython.final
cdef class Datagrams(NativeFramer):
    """Cuts a SenderInbound's buffer back into datagrams. It adds nothing to a reply."""

    def __init__(self):
        NativeFramer.__init__(self, 1 << 16)

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef uint32_t length
        memcpy(&length, data, sizeof(length))
        cut.frame, cut.size, cut.used = data + sizeof(length), length, sizeof(length) + length
        return FRAME


@cython.final
cdef class SenderInbound(Inbound):
    cdef Buffer waiting  # Delivered, and not yet taken by the reader. The Outbound's lock guards it.

    def __init__(self, outbound, login_mailbox, DatagramPort port not None, bytes route not None):
        """The port's socket must stay open until the reader has closed this."""
        Inbound.__init__(self, outbound, login_mailbox)
        self.outbound.send_datagrams(port.fd, unpacked(route))
        self.peer_is_done = True  # So that it closes with no wait for the peer.

    def __dealloc__(self):
        buffer_clear(&self.waiting)

    def deliver(self, bytes datagram not None):
        cdef Delivered result = QUEUED
        cdef Py_ssize_t before
        lock(&self.outbound.mutex)
        before = self.waiting.size
        if self.outbound.status.stop != KEEP_READING:
            result = TOO_LATE
        elif before >= MAX_WAITING_BYTES or before and self.hub.over_budget():
            result = NO_ROOM
        else:
            append_with_size(&self.waiting, datagram, len(datagram))
            tally(&self.hub.buffered.value, self.waiting.size - before)
            if not before:
                self.outbound.call_reader()
        unlock(&self.outbound.mutex)
        return <int>result  # Making the enum's member would cost more than all the rest.

    cdef void advance(self, bint readable, char* scratch) noexcept nogil:
        cdef bint has_more = self.take_waiting()
        self.needs_gil = self.identify is not None or peek(&self.outbound.pending_commands)
        if self.status.stop == REFUSE_INPUT:
            self.throw_away(self.input.size)
            buffer_clear(&self.input)
        elif self.input.size:
            buffer_consume(&self.input, self.cut_frames(self.input.data, self.input.size))
        self.set_paused(self.input.size != 0)
        if self.paused and self.status.pending:
            self.outbound.call_reader_when(self.status.pending // 2)
        elif self.paused or has_more:
            self.hub.reader_wakeups.notify(&self.outbound.reader_call)
        elif self.status.stop != KEEP_READING:
            self.source = STOPPED
            self.end()
        elif self.identify is not None and not self.has_named_device:
            self.outbound.ask_to_stop(READ_NO_MORE, b"rejected")  # Strangers must not pile up.

    cdef bint take_waiting(self) noexcept nogil:
        """Refill the input, if it is empty. Returns whether datagrams still wait."""
        cdef Py_ssize_t taken = 0
        cdef uint32_t size
        lock(&self.outbound.mutex)
        self.status = self.outbound.status  # With a stop in it, nothing more will be delivered.
        if not self.input.size:
            self.input, self.waiting = self.waiting, self.input
            taken = self.input.size
        cdef bint has_more = self.waiting.size
        unlock(&self.outbound.mutex)
        if taken:
            if not self.received:
                memcpy(&size, self.input.data, sizeof(size))
                self.note_first_bytes(self.input.data + sizeof(size), size)
            tally(&self.hub.buffered.value, -taken)  # The Outbound counts the input.
            self.received += taken
            self.heard_at, self.read_at = self.clock, now()
        return has_more
