from libc.stdint cimport int64_t

from bucketwheel.fastcore.hub cimport Hub

# An app with secret logins has its input recorded as it is cut, and never as RECEIVED. So each
# record can be judged alone, however the reads were split and whatever was dropped.
cpdef enum Recorded:
    RECEIVED  # A read, after TLS.
    SENT  # A reply or a command, before TLS.
    WHOLE_FRAME  # As it came, with its markers. The detail is the frame without them.
    LOGIN_FRAME  # The same, before a login was accepted. Or a datagram.
    LEFTOVER  # From the start of a frame that was never cut.
    FRAGMENT  # From anywhere in the stream.
    UNDECIDED  # First bytes that chose no app.
    WAITING  # No bytes. The detail is how many wait for the rest of their frame.
    NAMED  # A device's id.
    DECODED  # What describe() made of a record.
    ENDED  # Why the connection closed.


cdef bint record(Hub hub, int64_t stream, Recorded kind, const char* data, Py_ssize_t size,
                 const char* detail, Py_ssize_t detail_size) noexcept nogil
