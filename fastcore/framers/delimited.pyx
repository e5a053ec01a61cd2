"""Frames between markers. The markers are stripped from frames and added to replies.

A search goes on from where the last one stopped, so the time is linear however the input is split.
"""

from libc.string cimport memchr, memcmp, memcpy

from bucketwheel.fastcore.framers.framing cimport (
    CLEAN_END, FRAME, MORE_MAY_COME, NEED_MORE, NOISE, Cursor, Cut, Ending, NativeFramer, Outcome
)

from bucketwheel.fastcore.framers.framing import DEFAULT_MAX_SIZE

cdef enum:
    MAX_DELIMITER_BYTES = 64  # Bounds the work for each byte of input.

cdef enum:
    START_BLOCK = 0x0B
    END_BLOCK = 0x1C


cdef class Delimited(NativeFramer):
    """Frames ended by a delimiter of one or more bytes. With b"##":

        a # | # b # c # # d   ->   [b"a", b"b#c"]; d waits for more

    A last frame with no delimiter may have been cut short, so it is an error, unless
    tail="deliver" and the peer closed cleanly.
    """

    cdef char[MAX_DELIMITER_BYTES] delimiter
    cdef Py_ssize_t delimiter_size
    cdef bint deliver_tail

    def __init__(self, delimiter, *, max_size=DEFAULT_MAX_SIZE, tail="error"):
        if not isinstance(delimiter, bytes) or not 1 <= len(delimiter) <= MAX_DELIMITER_BYTES:
            raise ValueError(
                f'delimiter must be 1 to {MAX_DELIMITER_BYTES} bytes, such as b";", '
                f"not {delimiter!r}"
            )
        if tail not in ("error", "deliver"):
            raise ValueError(f'tail must be "error" or "deliver", not {tail!r}')
        NativeFramer.__init__(self, max_size, suffix=bytes(delimiter))
        self.delimiter_size = len(self.suffix)
        memcpy(self.delimiter, <const char*>self.suffix, self.delimiter_size)
        self.deliver_tail = tail == "deliver"

    def _arguments(self):
        tail = "deliver" if self.deliver_tail else "error"
        return (self.suffix,), {"max_size": self.max_size, "tail": tail}

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef Py_ssize_t end = cursor.scanned
        cdef Py_ssize_t limit = min(size, self.max_size + 1)
        while end < limit and not self.may_be_delimiter(data + end, size - end):
            end += 1
        if end + self.delimiter_size <= size:
            cut.used = end + self.delimiter_size
        elif ending == CLEAN_END and self.deliver_tail:
            cut.used = end = size
        elif end <= self.max_size:
            cursor.scanned = end
            return NEED_MORE
        if end > self.max_size:
            return self.too_long("a frame", cut)
        cut.frame, cut.size = data, end
        return FRAME

    cdef inline bint may_be_delimiter(self, const char* data, Py_ssize_t size) noexcept nogil:
        """Whether data starts with the delimiter, as far as it goes."""
        return (data[0] == self.delimiter[0]
                and memcmp(data, self.delimiter, min(size, self.delimiter_size)) == 0)


cdef class MLLP(NativeFramer):
    """HL7's Minimal Lower Layer Protocol: 0B, the content, 1C 0D.

        x 0B a 0B b 1C | c 1C 0D   ->   [b"b" 1C b"c"]

    Bytes outside a block (x) are noise, and so is a block that a new 0B abandons (a). Some
    senders leave out the last 0D. With lenient=True, a 1C before a 0B or a close ends a block too.
    """

    cdef bint is_lenient

    def __init__(self, *, max_size=16 << 20, lenient=False):
        self.is_lenient = lenient
        NativeFramer.__init__(self, max_size, prefix=b"\x0b", suffix=b"\x1c\r")

    def _arguments(self):
        return (), {"max_size": self.max_size, "lenient": self.is_lenient}

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef const char* block
        cdef Py_ssize_t end = max(cursor.scanned, 1)
        if data[0] != START_BLOCK:
            block = <const char*>memchr(data, START_BLOCK, size)
            cut.used = size if block == NULL else block - data
            return NOISE
        while end < size:
            if data[end] == START_BLOCK:
                if self.is_lenient and data[end - 1] == END_BLOCK:
                    return block_of(data, end - 1, end, cut)
                cut.used = end
                return NOISE
            if data[end] == END_BLOCK:
                if end + 1 == size:
                    if self.is_lenient and ending != MORE_MAY_COME:
                        return block_of(data, end, size, cut)
                    break
                if data[end + 1] == b"\r":
                    return block_of(data, end, end + 2, cut)
            if end > self.max_size:
                return self.too_long("an MLLP block", cut)
            end += 1
        cursor.scanned = end
        return NEED_MORE


cdef inline Outcome block_of(const char* data, Py_ssize_t end, Py_ssize_t used,
                             Cut* cut) noexcept nogil:
    cut.frame, cut.size, cut.used = data + 1, end - 1, used
    return FRAME
