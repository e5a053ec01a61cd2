r"""Read HL7 v2 messages, and write their acknowledgements. No I/O.

    MSH|^~\&|PUMP|ICU|LAB|MAIN|20260301120000||ORU^R01|42|P|2.5 CR OBX|1|NM|RATE||7 CR

Text is decoded first and split afterwards: in Big5, GB 18030 and ISO 2022, a byte of a character
can equal a mark.
"""

import re
import time
from codecs import BOM_UTF8
from functools import lru_cache
from random import getrandbits

cimport cython
from libc.string cimport memcmp
from libc.time cimport time as unix_time

from bucketwheel.server.protocols.lab cimport decoded, is_mark, seconds

from bucketwheel.server import Reading
from bucketwheel.server.protocols.lab_records import add_hl7_results

cdef enum:
    MAX_SENDER_CHARACTERS = 500  # HL7 allows 227 in each of its two fields.
    LAST_FIELD = 20

cdef str USUAL_MARKS = "^~\\&"
TRAILER = re.compile(rb"\s*+[BF]TS(?:\W[^\r\n]*+)?\s*+")
NOTHING = (b"", b"\x06", b"\x15")  # The last two are the transport replies of MLLP release 2.

cdef dict CHARSETS = {
    **{b"8859/%d" % part: f"iso8859-{part}" for part in (*range(1, 10), 15)},
    **dict.fromkeys([b"UNICODE UTF-8", b"UNICODE", b"UTF-8"], "utf-8"),
    b"GB 18030-2000": "gb18030",
    b"BIG-5": "cp950",
    b"KS X 1001": "euc-kr",
    b"ISO IR14": "shift-jis",
}


@cython.final
cdef class Part:
    """A message, or the header of a batch or a file. `fields[n]` is MSH-n, from n = 2."""

    cdef readonly bytes raw
    cdef readonly str kind, sender
    cdef readonly list fields
    cdef str marks  # MSH-1 and MSH-2.
    cdef str charset  # None if neither the message nor the app names one.
    cdef str codec  # That which the header was read with.
    cdef bint lf_ends  # Where CR ends the header, a lone LF is text.

    def reading(self, device, zone):
        cdef list fields = self.fields
        data = {"type": fields[9], "control_id": fields[10], "version": fields[12]}
        add_hl7_results(data, decoded(self.raw, self.charset)[0], self.marks, self.lf_ends, zone)
        kind = "result" if "results" in data else "message"
        sent = seconds(self.component(7, 0), zone)
        return Reading(self.sender or device, self.raw, "hl7", kind, sent, None, None, data)

    def acknowledgement(self, str code, tuple error=None):
        """In the message's own marks and character set. `error` is a code of table 0357 and why."""
        cdef list fields = self.fields
        cdef str component = self.marks[1], event = self.component(9, 1)
        cdef str type = f"ACK{component}{event}" if event else "ACK"
        if event and fields[12] >= "2.3.1":
            type += f"{component}ACK"
        cdef list header = self.route()
        header += ["", type, new_id(), fields[11] or "P", fields[12] or "2.5"]
        if fields[18]:
            header += ["", "", "", "", "", fields[18], "", fields[20]]
        cdef str mark = self.marks[0]
        cdef str text = f"{self.segment(header)}MSA{mark}{code}{mark}{fields[10]}\r"
        if error is not None:
            number, cause = error
            # Versions before 2.5 look in ERR-1, and later ones in ERR-3.
            old, new = f"{component * 3}{number}", component.join([str(number), cause, "HL70357"])
            text += self.segment(["ERR", old, "", new, "E"])
        return text.encode(self.codec, "replace")

    def answering_header(self):
        """For a BHS or an FHS: the one that opens its answer."""
        fields = self.route() + ["", "", "", new_id(), self.fields[11]]
        return self.segment(fields).encode(self.codec, "replace")

    def trailer(self, count):
        """For a BHS or an FHS: the BTS or FTS that closes its answer."""
        return self.segment([f"{self.kind[0]}TS", str(count)]).encode()

    cdef str component(self, int field, int index):
        cdef list components = (<str>self.fields[field]).split(self.marks[1], index + 1)
        return components[index] if index < len(components) else ""

    cdef list route(self):
        cdef list fields = self.fields
        now = timestamp(unix_time(NULL))
        return [self.kind, fields[2], fields[5], fields[6], fields[3], fields[4], now]

    cdef str segment(self, list fields):
        cdef str mark = self.marks[0]
        while not fields[-1]:
            fields.pop()
        return mark.join(fields) + "\r"


