"""The framers of the binary tracker protocols. Whole wire frames pass both ways, unchanged.

Each skips noise and finds the next frame, which LengthField cannot. They run without the GIL, and
the work for a byte is bounded by the longest frame, so the time is linear.
"""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint16_t
from libc.stdio cimport snprintf
from libc.string cimport memchr, memcmp

from bucketwheel.fastcore.framers.framing cimport (
    BROKEN, FRAME, MORE_MAY_COME, NEED_MORE, NOISE, PADDING, Cursor, Cut, Ending, NativeFramer,
    Outcome
)

ctypedef const unsigned char* Bytes

cdef enum:
    TELTONIKA_MAX_SIZE = 12 + 32 * 1024
    RUPTELA_MAX_SIZE = 4096
    GT06_MAX_SIZE = 2048
    JT808_MAX_MESSAGE = 21 + 1023 + 1  # The longest header and body, and the check byte.
    JT808_MAX_SIZE = 2 + 2 * JT808_MAX_MESSAGE  # With every byte escaped.


cdef inline Py_ssize_t u16(Bytes field) noexcept nogil:
    return field[0] << 8 | field[1]


cdef inline bint may_start(const char* data, Py_ssize_t size, const char* marker,
                           Py_ssize_t marker_size) noexcept nogil:
    return memcmp(data, marker, min(size, marker_size)) == 0


cdef inline Outcome frame_of(const char* data, Py_ssize_t size, Cut* cut) noexcept nogil:
    cut.frame, cut.size, cut.used = data, size, size
    return FRAME


cdef inline Outcome noise_of(Py_ssize_t size, Cut* cut) noexcept nogil:
    cut.used = size
    return NOISE


cdef class TrackerFramer(NativeFramer):
    def _arguments(self):
        return (self.max_size,), {}


cdef class TeltonikaFramer(TrackerFramer):
    """00 0F and an IMEI; or four zeroes, N in four bytes, N bytes and a CRC in four.

    FF between frames is a keep-alive. Anything else is noise, but before the first frame it is a
    FramingError, which turns away another protocol at once. The CRC is left to the handler, which
    asks for a damaged packet again.
    """

    def __init__(self):
        NativeFramer.__init__(self, TELTONIKA_MAX_SIZE)

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef long long end = 0
        if <unsigned char>data[0] == 0xFF:
            cut.used = 1
            return PADDING
        if may_start(data, size, b"\0\x0f", 2) and are_digits(data + 2, min(size, 17) - 2):
            end = 17
        elif may_start(data, size, b"\0\0\0\0", 4):
            if size < 8:
                return NEED_MORE
            end = 12 + (<long long>u16(<Bytes>data + 4) << 16 | u16(<Bytes>data + 6))
            if end > self.max_size:
                return self.too_long("a packet", cut)
        if end < 12 + 3:  # A body has at least a codec and two counts.
            if cursor.mode:
                return noise_of(1, cut)
            snprintf(cut.problem, sizeof(cut.problem),
                     "this is no Teltonika login: is it another protocol?")
            return BROKEN
        if size < end:
            return NEED_MORE
        cursor.mode = True  # It has had a frame.
        return frame_of(data, end, cut)


