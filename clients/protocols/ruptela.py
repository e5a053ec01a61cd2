"""A Ruptela tracker, which sends plain records, or extended ones in two parts."""

from fastcrc import crc16

from bucketwheel.clients.protocols.device import Exchange
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, i32, io_groups, result_of, u8, u16, u32
from bucketwheel.fastcore import LengthField

RECORDS, EXTENDED_RECORDS, RECORDS_REPLY = 1, 68, 100
ANSWER, COMMAND = 7, 108
TIMER = 7  # The id of the event that causes each record.


class Ruptela(Tracker):
    framing = LengthField(size=2, trailer=2)

    def position(self, fix: Fix) -> Exchange:
        state = {251: u8(fix.ignition), 29: u16(fix.supply * 1000), 30: u16(fix.battery * 1000)}
        distance = {65: u32(fix.odometer)}
        if self.number % 2:
            command, records = RECORDS, [_record(fix, b"", state | distance)]
        else:
            command = EXTENDED_RECORDS
            records = [_record(fix, b"\x10", state), _record(fix, b"\x11", distance)]
        payload = u8(0) + u8(len(records)) + b"".join(records)  # No more are waiting.
        return Exchange(self._frame(command, payload), _checked(bytes([RECORDS_REPLY, 1])))

    def is_command(self, frame: bytes) -> bool:
        return frame == _checked(u8(COMMAND) + frame[3:-2])

    def answer(self, command: bytes) -> bytes:
        return self._frame(ANSWER, result_of(command[3:-2]))

    def _frame(self, command: int, payload: bytes) -> bytes:
        return _checked(int(self.id).to_bytes(8) + u8(command) + payload)


def _checked(content: bytes) -> bytes:
    return u16(len(content)) + content + u16(crc16.kermit(content))


def _record(fix: Fix, part: bytes, values: dict[int, bytes]) -> bytes:
    """Only an extended record has a part byte, and its ids are wider."""
    id_size = 2 if part else 1
    parts = [
        u32(fix.time),
        u8(0),  # The tie-breaker
        part,
        u8(0),  # Priority
        i32(fix.longitude * 1e7),
        i32(fix.latitude * 1e7),
        u16(fix.altitude * 10),
        u16(fix.course * 100),
        u8(fix.satellites),
        u16(fix.speed),
        u8(100 / fix.satellites),  # HDOP
        TIMER.to_bytes(id_size),
        io_groups(values, id_size, count_size=1),
    ]
    return b"".join(parts)