cpdef Part first_part(bytes raw, str charset):
    """None unless it starts with a header that can be read, after any BOM and blank lines."""
    cdef const char* data = raw
    cdef Py_ssize_t size = len(raw), start = 3 if raw.startswith(BOM_UTF8) else 0
    while start < size and data[start] in b" \t\r\n":
        start += 1
    if not is_header(data + start, size - start, 1):
        return None
    cdef Py_ssize_t end = line_end(data, start, size)
    cdef bytes line = data[start:end]
    cdef Part part = Part.__new__(Part)
    part.raw, part.lf_ends = raw, end < size and data[end] == b"\n"
    part.charset = named_charset(line) or charset
    cdef str text
    text, part.codec = decoded(line, part.charset)
    cdef list fields = text.split(text[3], LAST_FIELD)
    fields.insert(0, "")
    while len(fields) <= LAST_FIELD:
        fields.append("")
    part.kind, part.fields = text[:3], fields
    part.marks = f"{text[3]}{fields[2]}{USUAL_MARKS[len(fields[2]):]}"
    part.sender = f"{fields[3]}|{fields[4]}" if fields[3] or fields[4] else ""
    return part if len(part.sender) <= MAX_SENDER_CHARACTERS else None


def parts_of(bytes block not None, str charset):
    """Its messages and batch headers, and as bytes whatever else it has but trailers."""
    cdef const char* data = block
    cdef Py_ssize_t start = 0, end = 0, size = len(block)
    cdef list parts = []
    cdef Part part
    while start < size:
        end = min(line_end(data, end, size) + 1, size)
        if end < size and not starts_part(data + end, size - end):
            continue
        raw, start = block[start:end], end
        if (part := first_part(raw, charset)) is not None:
            parts.append(part)
            if part.kind != "MSH" and len(raw.removeprefix(BOM_UTF8).strip().splitlines()) > 1:
                parts.append(raw)  # Segments with no MSH follow the header.
        elif raw.removeprefix(BOM_UTF8).strip() not in NOTHING and not TRAILER.fullmatch(raw):
            parts.append(raw)
    return parts


cdef inline bint starts_part(const char* data, Py_ssize_t size) noexcept:
    if size >= 3 and data[0] in b"BF" and data[1] == b"T" and data[2] == b"S":
        return size == 3 or is_mark(data[3]) or data[3] in b"\r\n"
    return is_header(data, size, 3)


cdef inline bint is_header(const char* data, Py_ssize_t size, int marks) noexcept:
    """MSH, BHS or FHS, and then so many marks."""
    cdef int index
    if size < 3 + marks or (memcmp(data, b"MSH", 3) and memcmp(data, b"BHS", 3)
                            and memcmp(data, b"FHS", 3)):
        return False
    for index in range(marks):
        if not is_mark(data[3 + index]):
            return False
    return True


cdef inline Py_ssize_t line_end(const char* data, Py_ssize_t at, Py_ssize_t size) noexcept:
    while at < size and data[at] != b"\r" and data[at] != b"\n":
        at += 1
    return at


cdef str named_charset(bytes header):
    """A mark inside a character moves MSH-18 to the right, so the later fields are tried too."""
    cdef const char* data = header
    cdef Py_ssize_t at = 3, field = 1, size = len(header)
    while at < size and field < 18:
        field += data[at] == data[3]
        at += 1
    if at >= size:
        return None
    if (charset := CHARSETS.get(header[at:])) is not None:  # As a rule, MSH-18 ends the header.
        return charset
    for each in header[at:].upper().split(header[3:4]):
        if b"ISO IR87" in each or b"ISO IR159" in each:
            return "iso2022-jp-ext"
        if (charset := CHARSETS.get(each.partition(header[5:6])[0])) is not None:
            return charset
    return None


cdef str new_id():
    return str(getrandbits(63))


@lru_cache(maxsize=1)
def timestamp(second):
    return time.strftime("%Y%m%d%H%M%S%z", time.localtime(second))