cdef inline bint are_digits(const char* data, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(size):
        if not c"0" <= data[index] <= c"9":
            return False
    return True


cdef class RuptelaFramer(TrackerFramer):
    """N in two bytes; N bytes, of which the first eight are the IMEI as a number; a CRC in two.

    There is no start marker, so a frame starts wherever a possible length has an IMEI behind it.
    """

    def __init__(self):
        NativeFramer.__init__(self, RUPTELA_MAX_SIZE)

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef Py_ssize_t index, end
        cdef unsigned long long imei = 0
        if size >= 10:
            end = u16(<Bytes>data) + 4
            for index in range(2, 10):
                imei = imei << 8 | (<Bytes>data)[index]
            # An IMEI has 15 digits, and may start with two zeroes.
            if not (13 <= end <= self.max_size and 1e12 <= imei < 1e15):
                return noise_of(1, cut)
            if end <= size:
                return frame_of(data, end, cut)
        return NEED_MORE if ending == MORE_MAY_COME else noise_of(1, cut)


cdef class GT06Framer(TrackerFramer):
    """78 78 and N in one byte, or 79 79 and N in two; N bytes that end with a CRC; 0D 0A.

    The markers can occur anywhere, so only the CRC tells a frame from noise. A false start must not
    hold up the heartbeat behind it, so the first sound frame that has arrived whole is taken, even
    if it lies inside what an earlier start claims.
    """

    def __init__(self):
        NativeFramer.__init__(self, GT06_MAX_SIZE)

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        # cursor.mode is how many bytes hold no end of a frame. Unlike cursor.scanned it outlasts
        # noise, so that no CRC is computed twice.
        cdef Py_ssize_t start, end, tried = min(cursor.mode, size), first_unfinished = size
        cdef bint has_new_end = memchr(data + tried, c"\n", size - tried) != NULL
        cdef Py_ssize_t wrong_crcs = 0, long_ones_from = 0
        for start in range(size):
            if data[start] == 0x79 and start < long_ones_from:
                continue
            end = gt06_end(<Bytes>data + start, size - start, tried - start)
            if end == WRONG_CRC and data[start] == 0x79:
                # False starts inside one another would each cost the reader a CRC of 2 KiB.
                wrong_crcs += 1
                if wrong_crcs >= MOST_WRONG_CRCS:
                    long_ones_from = start + u16(<Bytes>data + start + 2)
            if end > 0:
                cursor.mode = 0
                return noise_of(start, cut) if start else frame_of(data, end, cut)
            if end == UNFINISHED and ending == MORE_MAY_COME:
                first_unfinished = min(first_unfinished, start)
                if not has_new_end:
                    break
        cursor.mode = size - first_unfinished
        return noise_of(first_unfinished, cut) if first_unfinished else NEED_MORE


cdef enum:
    NO_FRAME = 0
    UNFINISHED = -1
    WRONG_CRC = -2
    MOST_WRONG_CRCS = 4


cdef Py_ssize_t gt06_end(Bytes data, Py_ssize_t size, Py_ssize_t tried) noexcept nogil:
    """Where the frame that starts here ends. An end within the first `tried` bytes has failed."""
    if data[0] != 0x78 and data[0] != 0x79 or size > 1 and data[1] != data[0]:
        return NO_FRAME
    cdef Py_ssize_t header = 3 if data[0] == 0x78 else 4
    if size < header:
        return UNFINISHED
    cdef Py_ssize_t outcome = NO_FRAME, end
    cdef Py_ssize_t stated = header + (data[2] if header == 3 else u16(data + 2)) + 2
    for end in range(stated, stated + 3, 2):  # Some firmware leaves the CRC out of the length.
        if header + 7 <= end <= GT06_MAX_SIZE and end > tried:
            if end > size:
                return UNFINISHED
            if u16(data + end - 2) == 0x0D0A:
                if u16(data + end - 4) == x25(data + 2, end - 6):
                    return end
                outcome = WRONG_CRC
    return outcome


cdef inline uint16_t x25(Bytes data, Py_ssize_t size) noexcept nogil:
    """CRC-16/X-25. fastcrc has it too, but needs the GIL."""
    cdef uint16_t crc = 0xFFFF
    cdef unsigned char mixed
    cdef Py_ssize_t index
    for index in range(size):
        mixed = data[index] ^ crc
        mixed ^= mixed << 4
        crc = crc >> 8 ^ mixed << 8 ^ mixed << 3 ^ mixed >> 4
    return ~crc


def is_gt06_frame(bytes frame not None):
    """Whether it is one whole frame, with the right length and CRC."""
    return len(frame) > 0 and gt06_end(frame, len(frame), 0) == len(frame)


cdef class JT808Framer(TrackerFramer):
    """7E, an escaped message that ends with its check byte, 7E.

    If what lies between two flags is no sound message, the second flag may start one.
    """

    def __init__(self):
        NativeFramer.__init__(self, JT808_MAX_SIZE)

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef unsigned char[JT808_MAX_MESSAGE] message
        cdef Py_ssize_t searched = max(cursor.scanned, 1)
        cdef const char* flag = <const char*>memchr(data + searched, 0x7E, size - searched)
        if flag == NULL:
            if data[0] != 0x7E or size >= self.max_size or ending != MORE_MAY_COME:
                return noise_of(size, cut)
            cursor.scanned = size
            return NEED_MORE
        if jt808_unescape(<Bytes>data, flag + 1 - data, message):
            return frame_of(data, flag + 1 - data, cut)
        return noise_of(flag - data, cut)


cdef Py_ssize_t jt808_unescape(Bytes frame, Py_ssize_t size, unsigned char* message) noexcept nogil:
    """Returns the size of the header and the body, or 0 if the frame is not sound."""
    cdef Py_ssize_t at = 1, length = 0
    cdef unsigned char check = 0
    if size < 2 or frame[0] != 0x7E or frame[size - 1] != 0x7E:
        return 0
    while at < size - 1:
        if length == JT808_MAX_MESSAGE:
            return 0
        message[length] = frame[at]
        if frame[at] == 0x7D and (frame[at + 1] == 1 or frame[at + 1] == 2):
            at += 1
            message[length] = 0x7C + frame[at]
        check ^= message[length]
        at, length = at + 1, length + 1
    if check or length < 13:
        return 0
    cdef Py_ssize_t attributes = u16(message + 2)
    cdef Py_ssize_t header = (17 if attributes & 0x4000 else 12) + (4 if attributes & 0x2000 else 0)
    return length - 1 if length - 1 == header + (attributes & 0x3FF) else 0


def jt808_message(bytes frame not None):
    """The header and the body, unescaped. None if the length or the check byte is wrong."""
    cdef unsigned char[JT808_MAX_MESSAGE] message
    cdef Py_ssize_t size = jt808_unescape(frame, len(frame), message)
    return PyBytes_FromStringAndSize(<const char*>message, size) if size else None


def jt808_frame(bytes message not None):
    """A header and a body as they go on the wire: with the check byte, escaped, between flags."""
    cdef unsigned char byte, check = 0
    for byte in message:
        check ^= byte
    message += PyBytes_FromStringAndSize(<const char*>&check, 1)
    return b"\x7e" + message.replace(b"\x7d", b"\x7d\1").replace(b"\x7e", b"\x7d\2") + b"\x7e"
