import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketwheel.server import Damaged, StartupError
from bucketwheel.server.protocols import gt06
from bucketwheel.server.protocols.gt06 import FRAMING, decode
from support.framer_models import bytewise, outcome, split_at
from support.protocols import assert_storable, crc16, frames_however_split, mutations

IMEI = "123456789012345"
WHEN = 1714979289  # 2024-05-06 07:08:09 UTC
NORTH, WEST, FIX = 1 << 10, 1 << 11, 1 << 12


def packet(type, content=b"", serial=2, *, short_by=0, is_long=False):
    body = bytes([type]) + content + serial.to_bytes(2)
    start, width = (b"yy", 2) if is_long or len(body) > 253 else (b"xx", 1)
    checked = (len(body) + 2 - short_by).to_bytes(width) + body
    return start + checked + crc16(checked, 0x8408, 0xFFFF).to_bytes(2) + b"\r\n"


def login(more=b"", imei=IMEI):
    return packet(0x01, bytes.fromhex("0" + imei) + more, 1)


def heartbeat(serial, **options):
    return packet(0x13, b"\x46\x04\x03\x00\x01", serial, **options)


def gps(flags=NORTH | WEST | FIX, clock=(24, 5, 6, 7, 8, 9)):
    return struct.pack(">6BBIIBH", *clock, 0xC9, 92_700_000, 225_000, 36, flags | 270)


def alarm_tail(status=0, code=0, cell=None):
    cell = cell or CELL
    return bytes([len(cell) + 1]) + cell + bytes([status, 4, 3, code, 2])


LOGGED_IN = bytes.fromhex("7878 05 01 0001 d9dc 0d0a")
CELL, WIDE_CELL = bytes.fromhex("00ea 0f 0001 000002"), struct.pack(">HHIQ", 0x80EA, 15, 1, 2)
HEAD = {"speed": 36, "course": 270, "satellites": 9}
WITH_CELL = HEAD | {"mcc": 234, "mnc": 15, "lac": 1, "cell": 2}
AT_REST = {"armed": False, "ignition": False, "charging": False, "fuel_cut": False}
RUNNING = AT_REST | {"ignition": True, "charging": True}
IN_ALARM = WITH_CELL | AT_REST | {"battery_level": 4, "signal": 3}
MORE = {"ignition": True, "reason": 2, "buffered": False}
KINDS = [  # Each frame, its kind, its data, and whether it gets a reply.
    (packet(0x12, gps() + CELL), "position", WITH_CELL, False),
    (packet(0x12, gps() + CELL + bytes(82)), "position", WITH_CELL, False),
    (packet(0x12, gps() + b"\r\nxx"), "position", HEAD, False),
    (
        packet(0x22, gps() + CELL + b"\1\2\0\0\0\1\0"),
        "position",
        WITH_CELL | MORE | {"odometer": 256},
        False,
    ),
    (packet(0xA0, gps() + WIDE_CELL + b"\1\2\0"), "position", WITH_CELL | MORE, False),
    (packet(0x10, gps(NORTH | WEST | FIX | 3 << 14)), "position", HEAD | {"ignition": True}, True),
    (packet(0x16, gps() + alarm_tail(code=1)), "alarm", IN_ALARM | {"alarm": "sos"}, True),
    (packet(0x16, gps() + alarm_tail()), "position", IN_ALARM, True),
    (
        packet(0x26, gps() + alarm_tail(3 << 3, 14)),
        "alarm",
        IN_ALARM | {"alarm": "low_battery"},
        True,
    ),
    (
        packet(0x27, gps() + alarm_tail(code=4) + b"\7"),
        "alarm",
        IN_ALARM | {"alarm": "fence_in", "fence": 7},
        True,
    ),
    (packet(0xA4, gps() + alarm_tail(0, 99, WIDE_CELL)), "alarm", IN_ALARM | {"alarm": 99}, True),
    (packet(0x16, gps() + b"??"), "alarm", HEAD | {"alarm": "unknown"}, True),
    (packet(0x32, gps()), "alarm", HEAD | {"alarm": "unknown"}, True),
    (packet(0x32, gps(), is_long=True), "unknown", None, True),
    (packet(0x12, gps()[:-1]), "unknown", None, False),
    (packet(0x94, bytes(300)), "unknown", None, False),
    (heartbeat(2), "status", RUNNING | {"battery_level": 4, "signal": 3}, True),
    (heartbeat(3, short_by=2), "status", RUNNING | {"battery_level": 4, "signal": 3}, True),
    (
        packet(0x23, b"\x20\x01\x90\3\0\1"),
        "alarm",
        AT_REST | {"alarm": "sos", "battery": 4.0, "signal": 3},
        True,
    ),
    (packet(0x15, b"\6\0\0\0\1OK\0\2"), "status", {"text": "OK"}, False),
    (
        packet(0x21, b"\0\0\0\1\2" + "好".encode("utf-16-be"), is_long=True),
        "status",
        {"text": "好"},
        False,
    ),
]
SAMPLES = [login(), *(frame for frame, *_ in KINDS), packet(0x8A)]


