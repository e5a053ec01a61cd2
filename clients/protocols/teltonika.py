"""A Teltonika tracker: Codec 8, 8E or 16, and Codec 12 commands."""

from functools import cached_property

from fastcrc import crc16

from bucketwheel.clients.protocols.device import Exchange, Report
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, i32, io_groups, result_of, u8, u16, u32
from bucketwheel.fastcore import FixedSize, Framer

CODEC_8, CODEC_8E, CODEC_16, CODEC_12 = 0x08, 0x8E, 0x10, 0x0C
ID_AND_COUNT_SIZES = {CODEC_8: (1, 1), CODEC_8E: (2, 2), CODEC_16: (2, 1)}
COMMAND, ANSWER = 5, 6
PREAMBLE = bytes(4)
UDP_REPLY_START = u16(5)


class CountsAndCommands(Framer):
    def split(self, data: bytearray, eof: bool) -> tuple[bytearray | None, int]:
        if data.startswith(UDP_REPLY_START):
            size = 7
        elif data.startswith(PREAMBLE):
            size = 12 + int.from_bytes(data[4:8])
        else:
            size = 4
        return (data[:size], size) if len(data) >= size else (None, 0)


class Teltonika(Tracker):
    framing = CountsAndCommands()
    login_framing = FixedSize(1)
    has_udp = True
    records = 1  # In each packet.

    @cached_property
    def codec(self) -> int:
        return (CODEC_8, CODEC_8E, CODEC_16)[self.number % 3]

    def login(self) -> Exchange | None:
        return None if self.udp else Exchange(self._imei(), b"\x01")

    def report(self) -> Report:
        fixes = [self.route.next_fix() for _ in range(self.records)]
        return Report([self.position(*fixes)], fixes)

    def position(self, *fixes: Fix) -> Exchange:
        count = u8(len(fixes))
        body = u8(self.codec) + count + b"".join(map(self._record, fixes)) + count
        if not self.udp:
            return Exchange(_packet(body), u32(len(fixes)))
        serial = self.next_serial()
        ids = u16(serial) + b"\x01" + u8(serial % 251)  # Unlike, so that a mix-up shows.
        rest = ids + self._imei() + body
        return Exchange(u16(len(rest)) + rest, UDP_REPLY_START + ids + count)

    def is_command(self, frame: bytes) -> bool:
        return frame == _text_packet(COMMAND, frame[15:-5])

    def answer(self, command: bytes) -> bytes:
        return _text_packet(ANSWER, result_of(command[15:-5]))

    def _imei(self) -> bytes:
        return u16(len(self.id)) + self.id.encode()

    def _record(self, fix: Fix) -> bytes:
        id_size, count_size = ID_AND_COUNT_SIZES[self.codec]
        values = {
            239: u8(fix.ignition),
            240: u8(fix.speed > 0),  # Movement
            21: u8(4),  # GSM signal
            1: u8(fix.ignition),  # A digital input
            179: u8(0),  # An output
            66: u16(fix.supply * 1000),
            67: u16(fix.battery * 1000),
            181: u16(200 / fix.satellites),  # PDOP
            182: u16(100 / fix.satellites),  # HDOP
            16: u32(fix.odometer),
            199: u32(fix.odometer % 50_000),  # The trip
            241: u32(101),  # The operator: a test network
        }
        parts = [
            (fix.time * 1000).to_bytes(8),
            u8(0),  # Priority
            i32(fix.longitude * 1e7),
            i32(fix.latitude * 1e7),
            fix.altitude.to_bytes(2, signed=True),
            u16(fix.course),
            u8(fix.satellites),
            u16(fix.speed),
            bytes(id_size),  # No event caused it.
            u8(7) if self.codec == CODEC_16 else b"",  # The generation type
            len(values).to_bytes(count_size),
            io_groups(values, id_size, count_size),
            u16(0) if self.codec == CODEC_8E else b"",  # No values of varying length
        ]
        return b"".join(parts)


def _packet(body: bytes) -> bytes:
    return PREAMBLE + u32(len(body)) + body + u32(crc16.arc(body))


def _text_packet(kind: int, text: bytes) -> bytes:
    return _packet(bytes([CODEC_12, 1, kind]) + u32(len(text)) + text + b"\x01")
