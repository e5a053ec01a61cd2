cdef enum Ending:
    MORE_MAY_COME
    TIMED_OUT  # The peer has gone quiet in mid-frame.
    CLEAN_END  # The peer has closed its sending side in good order.


cdef enum Outcome:
    NEED_MORE  # Nothing was used.
    FRAME
    PADDING  # Bytes that the protocol allows between frames.
    NOISE  # Bytes that make no frame: skipped, counted and logged.
    BROKEN  # The stream cannot be framed any further.


# What a native framer remembers about one stream. It starts as all zeroes.
cdef struct Cursor:
    Py_ssize_t scanned  # Bytes of the unfinished frame already searched; cut() resets it.
    bint after_cr  # An LF that comes next belongs to the last frame, whatever the next framer is.
    int mode  # The framer's own.


cdef struct Cut:
    const char* frame  # With FRAME; valid until the input changes or the next cut.
    Py_ssize_t size
    Py_ssize_t used  # With FRAME, PADDING and NOISE; at least 1.
    char[160] problem  # With BROKEN.


cdef class Framer:
    pass


cdef class NativeFramer(Framer):
    cdef readonly Py_ssize_t max_size
    cdef bytes prefix, suffix
    cdef bint only_wraps  # encode() just adds prefix and suffix, so C can do it.
    cdef bint needs_gil
    cdef Cursor own_cursor  # For split() alone: the server keeps a cursor per connection.

    cdef Outcome cut(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                     Cut* cut) noexcept nogil
    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil
    cdef Outcome too_long(self, const char* what, Cut* cut) noexcept nogil
    cdef object encoded(self, bytes reply)
    cdef object failure(self, Cut* cut)


cdef NativeFramer for_one_stream(Framer framer)


cdef inline bytes as_bytes(object data):
    """Any buffer. Unlike bytes(), it refuses a number or a list."""
    if type(data) is bytes:
        return <bytes>data
    if type(data) is bytearray:
        return (<char*><bytearray>data)[:len(<bytearray>data)]
    return bytes(memoryview(data))
