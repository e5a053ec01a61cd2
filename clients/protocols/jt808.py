"""A JT/T 808 terminal, of the 2013 or the 2019 edition. It registers, then shows its token."""

from datetime import timedelta
from functools import cached_property, reduce
from operator import xor

from bucketwheel.clients.protocols.device import Exchange, Report
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, u8, u16, u32
from bucketwheel.fastcore import Framer, FramingError

FLAG = b"\x7e"
DEVICE_REPLY, REGISTER, AUTHENTICATE, POSITION, POSITION_ANSWER = 1, 0x100, 0x102, 0x200, 0x201
SERVER_REPLY, REGISTERED, ASK_POSITION = 0x8001, 0x8100, 0x8201
EDITION_2019, BODY_LENGTH = 1 << 14, 0x3FF
IGNITION, VALID, SOUTH, WEST = 1, 2, 4, 8
SUCCESS = b"\0"
ZONE = timedelta(hours=8)


class Messages(Framer):
    """Gives the id, the terminal's number and the body. A command's serial precedes its body."""

    def split(self, data: bytearray, eof: bool) -> tuple[bytearray | None, int]:
        if not data.startswith(FLAG):
            raise FramingError("a JT/T 808 frame must start with 7E")
        if (end := data.find(FLAG, 1)) < 0:
            return None, 0
        plain = data[1:end].replace(b"\x7d\x02", FLAG).replace(b"\x7d\x01", b"\x7d")
        id, attributes = plain[:2], int.from_bytes(plain[2:4])
        terminal, head = (plain[5:15], 17) if attributes & EDITION_2019 else (plain[4:10], 12)
        if reduce(xor, plain, 0) or len(plain) != head + (attributes & BODY_LENGTH) + 1:
            raise FramingError("a JT/T 808 frame fails its check byte or its length")
        serial = b"" if _is_reply(id) else plain[head - 2 : head]
        return id + terminal + serial + plain[head:-1], end + 1


class Jt808(Tracker):
    framing = Messages()
    has_udp = True
    _token: bytes | None = None  # One that it has yet to show.

    @cached_property
    def id(self) -> str:
        return self.numeric_id(20 if self._is_2019 else 12)

    def login(self) -> Exchange:
        widths = (11, 30, 30) if self._is_2019 else (5, 20, 7)
        names = b"SIMUL", b"simulator", self.id[-7:].encode()  # Maker, model and terminal id.
        padded = b"".join(map(bytes.ljust, names, widths, [b"\0"] * 3))
        body = u16(44) + u16(300) + padded + u8(1) + "粤B00000".encode("gbk")
        reply = u16(REGISTERED) + bytes.fromhex(self.id) + u16(0) + SUCCESS  # And then the token.
        return Exchange(self._frame(REGISTER, body, serial=0), reply)

    def accept_login(self, reply: bytes) -> bool:
        token = reply.removeprefix(self.login().reply or b"")
        self._token = token if token and token != reply else None
        return self._token is not None

    def report(self) -> Report:
        token, self._token = self._token, None
        if token is None:
            return super().report()
        if self._is_2019:
            token = u8(len(token)) + token + self.numeric_id(15).encode() + b"1.0".ljust(20, b"\0")
        authentication = self._answered(AUTHENTICATE, token)
        exchanges, fixes = super().report()
        return Report([authentication, *exchanges], fixes)

    def position(self, fix: Fix) -> Exchange:
        return self._answered(POSITION, _position(fix))

    def is_command(self, frame: bytes) -> bool:
        return not _is_reply(frame[:2]) and frame[2:].startswith(bytes.fromhex(self.id))

    def answer(self, command: bytes) -> bytes:
        id, serial = command[:2], command[2 + len(self.id) // 2 :][:2]
        if id == u16(ASK_POSITION):
            body = serial + _position(self.route.next_fix())
            return self._frame(POSITION_ANSWER, body, self.next_serial())
        return self._frame(DEVICE_REPLY, serial + id + SUCCESS, self.next_serial())

    @property
    def _is_2019(self) -> bool:
        return self.number % 2 == 0

    def _answered(self, id: int, body: bytes) -> Exchange:
        serial = self.next_serial()
        reply = u16(SERVER_REPLY) + bytes.fromhex(self.id) + u16(serial) + u16(id) + SUCCESS
        return Exchange(self._frame(id, body, serial), reply)

    def _frame(self, id: int, body: bytes, serial: int) -> bytes:
        attributes = u16(len(body) | EDITION_2019) + u8(1) if self._is_2019 else u16(len(body))
        plain = u16(id) + attributes + bytes.fromhex(self.id) + u16(serial) + body
        plain += u8(reduce(xor, plain))
        return FLAG + plain.replace(b"\x7d", b"\x7d\x01").replace(FLAG, b"\x7d\x02") + FLAG


def _is_reply(id: bytes | bytearray) -> bool:
    return int.from_bytes(id) in (SERVER_REPLY, REGISTERED)


def _position(fix: Fix) -> bytes:
    hemispheres = SOUTH * (fix.latitude < 0) | WEST * (fix.longitude < 0)
    parts = [
        u32(0),  # No alarm
        u32(VALID | hemispheres | IGNITION * fix.ignition),
        u32(abs(fix.latitude) * 1e6),
        u32(abs(fix.longitude) * 1e6),
        u16(fix.altitude),
        u16(fix.speed * 10),
        u16(fix.course),
        bytes.fromhex(f"{fix.utc + ZONE:%y%m%d%H%M%S}"),
        b"\x01\x04" + u32(fix.odometer / 100),
        b"\x30\x01" + u8(24),  # Signal
        b"\x31\x01" + u8(fix.satellites),
    ]
    return b"".join(parts)
