r"""Read HL7 v2 messages, and write their acknowledgements. No I/O.

    MSH|^~\&|PUMP|ICU|LAB|MAIN|20260301120000||ORU^R01|42|P|2.5 CR OBX|1|NM|RATE||7 CR

Text is decoded first and split afterwards: in Big5, GB 18030 and ISO 2022, a byte of a character
can equal a mark.
"""

import random
import re
import time
from codecs import BOM_UTF8
from datetime import tzinfo
from functools import lru_cache
from typing import Any

from bucketwheel.server import Reading
from bucketwheel.server.protocols import lab
from bucketwheel.server.protocols.lab import MARK
from bucketwheel.server.protocols.lab_records import add_hl7_results

# After a BOM or blank lines: the segment, its field mark, and the line's ending.
HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*+((?:MSH|BHS|FHS)(%b)[^\r\n]*+)(\n?)" % MARK)
BOUNDARY = re.compile(rb"[\r\n](?=(?:MSH|BHS|FHS)%b{3}|[BF]TS(?:%b|\s|\Z))" % (MARK, MARK))
TRAILER = re.compile(rb"\s*+[BF]TS(?:%b[^\r\n]*+)?\s*+" % MARK)
NOTHING = (b"", b"\x06", b"\x15")  # The last two are the transport replies of MLLP release 2.
USUAL_MARKS = "^~\\&"
MAX_SENDER_CHARACTERS = 500  # HL7 allows 227 in each of its two fields.
PADDING = [""] * 20  # So that a field which a segment leaves out reads as empty.

CHARSETS = {
    **{b"8859/%d" % part: f"iso8859-{part}" for part in (*range(1, 10), 15)},
    **dict.fromkeys([b"UNICODE UTF-8", b"UNICODE", b"UTF-8"], "utf-8"),
    b"GB 18030-2000": "gb18030",
    b"BIG-5": "cp950",
    b"KS X 1001": "euc-kr",
    b"ISO IR14": "shift-jis",
}
ISO_2022 = {b"ISO IR87", b"ISO IR159"}


class Part:
    """A message, or the header of a batch or a file. `fields[n]` is MSH-n, from n = 2."""

    __slots__ = ("charset", "codec", "fields", "kind", "lf_ends", "marks", "raw", "sender")

    def __init__(self, raw: bytes, header: re.Match[bytes], charset: str | None) -> None:
        line, field_mark, lf = header.groups()
        self.raw = raw
        self.lf_ends = bool(lf)  # Where CR ends the segments, a lone LF is text.
        self.charset = named_charset(line, field_mark) or charset
        text, self.codec = lab.decoded(line, self.charset)
        self.kind = text[:3]
        mark = field_mark.decode()
        self.fields = fields = ["", *lab.without_nul(text).split(mark, 21), *PADDING]
        self.marks = mark + fields[2] + USUAL_MARKS[len(fields[2]) :]  # MSH-1 and MSH-2.
        self.sender = f"{fields[3]}|{fields[4]}" if fields[3] or fields[4] else ""

    def reading(self, device: str, zone: tzinfo | None) -> Reading:
        fields = self.fields
        data: dict[str, Any] = {"type": fields[9], "control_id": fields[10], "version": fields[12]}
        text = lab.without_nul(lab.decoded(self.raw, self.charset)[0])
        add_hl7_results(data, text, self.marks, self.lf_ends, zone)
        kind = "result" if "results" in data else "message"
        sent = lab.seconds(fields[7].partition(self.marks[1])[0], zone)
        return Reading(self.sender or device, self.raw, "hl7", kind, sent, None, None, data)

    def acknowledgement(self, code: str, error: tuple[int, str] | None = None) -> bytes:
        """In the message's own marks and character set. `error` is a code of table 0357."""
        fields, mark, component = self.fields, self.marks[0], self.marks[1]
        event = fields[9].partition(component)[2].partition(component)[0]
        type = f"ACK{component}{event}" if event else "ACK"
        if event and fields[12] >= "2.3.1":
            type += f"{component}ACK"
        header = [*self._route(), "", type, new_id(), fields[11] or "P", fields[12] or "2.5"]
        if fields[18]:
            header += ["", "", "", "", "", fields[18], "", fields[20]]
        text = self._segment(header) + f"MSA{mark}{code}{mark}{fields[10]}"
        if error is None:
            return f"{text}\r".encode(self.codec, "replace")
        number, cause = error
        # Versions before 2.5 look in ERR-1, and later ones in ERR-3.
        old, new = f"{component * 3}{number}", component.join([str(number), cause, "HL70357"])
        text += "\r" + self._segment(["ERR", old, "", new, "E"])
        return text.encode(self.codec, "replace")

    def answering_header(self) -> bytes:
        """For a BHS or an FHS: the one that opens its answer."""
        fields = [*self._route(), "", "", "", new_id(), self.fields[11]]
        return self._segment(fields).encode(self.codec, "replace")

    def trailer(self, count: int) -> bytes:
        """For a BHS or an FHS: the BTS or FTS that closes its answer."""
        return self._segment([f"{self.kind[0]}TS", str(count)]).encode()

    def _route(self) -> list[str]:
        fields, now = self.fields, timestamp(int(time.time()))
        return [self.kind, fields[2], fields[5], fields[6], fields[3], fields[4], now]

    def _segment(self, fields: list[str]) -> str:
        return self.marks[0].join(fields).rstrip(self.marks[0]) + "\r"


def first_part(raw: bytes, charset: str | None) -> Part | None:
    """None unless it starts with a header that can be read."""
    if (header := HEADER.match(raw)) is None:
        return None
    part = Part(raw, header, charset)
    return part if len(part.sender) <= MAX_SENDER_CHARACTERS else None


def parts_of(block: bytes, charset: str | None) -> list[Part | bytes]:
    """Its messages and batch headers, and as bytes whatever else it has but trailers."""
    parts: list[Part | bytes] = []
    start = 0
    while start < len(block):
        end = boundary.end() if (boundary := BOUNDARY.search(block, start)) else len(block)
        raw, start = block[start:end], end
        if part := first_part(raw, charset):
            parts.append(part)
            if part.kind != "MSH" and len(raw.removeprefix(BOM_UTF8).strip().splitlines()) > 1:
                parts.append(raw)  # Segments with no MSH follow the header.
        elif raw.removeprefix(BOM_UTF8).strip() not in NOTHING and not TRAILER.fullmatch(raw):
            parts.append(raw)
    return parts


def named_charset(header: bytes, field_mark: bytes) -> str | None:
    """A mark inside a character moves MSH-18 to the right, so the later fields are tried too."""
    fields = header.split(field_mark)
    for field in fields[17:]:
        names = field.upper().split(fields[1][1:2] or b"~")
        if not ISO_2022.isdisjoint(names):
            return "iso2022-jp-ext"
        if names[0] in CHARSETS:
            return CHARSETS[names[0]]
    return None


def new_id() -> str:
    return f"{random.getrandbits(64):016X}"


@lru_cache(maxsize=1)
def timestamp(second: int) -> str:
    return time.strftime("%Y%m%d%H%M%S%z", time.localtime(second))
