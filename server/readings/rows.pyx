"""Check a batch of readings, and lay it out as either store takes it. No I/O.

This runs for every reading. It makes one pass, and no object that the store does not need.
"""

import math

import msgspec

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.unicode cimport PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from libc.math cimport NAN, isnan, llrint
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr, memcpy

from bucketwheel.fastcore.buffer cimport Buffer, buffer_append, buffer_clear, buffer_extend

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.readings import nesting, reading as readings_module

cdef extern from "<string.h>":
    void* memmem(const void* text, size_t size, const void* wanted, size_t wanted_size)

# The years 2 to 9998, which a datetime can hold in any time zone.
TIMES = (-62_104_060_800, 253_370_764_800)
COLUMNS = (
    "device", "protocol", "kind", "received_at", "time", "latitude", "longitude", "data", "payload"
)

cdef double EARLIEST = TIMES[0], LATEST = TIMES[1], MOST_DEGREES = 360
cdef double POSTGRESQL_EPOCH = 946_684_800  # It counts from the year 2000.
cdef bytes COPY_START = b"PGCOPY\n\xff\r\n\0" + bytes(8)
cdef Py_ssize_t MOST_DEPTH = nesting.MOST_DEPTH
cdef object Reading = readings_module.Reading
cdef object NULL_IN_SQLITE = math.nan  # See inserts.py.
cdef object encode_lines = msgspec.json.Encoder().encode_lines


cdef struct Text:
    const char* start  # NULL for None.
    Py_ssize_t size


@cython.final
cdef class Row:
    """Steps through readings, and holds the checked fields of one. A number that is None is NaN."""

    cdef object reading, device, protocol, kind, payload
    cdef double received_at, time, latitude, longitude
    cdef Text data
    cdef bytes json_lines  # A line for each reading. One call encodes them all.
    cdef Py_ssize_t json_used

    def __init__(self, list readings):
        values = []
        for reading in readings:
            if not isinstance(reading, Reading):
                raise wrong_type("a record", reading, "Reading")
            value = reading.data
            if value is not None and not isinstance(value, dict):
                raise wrong_type("data", value, "dict")
            values.append(value)
        try:
            self.json_lines = encode_lines(values)
        except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
            raise BadRecord(f"data is not JSON: {error}") from None
        if count(self.json_lines, len(self.json_lines), b"\n") != len(readings):
            raise BadRecord("data is not JSON: it has a msgspec.Raw with a line break")

    cdef int step_to(self, object reading) except -1:
        self.reading = reading
        self.device = checked_text("device", reading.device, False)
        self.protocol = checked_text("protocol", reading.protocol, True)
        self.kind = checked_text("kind", reading.kind, True)
        self.received_at = checked_number("received_at", reading.received_at, EARLIEST, LATEST)
        if isnan(self.received_at):
            raise wrong_type("received_at", None, "float")
        self.time = checked_number("time", reading.time, EARLIEST, LATEST)
        self.latitude = checked_number("latitude", reading.latitude, -MOST_DEGREES, MOST_DEGREES)
        self.longitude = checked_number("longitude", reading.longitude, -MOST_DEGREES, MOST_DEGREES)
        self.payload = reading.payload
        if isinstance(self.payload, (bytearray, memoryview)):
            self.payload = bytes(self.payload)
        elif not isinstance(self.payload, (bytes, str)):
            raise wrong_type("payload", self.payload, "bytes")
        return self.take_json()

    cdef int take_json(self) except -1:
        cdef const char* start = PyBytes_AS_STRING(self.json_lines) + self.json_used
        cdef Py_ssize_t left = PyBytes_GET_SIZE(self.json_lines) - self.json_used
        cdef Py_ssize_t size = <const char*>memchr(start, b"\n", left) - start
        self.json_used += size + 1
        self.data = Text(start, size)
        if start[0] != b"{":
            self.data.start = NULL
            return 0
        cdef Py_ssize_t brackets = count(start, size, b"{") + count(start, size, b"[")
        if brackets > MOST_DEPTH and nesting.is_too_deep(start[:size].decode()):
            raise BadRecord(f"data is nested more than {MOST_DEPTH} deep")
        if memmem(start, size, b"null", 4) != NULL:  # msgspec writes it for NaN and infinity too.
            check_finite(msgspec.to_builtins(self.reading.data))
        return 0


cdef object wrong_type(str name, object value, str wanted):
    return BadRecord(f"{name} must be of type {wanted}, not {type(value).__name__}")


cdef inline object checked_text(str name, object value, bint may_be_none):
    if not (isinstance(value, str) or may_be_none and value is None):
        raise wrong_type(name, value, "str")
    return value


cdef inline double checked_number(str name, object value, double least, double most) except? -1:
    if value is None:
        return NAN
    if not isinstance(value, (float, int)):
        raise wrong_type(name, value, "float")
    if not (least <= <double>value <= most if type(value) is float else least <= value <= most):
        raise BadRecord(f"{name} must be a number from {least:,.0f} to {most:,.0f}")
    return value


