# One piece of a device's work. It is in two lists: its mailbox's, until a turn takes it, and its
# Outbound's, until its reply has joined the output. The Outbound then frees it.

from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport free
from libc.string cimport memcpy

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.links cimport Link, link_init
from bucketwheel.fastcore.native cimport now


cdef enum:
    SLAB_BYTES = 4096


cdef enum Kind:
    MESSAGE
    LOGIN
    FAULT  # For the error hook. Without a payload, the problem's text follows the data.
    # From here on they skip the connection's limits, and the cluster checks them only as calls.
    FAILED_EARLIER  # For the error hook: the handler raised where that could not run.
    REFUSED  # For the error hook: its records were not written. See writes.pyx.
    CALL  # A function to run as a turn. It is in no Outbound's list, and its turn frees it.
    BARRIER  # A CALL that first waits for the device's writes and async calls.


cdef enum Progress:
    UNFINISHED
    ANSWERED
    FAILED


# Room for several small frames of one read, so that they share a malloc. It is freed with the last
# of them, under their Outbound's lock.
cdef struct Slab:
    Py_ssize_t frames
    Py_ssize_t used, size


cdef struct Frame:
    Link on_outbound
    Frame* next_in_mailbox
    Slab* slab  # NULL if it has a block of its own.
    void* outbound  # Borrowed: an Outbound is not released while it has frames.
    void* payload  # An owned reference or NULL: an exception, or a CALL's (function, outbound).
    char* reply  # Only while it waits for an earlier frame's, or is held.
    Py_ssize_t reply_size
    Py_ssize_t size
    int64_t arrived_at
    int64_t last_write  # While it is held: the number of the last write that it waits for,
    Progress outcome  # and what its progress will then be.
    Progress progress
    Kind kind
    char has_failed  # The error hook has been called for it.
    char is_message  # It was a MESSAGE before its kind changed.


# Frames linked by next_in_mailbox. All zeroes is empty.
cdef struct Chain:
    Frame* first
    Frame* last
    Py_ssize_t length


cdef inline char* frame_data(Frame* frame) noexcept nogil:
    return <char*>(frame + 1)


cdef inline uint64_t frame_hash(Frame* frame) noexcept nogil:
    """Of its bytes, and the same in every process."""
    cdef uint64_t result = 0
    cdef Py_ssize_t index
    for index in range(frame.size):
        result = result * 1099511628211ULL + <unsigned char>frame_data(frame)[index]
    return result


cdef inline Py_ssize_t frame_cost(Frame* frame) noexcept nogil:
    """What it counts for in the limits, so that a flood of empty frames is bounded too."""
    return sizeof(Frame) + frame.size


cdef inline Frame* new_frame(Kind kind, void* outbound, const char* data, Py_ssize_t size,
                             int64_t arrived_at, Py_ssize_t extra) noexcept nogil:
    return fill(<Frame*>allocate(sizeof(Frame) + size + extra), NULL, kind, outbound, data, size,
                arrived_at)


cdef inline Frame* new_call(object function, object outbound) except NULL:
    payload = function, outbound
    cdef Frame* frame = new_frame(CALL, <void*>outbound, NULL, 0, now(), 0)
    Py_INCREF(payload)
    frame.payload = <void*>payload
    return frame


cdef inline Frame* new_message(Slab** slab, Py_ssize_t expected, void* outbound, const char* data,
                               Py_ssize_t size, int64_t arrived_at) noexcept nogil:
    """One of about `expected` to come. None may be posted until the last use of the slab."""
    cdef Py_ssize_t needed = (sizeof(Frame) + size + 7) & ~7
    if slab[0] == NULL or slab[0].used + needed > slab[0].size:
        expected = min(expected, SLAB_BYTES // needed)
        if expected < 2:
            return new_frame(MESSAGE, outbound, data, size, arrived_at, 0)
        slab[0] = <Slab*>allocate(sizeof(Slab) + expected * needed)
        slab[0][0] = Slab(0, 0, expected * needed)
    slab[0].frames += 1
    slab[0].used += needed
    return fill(<Frame*>(<char*>(slab[0] + 1) + slab[0].used - needed), slab[0], MESSAGE, outbound,
                data, size, arrived_at)


cdef inline void free_frame(Frame* frame) noexcept nogil:
    free(frame.reply)
    if frame.slab == NULL:
        free(frame)
    else:
        frame.slab.frames -= 1
        if not frame.slab.frames:
            free(frame.slab)


cdef inline Frame* fill(Frame* frame, Slab* slab, Kind kind, void* outbound, const char* data,
                        Py_ssize_t size, int64_t arrived_at) noexcept nogil:
    frame.slab = slab
    link_init(&frame.on_outbound, frame)
    frame.next_in_mailbox = NULL
    frame.payload = NULL
    frame.reply = NULL
    frame.outbound = outbound
    frame.reply_size = 0
    frame.size = size
    frame.arrived_at = arrived_at
    frame.kind = kind
    frame.progress = UNFINISHED
    frame.has_failed = frame.is_message = False
    if size:
        memcpy(frame_data(frame), data, size)
    return frame


cdef inline Chain chain_of(Frame* frame) noexcept nogil:
    return Chain(frame, frame, 1)


cdef inline void chain_extend(Chain* chain, Chain more) noexcept nogil:
    if chain.length:
        chain.last.next_in_mailbox = more.first
    else:
        chain.first = more.first
    chain.last = more.last
    chain.length += more.length


cdef inline void chain_prepend(Chain* chain, Chain more) noexcept nogil:
    if chain.length:
        chain_extend(&more, chain[0])
    chain[0] = more


cdef inline Frame* chain_pop(Chain* chain) noexcept nogil:
    """Remove the first frame, of a chain that has one."""
    cdef Frame* frame = chain.first
    chain.first, frame.next_in_mailbox = frame.next_in_mailbox, NULL
    chain.length -= 1
    return frame
