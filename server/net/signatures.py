"""Tell protocols apart by the first bytes of a connection or a datagram. No I/O.

No signature matches the start of another's bytes, so a stream can be tried as it arrives.
"""

import re
from typing import NamedTuple

LONGEST_SIGNATURE = 32

_BCD = b"[%b]" % re.escape(bytes.fromhex("".join(f"{number:02}" for number in range(100))))


class Signature(NamedTuple):
    name: str  # As --listen has it.
    title: str
    pattern: bytes


PROTOCOLS = (
    # A login, perhaps after keep-alives; or the header of a datagram.
    Signature("teltonika", "Teltonika", rb"\xff*\0\x0f\d|.{6}\0\x0f\d{15}"),
    Signature("gt06", "GT06", rb"xx.[\x01\x12\x13\x16\x22\x23\x26]|yy[\0-\3]"),
    Signature("jt808", "JT/T 808", rb"~+[\0-\x0f]"),
    Signature("queclink", "Queclink", rb"\s*\+(?:RESP|BUFF|ACK):GT"),
    # NMEA starts with $ too, but its commas are not BCD.
    Signature("h02", "H02", rb"\s*\*[A-Za-z]{2}, *\d|\$%b{11}" % _BCD),
    Signature("gps103", "GPS103", rb"\s*(?:##,imei:|imei:\d|\d{15}[;\r\n])"),
    Signature("tk103", "TK103", rb"\s*\([0-9A-Za-z]{11,15},?[A-Z]{2}[0-9A-F]{2}"),
    Signature("wialon", "Wialon IPS", rb"\s*(?:2\.0;)?[\w-]*#(?:L|SD|D|B|P|M)#"),
    # It has no marker: a length, an IMEI as a number, and a command.
    Signature("ruptela", "Ruptela", rb"(?:\0[\t-\xff]|[\1-\4].)\0[\0-\3].{6}[\1-\x7f]"),
    Signature("hl7", "HL7", rb"\s*\x0b(?:\xef\xbb\xbf)?(?:MSH|BHS|FHS)"),
    Signature("astm", "ASTM", rb"\x05"),
    Signature("syslog", "syslog", rb"(?:\d{1,9} )?<\d{1,3}>"),
    Signature("relp", "RELP", rb"\d{1,9} open "),
)
# These are worth naming in the log, although no app speaks them.
OTHERS = (
    Signature("", "TLS", rb"\x16\x03[\0-\4]"),
    Signature("", "HTTP", rb"(?:GET|HEAD|POST|PUT) /"),
    Signature("", "a PROXY header", rb"PROXY (?:TCP|UNK)|\r\n\r\n\0\r\nQUIT"),
)
NAMES = tuple(each.name for each in PROTOCOLS)

_ALL = PROTOCOLS + OTHERS
_match = re.compile(b"|".join(b"(%b)" % each.pattern for each in _ALL), re.DOTALL).match


def recognise(data: bytes) -> Signature | None:
    found = _match(data, 0, LONGEST_SIGNATURE)
    return _ALL[found.lastindex - 1] if found and found.lastindex else None


def hint(data: bytes, served: str) -> str | None:
    """What to log of a peer that sent these first bytes to the app named `served`, if anything."""
    if (seen := recognise(data)) is None or seen.name == served:
        return None
    advice = f". Point it at a port of --listen {seen.name}=PORT" if seen.name else ""
    return f"this looks like {seen.title}, but the port serves {served}{advice}"
