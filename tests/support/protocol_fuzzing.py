"""What must hold for a built-in protocol on any bytes. The property test and the fuzzers share it.

A changed frame seldom passes its checksum, so each input is also tried with that mended.
"""

import copy
import functools
import importlib
import operator
import re
import runpy
import zlib
from pathlib import Path

from fastcrc import crc16

from bucketwheel.server import Damaged
from bucketwheel.server.protocols.text_framers import Marked
from support.framer_models import outcome, split_at, split_without_slack
from support.protocols import assert_storable

TESTS = Path(__file__).parents[1] / "server" / "protocols"


@functools.cache
def protocol(name):
    return importlib.import_module(f"bucketwheel.server.protocols.{name}")


@functools.cache
def samples(name):
    """Sound wire frames. The first is the login, if the protocol has one."""
    return runpy.run_path(str(TESTS / f"test_{name}.py"))["SAMPLES"]


def teltonika(data):
    body = data[8:-4]
    return len(body).to_bytes(8) + body + crc16.arc(body).to_bytes(4)


def gt06(data):
    body = data[4 if data[:1] == b"y" else 3 : -4][:65000]
    start, size = (b"yy", 2) if data[:1] == b"y" or len(body) > 253 else (b"xx", 1)
    body = (len(body) + 2).to_bytes(size) + body
    return start + body + crc16.ibm_sdlc(body).to_bytes(2) + b"\r\n"


def jt808(data):
    message = data[1:-1].replace(b"\x7d\2", b"\x7e").replace(b"\x7d\1", b"\x7d")[:-1].ljust(21)
    flags = message[2] << 8 & 0xFC00
    header = (17 if flags & 0x4000 else 12) + (4 if flags & 0x2000 else 0)
    message = message[: header + 1023]
    message = message[:2] + (flags | len(message) - header).to_bytes(2) + message[4:]
    message += bytes([functools.reduce(operator.xor, message)])
    return b"\x7e" + message.replace(b"\x7d", b"\x7d\1").replace(b"\x7e", b"\x7d\2") + b"\x7e"


def ruptela(data):
    body = data[2:-2][:65000]
    return len(body).to_bytes(2) + body + crc16.kermit(body).to_bytes(2)


def wialon(data):
    """As a compressed datagram of version 2.0, which has every layer."""
    kind, _, body = data[1:].rstrip(b"\r\n").partition(b"#")
    body += b"|" if kind == b"B" else b";"
    packet = zlib.compress(b"2.0;id#%b#%b%04X\r\n" % (kind, body, crc16.arc(body)), 1)[:65000]
    return b"\xff" + len(packet).to_bytes(2, "little") + packet


def astm(data):
    summed = re.sub(rb"[\x02-\x05\x17]", b"", data[2:-5]).join([b"1", b"\x03"])
    return b"\x02%b%02X\r\n" % (summed, sum(summed) % 256)


def relp(data):
    number, command, _, message = [*data[:-1].split(b" ", 3), b"", b"", b""][:4]
    return b"%b %b %d %b\n" % (number, command, len(message), message)


MENDERS = {each.__name__: each for each in (teltonika, gt06, jt808, ruptela, wialon, astm, relp)}


def mended(name, data):
    return MENDERS[name](data) if name in MENDERS else data


def decoded(name, frame):
    try:
        return protocol(name).decode(frame)
    except Damaged:
        return []


def check(name, data, cuts):
    """Frame the bytes and decode them, as they are and mended. Returns the readings."""
    readings = []
    for wire in dict.fromkeys([data, mended(name, data)]):
        chunks = split_at(wire, [cut % (len(wire) + 1) for cut in cuts])
        for frame in dict.fromkeys([wire, *checked_frames(name, chunks)]):
            readings += decoded(name, frame)
    check_readings(name, readings)
    return readings


def checked_frames(name, chunks):
    framer = protocol(name).FRAMING
    frames, _ = outcome(framer, chunks)
    assert split_without_slack(copy.deepcopy(framer), chunks) == frames
    assert all(len(frame) <= framer.max_size for frame in frames)
    if isinstance(framer, Marked):
        framer.cut_datagram(b"".join(chunks))
        assert all(framer.cut_datagram(frame) == ([frame], b"") for frame in frames)
    # Of a sound GT06 frame and a sound one inside it, the framer takes the first to arrive whole.
    if name != "gt06":
        assert outcome(framer, [b"".join(chunks)])[0] == frames
    return frames


def check_readings(name, readings):
    assert_storable(readings)
    for reading in readings:
        assert reading.protocol == name
        assert (reading.latitude is None) == (reading.longitude is None)
        assert abs(reading.latitude or 0) <= 90 and abs(reading.longitude or 0) <= 180