def opened(frame):
    start = 3 if frame[:1] == b"x" else 4
    return frame[start], frame[start + 1 : -6], int.from_bytes(frame[-6:-4])


@pytest.mark.parametrize(
    ("frame", "kind", "data"), [each[:3] for each in KINDS], ids=range(len(KINDS))
)
def test_each_kind(frame, kind, data):
    [reading] = decode(frame, IMEI)
    assert (reading.device, reading.payload, reading.protocol) == (IMEI, frame, "gt06")
    assert (reading.kind, reading.data) == (kind, data)
    if "speed" in (data or ()):
        assert (reading.time, reading.latitude, reading.longitude) == (WHEN, 51.5, -0.125)


def test_south_and_east_no_fix_and_no_time():
    [south] = decode(packet(0x12, gps(FIX, clock=[0] * 6)))
    assert (south.time, south.latitude, south.longitude) == (None, -51.5, 0.125)
    [stale] = decode(packet(0x12, gps(NORTH)))
    assert (stale.time, stale.latitude, stale.data["latitude"]) == (WHEN, None, 51.5)


@pytest.mark.parametrize("frame", [b"", b"x", heartbeat(2)[:-1], heartbeat(2).replace(b"F", b"G")])
def test_decode_refuses_what_is_damaged(frame):
    with pytest.raises(Damaged):
        decode(frame)


def test_any_content_with_a_right_crc_gives_readings_that_can_be_stored():
    bodies = [bytes([type]) + content for type, content, _ in map(opened, SAMPLES)]
    for each in mutations(bodies, 2000, random.Random(1)):
        if each and (readings := decode(packet(each[0], each[1:]))):
            assert_storable(readings)


def test_frames_are_found_behind_false_starts_however_they_are_split():
    assert frames_however_split(FRAMING, b"AT\r\nyy\7x".join(SAMPLES)) == SAMPLES


noise = st.lists(st.sampled_from([b"x", b"y", b"\r\n", b"\0", b"\x05", b"\xff"])).map(b"".join)


@given(st.lists(st.tuples(noise, noise, st.sampled_from([0, 2])), max_size=4), st.data())
def test_every_frame_is_found_in_any_noise(parts, data):
    frames = [packet(0x12, content, short_by=short_by) for _, content, short_by in parts]
    stream = b"".join(part[0] + frame for part, frame in zip(parts, frames, strict=True))
    cuts = data.draw(st.lists(st.integers(0, len(stream))))
    for chunks in [stream], split_at(stream, cuts), bytewise(stream):
        assert outcome(FRAMING, chunks) == (frames, 0)


def test_the_longest_frame():
    longest, too_long = packet(0x94, bytes(2037)), packet(0x94, bytes(2038))
    assert (len(longest), outcome(FRAMING, [too_long, longest])) == (2048, ([longest], 0))


def test_all_are_stored_but_only_some_answered(gateway):
    server = gateway(gt06.app())
    answered = [opened(frame) for frame, *_, has_reply in KINDS if has_reply]
    replies = b"".join(packet(type, b"", serial) for type, _, serial in answered)
    assert server.converse(*SAMPLES[:-1], login()) == LOGGED_IN + replies + LOGGED_IN
    stored = [(each.payload, each.kind, each.data) for each in server.readings()]
    assert stored == [each[:3] for each in KINDS]


