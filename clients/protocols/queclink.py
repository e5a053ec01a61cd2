"""A Queclink tracker that sends GTFRI reports as text, with SACK off."""

import re
from datetime import UTC, datetime

from bucketwheel.clients.protocols.device import Exchange
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker
from bucketwheel.fastcore import Delimited

VERSION = "020102"
COMMAND = re.compile(rb"AT\+(GT[A-Z0-9]{3})=.*,([0-9A-Fa-f]{4})", re.DOTALL)


class Queclink(Tracker):
    framing = Delimited(b"$")
    has_udp = True

    def position(self, fix: Fix) -> Exchange:
        block = (
            f"1,{fix.speed:.1f},{fix.course},{fix.altitude:.1f},{fix.longitude:.6f},"
            f"{fix.latitude:.6f},{fix.utc:%Y%m%d%H%M%S},0001,0001,002A,1F40,00"
        )
        # Before the block are the report's id and type, and the count. After it is the battery, %.
        return Exchange(self._frame("+RESP:GTFRI", f"0,0,1,{block},90,", self._count(), fix.utc))

    def heartbeat(self) -> Exchange:
        count = self._count()
        reply = f"+SACK:GTHBD,{VERSION},{count}".encode()
        return Exchange(self._frame("+ACK:GTHBD", "", count, datetime.now(UTC)), reply)

    def is_command(self, frame: bytes) -> bool:
        return frame.startswith(b"AT+")

    def answer(self, command: bytes) -> bytes | None:
        if not (found := COMMAND.fullmatch(command)):
            return None
        kind, serial = found[1].decode(), found[2].decode()
        return self._frame(f"+ACK:{kind}", f"{serial},", self._count(), datetime.now(UTC))

    def _count(self) -> str:
        return f"{self.next_serial():04X}"

    def _frame(self, kind: str, fields: str, count: str, sent: datetime) -> bytes:
        return f"{kind},{VERSION},{self.id},,{fields}{sent:%Y%m%d%H%M%S},{count}$".encode()
