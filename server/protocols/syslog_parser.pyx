"""Read a syslog message's fields, by RFC 5424 or else RFC 3164. No I/O, and linear time.

    <34>1 2026-03-01T12:00:00.5Z host app 77 ID7 [origin ip="10.0.0.7"] text
    <34>Mar  1 12:00:00 host app[77]: text

Senders leave out any part, so nothing is refused: what fits no field is the message's text.
"""

from datetime import datetime
from functools import lru_cache

from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.string cimport memchr, memcmp
from libc.time cimport time

cdef enum:
    MAX_PRIORITY = 191
    MAX_TAG_BYTES = 128  # The RFC says 32, and real programs have longer names.
    OLD_TIME_BYTES = 15  # Mar  1 12:00:00
    DAY_SECONDS = 86_400

cdef tuple HEADER_KEYS = ("host", "app", "process", "message_id")
cdef const char* MONTHS = b"JanFebMarAprMayJunJulAugSepOctNovDec"
cdef object from_iso_format = datetime.fromisoformat


cdef struct Scanner:
    const char* at
    const char* end


def parse(bytes message not None, zone):
    """Return (Unix seconds or None, data). `zone` is for a time with none; None is this host's."""
    cdef Scanner rest = Scanner(message, <const char*>message + len(message))
    cdef dict data = {}
    seconds = None
    while rest.end > rest.at and rest.end[-1] in b"\r\n\0":  # A datagram may have a trailer.
        rest.end -= 1
    cdef int priority = take_priority(&rest)
    if priority >= 0:
        data["facility"], data["severity"] = priority >> 3, priority & 7
        if is_rfc5424(rest):
            seconds = take_rfc5424_header(&rest, data, zone)
        else:
            seconds = take_rfc3164_header(&rest, data, zone)
    take(&rest, b"\xef\xbb\xbf", 3)
    data["message"] = text(rest.at, rest.end)
    return seconds, data


cdef int take_priority(Scanner* rest) noexcept:
    """-1 if there is none."""
    cdef Scanner ahead = rest[0]
    cdef int priority = 0
    if not take(&ahead, b"<", 1):
        return -1
    while ahead.at < ahead.end and ahead.at - rest.at <= 3 and is_digit(ahead.at[0]):
        priority = priority * 10 + ahead.at[0] - c"0"
        ahead.at += 1
    if ahead.at - rest.at == 1 or priority > MAX_PRIORITY or not take(&ahead, b">", 1):
        return -1
    rest[0] = ahead
    return priority


cdef bint is_rfc5424(Scanner rest) noexcept:
    """An older sender's text may start with "1 " too, so a time and four fields must follow."""
    if not take(&rest, b"1 ", 2) or not (fits(rest, b"- ", 2) or fits(rest, b"0000-00-00T", 11)):
        return False
    for _ in range(5):
        rest.at = word_end(rest)
        if not take(&rest, b" ", 1):
            return False
    return True


cdef object take_rfc5424_header(Scanner* rest, dict data, zone):
    rest.at += 2
    cdef const char* end = word_end(rest[0])
    seconds = iso_seconds(rest.at, end, zone) if end - rest.at > 1 else None
    for key in HEADER_KEYS:
        rest.at = end + 1
        end = word_end(rest[0])
        if end > rest.at and not (end - rest.at == 1 and rest.at[0] == b"-"):
            data[key] = text(rest.at, end)
    rest.at = end + 1

    cdef Scanner ahead = rest[0]
    elements = {} if take(&ahead, b"-", 1) else take_structured_data(&ahead)
    if elements is not None and (ahead.at == ahead.end or take(&ahead, b" ", 1)):
        rest[0] = ahead
        if elements:
            data["structured_data"] = elements
    return seconds


cdef dict take_structured_data(Scanner* rest):
    """[id name="value" ...], once or more. None if it is malformed."""
    cdef dict elements = {}, parameters
    while take(rest, b"[", 1):
        if (id := take_name(rest)) is None:
            return None
        parameters = elements.setdefault(id, {})
        while take(rest, b" ", 1):
            if (name := take_name(rest)) is None or (value := take_value(rest)) is None:
                return None
            if (earlier := parameters.get(name)) is None:
                parameters[name] = value
            elif isinstance(earlier, list):
                earlier.append(value)
            else:
                parameters[name] = [earlier, value]
        if not take(rest, b"]", 1):
            return None
    return elements or None


cdef str take_name(Scanner* rest):
    cdef const char* start = rest.at
    while rest.at < rest.end and rest.at[0] not in b' ="]':
        rest.at += 1
    return text(start, rest.at) if rest.at > start else None


cdef str take_value(Scanner* rest):
    if not take(rest, b'="', 2):
        return None
    cdef const char* start = rest.at
    cdef list pieces = []
    while rest.at < rest.end and rest.at[0] != b'"':
        if rest.at[0] == b"\\" and rest.at + 1 < rest.end and rest.at[1] in b'"\\]':
            pieces.append(text(start, rest.at))
            start = rest.at = rest.at + 1
        rest.at += 1
    pieces.append(text(start, rest.at))
    return "".join(pieces) if take(rest, b'"', 1) else None


