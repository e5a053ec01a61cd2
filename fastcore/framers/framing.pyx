"""What all framers share. A framer turns a stream of bytes into frames, and does no I/O.

Native framers hold only their options, keep each stream's position in a Cursor and need no GIL.
A framer written in Python is copied for each stream and adapted to the same C interface.
"""

import copy

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdio cimport snprintf
from libc.string cimport memcpy

from bucketwheel.fastcore.buffer cimport Buffer, buffer_append, buffer_clear, buffer_consume

cdef extern from "Python.h":
    int PyByteArray_Resize(object, Py_ssize_t) except -1

DEFAULT_MAX_SIZE = 1 << 20


class FramingError(Exception):
    """The bytes on a connection make no frame."""


class Raw(bytes):
    """A reply that is sent as it is, without the framer's markers."""

    __slots__ = ()


cdef class Framer:
    """Subclass this to write a framer in Python. Each connection gets its own deep copy."""

    max_size = DEFAULT_MAX_SIZE

    def split(self, data, eof):
        """Return (frame, bytes used) for the start of data, or raise FramingError.

        (None, 0) waits for more, and (None, n) skips n bytes of noise. data is never empty and
        must not be changed. eof says that waiting is useless: the peer has closed or gone quiet.
        """
        raise NotImplementedError(f"{type(self).__name__} must define split(data, eof)")

    def encode(self, reply):
        """Return a reply as it goes on the wire."""
        return reply

    def __reduce__(self):
        return type(self).__new__, (type(self),), getattr(self, "__dict__", None) or None


cdef class NativeFramer(Framer):
    """The base of the built-in framers, which implement scan()."""

    def __init__(self, max_size, bytes prefix=b"", bytes suffix=b""):
        if not isinstance(max_size, int) or not 1 <= max_size < 1 << 40:
            raise ValueError(f"max_size must be a whole number of bytes from 1, not {max_size!r}")
        self.max_size = max_size
        self.prefix = prefix
        self.suffix = suffix
        self.only_wraps = type(self).encode is NativeFramer.encode

    cdef Outcome cut(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                     Cut* cut) noexcept nogil:
        """Look at the start of data, which is not empty. The caller drops cut.used bytes."""
        cdef Outcome outcome
        cut.used = 0
        if cursor.after_cr:
            cursor.after_cr = False
            if data[0] == b"\n":
                cut.used = 1
                return PADDING
        outcome = self.scan(cursor, data, size, ending, cut)
        if outcome != NEED_MORE:
            cursor.scanned = 0
        return outcome

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        return NEED_MORE

    cdef Outcome too_long(self, const char* what, Cut* cut) noexcept nogil:
        snprintf(cut.problem, sizeof(cut.problem), "%s is longer than the limit of %zd bytes",
                 what, self.max_size)
        return BROKEN

    cdef object encoded(self, bytes reply):
        return self.encode(reply)

    cdef object failure(self, Cut* cut):
        """The exception for a cut that was BROKEN."""
        return FramingError(cut.problem.decode())

    def split(self, const unsigned char[::1] data, bint eof):
        cdef Cut cut
        cdef Outcome outcome = NEED_MORE
        cdef Py_ssize_t used = 0
        if self.own_cursor.scanned > data.shape[0]:
            self.own_cursor.scanned = 0
        while used < data.shape[0]:
            outcome = self.cut(&self.own_cursor, <const char*>&data[used], data.shape[0] - used,
                               CLEAN_END if eof else MORE_MAY_COME, &cut)
            if outcome == BROKEN:
                raise self.failure(&cut)
            used += cut.used
            if outcome != PADDING:
                break
        return (PyBytes_FromStringAndSize(cut.frame, cut.size) if outcome == FRAME else None), used

    def encode(self, reply):
        return self.prefix + reply + self.suffix

    def __reduce__(self):
        # A copy starts a new stream. Subclasses add their constructor's arguments.
        arguments, options = self._arguments()
        return _rebuild, (type(self), arguments, options), getattr(self, "__dict__", None) or None


