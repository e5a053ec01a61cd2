"""Readings as text, JSON and CSV. Whatever a device sent stays text, wherever it is opened."""

import re
from datetime import UTC, datetime
from functools import lru_cache
from json.encoder import encode_basestring_ascii

import msgspec

from cpython.unicode cimport PyUnicode_DecodeASCII
from libc.math cimport floor, llrint
from libc.stdint cimport int64_t

from bucketwheel.fastcore.buffer cimport Buffer, buffer_clear, buffer_extend

from bucketwheel.clients.text import printable
from bucketwheel.server.readings.reading import as_json

CSV_COLUMNS = "id,device,received_at,protocol,kind,time,latitude,longitude,data,payload,payload_hex"
# What a spreadsheet would run. Some take the full-width signs too. A number such as -5 is harmless.
SIGN = r"[-=+@\uff0d\uff1d\uff0b\uff20]"
FORMULA = re.compile(rf"(?![-+]?[0-9.]+\Z)\s*{SIGN}")
# Where the decimal mark is a comma, a spreadsheet splits on semicolons, even within our quotes.
SEMICOLON_BEFORE_FORMULA = re.compile(rf';(?![-+]?[0-9.]+(?:;|\Z))(?=[\s"]*{SIGN})')
PAST_ASCII = re.compile("[\x7f-\U0010ffff]+")

cdef enum:
    DAY_SECONDS = 86_400
    DELETE = 0x7f

cdef object encode = msgspec.json.Encoder().encode


def text_lines(readings):
    cdef list parts
    for reading in readings:
        parts = [iso_time(reading.received_at), shown(reading.device)]
        kind, latitude, longitude = reading.kind, reading.latitude, reading.longitude
        if kind is not None and kind != "line":
            parts.append(shown(kind))
        if latitude is not None and longitude is not None:
            parts.append(f"{number(latitude)},{number(longitude)}")
        if reading.data:
            parts.append(json_text(reading.data))
        payload = reading.payload
        if isinstance(payload, bytes):
            parts.append(payload.decode("latin-1").encode("unicode_escape").decode())
        else:
            parts.append(escaped(payload))
        yield "  ".join(parts)


def json_lines(readings):
    for reading in readings:
        yield json_text(as_json(reading))


def csv_lines(readings):
    """Numbers are bare, and all else is in quotes."""
    yield f"\ufeff{CSV_COLUMNS}"  # Without the byte order mark, Excel does not read it as UTF-8.
    for reading in readings:
        payload, time, data = reading.payload, reading.time, reading.data
        yield ",".join([
            number(reading.id),
            quoted(csv_cell(reading.device)),
            f'"{iso_time(reading.received_at)}"',
            quoted(csv_cell(reading.protocol)),
            quoted(csv_cell(reading.kind)),
            '""' if time is None else f'"{iso_time(time)}"',
            number(reading.latitude),
            number(reading.longitude),
            quoted(None if data is None else json_text(data).replace(";", "\\u003b")),
            quoted(csv_cell(payload) if isinstance(payload, str) else None),
            '""' if isinstance(payload, str) else f'"0x{payload.hex()}"',
        ])


def geojson_lines(readings):
    """Of readings that have a position."""
    yield '{"type": "FeatureCollection", "features": ['
    separator = " "
    for reading in readings:
        point = {"type": "Point", "coordinates": [reading.longitude, reading.latitude]}
        feature = {"type": "Feature", "geometry": point, "properties": as_json(reading)}
        yield separator + json_text(feature)
        separator = ","
    yield "]}"


cdef str json_text(object value):
    """Laid out as by json.dumps, which is several times slower. All of it is printable ASCII."""
    cdef bytes compact = encode(value)
    cdef const unsigned char* source = compact
    cdef const unsigned char* end = source + len(compact)
    cdef Buffer buffer = Buffer(NULL, NULL, 0, 0)
    cdef char* target = buffer_extend(&buffer, 2 * len(compact))
    cdef unsigned char byte, highest = 0
    while source < end:
        byte = target[0] = source[0]
        source, target = source + 1, target + 1
        if byte == c"," or byte == c":":
            target[0] = c" "
            target += 1
        elif byte == c'"':
            while True:  # To the end of the string.
                byte = target[0] = source[0]
                source, target, highest = source + 1, target + 1, max(highest, byte)
                if byte == c'"':
                    break
                if byte == c"\\":
                    target[0] = source[0]
                    source, target = source + 1, target + 1
    try:
        text = buffer.data[:target - buffer.data].decode()
    finally:
        buffer_clear(&buffer)
    # msgspec leaves these as they are, the C1 controls among them.
    return text if highest < DELETE else PAST_ASCII.sub(json_escapes, text)


def json_escapes(match):
    return encode_basestring_ascii(match[0])[1:-1]


cdef str number(object value):
    return '""' if value is None else (<bytes>encode(value)).decode()


cpdef str iso_time(double seconds):
    """Such as 2026-03-01T09:30:00.000Z. It rounds to microseconds first, as datetime does."""
    cdef double whole = floor(seconds)
    cdef int64_t milliseconds = llrint((seconds - whole) * 1e6) // 1000
    cdef double day = floor((whole + milliseconds // 1000) / DAY_SECONDS)
    cdef str date = iso_date(day)
    milliseconds += <int64_t>(whole - day * DAY_SECONDS) * 1000
    cdef char[14] text = b"T00:00:00.000Z"
    put_digits(&text[1], 2, milliseconds // 3_600_000)
    put_digits(&text[4], 2, milliseconds // 60_000 % 60)
    put_digits(&text[7], 2, milliseconds // 1000 % 60)
    put_digits(&text[10], 3, milliseconds % 1000)
    return date + PyUnicode_DecodeASCII(text, 14, NULL)


@lru_cache
def iso_date(day):
    return datetime.fromtimestamp(day * DAY_SECONDS, UTC).date().isoformat()


cdef inline void put_digits(char* text, int count, int64_t value) noexcept:
    while count:
        count -= 1
        text[count] = c"0" + value % 10
        value //= 10


cdef inline str shown(str text):
    return text if text.isprintable() else printable(text)


cdef inline str escaped(str text):
    return shown(text.replace("\\", "\\\\"))


cdef inline str quoted(str cell):
    if cell is None:
        return '""'
    cell = cell.replace('"', '""')
    return f'"{cell}"'


cpdef str csv_cell(str text):
    if not text:
        return text
    cdef str cell = escaped(text)
    if ";" in cell:
        cell = SEMICOLON_BEFORE_FORMULA.sub(";'", cell)
    cdef Py_UCS4 first = cell[0]
    return f"'{cell}" if not first.isalnum() and FORMULA.match(cell) else cell
