# One piece of a device's work. It is in two lists: its mailbox's, until a turn takes it, and its
# channel's, until its reply has joined the output. The channel then frees it.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from bucketwheel.fastcore.buffer cimport allocate
from bucketwheel.fastcore.links cimport Link, link_init


cdef enum Kind:
    MESSAGE
    LOGIN
    FAULT  # For the error hook. Without a payload, the problem's text follows the data.
    CALL  # A function to run as a turn. It is in no channel's list, and its turn frees it.


cdef enum Progress:
    UNFINISHED
    ANSWERED
    FAILED


cdef struct Frame:
    Link on_channel
    Frame* next_in_mailbox
    void* channel  # Borrowed: a channel is not released while it has frames.
    void* payload  # An owned reference or NULL: a FAULT's exception, a CALL's (function, channel).
    char* reply  # Only while it waits for an earlier frame's.
    Py_ssize_t reply_size
    Py_ssize_t size
    int64_t arrived_at
    Kind kind
    Progress progress


# Frames linked by next_in_mailbox. All zeroes is empty.
cdef struct Chain:
    Frame* first
    Frame* last
    Py_ssize_t length


cdef inline char* frame_data(Frame* frame) noexcept nogil:
    return <char*>(frame + 1)


cdef inline Py_ssize_t frame_cost(Frame* frame) noexcept nogil:
    """What it counts for in the limits, so that a flood of empty frames is bounded too."""
    return sizeof(Frame) + frame.size


cdef inline Frame* new_frame(Kind kind, void* channel, const char* data, Py_ssize_t size,
                             int64_t arrived_at, Py_ssize_t extra) noexcept nogil:
    cdef Frame* frame = <Frame*>allocate(sizeof(Frame) + size + extra)
    link_init(&frame.on_channel, frame)
    frame.next_in_mailbox = NULL
    frame.payload = NULL
    frame.reply = NULL
    frame.channel = channel
    frame.reply_size = 0
    frame.size = size
    frame.arrived_at = arrived_at
    frame.kind = kind
    frame.progress = UNFINISHED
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
