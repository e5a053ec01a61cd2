"""Check readings, lay a batch of them out as either store takes it, and read one back. No I/O.

A reading is checked, and its data encoded, as it is put. Its objects are then still in the cache,
and the store is busy with the batch before. So between two commits there is little left to do.
"""

import math

import msgspec

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.math cimport NAN, isnan, llrint
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memchr, memcpy, strstr

from bucketwheel.fastcore.buffer cimport Buffer, buffer_append, buffer_clear, buffer_extend

from bucketwheel.fastcore.errors import BadRecord
from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings import nesting, reading as readings_module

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
cdef object encode = msgspec.json.Encoder().encode


@cython.final
@cython.no_gc
cdef class Row:
    """A reading whose fields have been checked. A number that is None is NaN."""

    cdef object device, protocol, kind, payload, id
    cdef bytes json  # None if it has no data.
    cdef double received_at, time, latitude, longitude

    def __repr__(self):
        return f"<reading of {self.device!r}: {self.payload!r}>"


def prepared(record):
    """Its Row. A bad record stays as it is, and raises once a store is given it."""
    try:
        return row_of(record)
    except BadRecord:
        return record


cdef Row row_of(object reading):
    if type(reading) is Row:
        return reading
    if type(reading) is not Reading and not isinstance(reading, Reading):
        raise wrong_type("a record", reading, "Reading")
    cdef Row row = Row.__new__(Row)
    row.device = checked_text("device", reading.device, False)
    row.protocol = checked_text("protocol", reading.protocol, True)
    row.kind = checked_text("kind", reading.kind, True)
    row.received_at = checked_number("received_at", reading.received_at, EARLIEST, LATEST)
    if isnan(row.received_at):
        raise wrong_type("received_at", None, "float")
    row.time = checked_number("time", reading.time, EARLIEST, LATEST)
    row.latitude = checked_number("latitude", reading.latitude, -MOST_DEGREES, MOST_DEGREES)
    row.longitude = checked_number("longitude", reading.longitude, -MOST_DEGREES, MOST_DEGREES)
    row.payload, row.id = reading.payload, reading.id
    if not isinstance(row.payload, (bytes, str)):
        if not isinstance(row.payload, (bytearray, memoryview)):
            raise wrong_type("payload", row.payload, "bytes")
        row.payload = bytes(row.payload)
    row.json = checked_json(reading.data)
    return row


cdef bytes checked_json(object data):
    if data is None:
        return None
    if not isinstance(data, dict):
        raise wrong_type("data", data, "dict")
    cdef bytes json
    try:
        json = encode(data)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise BadRecord(f"data is not JSON: {error}") from None
    cdef Py_ssize_t size = len(json)
    if count(json, size, b"{") + count(json, size, b"[") > MOST_DEPTH:
        if nesting.is_too_deep(json.decode(errors="replace")):
            raise BadRecord(f"data is nested more than {MOST_DEPTH} deep")
    if not is_plain(data):
        try:
            msgspec.json.decode(json)  # A msgspec.Raw was copied unchecked.
        except (ValueError, msgspec.DecodeError) as error:
            raise BadRecord(f"data is not JSON: {error}") from None
    if strstr(json, b"null") != NULL:  # msgspec writes that for NaN and the infinities too.
        check_finite(msgspec.to_builtins(data, enc_hook=bytes))
    return json


cdef bint is_plain(object value) except -1:
    """Whether it is made of JSON's own types alone, and so holds no msgspec.Raw."""
    cdef type kind = type(value)
    if kind is dict:
        for each in (<dict>value).values():
            if not is_plain(each):
                return False
    elif kind is list:
        for each in <list>value:
            if not is_plain(each):
                return False
    else:
        return kind is int or kind is float or kind is str or kind is bool or value is None
    return True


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

    They are of the types that inserts.py asks for. Raises BadRecord or UnicodeError.
    """
    cdef Row row
    cdef Py_ssize_t size = 0
    cdef list values = []
    for reading in readings:
        row = row_of(reading)
        values.append(row.device)
        values.append(NULL_IN_SQLITE if row.protocol is None else row.protocol)
        values.append(NULL_IN_SQLITE if row.kind is None else row.kind)
        values.append(row.received_at)
        values.append(row.time)
        values.append(row.latitude)
        values.append(row.longitude)
        values.append(NULL_IN_SQLITE if row.json is None else row.json.decode())
        payload = stored_payload(row.payload)
        size += len(payload) + (0 if row.json is None else len(row.json))
        values.append(payload if isinstance(payload, str)
                      else PyByteArray_FromStringAndSize(payload, len(payload)))
    return values, size


cdef inline object stored_payload(object payload):
    if isinstance(payload, bytes) and memchr(<char*>payload, 0, len(payload)) != NULL:
        return payload  # Nearly every binary frame ends here, with no call.
    return readings_module.stored_payload(payload)


def sqlite_readings(rows, Py_ssize_t most_bytes, path):
    """Readings from rows of their fields in order, up to the one that reaches that size.

    A number may be text, and `data` is JSON. Raises StartupError.
    """
    cdef list readings = []
    cdef Py_ssize_t size = 0
    for device, payload, protocol, kind, time, latitude, longitude, data, received_at, id in rows:
        try:
            readings.append(Reading(
                checked_text("device", device, False),
                payload,
                checked_text("protocol", protocol, True),
                checked_text("kind", kind, True),
                as_float(time),
                as_float(latitude),
                as_float(longitude),
                None if data is None else nesting.decoded_data(checked_text("data", data, False)),
                as_float(received_at),
                id,
            ))
        except (ValueError, BadRecord) as error:  # Only another program can have written it.
            raise StartupError(f"Reading {id} in {path} is malformed: {error}.") from None
        size += len(payload) + (0 if data is None else len(data))
        if size >= most_bytes:
            break
    return readings


cdef inline object as_float(object value):
    return value if value is None or type(value) is float else float(value)


def copy_data(readings, source=None):
    """COLUMNS in the binary format of PostgreSQL's COPY. With a source, `source` and `id` follow.

    Raises BadRecord or UnicodeEncodeError.
    """
    cdef Row row
    cdef Buffer data = Buffer(NULL, NULL, 0, 0)
    cdef int fields = len(COLUMNS) + (0 if source is None else 2)
    try:
        buffer_append(&data, COPY_START, len(COPY_START))
        for reading in readings:
            row = row_of(reading)
            put_integer(&data, fields, 2)
            put_text(&data, row.device)
            put_text(&data, row.protocol)
            put_text(&data, row.kind)
            put_time(&data, row.received_at)
            put_time(&data, row.time)
            put_float(&data, row.latitude)
            put_float(&data, row.longitude)
            put_jsonb(&data, row.json)
            put_text(&data, row.payload)
            if source is not None:
                put_text(&data, source)
                put_eight_bytes(&data, <int64_t>row.id, False)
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


cdef inline void put_jsonb(Buffer* data, bytes json) noexcept:
    put_integer(data, -1 if json is None else 1 + PyBytes_GET_SIZE(json), 4)
    if json is not None:
        put_integer(data, 1, 1)  # The version of its binary form, in which the text follows.
        buffer_append(data, PyBytes_AS_STRING(json), PyBytes_GET_SIZE(json))


cdef int put_text(Buffer* data, object value) except -1:
    """Of str, bytes or None."""
    cdef const char* start = NULL
    cdef Py_ssize_t size = -1
    if isinstance(value, str):
        start = PyUnicode_AsUTF8AndSize(value, &size)
    elif value is not None:
        start, size = PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value)
    put_integer(data, size, 4)
    buffer_append(data, start, max(size, 0))
    return 0
