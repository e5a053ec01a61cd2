"""Syslog over TCP (RFC 6587), in linear time however the input is split."""

from bucketwheel.fastcore.framing cimport (
    CLEAN_END, FRAME, NEED_MORE, PADDING, Cursor, Cut, Ending, NativeFramer, Outcome
)

from bucketwheel.fastcore.framing import DEFAULT_MAX_SIZE

cdef enum:
    MAX_COUNT_DIGITS = 64  # More are text. This bounds what each call reads again.
    SAW_NUL = 1  # A cursor's mode.


cdef class Syslog(NativeFramer):
    r"""Messages that are counted, or ended by LF, CRLF or NUL. Each message may differ.

        5 SP < 1 3 > a   < 1 3 > b \r \n   < 1 3 > c \0   ->   [b"<13>a", b"<13>b", b"<13>c"]

    A message is counted only if it starts with digits, a space and "<". Once a stream has ended a
    message with NUL, an LF is part of the message; with trailer="nul" it is so from the start.
    Endings with no message before them are skipped. encode() adds LF, or NUL if trailer="nul".
    """

    cdef bint nul_only

    def __init__(self, *, trailer="auto", max_size=DEFAULT_MAX_SIZE):
        if trailer not in ("auto", "nul"):
            raise ValueError(f'trailer must be "auto" or "nul", not {trailer!r}')
        self.nul_only = trailer == "nul"
        NativeFramer.__init__(self, max_size, suffix=b"\0" if self.nul_only else b"\n")

    def _arguments(self):
        return (), {"trailer": "nul" if self.nul_only else "auto", "max_size": self.max_size}

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef Py_ssize_t digits = 0, count = 0
        if data[0] == b"\n" or data[0] == b"\r" or data[0] == 0:
            cut.used = 1
            return PADDING
        while digits < min(size, MAX_COUNT_DIGITS) and c"0" <= data[digits] <= c"9":
            count = min(count * 10 + (data[digits] - c"0"), self.max_size + 1)  # Cannot overflow.
            digits += 1
        if digits == size or digits and digits + 1 == size and data[digits] == b" ":
            return NEED_MORE
        if not (count and data[digits] == b" " and data[digits + 1] == b"<"):
            return self.scan_to_trailer(cursor, data, size, ending, cut)
        if count > self.max_size:
            return self.too_long("a counted syslog message", cut)
        if size < digits + 1 + count:
            return NEED_MORE
        cut.frame, cut.size, cut.used = data + digits + 1, count, digits + 1 + count
        return FRAME

    cdef Outcome scan_to_trailer(self, Cursor* cursor, const char* data, Py_ssize_t size,
                                 Ending ending, Cut* cut) noexcept nogil:
        cdef bint lf_ends = not self.nul_only and cursor.mode != SAW_NUL
        cdef Py_ssize_t end = cursor.scanned
        cdef Py_ssize_t limit = min(size, self.max_size + 2)  # Room for a CRLF.
        while end < limit and data[end] != 0 and not (lf_ends and data[end] == b"\n"):
            end += 1
        cursor.scanned = end
        cut.frame, cut.size = data, end
        if lf_ends and data[end - 1] == b"\r" and (end == size or data[end] == b"\n"):
            cut.size -= 1
        if cut.size > self.max_size:
            return self.too_long("a syslog message", cut)
        if end < size:
            cut.used = end + 1
            if data[end] == 0:
                cursor.mode = SAW_NUL
            return FRAME
        if ending == CLEAN_END and not self.nul_only and data[end - 1] == b"\n":
            # No NUL came after all: the sender has gone back to LF.
            cut.used = end
            cut.size -= 2 if data[end - 2] == b"\r" else 1
            return FRAME
        return NEED_MORE
