"""An H02 tracker, whose positions are text or binary."""

import re

from bucketwheel.clients.protocols.device import Exchange
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, in_minutes
from bucketwheel.fastcore import Framer

VALID, NORTH, EAST = 2, 4, 8
NO_ALARMS, IGNITION = 0xFFFFFBFF, 1 << 10  # Alarms are active low.
COMMAND = re.compile(rb"\*HQ,(\d+),\w+,\d{6}(?:,.*)?", re.DOTALL)
POSITION_REPLY = re.compile(rb"(\*HQ,\d+,V4,V1),\d{14}")


class Frames(Framer):
    """Gives a frame without its `#`, and the reply to a position without its time."""

    def split(self, data: bytearray, eof: bool) -> tuple[bytes | bytearray | None, int]:
        if (end := data.find(b"#")) < 0:
            return None, 0
        reply = POSITION_REPLY.fullmatch(data, 0, end)
        return reply[1] if reply else data[:end], end + 1


class H02(Tracker):
    framing = Frames()
    has_udp = True
    id_digits = 10

    def position(self, fix: Fix) -> Exchange:
        if self.number % 2:
            text, reply = f"*HQ,{self.id},V1,{_text(fix)}#", f"*HQ,{self.id},V4,V1"
            return Exchange(text.encode(), reply.encode())
        latitude, _, longitude, _ = (each.replace(".", "") for each in in_minutes(fix))
        flags = VALID | NORTH * (fix.latitude >= 0) | EAST * (fix.longitude >= 0)
        digits = (
            f"{self.id} {fix.utc:%H%M%S %d%m%y} {latitude} 06 {longitude}{flags:X} "  # 06: battery
            f"{fix.knots:03.0f}{fix.course:03} {_status(fix)} FF00 {self.next_serial(256):02X}"
        )
        return Exchange(b"$" + bytes.fromhex(digits))

    def heartbeat(self) -> Exchange:
        return Exchange(f"*HQ,{self.id},HTBT,100#".encode(), f"*HQ,{self.id},HTBT".encode())

    def is_command(self, frame: bytes) -> bool:
        found = COMMAND.fullmatch(frame)
        return found is not None and found[1].decode() == self.id

    def answer(self, command: bytes) -> bytes:
        _, _, code, sent_at, *_ = command.decode("latin-1").split(",")
        return f"*HQ,{self.id},V4,{code},DONE,{sent_at},{_text(self.route.next_fix())}#".encode()


def _text(fix: Fix) -> str:
    place, motion = ",".join(in_minutes(fix)), f"{fix.knots:06.2f},{fix.course:03}"
    return f"{fix.utc:%H%M%S},A,{place},{motion},{fix.utc:%d%m%y},{_status(fix)}"


def _status(fix: Fix) -> str:
    return f"{NO_ALARMS | IGNITION * fix.ignition:08X}"
