"""Syslog over TCP (RFC 6587), in linear time however the input is split.

Senders do not say how they frame, so by default each message's framing is inferred from its first
bytes and from how the message before it ended. That history is kept in the cursor's mode.
"""

from libc.string cimport strcpy

from bucketwheel.fastcore.framers.framing cimport (
    BROKEN, CLEAN_END, FRAME, MORE_MAY_COME, NEED_MORE, PADDING, Cursor, Cut, Ending, NativeFramer,
    Outcome
)

from bucketwheel.fastcore.framers.framing import DEFAULT_MAX_SIZE

TRAILERS = ("auto", "lf", "nul", "count")

cdef enum Trailer:  # In the order of TRAILERS.
    AUTO
    LF
    NUL
    COUNT

cdef enum:  # The bits of a cursor's mode.
    AFTER_LF = 1
    AFTER_NUL = 2
    AFTER_COUNTED = 4
    LF_SENDER = 8  # Never cleared: from then on every LF ends a message.

cdef enum:
    MAX_COUNT_DIGITS = 64  # More are text. This bounds what each call reads again.
    MAX_PRI_DIGITS = 3
    UNDECIDED = -1  # The bytes so far are the start of a header, and the next ones will tell.


cdef class Syslog(NativeFramer):
    r"""Messages that are counted, or ended by LF, CRLF, NUL or a clean close. Each may differ.

        5 SP < 1 3 > a   < 1 3 > b \r \n   < 1 3 > c \0   ->   [b"<13>a", b"<13>b", b"<13>c"]

    Digits and a space are a count if a <PRI> follows, or if the message before was counted. An LF
    is text in a message whose <PRI> directly follows a NUL trailer, unless the stream has shown
    that it ends its messages with LF. Endings with no message before them are skipped.

    trailer="lf" takes only LF and CRLF, "nul" only NUL and counts, and "count" only counts.
    encode() frames a message in the way that trailer names, and with LF for "auto".
    """

    cdef Trailer trailer

    def __init__(self, *, trailer="auto", max_size=DEFAULT_MAX_SIZE):
        if trailer not in TRAILERS:
            raise ValueError(f'trailer must be "auto", "lf", "nul" or "count", not {trailer!r}')
        self.trailer = TRAILERS.index(trailer)
        NativeFramer.__init__(self, max_size, suffix=b"\0" if self.trailer == NUL else b"\n")

    def _arguments(self):
        return (), {"trailer": TRAILERS[self.trailer], "max_size": self.max_size}

    def encode(self, reply):
        if self.trailer == COUNT:
            return b"%d %b" % (len(reply), reply)
        return NativeFramer.encode(self, reply)

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef bint expects_count = self.trailer == COUNT or cursor.mode & AFTER_COUNTED
        cdef Py_ssize_t header = 0, count = 0
        if data[0] == b"\n" or data[0] == b"\r" or data[0] == 0:
            # A message that is followed by both trailers says nothing about its sender's choice.
            cursor.mode &= ~(AFTER_LF if data[0] == 0 else AFTER_NUL)
            cut.used = 1
            return PADDING
        if self.trailer != LF:
            header = self.count_header(data, size, expects_count, &count)
        if header == UNDECIDED and (expects_count or ending != CLEAN_END):
            return NEED_MORE
        if header > 0:
            return self.scan_counted(cursor, data, size, header, count, cut)
        if self.trailer == COUNT:
            strcpy(cut.problem, b"a syslog message does not start with its length and a space")
            return BROKEN
        if self.trailer == AUTO:
            return self.scan_to_either_trailer(cursor, data, size, ending, cut)
        return self.scan_to_trailer(cursor, data, size, ending, self.trailer == LF, cut)

    cdef Py_ssize_t count_header(self, const char* data, Py_ssize_t size, bint expects_count,
                                 Py_ssize_t* count) noexcept nogil:
        """The size of the count and its space at the start of data, 0 if none, or UNDECIDED."""
        cdef Py_ssize_t digits = 0, pri
        cdef Py_ssize_t too_many = self.max_size + MAX_PRI_DIGITS + 2  # So count cannot overflow.
        while digits < min(size, MAX_COUNT_DIGITS) and is_digit(data[digits]):
            count[0] = min(count[0] * 10 + (data[digits] - c"0"), too_many)
            digits += 1
        if digits == size:
            return UNDECIDED
        if not digits or data[digits] != b" ":
            return 0
        if expects_count:
            return digits + 1
        pri = pri_size(data + digits + 1, size - digits - 1)
        if pri == UNDECIDED:
            return UNDECIDED
        return digits + 1 if 0 < pri <= count[0] else 0

    cdef Outcome scan_counted(self, Cursor* cursor, const char* data, Py_ssize_t size,
                              Py_ssize_t header, Py_ssize_t count, Cut* cut) noexcept nogil:
        if count > self.max_size:
            return self.too_long("a counted syslog message", cut)
        if size < header + count:
            return NEED_MORE
        cut.frame, cut.size, cut.used = data + header, count, header + count
        note_ending(cursor, AFTER_COUNTED)
        return FRAME if count else PADDING

    cdef Outcome scan_to_either_trailer(self, Cursor* cursor, const char* data, Py_ssize_t size,
                                        Ending ending, Cut* cut) noexcept nogil:
        cdef Outcome outcome
        # While the PRI is undecided the data holds no trailer, so both searches below agree.
        cdef bint has_pri = pri_size(data, size) > 0
        if has_pri and cursor.mode & AFTER_LF:
            cursor.mode |= LF_SENDER
        if has_pri and cursor.mode & AFTER_NUL and not cursor.mode & LF_SENDER:
            outcome = self.scan_to_trailer(cursor, data, size, MORE_MAY_COME, False, cut)
            if outcome == FRAME or outcome == NEED_MORE and ending == MORE_MAY_COME:
                return outcome
            # No NUL came before the limit, the time-out or the close, so the last one was a stray
            # and these are lines. LF_SENDER lets this second search happen once in a stream.
            cursor.mode |= LF_SENDER
            cursor.scanned = 0
        return self.scan_to_trailer(cursor, data, size, ending, True, cut)

    cdef Outcome scan_to_trailer(self, Cursor* cursor, const char* data, Py_ssize_t size,
                                 Ending ending, bint lf_ends, Cut* cut) noexcept nogil:
        cdef bint nul_ends = self.trailer != LF
        cdef Py_ssize_t end = cursor.scanned
        cdef Py_ssize_t limit = min(size, self.max_size + 2)  # Room for a CRLF.
        while end < limit and not (nul_ends and data[end] == 0 or lf_ends and data[end] == b"\n"):
            end += 1
        cursor.scanned = end
        cut.frame, cut.size = data, end
        if lf_ends and data[end - 1] == b"\r" and (end == size or data[end] == b"\n"):
            cut.size -= 1
        if cut.size > self.max_size:
            return self.too_long("a syslog message", cut)
        if end < size:
            cut.used = end + 1
            note_ending(cursor, AFTER_NUL if data[end] == 0 else AFTER_LF)
            return FRAME
        if ending == CLEAN_END:
            cut.used = end
            return FRAME
        return NEED_MORE


cdef inline void note_ending(Cursor* cursor, int after) noexcept nogil:
    cursor.mode = (cursor.mode & LF_SENDER) | after


cdef Py_ssize_t pri_size(const char* data, Py_ssize_t size) noexcept nogil:
    """The size of a priority such as <13> at the start of data, 0 if none, or UNDECIDED."""
    cdef Py_ssize_t end = 1
    if size and data[0] != b"<":
        return 0
    while end < size and end <= MAX_PRI_DIGITS and is_digit(data[end]):
        end += 1
    if end >= size:
        return UNDECIDED
    return end + 1 if end > 1 and data[end] == b">" else 0


cdef inline bint is_digit(char byte) noexcept nogil:
    return c"0" <= byte <= c"9"
