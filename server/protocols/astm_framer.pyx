"""Cut ASTM E1381's frames and control characters, without the GIL and in linear time."""

from bucketwheel.fastcore.framers.framing cimport (
    FRAME, MORE_MAY_COME, NEED_MORE, NOISE, PADDING, Cursor, Cut, Ending, NativeFramer, Outcome
)

from bucketwheel.fastcore.framers.framing import DEFAULT_MAX_SIZE

cdef enum:
    STX = 0x02
    ETX = 0x03
    EOT = 0x04
    ENQ = 0x05
    ETB = 0x17
    TRAILER_BYTES = 4  # Two hex digits, CR and LF.


cdef class AstmFramer(NativeFramer):
    r"""ENQ, EOT, or a whole wire frame: STX, a digit, text, ETX or ETB, a checksum, CR LF.

        ENQ  x  STX a  STX 1 b ETX 9 6 \r \n  EOT   ->   ENQ, STX 1 b ETX 9 6 \r \n, EOT

    Other bytes (x) are noise, and so is a frame that STX, ENQ or EOT cuts short (a). A frame with a
    wrong checksum is delivered, since its sender waits for a NAK.
    """

    def __init__(self, *, max_size=DEFAULT_MAX_SIZE):
        NativeFramer.__init__(self, max_size)

    def _arguments(self):
        return (), {"max_size": self.max_size}

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef Py_ssize_t end = max(cursor.scanned, 1), text_end = 0
        cut.frame = data
        if data[0] == ENQ or data[0] == EOT:
            cut.size = cut.used = 1
            return FRAME
        if data[0] == b"\r" or data[0] == b"\n":
            cut.used = 1
            return PADDING
        while end < size and not starts_frame(data[end]):
            end += 1
            if data[0] != STX:
                continue
            if end > self.max_size:
                return self.too_long("an ASTM frame", cut)
            if not text_end:
                if data[end - 1] == ETX or data[end - 1] == ETB:
                    text_end = end
            elif data[end - 1] == b"\n" or end - text_end == TRAILER_BYTES:
                cut.size = cut.used = end
                return FRAME
        if data[0] == STX and end == size and ending == MORE_MAY_COME:
            cursor.scanned = text_end - 1 if text_end else end
            return NEED_MORE
        cut.used = end
        return NOISE


cdef inline bint starts_frame(char byte) noexcept nogil:
    return byte == STX or byte == ENQ or byte == EOT