def _rebuild(kind, arguments, options):
    framer = kind.__new__(kind)
    _built_in_base(kind).__init__(framer, *arguments, **options)
    return framer


def _built_in_base(kind):
    return next(base for base in kind.__mro__ if base.__module__.startswith(__package__))


cdef class PythonFramer(NativeFramer):
    """One stream's copy of a framer whose split() is Python, behind the C interface."""

    cdef Framer framer
    cdef bytearray data  # Mirrors the caller's input, so that no byte is copied twice.
    cdef bytes frame
    cdef object error

    def __init__(self, Framer framer):
        NativeFramer.__init__(self, (<object>framer).max_size)
        self.needs_gil = True
        self.framer = copy.deepcopy(framer)
        self.only_wraps = False
        self.data = bytearray()

    cdef Outcome scan(self, Cursor* cursor, const char* data, Py_ssize_t size, Ending ending,
                      Cut* cut) noexcept nogil:
        cdef Py_ssize_t known
        with gil:
            try:
                known = len(self.data)
                if size > known:
                    PyByteArray_Resize(self.data, size)
                    memcpy(<char*>self.data + known, data + known, size - known)
                return self.split_once(ending != MORE_MAY_COME, cut)
            except BaseException as error:
                self.error = error
                return BROKEN

    cdef Outcome split_once(self, bint eof, Cut* cut) except *:
        cdef Py_ssize_t size = len(self.data)
        frame, used = self.framer.split(self.data, eof)
        if not (0 if frame is None else 1) <= used <= size or len(self.data) != size:
            raise ValueError(
                f"{type(self.framer).__name__}.split must leave data as it is and say how many "
                f"of its {size} bytes it used (at least 1 for a frame), not {used!r}"
            )
        if (size if not used else 0 if frame is None else len(frame)) > self.max_size:
            self.too_long("a frame", cut)
            raise NativeFramer.failure(self, cut)
        if frame is not None:
            self.frame = as_bytes(frame)
            cut.frame, cut.size = self.frame, len(self.frame)
        del self.data[:used]
        cut.used = used
        return FRAME if frame is not None else NOISE if used else NEED_MORE

    cdef object failure(self, Cut* cut):
        error, self.error = self.error, None
        return error

    cdef object encoded(self, bytes reply):
        return self.framer.encode(reply)


cdef NativeFramer for_one_stream(Framer framer):
    kind = type(framer)
    if kind.split is not NativeFramer.split:
        return PythonFramer(framer)
    return copy.deepcopy(framer) if hasattr(framer, "__dict__") else framer


cdef class FrameStream:
    """One stream of frames, for code that does its own I/O, such as a client."""

    cdef NativeFramer framer
    cdef Cursor cursor
    cdef Buffer input

    def __init__(self, Framer framer not None):
        self.framer = for_one_stream(framer)

    def __dealloc__(self):
        buffer_clear(&self.input)

    def switch(self, Framer framer not None):
        """Use another framer from the next frame on, as after a login."""
        self.framer = for_one_stream(framer)
        self.cursor.scanned = self.cursor.mode = 0

    def feed(self, bytes chunk not None):
        buffer_append(&self.input, chunk, len(chunk))

    def next_frame(self, bint eof=False):
        """Return the next whole frame, or None. All calls together take linear time."""
        cdef Cut cut
        cdef Outcome outcome
        frame = None
        while self.input.size and frame is None:
            outcome = self.framer.cut(&self.cursor, self.input.data, self.input.size,
                                      CLEAN_END if eof else MORE_MAY_COME, &cut)
            if outcome == NEED_MORE:
                break
            if outcome == BROKEN:
                raise self.framer.failure(&cut)
            if outcome == FRAME:
                frame = PyBytes_FromStringAndSize(cut.frame, cut.size)
            buffer_consume(&self.input, cut.used)
        return frame

    def encode(self, data):
        """Return data as it goes on the wire."""
        return bytes(data) if isinstance(data, Raw) else self.framer.encoded(bytes(data))

    @property
    def unfinished(self):
        """How many bytes wait for the rest of their frame."""
        return self.input.size
