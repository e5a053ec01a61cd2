"""A GPS103 (Coban) tracker. Its local time is up to 11 hours from UTC, by its number."""

import re
from datetime import timedelta

from bucketwheel.clients.protocols.device import Exchange
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, in_minutes
from bucketwheel.fastcore import Framer, FramingError

COMMAND_START = b"**,imei:"
# A command need have no ending, so it runs to the next frame, or to the end of what has come.
FRAME = re.compile(rb"LOAD|ON|\*\*,imei:\d+,.+?(?:;|(?=LOAD|ON|\*\*)|\Z)", re.DOTALL)
LONGEST_START = len(COMMAND_START) + 16  # With the IMEI and its comma.


class WordsAndCommands(Framer):
    def split(self, data: bytearray, eof: bool) -> tuple[bytes | None, int]:
        if found := FRAME.match(data):
            return found[0], found.end()
        if len(data) > LONGEST_START:
            raise FramingError("GPS103 has only LOAD, ON and commands")
        return None, 0


class Gps103(Tracker):
    framing = WordsAndCommands()
    has_udp = True

    def login(self) -> Exchange:
        return Exchange(f"##,imei:{self.id},A;".encode(), b"LOAD")

    def position(self, fix: Fix, event: str = "tracker") -> Exchange:
        local = fix.utc + timedelta(hours=self.number * 7 % 23 - 11)
        text = (
            f"imei:{self.id},{event},{local:%y%m%d%H%M%S},,F,{fix.utc:%H%M%S}.000,A,"
            f"{','.join(in_minutes(fix))},{fix.knots:.2f},{fix.course:.2f},"
            f"{fix.altitude},{fix.ignition:d},0,,,;"  # The door is shut. No fuel or temperature.
        )
        return Exchange(text.encode())

    def heartbeat(self) -> Exchange:
        return Exchange(f"{self.id};".encode(), b"ON")

    def is_command(self, frame: bytes) -> bool:
        return frame.startswith(COMMAND_START + f"{self.id},".encode())

    def answer(self, command: bytes) -> bytes:
        """B and C ask for positions. Any other code is confirmed by an event: J by `jt`."""
        code = command.split(b",")[2].removesuffix(b";").decode("latin-1")
        event = "tracker" if code in ("B", "C") else f"{code.lower()}t"
        return self.position(self.route.next_fix(), event).request
