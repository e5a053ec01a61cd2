"""UDP. Each address that sends to a port is served as a connection, which has no socket of its own.

    port -> receive_batch() -> SenderInbound.deliver() -> identify -> mailbox

The server's loop runs all of that, datagram by datagram, so a device's frames keep their order even
if it changes its address. The reader only closes a sender. A sender cannot be paused, so what its
device has no room for is dropped.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.ref cimport Py_XDECREF, PyObject
from libc.stdint cimport uint32_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from bucketwheel.fastcore.buffer cimport Buffer, allocate, buffer_append, buffer_clear
from bucketwheel.fastcore.frame cimport MESSAGE, Frame, chain_of, new_frame
from bucketwheel.fastcore.inbound cimport STOPPED, Inbound
from bucketwheel.fastcore.native cimport lock, now, peek, poke, unlock
from bucketwheel.fastcore.outbound cimport KEEP_READING, READ_NO_MORE
from bucketwheel.fastcore.reader cimport set_is_reading
from bucketwheel.fastcore.sockets cimport (
    DATAGRAMS_A_CALL, HOST_BYTES, Datagram, Route, ask_for_local_addresses, numeric_address,
    receive_datagrams
)
from bucketwheel.fastcore.tap cimport LOGIN_FRAME, record

cdef enum:
    BATCH_BYTES = 256 << 10  # Read for one release of the GIL, which can take 5 ms to get back.
    MAX_WAITING_BYTES = 4 << 20  # For one device, if all its frames were the size of the new one.
    LEAST_BYTES = 256  # What a smaller datagram counts as.


cpdef enum Delivered:
    TAKEN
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
                    size = datagram.size
                    buffer_append(&read, <char*>&size, sizeof(size))
                    buffer_append(&read, datagram.data, size)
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


@cython.final
cdef class SenderInbound(Inbound):
    cdef bint is_delivering  # So the reader must not end its input. The Outbound's lock guards it.

    def __init__(self, outbound, login_mailbox, DatagramPort port not None, bytes route not None):
        """The port's socket must stay open until the reader has closed this."""
        Inbound.__init__(self, outbound, login_mailbox)
        self.outbound.send_datagrams(port.fd, unpacked(route))
        self.peer_is_done = True  # So that it closes with no wait for the peer.

    def deliver(self, bytes datagram not None):
        """Post it to its device. Returns a Delivered, as an int, which is much cheaper to make."""
        lock(&self.outbound.mutex)
        cdef bint is_open = self.outbound.status.stop == KEEP_READING
        cdef bint has_pending = self.outbound.status.pending != 0
        self.is_delivering = is_open
        unlock(&self.outbound.mutex)
        if not is_open:
            return <int>TOO_LATE
        set_is_reading(True)
        cdef Delivered result = self.post_datagram(datagram, has_pending)
        set_is_reading(False)
        lock(&self.outbound.mutex)
        self.is_delivering = False
        if self.identify is not None and not self.has_named_device:
            self.outbound.request_stop(READ_NO_MORE, b"rejected")  # Strangers must not pile up.
        if self.outbound.status.stop != KEEP_READING:
            self.outbound.call_reader()
        unlock(&self.outbound.mutex)
        return <int>result

    cdef Delivered post_datagram(self, bytes datagram, bint has_pending) noexcept:
        cdef Py_ssize_t size = len(datagram)
        cdef Frame* frame = new_frame(MESSAGE, <void*>self.outbound, datagram, size, now(), 0)
        poke(&self.outbound.return_path.heard_at, frame.arrived_at)
        if not self.received:
            self.note_first_bytes(datagram, size)
        self.received += size
        if peek(&self.hub.is_tapped):
            record(self.hub, peek(&self.outbound.tap_stream), LOGIN_FRAME, datagram, size, NULL, 0)
        if not self.find_mailbox(frame):
            free(frame)
            return TAKEN
        cdef Py_ssize_t waiting = peek(&self.mailbox.length) + peek(&self.mailbox.held_frames)
        if waiting * max(size, LEAST_BYTES) >= MAX_WAITING_BYTES or self.hub.over_budget() and (
            waiting or has_pending or size > self.hub.frame_ration()
        ):
            Py_XDECREF(<PyObject*>frame.payload)  # What identify has raised, if anything.
            free(frame)
            return NO_ROOM
        self.outbound.expect(chain_of(frame), 0, False)
        self.mailbox.post(chain_of(frame))
        self.hub.waking.one_id_queued()
        return TAKEN

    cdef void advance(self, bint readable, char* scratch) noexcept nogil:
        lock(&self.outbound.mutex)
        self.status = self.outbound.status
        cdef bint has_ended = self.status.stop != KEEP_READING and not self.is_delivering
        unlock(&self.outbound.mutex)
        if has_ended:
            self.source = STOPPED
            self.end()
