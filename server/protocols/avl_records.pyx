"""Teltonika's and Ruptela's records: a position, then groups of I/O values. No I/O of its own.

    a group:   count | id, value | id, value | ...      one each for values of 1, 2, 4 and 8 bytes

Every byte is read through take(), which checks the bounds. A body that ends early, or has bytes
left over, is not decoded at all, since its layout is then not the one that we know.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int16_t, int32_t, uint64_t

from bucketwheel.server.protocols.positions cimport position

from bucketwheel.server import Reading

cdef enum:
    TABLED_IDS = 2048  # A higher id is rare, and its key is made each time.
    PANIC = 2  # Teltonika's highest priority.
    HARSH_DRIVING_ID = 253
    VIN_ID = 256

cdef uint64_t LAST_MILLISECOND = 253_370_764_800_000  # The stores take no later time.
cdef uint64_t NO_FIX = 0x80000000


cdef enum Unit:
    PLAIN
    FLAG
    TENTHS
    THOUSANDTHS
    SIGNED
    SIGNED_HUNDREDTHS
    REVERSED_HEX


@cython.final
cdef class Names:
    """The key and the unit of each I/O id. An id with no name has its number as its key."""

    cdef tuple keys
    cdef Unit[TABLED_IDS] units

    def __init__(self, dict named):
        keys = [str(number) for number in range(TABLED_IDS)]
        for id, (key, unit) in named.items():
            keys[id], self.units[id] = key, unit
        self.keys = tuple(keys)

    cdef int put(self, dict data, uint64_t id, uint64_t value) except -1:
        if id < TABLED_IDS:
            data[self.keys[id]] = converted(value, self.units[id])
        else:
            data[str(id)] = value
        return 0


cdef inline object converted(uint64_t value, Unit unit):
    if unit == FLAG:
        return value != 0
    if unit == TENTHS:
        return value / 10.0
    if unit == THOUSANDTHS:
        return value / 1000.0
    if unit == SIGNED:
        return <int16_t>value
    if unit == SIGNED_HUNDREDTHS:
        return <int16_t>value / 100.0
    if unit == REVERSED_HEX:
        return (<object>value).to_bytes(8, "little").hex()
    return value


cdef Names TELTONIKA_NAMES = Names({
    16: ("odometer", PLAIN),
    17: ("acceleration_x", SIGNED),
    18: ("acceleration_y", SIGNED),
    19: ("acceleration_z", SIGNED),
    21: ("signal", PLAIN),
    25: ("temperature1", SIGNED_HUNDREDTHS),
    26: ("temperature2", SIGNED_HUNDREDTHS),
    27: ("temperature3", SIGNED_HUNDREDTHS),
    28: ("temperature4", SIGNED_HUNDREDTHS),
    66: ("supply", THOUSANDTHS),
    67: ("battery", THOUSANDTHS),
    78: ("ibutton", REVERSED_HEX),
    181: ("pdop", TENTHS),
    182: ("hdop", TENTHS),
    199: ("trip", PLAIN),
    239: ("ignition", FLAG),
    240: ("moving", FLAG),
    241: ("operator", PLAIN),
})
cdef Names RUPTELA_NAMES = Names({
    27: ("signal", PLAIN),
    29: ("supply", THOUSANDTHS),
    30: ("battery", THOUSANDTHS),
    65: ("odometer", PLAIN),
    251: ("ignition", FLAG),
})
cdef dict HARSH_DRIVING = {1: "harsh_acceleration", 2: "harsh_braking", 3: "harsh_cornering"}


cdef struct Input:
    const unsigned char* at
    const unsigned char* end
    bint is_overrun


cdef inline Input input_of(bytes body) noexcept:
    return Input(<const unsigned char*>body, <const unsigned char*>body + len(body), False)


cdef inline const unsigned char* take(Input* input, Py_ssize_t size) noexcept:
    """The next bytes, or NULL if there are too few."""
    if size > input.end - input.at:
        input.at, input.is_overrun = input.end, True
        return NULL
    input.at += size
    return input.at - size


cdef inline uint64_t number(Input* input, int size) noexcept:
    """The next big-endian integer, or 0 if there are too few bytes."""
    cdef const unsigned char* field = take(input, size)
    cdef uint64_t value = 0
    cdef int index
    if field != NULL:
        for index in range(size):
            value = value << 8 | field[index]
    return value


cdef inline bytes bytes_since(Input* input, const unsigned char* start):
    return PyBytes_FromStringAndSize(<const char*>start, input.at - start)


cdef int read_groups(Input* input, dict data, Names names, int count_size, int id_size) except -1:
    cdef uint64_t count, id
    cdef int value_size
    for value_size in (1, 2, 4, 8):
        count = number(input, count_size)
        while count and not input.is_overrun:
            id = number(input, id_size)
            names.put(data, id, number(input, value_size))
            count -= 1
    return 0


cdef int read_long_values(Input* input, dict data, int field_size, int value_size) except -1:
    """A fifth group, as hex. With a value_size of 0, each value states its own."""
    cdef uint64_t id, size, count = number(input, field_size)
    cdef const unsigned char* start
    while count:
        id = number(input, field_size)
        size = value_size or number(input, field_size)
        start = take(input, size)
        if input.is_overrun:
            break
        value = bytes_since(input, start)
        if id == VIN_ID and value.isalnum():
            data["vin"] = value.decode()
        else:
            data[str(id)] = value.hex()
        count -= 1
    return 0


cdef struct Codec:
    int id_size
    int count_size
    bint has_generation
    bint has_sized_values
    bint has_16_byte_values


def teltonika_records(str device not None, bytes body not None):
    """From codec, count, records, count. None if they are not laid out as 8, 8E or 16 has it."""
    cdef unsigned char codec = body[0] if body else 0
    if codec == 0x08:
        readings = teltonika_body(device, body, Codec(1, 1, False, False, False))
        if readings is None:  # Some firmware adds a group, and nothing in the packet says so.
            readings = teltonika_body(device, body, Codec(1, 1, False, False, True))
        return readings
    if codec == 0x8E:
        return teltonika_body(device, body, Codec(2, 2, False, True, False))
    if codec == 0x10:
        return teltonika_body(device, body, Codec(2, 1, True, False, False))
    return None


cdef list teltonika_body(str device, bytes body, Codec codec):
    cdef Input input = input_of(body)
    take(&input, 1)
    cdef Py_ssize_t count = number(&input, 1)
    cdef list readings = []
    while len(readings) < count and not input.is_overrun:
        readings.append(teltonika_record(&input, device, codec))
    cdef Py_ssize_t count_again = number(&input, 1)
    return None if input.is_overrun or input.at < input.end or count_again != count else readings


cdef object teltonika_record(Input* input, str device, Codec codec):
    cdef const unsigned char* start = input.at
    cdef uint64_t milliseconds = number(input, 8)
    cdef uint64_t priority = number(input, 1)
    cdef double longitude = <int32_t>number(input, 4) / 1e7
    cdef double latitude = <int32_t>number(input, 4) / 1e7
    cdef int altitude = <int16_t>number(input, 2)
    cdef int course = number(input, 2)
    cdef int satellites = number(input, 1)
    cdef int speed = number(input, 2)
    cdef int event = number(input, codec.id_size)
    data = {"speed": speed, "course": course, "altitude": altitude, "satellites": satellites}
    if priority:
        data["priority"] = priority
    if event:
        data["event"] = event
    if codec.has_generation:
        data["generation"] = number(input, 1)
    take(input, codec.count_size)  # The total, which the groups' own counts repeat.
    read_groups(input, data, TELTONIKA_NAMES, codec.count_size, codec.id_size)
    if codec.has_sized_values:
        read_long_values(input, data, 2, 0)
    elif codec.has_16_byte_values:
        read_long_values(input, data, 1, 16)

    harsh_driving = data.get(TELTONIKA_NAMES.keys[HARSH_DRIVING_ID])
    if harsh_driving is not None and harsh_driving in HARSH_DRIVING:
        data["alarm"] = HARSH_DRIVING[harsh_driving]
    elif priority == PANIC:
        data["alarm"] = "sos"
    time = None
    if milliseconds <= LAST_MILLISECOND:
        time = milliseconds / 1000.0
    payload = bytes_since(input, start)
    return position(device, payload, "teltonika", time, latitude, longitude, satellites != 0, data)


def ruptela_records(str device not None, bytes body not None):
    """From command 1 or 68, a flag, count, records. None if they are not laid out so."""
    cdef Input input = input_of(body)
    cdef uint64_t command = number(&input, 1)
    take(&input, 1)  # Whether more are waiting.
    cdef int parts_left = number(&input, 1)
    cdef list readings = []
    if command != 1 and command != 68:
        return None
    while parts_left and not input.is_overrun:
        readings.append(ruptela_record(&input, device, command == 68, &parts_left))
    return None if input.is_overrun or input.at < input.end else readings


cdef struct RuptelaHead:
    uint64_t seconds, part, priority, longitude, latitude
    int altitude, course, satellites, speed, hdop, event


cdef RuptelaHead ruptela_head(Input* input, bint is_extended) noexcept:
    cdef RuptelaHead head
    head.seconds = number(input, 4)
    take(input, 1)  # It orders the records of one second, as the packet does.
    head.part = number(input, 1) & 0x0F if is_extended else 0
    head.priority = number(input, 1)
    head.longitude = number(input, 4)
    head.latitude = number(input, 4)
    head.altitude = number(input, 2)
    head.course = number(input, 2)
    head.satellites = number(input, 1)
    head.speed = number(input, 2)
    head.hdop = number(input, 1)
    head.event = number(input, 2 if is_extended else 1)
    return head


cdef object ruptela_record(Input* input, str device, bint is_extended, int* parts_left):
    """Its later parts repeat its head, and add only I/O values."""
    cdef const unsigned char* start = input.at
    cdef RuptelaHead head = ruptela_head(input, is_extended), following
    cdef Input ahead
    cdef bint has_fix = head.latitude != NO_FIX and head.longitude != NO_FIX
    data = {}
    if has_fix:  # Otherwise these hold markers too.
        data = {
            "speed": head.speed,
            "course": head.course / 100.0,
            "altitude": head.altitude / 10.0,
            "satellites": head.satellites,
            "hdop": head.hdop / 10.0,
        }
    data["event"] = head.event
    if head.priority:
        data["priority"] = head.priority
    while True:
        read_groups(input, data, RUPTELA_NAMES, 1, 2 if is_extended else 1)
        parts_left[0] -= 1
        ahead = input[0]
        following = ruptela_head(&ahead, is_extended)
        if not parts_left[0] or following.part <= head.part or following.seconds != head.seconds:
            break
        input[0], head.part = ahead, following.part

    payload, time = bytes_since(input, start), <object><double>head.seconds
    if not has_fix:
        return Reading(device, payload, "ruptela", "position", time, None, None, data)
    return position(device, payload, "ruptela", time, <int32_t>head.latitude / 1e7,
                    <int32_t>head.longitude / 1e7, True, data)
