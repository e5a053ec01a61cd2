"""A tracker that speaks Wialon IPS 1.1 or 2.0."""

from fastcrc import crc16

from bucketwheel.clients.protocols.device import Exchange
from bucketwheel.clients.protocols.route import Fix
from bucketwheel.clients.protocols.tracker import Tracker, in_minutes
from bucketwheel.fastcore import Delimited


class Wialon(Tracker):
    framing = Delimited(b"\r\n")
    has_udp = True

    def login(self) -> Exchange | None:
        return None if self.udp else Exchange(self._packet("L", f"{self._name};NA"), b"#AL#1")

    def position(self, fix: Fix) -> Exchange:
        short = (
            f"{fix.utc:%d%m%y;%H%M%S};{';'.join(in_minutes(fix))};"
            f"{fix.speed};{fix.course};{fix.altitude};{fix.satellites}"
        )
        if self.number % 4 > 1:
            return Exchange(self._packet("SD", short), b"#ASD#1")
        parameters = f"pwr_ext:2:{fix.supply},gsm:1:4,mode:3:drive"
        rest = f"{10 / fix.satellites:.1f};{fix.ignition:d};0;{fix.supply},0.0;NA;{parameters}"
        return Exchange(self._packet("D", f"{short};{rest}"), b"#AD#1")

    def is_command(self, frame: bytes) -> bool:
        return frame.startswith(b"#M#")

    @property
    def _has_crc(self) -> bool:
        return self.number % 2 == 1

    @property
    def _name(self) -> str:
        return f"2.0;{self.id}" if self._has_crc else self.id

    @property
    def _prefix(self) -> bytes:
        return self._name.encode() if self.udp else b""

    def _packet(self, kind: str, body: str) -> bytes:
        if self._has_crc:
            body += f";{crc16.arc(f'{body};'.encode()):04X}"
        return self._prefix + f"#{kind}#{body}\r\n".encode()
