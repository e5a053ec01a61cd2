"""Frames whose size is known from their start. Whole wire frames pass both ways, unchanged.

Only headers are read, so the time is linear however the input is split.
"""

from libc.stdint cimport uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp, memcpy

from bucketwheel.fastcore.framers.framing cimport (
    BROKEN, FRAME, MORE_MAY_COME, NEED_MORE, PADDING, Cursor, Cut, Ending, NativeFramer, Outcome
)

from bucketwheel.fastcore.framers.framing import DEFAULT_MAX_SIZE

cdef enum:
    MAX_MARKER_BYTES = 64


cdef struct Marker:
    char[MAX_MARKER_BYTES] data
    Py_ssize_t size  # 0 for none.


cdef Marker checked_marker(str name, object value, Py_ssize_t least) except *:
    cdef Marker marker
    if not isinstance(value, bytes) or not least <= len(value) <= MAX_MARKER_BYTES:
        raise ValueError(
            f'{name} must be {least} to {MAX_MARKER_BYTES} bytes, such as b"\\xff", not {value!r}'
        )
    marker.size = len(value)
    memcpy(marker.data, <const char*>value, marker.size)
    return marker


cdef inline bint agrees(Marker* marker, const char* data, Py_ssize_t size) noexcept nogil:
    """Whether data starts with the marker, as far as it goes."""
    return memcmp(data, marker.data, min(size, marker.size)) == 0


cdef Py_ssize_t checked_number(str name, object value, least, most) except? -1:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return value


cdef class LengthField(NativeFramer):
    """Frames that state their length, N:

        | offset bytes | N, in size bytes | N bytes | trailer bytes |

        size=2                        00 02 a b 00      ->   00 02 a b; the last 00 waits
        offset=1, size=1, trailer=2   7E 01 a c c       ->   7E 01 a c c
        size=1, trailer=-1            03 a b            ->   03 a b; N counts itself
        size=1, keepalive=FF          FF 01 a FF        ->   01 a
        offset=1, magic=(0, 7E)       G                 ->   FramingError

    max_size is for the whole frame, and is checked as soon as N has arrived.
    """

    cdef Py_ssize_t offset, field_size, trailer, magic_offset
    cdef Py_ssize_t header_size  # Through the length and the magic.
    cdef bint big_endian
    cdef Marker magic, keepalive

    def __init__(self, *, offset=0, size=2, byteorder="big", trailer=0, magic=None, keepalive=b"",
                 max_size=DEFAULT_MAX_SIZE):
        NativeFramer.__init__(self, max_size)
        self.offset = checked_number("offset", offset, 0, max_size)
        self.field_size = checked_number("size", size, 1, 8)
        self.trailer = checked_number("trailer", trailer, -max_size, max_size)
        if byteorder not in ("big", "little"):
            raise ValueError(f'byteorder must be "big" or "little", not {byteorder!r}')
        self.big_endian = byteorder == "big"
        self.keepalive = checked_marker("keepalive", keepalive, 0)
        if magic is not None:
            if not isinstance(magic, (tuple, list)) or len(magic) != 2:
                raise ValueError(f'magic must be (offset, bytes), such as (0, b"~"), not {magic!r}')
            self.magic_offset = checked_number("magic's offset", magic[0], 0, max_size)
            self.magic = checked_marker("magic", magic[1], 1)
            if keepalive and self.magic_offset == 0 and magic[1].startswith(keepalive):
                raise ValueError(f"keepalive cannot be {keepalive!r}: every frame starts that way")
        self.header_size = max(offset + size, self.magic_offset + self.magic.size)
        smallest = max(self.header_size, offset + size + trailer)
        if smallest > max_size:
            raise ValueError(f"max_size is {max_size}, but the smallest frame has {smallest} bytes")

    def _arguments(self):
        magic = self.magic.data[:self.magic.size]
        return (), {
            "offset": self.offset,
            "size": self.field_size,
            "byteorder": "big" if self.big_endian else "little",
            "trailer": self.trailer,
            "magic": (self.magic_offset, magic) if magic else None,
            "keepalive": self.keepalive.data[:self.keepalive.size],
            "max_size": self.max_size,
        }

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        if self.keepalive.size and agrees(&self.keepalive, data, size):
            if size >= self.keepalive.size:
                cut.used = self.keepalive.size
                return PADDING
            if ending == MORE_MAY_COME:
                return NEED_MORE
        if size > self.magic_offset and not agrees(&self.magic, data + self.magic_offset,
                                                   size - self.magic_offset):
            snprintf(cut.problem, sizeof(cut.problem),
                     "the magic bytes at offset %zd are wrong: is this another protocol?",
                     self.magic_offset)
            return BROKEN
        if size < self.offset + self.field_size:
            return NEED_MORE

        cdef uint64_t length = self.read_length(<const unsigned char*>data + self.offset)
        cdef Py_ssize_t uncounted = self.offset + self.field_size + self.trailer
        if length > <uint64_t>(self.max_size - uncounted):
            snprintf(cut.problem, sizeof(cut.problem),
                     "a frame with a length of %llu is longer than the limit of %zd bytes",
                     <unsigned long long>length, self.max_size)
            return BROKEN
        cdef Py_ssize_t end = <Py_ssize_t>length + uncounted
        if end < self.header_size:
            snprintf(cut.problem, sizeof(cut.problem),
                     "a frame with a length of %llu is shorter than its own header",
                     <unsigned long long>length)
            return BROKEN
        if size < end:
            return NEED_MORE
        cut.frame, cut.size, cut.used = data, end, end
        return FRAME

    cdef inline uint64_t read_length(self, const unsigned char* field) noexcept nogil:
        cdef uint64_t length = 0
        cdef Py_ssize_t index
        for index in range(self.field_size):
            length = length << 8 | field[index if self.big_endian else self.field_size - 1 - index]
        return length


cdef class FixedSize(NativeFramer):
    """Frames that all have the same size. With 3:

        a b | c d e f g   ->   [b"abc", b"def"]; g waits for more
    """

    cdef Py_ssize_t frame_size

    def __init__(self, size, *, max_size=DEFAULT_MAX_SIZE):
        NativeFramer.__init__(self, max_size)
        self.frame_size = checked_number("size (which max_size limits)", size, 1, max_size)

    def _arguments(self):
        return (self.frame_size,), {"max_size": self.max_size}

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        if size < self.frame_size:
            return NEED_MORE
        cut.frame, cut.size, cut.used = data, self.frame_size, self.frame_size
        return FRAME
