"""Modbus TCP: holding registers, in memory, with functions 3 (read), 6 and 16 (write).

    bucketwheel serve examples/modbus.py

    transaction (2) | 00 00 | length (2) | unit, function, data

Each unit is a device, whichever sockets ask for it. So its requests run one at a time, and its
registers need no lock.
"""

import struct
from collections import defaultdict

from bucketwheel.server import App, Connection, Device, LengthField

READ, WRITE_ONE, WRITE_MANY = 3, 6, 16
ILLEGAL_FUNCTION, ILLEGAL_ADDRESS, ILLEGAL_VALUE = 1, 2, 3
REGISTERS = 10_000
MOST_AT_ONCE = 125  # What a reply of 260 bytes holds.


def new_unit() -> bytearray:
    registers = bytearray(2 * REGISTERS)
    struct.pack_into(">3H", registers, 2 * 107, 555, 0, 100)
    return registers


# Not in device.state, which is a cache and forgets a unit that nobody asks for.
units: defaultdict[str, bytearray] = defaultdict(new_unit)
app = App(framing=LengthField(offset=4, size=2, magic=(2, b"\0\0"), max_size=260))


@app.identify
def unit(connection: Connection, frame: bytes) -> str:
    if len(frame) < 8:
        raise ValueError("a Modbus request must have a unit and a function")
    return str(frame[6])


@app.message
def request(device: Device, frame: bytes) -> bytes:
    function = frame[7]
    result = execute(units[device.id], function, frame[8:])
    if isinstance(result, int):
        function, result = function | 0x80, bytes([result])
    return frame[:4] + struct.pack(">HBB", 2 + len(result), frame[6], function) + result


def execute(registers: bytearray, function: int, data: bytes) -> bytes | int:
    """Return the reply's data, or an exception code."""
    address, count = int.from_bytes(data[:2]), int.from_bytes(data[2:4])
    if function == READ:
        values, well_formed = b"", len(data) == 4
    elif function == WRITE_ONE:
        count, values, well_formed = 1, data[2:], len(data) == 4
    elif function == WRITE_MANY:
        values = data[5:]
        well_formed = len(data) > 5 and data[4] == len(values) == 2 * count
    else:
        return ILLEGAL_FUNCTION
    if not well_formed or not 1 <= count <= MOST_AT_ONCE:
        return ILLEGAL_VALUE
    if address + count > REGISTERS:
        return ILLEGAL_ADDRESS
    span = slice(2 * address, 2 * (address + count))
    if function == READ:
        return bytes([2 * count]) + registers[span]
    registers[span] = values
    return data[:4]
