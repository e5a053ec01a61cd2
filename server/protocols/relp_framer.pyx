"""Cut RELP frames, without the GIL. Only a header of at most 53 bytes is ever read twice."""

from libc.string cimport strcpy

from bucketwheel.fastcore.framers.framing cimport (
    BROKEN, FRAME, NEED_MORE, PADDING, Cursor, Cut, Ending, NativeFramer, Outcome
)

from bucketwheel.fastcore.framers.framing import DEFAULT_MAX_SIZE

cdef enum:
    MAX_DIGITS = 9
    MAX_COMMAND_LETTERS = 32


cdef class RelpFramer(NativeFramer):
    r"""A transaction number, a command, a length, and that much data. The LF is stripped.

        2 syslog 5 <13>a \n  3 close 0 \n   ->   [b"2 syslog 5 <13>a", b"3 close 0"]

    Anything else is a FramingError, and the sender then resends on a new connection. Looking for
    the next frame instead could find one in a message's text, and acknowledge a number falsely.
    """

    def __init__(self, *, max_size=DEFAULT_MAX_SIZE):
        NativeFramer.__init__(self, max_size, suffix=b"\n")

    def _arguments(self):
        return (), {"max_size": self.max_size}

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef Py_ssize_t field, start, end = -1, length = 0
        if data[0] == b"\n":
            cut.used = 1
            return PADDING
        for field in range(3):
            start = end + 1
            if field == 1:
                end = run_end(data, start, min(size, start + MAX_COMMAND_LETTERS), c"a", c"z")
            else:
                end = run_end(data, start, min(size, start + MAX_DIGITS), c"0", c"9")
            if end == size:
                return NEED_MORE
            if end == start or not (data[end] == b" " or field == 2 and data[end] == b"\n"):
                return broken(b"a RELP frame must start with a number, a command and a length", cut)
        for field in range(start, end):
            length = length * 10 + data[field] - c"0"
        if length and data[end] != b" ":
            return broken(b"a RELP frame has a length and no data", cut)
        if data[end] == b" ":
            end += 1 + length
        if end > self.max_size:
            return self.too_long("a RELP frame", cut)
        if end >= size:
            return NEED_MORE
        if data[end] != b"\n":
            return broken(b"a RELP frame does not end where its length says", cut)
        cut.frame, cut.size, cut.used = data, end, end + 1
        return FRAME


cdef inline Py_ssize_t run_end(const char* data, Py_ssize_t index, Py_ssize_t limit, char least,
                               char most) noexcept nogil:
    while index < limit and least <= data[index] <= most:
        index += 1
    return index


cdef Outcome broken(const char* problem, Cut* cut) noexcept nogil:
    strcpy(cut.problem, problem)
    return BROKEN
