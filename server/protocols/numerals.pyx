"""Numbers, coordinates and times from a tracker's fields. Import them from `fields`.

These run several times for each reading. Only ASCII digits count as digits.
"""

from libc.math cimport NAN, isnan, round

cdef enum:
    METRES_PER_NAUTICAL_MILE = 1852
    MAX_DIGITS = 40  # Far past a double's precision, and far from its overflow.

cdef int[13] DAYS_BEFORE_MONTH = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365]


cdef struct Numeral:
    double units  # All the digits, as one whole number.
    double scale  # What to divide that by: 10 for each digit after the point.
    bint is_negative


cdef bint read_numeral(str text, Numeral* numeral) except -1:
    """Whether the text is digits, with at most a sign, a point, and spaces round it."""
    cdef Py_ssize_t start = 0, end = len(text), digits = 0, at
    cdef bint after_point = False
    cdef Py_UCS4 character
    while start < end and text[start] == " ":
        start += 1
    while start < end and text[end - 1] == " ":
        end -= 1
    numeral[0] = Numeral(0, 1, start < end and text[start] == "-")
    if numeral.is_negative or start < end and text[start] == "+":
        start += 1
    for at in range(start, end):
        character = text[at]
        if "0" <= character <= "9" and digits < MAX_DIGITS:
            digits += 1
            numeral.units = numeral.units * 10 + (<int>character - 48)
            numeral.scale *= 10 if after_point else 1
        elif character == "." and not after_point:
            after_point = True
        else:
            return False
    return digits > 0


def number(str text not None):
    """A decimal number. None for a field that is empty or odd, which must not cost the position."""
    cdef Numeral numeral
    if not read_numeral(text, &numeral):
        return None
    return (-numeral.units if numeral.is_negative else numeral.units) / numeral.scale


def kmh(str knots not None):
    """A speed in knots, as km/h to three places. None for a field that is empty or odd."""
    cdef Numeral numeral
    if not read_numeral(knots, &numeral) or numeral.is_negative:
        return None
    return round(numeral.units / numeral.scale * METRES_PER_NAUTICAL_MILE) / 1000


def integer(str text not None, int base=10):
    """Digits in a base up to 16, below 2 ** 63. None for a field that is empty or odd."""
    cdef long long value = 0
    cdef int digit
    cdef Py_UCS4 character
    text = text.strip(" ")
    for character in text:
        if "0" <= character <= "9":
            digit = <int>character - 48
        elif "a" <= character <= "f" or "A" <= character <= "F":
            digit = (<int>character | 32) - 87
        else:
            return None
        if digit >= base or value > (0x7FFFFFFFFFFFFFFF - digit) // base:
            return None
        value = value * base + digit
    return value if text else None


def degrees(str text not None, str hemisphere not None):
    """From ddmm.mmmm, whose degrees may be padded with spaces or absent, and N, S, E or W."""
    cdef Numeral numeral
    cdef Py_UCS4 side = hemisphere[0] if len(hemisphere) == 1 else "?"
    cdef double both, whole, value
    if side in "NSEW" and read_numeral(text, &numeral) and not numeral.is_negative:
        both = numeral.units / numeral.scale
        if both < 100_000:
            whole = <int>both // 100
            value = whole + (both - whole * 100) / 60
            return -value if side in "SW" else value
    raise ValueError(f"{text + hemisphere!r:.40} is no coordinate")


cdef double unix_time(int year, int month, int day, int hour, int minute, int second) noexcept:
    """NaN for a time that does not exist, or that is too early or late to be meant."""
    year += 2000 if 0 <= year < 100 else 0
    if not (1970 <= year < 3000 and 1 <= month <= 12):
        return NAN
    cdef bint is_leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    cdef int first = DAYS_BEFORE_MONTH[month - 1] + (is_leap and month > 2)
    cdef int length = DAYS_BEFORE_MONTH[month] + (is_leap and month >= 2) - first
    if not (1 <= day <= length and 0 <= hour < 24 and 0 <= minute < 60 and 0 <= second < 60):
        return NAN
    cdef int leap_days = (year - 1969) // 4 - (year - 1901) // 100 + (year - 1601) // 400
    cdef int days = (year - 1970) * 365 + leap_days + first + day - 1
    return days * 86400.0 + hour * 3600 + minute * 60 + second


cdef int digits_at(str text, Py_ssize_t start, Py_ssize_t count) except -2:
    """Their value, or -1 if they are not all digits."""
    cdef int value = 0
    cdef Py_ssize_t at
    for at in range(start, start + count):
        if not "0" <= text[at] <= "9":
            return -1
        value = value * 10 + <int>text[at] - 48
    return value


def timestamp(str date not None, str clock not None, bint day_first=False):
    """Unix seconds, from YYMMDD, YYYYMMDD or DDMMYY, and hhmmss with any fraction, in UTC.

    None for a time that is odd, as it often is before a tracker's first fix.
    """
    cdef Py_ssize_t size = len(date)
    cdef Numeral fraction = Numeral(0, 1, False)
    if not (size == 6 or size == 8 and not day_first) or len(clock) < 6:
        return None
    if len(clock) > 6 and not (clock[6] == "." and read_numeral("0" + clock[6:], &fraction)):
        return None
    cdef int year = digits_at(date, 0, size - 4), day = digits_at(date, size - 2, 2)
    if day_first:
        year, day = day, year
    cdef double time = unix_time(year, digits_at(date, size - 4, 2), day, digits_at(clock, 0, 2),
                                 digits_at(clock, 2, 2), digits_at(clock, 4, 2))
    return None if isnan(time) else time + fraction.units / fraction.scale


def present(**values):
    """The values that are not None, as the start of a reading's `data`."""
    return {name: value for name, value in values.items() if value is not None}