cdef object take_rfc3164_header(Scanner* rest, dict data, zone):
    cdef Scanner ahead = rest[0]
    take(&ahead, b" ", 1)
    seconds = take_old_time(&ahead, zone)
    if seconds is None and fits(ahead, b"0000-00-00T", 11):  # As rsyslog can forward it.
        seconds = iso_seconds(ahead.at, word_end(ahead), zone)
        ahead.at = word_end(ahead)
    if seconds is None or not take(&ahead, b" ", 1):
        take_tag(rest, data)
        return None

    rest[0] = ahead
    if not take_tag(rest, data):
        ahead.at = word_end(ahead)
        if rest.at < ahead.at < ahead.end:  # A last word is the text.
            data["host"] = text(rest.at, ahead.at)
            rest.at = ahead.at + 1
            take_tag(rest, data)
    return seconds


cdef bint take_tag(Scanner* rest, dict data) except -1:
    """A word such as `app:`, `app[77]:` or, as rsyslog forwards it, `app[77]`."""
    cdef const char* end = word_end(rest[0])
    if not 2 <= end - rest.at <= MAX_TAG_BYTES:
        return False
    cdef const char* tag_end = end - 1 if end[-1] == b":" else end
    cdef const char* bracket = <const char*>memchr(rest.at, c"[", tag_end - rest.at)
    cdef bint has_process = bracket != NULL and bracket > rest.at and tag_end[-1] == b"]"
    if has_process and (tag_end < end or is_digit(bracket[1])):
        data["app"], data["process"] = text(rest.at, bracket), text(bracket + 1, tag_end - 1)
    elif tag_end < end:
        data["app"] = text(rest.at, tag_end)
    else:
        return False
    rest.at = end
    take(rest, b" ", 1)
    return True


cdef object take_old_time(Scanner* rest, zone):
    cdef const char* at = rest.at
    if not (fits(rest[0], b"??? 00 00:00:00", OLD_TIME_BYTES)
            or fits(rest[0], b"???  0 00:00:00", OLD_TIME_BYTES)):
        return None
    cdef int month = 0, second = two_digits(at + 13)
    while month < 12 and memcmp(MONTHS + 3 * month, at, 3):
        month += 1
    start = minute_start(month + 1, two_digits(at + 4), two_digits(at + 7), two_digits(at + 10),
                         zone, time(NULL) // DAY_SECONDS)
    if start is None or second > 60:
        return None
    rest.at += OLD_TIME_BYTES
    return start + second


@lru_cache(maxsize=4096)
def minute_start(month, day, hour, minute, zone, today):
    """In the latest year that puts it at most 31 days after `today`, which counts from 1970."""
    latest = (today + 32) * DAY_SECONDS
    last_year = datetime.fromtimestamp(latest, zone).year
    for year in last_year, last_year - 1:
        try:
            seconds = datetime(year, month, day, hour, minute, tzinfo=zone).timestamp()
        except ValueError:
            continue
        if seconds < latest:
            return seconds
    return None


cdef object iso_seconds(const char* start, const char* end, zone):
    if start[0] != b"1" and start[0] != b"2":  # The stores refuse the years 1 and 9999.
        return None
    try:
        moment = from_iso_format(text(start, end))
    except ValueError:
        return None
    return (moment if moment.tzinfo is not None else moment.replace(tzinfo=zone)).timestamp()


cdef str text(const char* start, const char* end):
    """What is not UTF-8 becomes U+FFFD, and so does NUL, which PostgreSQL refuses."""
    cdef str decoded = PyUnicode_DecodeUTF8(start, end - start, "replace")
    return decoded.replace("\0", "\ufffd") if memchr(start, 0, end - start) else decoded


cdef inline bint take(Scanner* rest, const char* wanted, Py_ssize_t size) noexcept:
    if rest.end - rest.at < size or memcmp(rest.at, wanted, size):
        return False
    rest.at += size
    return True


cdef bint fits(Scanner rest, const char* pattern, Py_ssize_t size) noexcept:
    """Whether it starts like the pattern, in which 0 stands for a digit and ? for any byte."""
    cdef Py_ssize_t index
    if rest.end - rest.at < size:
        return False
    for index in range(size):
        if not (is_digit(rest.at[index]) if pattern[index] == b"0"
                else pattern[index] == b"?" or pattern[index] == rest.at[index]):
            return False
    return True


cdef inline const char* word_end(Scanner rest) noexcept:
    cdef const char* space = <const char*>memchr(rest.at, c" ", rest.end - rest.at)
    return rest.end if space == NULL else space


cdef inline int two_digits(const char* at) noexcept:
    """The first may be a space."""
    return (at[0] - c"0" if is_digit(at[0]) else 0) * 10 + at[1] - c"0"


cdef inline bint is_digit(char byte) noexcept:
    return c"0" <= byte <= c"9"
