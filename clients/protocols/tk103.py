"""A TK103 tracker, whose positions have fixed widths or commas."""

from datetime import UTC, datetime

from bucketwheel.clients.protocols.device import Exchange
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, in_minutes, result_of
from bucketwheel.fastcore import Delimited


class Tk103(Tracker):
    framing = Delimited(b")")
    has_udp = True
    id_digits = 12

    def position(self, fix: Fix) -> Exchange:
        latitude, north, longitude, east = in_minutes(fix)
        if self.number % 2:
            text = (
                f"BR00{fix.utc:%y%m%d}A{latitude}{north}{longitude}{east}{fix.speed:05.1f}"
                f"{fix.utc:%H%M%S}{fix.course:06.2f}0{fix.ignition:d}000000L{fix.odometer:08X}"
            )
        else:
            text = (
                f",DW30,{fix.utc:%d%m%y},A,{latitude}{north},{longitude}{east},{fix.speed:.1f},"
                f"{fix.utc:%H%M%S},{fix.course:.1f}"
            )
        return Exchange(f"({self.id}{text})".encode())

    def heartbeat(self) -> Exchange:
        return Exchange(f"({self.id}BP00HSO)".encode(), f"({self.id}AP01HSO".encode())

    def is_command(self, frame: bytes) -> bool:
        return frame.startswith(f"({self.id}".encode()) and frame != self.heartbeat().reply

    def answer(self, command: bytes) -> bytes:
        text = result_of(command[1 + len(self.id) :])
        return f"({self.id},ZC03,{datetime.now(UTC):%d%m%y,%H%M%S},".encode() + text + b")"