def test_the_time_is_told_in_utc(gateway):
    before = time.time() - 2
    reply = gateway(gt06.app(zone="+08:00")).converse(login(), packet(0x8A, serial=9))[10:]
    assert reply == packet(0x8A, reply[4:10], 9)
    assert before <= datetime(2000 + reply[4], *reply[5:10], tzinfo=UTC).timestamp() <= time.time()


@pytest.mark.parametrize(
    "damaged", [packet(0x12, gps())[:9], packet(0x12, b"xx\xc0")[:-4] + b"??\r\n", b"yy\7\0"]
)
def test_a_damaged_frame_does_not_hold_up_the_heartbeat_behind_it(gateway, damaged):
    server = gateway(gt06.app())
    peer = server.connect()
    peer.send(b"AT\r\nx" + login() + damaged + heartbeat(6))
    assert peer.read(20) == LOGGED_IN + packet(0x13, serial=6)
    assert [each.kind for each in server.readings()] == ["status"]
    server.expect(discarded_bytes=5 + len(damaged), errors=0)


@pytest.mark.parametrize(
    ("word", "options", "hours_east"),
    [
        (b"", {}, [0, 0]),
        (b"\0\0" + (530 << 4).to_bytes(2), {}, [5.5, 0]),
        (b"\0\0" + (300 << 4 | 8).to_bytes(2), {}, [-3, 0]),
        (b"\0\0\xff\xff", {}, [0, 0]),
        (b"\0\0" + (800 << 4).to_bytes(2), {"zone": "+00:00"}, [0, 0]),
        (b"", {"zone": "+02:00", "zones": {"1": "+03:00"}}, [2, 2]),
        (b"", {"zone": "+02:00", "zones": {IMEI: "-04:00"}}, [-4, -4]),
    ],
)
def test_the_zone_is_the_options_or_else_the_logins(gateway, word, options, hours_east):
    server = gateway(gt06.app(**options))
    server.converse(login(word), packet(0x12, gps()), packet(0x22, gps()))
    assert [(WHEN - each.time) / 3600 for each in server.readings()] == hours_east


@pytest.mark.parametrize("options", [{"zone": "8"}, {"zones": "+08:00"}, {"zones": {IMEI: 8}}])
def test_a_wrong_zone_is_refused(options):
    with pytest.raises(StartupError, match=r"zones? must be"):
        gt06.app(**options)


def test_without_a_login_that_is_admitted_the_connection_closes(gateway):
    server = gateway(gt06.app(admit=lambda id: id == IMEI))
    stranger = login(imei="9" * 15)
    for sent, replies in (heartbeat(5), b""), (stranger, b""), (login() + stranger, LOGGED_IN):
        peer = server.connect()
        peer.send(sent)
        assert peer.read_to_end() == replies
    assert server.readings() == []


@pytest.mark.parametrize(
    "answer", [lambda id: packet(0x15, b"\6" + id + b"OK"), lambda id: packet(0x21, id + b"\1OK")]
)
def test_a_command_waits_for_the_answer_with_its_number(gateway, answer):
    server = gateway(gt06.app())
    peer = server.connect()
    peer.send(login())
    assert peer.read(10) == LOGGED_IN
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.command, IMEI, "STATUS#")
        _, content, serial = opened(sent := peer.read(22))
        assert sent == packet(0x80, b"\x0b" + content[1:5] + b"STATUS#", serial)
        peer.send(packet(0x15, b"\x08????late") + answer(content[1:5]))
        assert job.result()["result"] == "OK"
    assert [each.data for each in server.readings(1)] == [{"text": "late"}]
    assert "up to 245 characters" in server.command(IMEI, "x" * 246)["error"]


def test_what_follows_another_trackers_login_is_not_stored_as_this_ones(gateway):
    server = gateway(gt06.app())
    alarm = packet(0x16, gps() + alarm_tail(code=1))
    assert server.converse(login() + login(imei="9" * 15) + alarm) == LOGGED_IN
    assert server.readings() == []


def test_a_sound_frame_is_found_behind_many_false_starts_inside_one_another():
    sound = packet(0x94, b"\0" * 300)
    stream = b"yy\x07\xf0\r\n" * 1000 + bytes(2048) + sound + heartbeat(3)
    assert outcome(FRAMING, [stream])[0] == [sound, heartbeat(3)]
