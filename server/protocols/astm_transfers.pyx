"""Join the texts of ASTM E1381's frames into messages. No I/O, and linear time."""

from cpython.time cimport monotonic

from bucketwheel.server.protocols.lab cimport is_mark

from bucketwheel.server import Damaged

cdef enum:
    STX = 0x02
    ETX = 0x03
    ETB = 0x17

cdef extern from "<ctype.h>":
    int toupper(int)


cpdef bytes text_of(bytes frame):
    """With a CR added where ETX alone ends a record. Raises Damaged."""
    cdef const unsigned char* data = frame
    cdef Py_ssize_t index, end = len(frame) - (5 if frame.endswith(b"\r\n") else 4)
    cdef unsigned char total = 0
    if not (end >= 2 and data[0] == STX and c"0" <= data[1] <= c"9" and data[end] in (ETX, ETB)
            and frame.endswith(b"\n")):
        raise Damaged("it is not STX, a digit, text, ETX or ETB, a checksum and CR LF")
    for index in range(1, end + 1):
        total += data[index]
    cdef const char* digits = b"0123456789ABCDEF"
    if toupper(data[end + 1]) != digits[total >> 4] or toupper(data[end + 2]) != digits[total & 15]:
        raise Damaged("its checksum is wrong")
    cdef bytes text = data[2:end]
    is_ended = data[end] == ETB or text.endswith(b"\r") or text.endswith(b"\r\n")
    return text if is_ended else text + b"\r"


def split_messages(bytes text not None):
    """What comes before the first H record, and then each message."""
    cdef const char* data = text
    cdef Py_ssize_t at, start = 0, size = len(text)
    cdef list pieces = []
    for at in range(size - 4):
        if data[at] in b"Hh" and starts_record(data, at) and (
            is_mark(data[at + 1]) and is_mark(data[at + 2])
            and is_mark(data[at + 3]) and is_mark(data[at + 4])
        ):
            pieces.append(text[start:at])
            start = at
    pieces.append(text[start:])
    return pieces


cdef class Transfer:
    """What one connection has sent since its ENQ. Only its device's turns may use it."""

    cdef readonly bytearray text  # Acknowledged, and not yet stored.
    cdef readonly double heard_at
    cdef bytes last_frame
    cdef Py_ssize_t max_bytes

    def __init__(self, Py_ssize_t max_bytes):
        """Past max_bytes, the text counts as complete without its L record."""
        self.max_bytes = max_bytes
        self.text = bytearray()
        self.last_frame = b""

    def start_again(self):
        del self.text[:]
        self.last_frame = b""

    def add(self, bytes frame not None, store):
        """Call store(text) for whatever the frame completes. Raises Damaged.

        If store raises, nothing has changed, so the frame does not pass for a repeat next time.
        """
        if frame == self.last_frame:  # Not by its digit, which some analysers use twice.
            return
        cdef Py_ssize_t before = len(self.text)
        self.text += text_of(frame)
        cdef Py_ssize_t size = len(self.text)
        cdef const char* data = self.text
        cdef Py_ssize_t complete = size if size > self.max_bytes else last_end(data, before, size)
        if complete:
            try:
                store(data[:complete])
            except BaseException:
                del self.text[before:]
                raise
            del self.text[:complete]
        self.last_frame, self.heard_at = frame, monotonic()


cdef Py_ssize_t last_end(const char* data, Py_ssize_t start, Py_ssize_t size) noexcept:
    """Of the L records whose CR is at `start` or later, where the last one ends. 0 if none."""
    cdef Py_ssize_t end, first
    for end in range(size - 1, start - 1, -1):
        if data[end] != b"\r":
            continue
        first = end
        while first and data[first - 1] != b"\r":
            first -= 1
        first += data[first] == b"\n"
        if data[first] in b"Ll" and (first + 1 == end or is_mark(data[first + 1])):
            return end + 1
    return 0


cdef inline bint starts_record(const char* data, Py_ssize_t at) noexcept:
    if at and data[at - 1] == b"\n":
        at -= 1
    return at == 0 or data[at - 1] == b"\r"
