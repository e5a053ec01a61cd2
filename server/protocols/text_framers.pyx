"""The framers of the trackers that speak text. A frame keeps its markers, and replies get none.

None of them closes a connection. What makes no frame is noise, up to the next frame's start: a
frame that is cut short or too long included. A search goes on from where the last one stopped, so
the time is linear however the input is split.
"""

from bucketwheel.fastcore.framers.framing cimport (
    CLEAN_END, FRAME, MORE_MAY_COME, NEED_MORE, NOISE, PADDING, Cursor, Cut, Ending, NativeFramer,
    Outcome
)

cdef enum Match:
    NO
    MAYBE  # As far as the data goes.
    YES

cdef enum:  # What a byte can be, as bits.
    OPENS = 1  # The first byte of a frame.
    REOPENS = 2  # That, even inside an unfinished frame.
    ENDS = 4
    PADS = 8

cdef enum:
    MAX_STARTS = 4
    H02_MAX_TAIL_BYTES = 63  # The longest that is known has 19.
    H02_ID_HASHES = 16777213  # A prime that leaves the rest of Cursor.mode to count the tail.
    WIALON_COMPRESSED = 0xFF


cdef Match match(const unsigned char* pattern, const unsigned char* data,
                 Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t at = 0
    cdef bint is_digit
    while pattern[at]:
        if at == size:
            return MAYBE
        is_digit = b"0" <= data[at] <= b"9"
        if pattern[at] == b"%":
            if not is_digit:
                return NO
        elif pattern[at] == b"?":
            if not (is_digit or b"a" <= data[at] | 32 <= b"z"):
                return NO
        elif pattern[at] != data[at]:
            return NO
        at += 1
    return YES


cdef class Marked(NativeFramer):
    """Frames from one of `starts` to any byte of `ends`. With [b"(%"] and b")":

        x ( 1 a ( 2 b | ( c ) CR LF   ->   [b"(2b(c)"]; x and "(1a" are noise

    In a start, % is any digit and ? any letter or digit. A start abandons an unfinished frame.
    `weak_starts` do not, since a frame's own text may look like them.
    """

    cdef tuple patterns  # Owns the bytes that `starts` points to.
    cdef const unsigned char* starts[MAX_STARTS]
    cdef int strong_count, count
    cdef unsigned char[256] roles
    cdef tuple arguments

    def __init__(self, starts, bytes ends not None, weak_starts=(), max_size=16384):
        NativeFramer.__init__(self, max_size)
        self.arguments = starts, ends, weak_starts, max_size
        self.patterns = (*starts, *weak_starts)
        if len(self.patterns) > MAX_STARTS:
            raise ValueError(f"a framer has at most {MAX_STARTS} starts")
        self.strong_count, self.count = len(starts), len(self.patterns)
        cdef unsigned char byte
        cdef int index
        for index in range(self.count):
            self.starts[index] = <bytes?>self.patterns[index]
            for byte in range(1, 128):
                if match(self.starts[index], &byte, 1) != NO:
                    self.roles[byte] |= OPENS | (REOPENS if index < self.strong_count else 0)
        for byte in ends:
            self.roles[byte] |= ENDS
        for byte in b"\r\n\0 ":
            self.roles[byte] |= PADS

    def __reduce__(self):
        return type(self), self.arguments

    def cut_datagram(self, bytes datagram not None):
        """Its frames, and its noise. The datagram's end ends a frame too."""
        cdef Cursor cursor = Cursor(0, False, 0)
        cdef Cut cut
        cdef Outcome outcome
        cdef const char* data = datagram
        cdef Py_ssize_t size = len(datagram)
        frames, noise = [], []
        while size:
            outcome = self.cut(&cursor, data, size, MORE_MAY_COME, &cut)
            if outcome == NEED_MORE and cursor.scanned:  # It has a whole start.
                outcome = whole(data, size, &cut)
            elif outcome == NEED_MORE:
                outcome = self.cut(&cursor, data, size, CLEAN_END, &cut)
            if outcome != PADDING:
                (frames if outcome == FRAME else noise).append(data[:cut.used])
            data, size = data + cut.used, size - cut.used
        return frames, b"".join(noise)

    cdef Match start_at(self, const unsigned char* data, Py_ssize_t size, bint in_frame,
                        Py_ssize_t* length) noexcept nogil:
        """Whether a frame starts here. With YES, `length` is that of its start."""
        cdef Match found = NO
        cdef int index
        for index in range(self.strong_count if in_frame else self.count):
            found = max(found, match(self.starts[index], data, size))
            if found == YES:
                length[0] = 0
                while self.starts[index][length[0]]:
                    length[0] += 1
                break
        return found

    cdef Outcome scan(self, Cursor* cursor, const char* text, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef const unsigned char* data = <const unsigned char*>text
        cdef Py_ssize_t end = 0, ignored
        cdef Match found = self.start_at(data, size, False, &end)
        if found == MAYBE and ending == MORE_MAY_COME:
            return NEED_MORE
        if found != YES:
            return self.skip(data, size, cut)
        end = max(end, cursor.scanned)
        while end < min(size, self.max_size):
            if self.roles[data[end]] & ENDS:
                return whole(text, end + 1, cut)
            if self.roles[data[end]] & REOPENS:
                found = self.start_at(data + end, size - end, True, &ignored)
                if found == YES:
                    cut.used = end
                    return NOISE
                if found == MAYBE and ending == MORE_MAY_COME:
                    break
            end += 1
        if ending == MORE_MAY_COME and end < self.max_size:
            cursor.scanned = end
            return NEED_MORE
        cut.used = end
        return NOISE

    cdef Outcome skip(self, const unsigned char* data, Py_ssize_t size, Cut* cut) noexcept nogil:
        """Pass over the padding, or else the noise, that the data starts with."""
        cdef int pads = self.roles[data[0]] & PADS
        cut.used = 1
        while cut.used < size and self.roles[data[cut.used]] & (OPENS | PADS) == pads:
            cut.used += 1
        return PADDING if pads else NOISE


cdef inline Outcome whole(const char* data, Py_ssize_t size, Cut* cut) noexcept nogil:
    cut.frame, cut.size, cut.used = data, size, size
    return FRAME


cdef Outcome sized(const char* data, Py_ssize_t size, Py_ssize_t wanted, Ending ending,
                   Cut* cut) noexcept nogil:
    """A frame of a known size. If it will never be whole, its first byte was a false start."""
    if wanted <= size:
        return whole(data, wanted, cut)
    if ending == MORE_MAY_COME:
        return NEED_MORE
    cut.used = 1
    return NOISE


cdef class H02Framer(Marked):
    """Text from `*HQ,` to `#`, and binary frames that start with `$`, an id and a time in BCD.

    A binary frame has no length. Its head, which holds the position, is the frame, and is
    delivered at once. Its tail is passed over, up to text or a `$` with the same id after it.
    In a tail, Cursor.mode holds a hash of that id, and how many more bytes the tail may have.
    """

    cdef Py_ssize_t id_bytes

    def __init__(self, id_bytes=5):
        Marked.__init__(self, [b"*??,"], b"#")
        if id_bytes not in (5, 8):
            raise ValueError(f"id_bytes must be 5 or 8, not {id_bytes!r}")
        self.arguments = (id_bytes,)
        self.id_bytes = id_bytes
        self.roles[ord("$")] = OPENS | REOPENS

    cdef Match start_at(self, const unsigned char* data, Py_ssize_t size, bint in_frame,
                        Py_ssize_t* length) noexcept nogil:
        cdef Py_ssize_t at, month = self.id_bytes + 5
        cdef bint is_spare
        if data[0] != b"$":
            return Marked.start_at(self, data, size, in_frame, length)
        for at in range(1, min(size, month + 1)):
            is_spare = at == self.id_bytes == 8  # An IMEI leaves half a byte unused.
            if data[at] >> 4 > 9 or data[at] & 15 > 9 and not is_spare:
                return NO
        if size <= month:
            return MAYBE
        return YES if data[month] <= 0x12 else NO  # ASCII digits are BCD too, but no month.

    cdef Outcome scan(self, Cursor* cursor, const char* text, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef const unsigned char* data = <const unsigned char*>text
        cdef Py_ssize_t ignored
        cdef Outcome outcome
        cdef Match found = self.start_at(data, size, False, &ignored)
        cdef bint is_binary = found == YES and data[0] == b"$"
        if found == MAYBE and ending == MORE_MAY_COME:
            return NEED_MORE
        if cursor.mode & H02_MAX_TAIL_BYTES and (
            found != YES or is_binary and self.id_hash(data) != cursor.mode >> 6
        ):
            cursor.mode -= 1
            cut.used = 1
            return NOISE if is_binary else PADDING  # It may be another device's, so log its loss.
        cursor.mode = 0
        if not is_binary:
            return Marked.scan(self, cursor, text, size, ending, cut)
        outcome = sized(text, size, self.id_bytes + 24, ending, cut)
        if outcome == FRAME:
            cursor.mode = self.id_hash(data) << 6 | H02_MAX_TAIL_BYTES
        return outcome

    cdef int id_hash(self, const unsigned char* frame) noexcept nogil:
        cdef unsigned long long id = 0
        cdef Py_ssize_t at
        for at in range(1, self.id_bytes + 1):
            id = id << 8 | frame[at]
        return id % H02_ID_HASHES


cdef class WialonFramer(Marked):
    """Lines that start `#TYPE#`, and compressed packets: FF, a little-endian length, and zlib."""

    def __init__(self, max_size=1 << 20):
        Marked.__init__(self, [], b"\n", [b"#?#", b"#??#"], max_size)
        self.arguments = (max_size,)
        self.roles[WIALON_COMPRESSED] = OPENS

    cdef Outcome scan(self, Cursor* cursor, const char* text, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef const unsigned char* data = <const unsigned char*>text
        if data[0] != WIALON_COMPRESSED:
            return Marked.scan(self, cursor, text, size, ending, cut)
        if size < 5:
            return sized(text, size, 5, ending, cut)
        # zlib's header checks itself, so a stray FF seldom makes us wait for a false length.
        if data[3] & 0x8F == 8 and (data[3] << 8 | data[4]) % 31 == 0:
            return sized(text, size, 3 + (data[1] | data[2] << 8), ending, cut)
        return self.skip(data, size, cut)
