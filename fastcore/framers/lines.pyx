"""Lines of text."""

from libc.string cimport memchr

from bucketwheel.fastcore.framers.framing cimport (
    CLEAN_END, FRAME, NEED_MORE, Cursor, Cut, Ending, NativeFramer, Outcome
)

from bucketwheel.fastcore.framers.framing import DEFAULT_MAX_SIZE


cdef class Lines(NativeFramer):
    r"""Frames ended by LF, CRLF or a lone CR. Replies get an LF.

        a \r | \n b \n c   ->   [b"a", b"b"]; c waits for more

    A line is delivered at its CR, without waiting to see whether an LF follows. A last line with
    no ending may have been cut short, so it is an error, unless tail="deliver" and the peer
    closed cleanly.
    """

    cdef bint deliver_tail

    def __init__(self, *, max_size=DEFAULT_MAX_SIZE, tail="error"):
        if tail not in ("error", "deliver"):
            raise ValueError(f'tail must be "error" or "deliver", not {tail!r}')
        NativeFramer.__init__(self, max_size, suffix=b"\n")
        self.deliver_tail = tail == "deliver"

    def _arguments(self):
        return (), {"max_size": self.max_size, "tail": "deliver" if self.deliver_tail else "error"}

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef Py_ssize_t end = line_end(data, cursor.scanned, min(size, self.max_size + 1))
        if end > self.max_size:
            return self.too_long("a line", cut)
        if end < size:
            cut.used = end + 1
            cursor.after_cr = data[end] == b"\r"
        elif ending == CLEAN_END and self.deliver_tail:
            cut.used = end
        else:
            cursor.scanned = end
            return NEED_MORE
        cut.frame, cut.size = data, end
        return FRAME


cdef inline Py_ssize_t line_end(const char* data, Py_ssize_t at, Py_ssize_t limit) noexcept nogil:
    """The first CR or LF, or the limit. In windows, or each CR line would search on for an LF."""
    cdef Py_ssize_t window
    cdef const char* lf
    cdef const char* cr
    while at < limit:
        window = min(limit - at, 256)
        lf = <const char*>memchr(data + at, c"\n", window)
        cr = <const char*>memchr(data + at, c"\r", window if lf == NULL else lf - (data + at))
        if cr != NULL or lf != NULL:
            return (lf if cr == NULL else cr) - data
        at += window
    return limit