cdef Py_ssize_t count(const char* text, Py_ssize_t size, char wanted) noexcept:
    cdef const char* end = text + size
    cdef Py_ssize_t found = 0
    while True:
        text = <const char*>memchr(text, wanted, end - text)
        if text == NULL:
            return found
        text, found = text + 1, found + 1


cdef int check_finite(object value) except -1:
    if isinstance(value, float) and not math.isfinite(value):
        raise BadRecord(f"data is not JSON: it holds {value}")
    if isinstance(value, (dict, list, tuple)):
        for each in value.values() if isinstance(value, dict) else value:
            check_finite(each)
    return 0


def sqlite_values(readings):
    """The values of COLUMNS, row after row, and about how many bytes they hold.

    They are of the types that inserts.py asks for. Raises BadRecord or UnicodeEncodeError.
    """
    readings = list(readings)
    cdef Row row = Row(readings)
    cdef Py_ssize_t size = len(row.json_lines)
    cdef list values = []
    for reading in readings:
        row.step_to(reading)
        values.append(row.device)
        values.append(NULL_IN_SQLITE if row.protocol is None else row.protocol)
        values.append(NULL_IN_SQLITE if row.kind is None else row.kind)
        values.append(row.received_at)
        values.append(row.time)
        values.append(row.latitude)
        values.append(row.longitude)
        values.append(NULL_IN_SQLITE if row.data.start == NULL
                      else PyUnicode_DecodeUTF8(row.data.start, row.data.size, NULL))
        payload = stored_payload(row.payload)
        size += len(payload)
        values.append(payload if isinstance(payload, str)
                      else PyByteArray_FromStringAndSize(payload, len(payload)))
    return values, size


cdef inline object stored_payload(object payload):
    if isinstance(payload, bytes) and memchr(<char*>payload, 0, len(payload)) != NULL:
        return payload  # Nearly every binary frame ends here, with no call.
    return readings_module.stored_payload(payload)


def copy_data(readings, source=None):
    """COLUMNS in the binary format of PostgreSQL's COPY. With a source, `source` and `id` follow.

    Raises BadRecord or UnicodeEncodeError.
    """
    readings = list(readings)
    cdef Row row = Row(readings)
    cdef Buffer data = Buffer(NULL, NULL, 0, 0)
    cdef int fields = len(COLUMNS) + (0 if source is None else 2)
    try:
        buffer_append(&data, COPY_START, len(COPY_START))
        for reading in readings:
            row.step_to(reading)
            put_integer(&data, fields, 2)
            put_text(&data, row.device)
            put_text(&data, row.protocol)
            put_text(&data, row.kind)
            put_time(&data, row.received_at)
            put_time(&data, row.time)
            put_float(&data, row.latitude)
            put_float(&data, row.longitude)
            put_jsonb(&data, row.data)
            put_text(&data, row.payload)
            if source is not None:
                put_text(&data, source)
                put_eight_bytes(&data, <int64_t>reading.id, False)
        put_integer(&data, -1, 2)
        return PyBytes_FromStringAndSize(data.data, data.size)
    finally:
        buffer_clear(&data)


cdef inline void put_integer(Buffer* data, int64_t value, int size) noexcept:
    cdef char* target = buffer_extend(data, size)
    cdef int index
    for index in range(size):
        target[index] = <char>(<uint64_t>value >> 8 * (size - 1 - index))


cdef inline void put_eight_bytes(Buffer* data, int64_t value, bint is_null) noexcept:
    put_integer(data, -1 if is_null else 8, 4)
    if not is_null:
        put_integer(data, value, 8)


cdef inline void put_time(Buffer* data, double seconds) noexcept:
    put_eight_bytes(data, llrint((seconds - POSTGRESQL_EPOCH) * 1e6), isnan(seconds))


cdef inline void put_float(Buffer* data, double value) noexcept:
    cdef int64_t bits
    memcpy(&bits, &value, 8)
    put_eight_bytes(data, bits, isnan(value))


cdef inline void put_jsonb(Buffer* data, Text json) noexcept:
    put_integer(data, -1 if json.start == NULL else 1 + json.size, 4)
    if json.start != NULL:
        put_integer(data, 1, 1)  # The version of its binary form, in which the text follows.
        buffer_append(data, json.start, json.size)


cdef int put_text(Buffer* data, object value) except -1:
    """Of str, bytes or None."""
    cdef Text text = Text(NULL, -1)
    if isinstance(value, str):
        text.start = PyUnicode_AsUTF8AndSize(value, &text.size)
    elif value is not None:
        text = Text(PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value))
    put_integer(data, text.size, 4)
    buffer_append(data, text.start, max(text.size, 0))
    return 0
