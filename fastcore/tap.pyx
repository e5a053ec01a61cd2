"""The buffer into which any thread copies the bytes of tapped connections.

With no tap, each place that could record loads `hub.is_tapped` and goes on. With one, a record
costs a copy under a lock that is taken last of all. It never waits for room: what does not fit is
dropped and counted. server/devices/tap.py takes the records, on the loop's thread.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcpy

from bucketwheel.fastcore.buffer cimport buffer_append, buffer_clear, buffer_consume
from bucketwheel.fastcore.native cimport lock, now, peek, store, unlock

cdef enum:
    MAX_RECORDED_BYTES = 4 << 20


cdef struct Header:
    int64_t stream, time
    Py_ssize_t size, detail_size
    Recorded kind


cdef bint record(Hub hub, int64_t stream, Recorded kind, const char* data, Py_ssize_t size,
                 const char* detail, Py_ssize_t detail_size) noexcept nogil:
    """Returns whether it was kept. Only a stream above 0 is recorded."""
    if stream <= 0:
        return False
    cdef Header header = Header(stream, now(), size, detail_size, kind)
    cdef Py_ssize_t needed = sizeof(Header) + size + detail_size
    lock(&hub.tap_mutex)
    cdef bint is_kept = peek(&hub.is_tapped) and hub.recorded.size + needed <= MAX_RECORDED_BYTES
    if is_kept:
        buffer_append(&hub.recorded, <char*>&header, sizeof(Header))
        buffer_append(&hub.recorded, data, size)
        buffer_append(&hub.recorded, detail, detail_size)
    else:
        hub.unrecorded += 1
    unlock(&hub.tap_mutex)
    return is_kept


cdef class Recorder:
    """The loop's end of the buffer."""

    cdef Hub hub

    def __init__(self, Hub hub not None, wants, describe):
        """Make it before the server's threads start. They call both functions, which never raise.

        wants(connection, id) says whether a paused stream should be recorded again.
        describe(record) returns bytes to record for what a hook has put to a sink, or None.
        """
        self.hub = hub
        hub.tap_wants, hub.tap_describe = wants, describe

    def switch(self, bint is_on):
        """Also empties the buffer."""
        lock(&self.hub.tap_mutex)
        store(&self.hub.is_tapped, is_on)
        buffer_clear(&self.hub.recorded)
        self.hub.unrecorded = 0
        unlock(&self.hub.tap_mutex)

    def add(self, int64_t stream, Recorded kind, bytes data not None):
        return record(self.hub, stream, kind, data, len(data), NULL, 0)

    def take(self):
        """The oldest record, as (stream, kind, time on CLOCK_MONOTONIC, data, detail), or None."""
        cdef Header header
        lock(&self.hub.tap_mutex)
        cdef bint is_empty = not self.hub.recorded.size
        if not is_empty:
            memcpy(&header, self.hub.recorded.data, sizeof(Header))
        unlock(&self.hub.tap_mutex)
        if is_empty:
            return None
        # No Python object may be made under the lock. Only this thread removes records.
        cdef bytes data = PyBytes_FromStringAndSize(NULL, header.size)
        cdef bytes detail = PyBytes_FromStringAndSize(NULL, header.detail_size)
        lock(&self.hub.tap_mutex)
        cdef char* start = self.hub.recorded.data + sizeof(Header)
        memcpy(<char*>data, start, header.size)
        memcpy(<char*>detail, start + header.size, header.detail_size)
        buffer_consume(&self.hub.recorded, sizeof(Header) + header.size + header.detail_size)
        unlock(&self.hub.tap_mutex)
        return header.stream, header.kind, header.time / 1e9, data, detail

    def take_dropped(self):
        """How many records have not fitted since the last call."""
        lock(&self.hub.tap_mutex)
        cdef int64_t count = self.hub.unrecorded
        self.hub.unrecorded = 0
        unlock(&self.hub.tap_mutex)
        return count
