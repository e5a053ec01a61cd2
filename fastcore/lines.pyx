"""Lines of text."""

from bucketwheel.fastcore.framing cimport (
    CLEAN_END, FRAME, NEED_MORE, Cursor, Cut, Ending, NativeFramer, Outcome
)

from bucketwheel.fastcore.framing import DEFAULT_MAX_SIZE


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
        cdef Py_ssize_t end = cursor.scanned
        cdef Py_ssize_t limit = min(size, self.max_size + 1)
        while end < limit and data[end] != b"\n" and data[end] != b"\r":
            end += 1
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
