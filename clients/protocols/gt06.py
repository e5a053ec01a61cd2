"""A GT06 tracker, whose positions are of type 12 or 22."""

from fastcrc import crc16

from bucketwheel.clients.protocols.device import Exchange
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, result_of, u8, u16, u32
from bucketwheel.fastcore import LengthField

START = b"\x78\x78"
LOGIN, POSITION, HEARTBEAT, ANSWER, LONG_POSITION, COMMAND = 0x01, 0x12, 0x13, 0x15, 0x22, 0x80
NORTH, WEST, VALID = 1 << 10, 1 << 11, 1 << 12
IGNITION, CHARGING, HAS_FIX = 1 << 1, 1 << 2, 1 << 6
CELL = u16(1) + u8(1) + u16(0x2A) + (0x1F40).to_bytes(3)  # MCC, MNC, LAC and cell.
MAX_ANSWER_BYTES = 240  # What a length of one byte leaves room for.


class Gt06(Tracker):
    framing = LengthField(offset=2, size=1, trailer=2, magic=(0, START))
    _ignition = False

    def login(self) -> Exchange:
        return _answered(LOGIN, bytes.fromhex(f"0{self.id}"), serial=1)

    def position(self, fix: Fix) -> Exchange:
        self._ignition, utc = fix.ignition, fix.utc
        parts = [
            bytes([utc.year - 2000, utc.month, utc.day, utc.hour, utc.minute, utc.second]),
            u8(0xC0 | fix.satellites),
            u32(abs(fix.latitude) * 1_800_000),
            u32(abs(fix.longitude) * 1_800_000),
            u8(fix.speed),
            u16(fix.course | VALID | NORTH * (fix.latitude >= 0) | WEST * (fix.longitude < 0)),
            CELL,
        ]
        if self.number % 2 == 0:
            return Exchange(_frame(POSITION, b"".join(parts), self.next_serial()))
        parts += [u8(fix.ignition), u8(0), u8(0), u32(fix.odometer)]  # A timed, live upload.
        return Exchange(_frame(LONG_POSITION, b"".join(parts), self.next_serial()))

    def heartbeat(self) -> Exchange:
        status = HAS_FIX | CHARGING | IGNITION * self._ignition
        return _answered(HEARTBEAT, bytes([status, 6, 4, 0, 2]), self.next_serial())

    def is_command(self, frame: bytes) -> bool:
        return frame == _frame(COMMAND, frame[4:-6], int.from_bytes(frame[-6:-4]))

    def answer(self, command: bytes) -> bytes:
        content = command[5 : 5 + command[4]]
        tag, text = content[:4], result_of(content[4:])[:MAX_ANSWER_BYTES]
        return _frame(ANSWER, u8(len(tag + text)) + tag + text, self.next_serial())


def _frame(kind: int, content: bytes, serial: int) -> bytes:
    checked = u8(len(content) + 5) + u8(kind) + content + u16(serial)
    return START + checked + u16(crc16.ibm_sdlc(checked)) + b"\r\n"  # Also known as X-25.


def _answered(kind: int, content: bytes, serial: int) -> Exchange:
    return Exchange(_frame(kind, content, serial), _frame(kind, b"", serial))
