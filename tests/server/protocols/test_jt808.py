import random
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from bucketwheel.server import Damaged
from bucketwheel.server.protocols import jt808
from bucketwheel.server.protocols.jt808 import FRAMING, decode
from support.framer_models import outcome
from support.protocols import assert_storable, frames_however_split, mutations

OF_2013, OF_2019 = "012345678901", "00000000012345678901"
WHEN = 1714979289  # 2024-05-06 07:08:09 UTC
IGNITION, FIX, SOUTH, WEST = 1, 2, 4, 8
HEAD = {"speed": 36.5, "course": 270, "altitude": -20, "ignition": True, "fuel_cut": False}


def frame(id, body=b"", terminal=OF_2013, serial=0x7E, *, flags=0, length=None):
    is_new = len(terminal) == 20
    attributes = is_new << 14 | flags | (len(body) if length is None else length)
    message = struct.pack(">HH", id, attributes) + b"\1" * is_new + bytes.fromhex(terminal)
    message += serial.to_bytes(2) + body
    check = 0
    for byte in message:
        check ^= byte
    escapes = {0x7D: b"}\1", 0x7E: b"}\2"}
    return b"~" + b"".join(escapes.get(byte, bytes([byte])) for byte in (*message, check)) + b"~"


def reply(id, terminal=OF_2013):
    return frame(0x8001, b"\0\x7e" + id.to_bytes(2) + b"\0", terminal, 0)


def position(status=IGNITION | FIX | WEST, alarms=0, clock="240506150809"):
    fields = struct.pack(">IIIIhHH", alarms, status, 51_500_000, 125_000, -20, 365, 270)
    return fields + bytes.fromhex(clock)


def batch(*positions):
    items = b"".join(len(each).to_bytes(2) + each for each in positions)
    return len(positions).to_bytes(2) + b"\1" + items


def registration(terminal):
    sizes = (11, 30, 30) if len(terminal) == 20 else (5, 20, 7)
    names = zip([b"ACME", b"T1", b"42"], sizes, strict=True)
    return bytes(4) + b"".join(name.ljust(size, b"\0") for name, size in names) + b"\1\xbe\xa9A1"


ITEMS = bytes.fromhex("0104 0000007d  0202 01f5  0302 0168  3001 1f  3101 09  eb03 7e7d00  0101 05")
SAMPLES = [
    frame(id, body, terminal)
    for terminal in (OF_2013, OF_2019)
    for id, body in [
        (0x0100, registration(terminal)),
        (0x0102, b"token"),
        (0x0002, b""),
        (0x0200, position() + ITEMS),
        (0x0704, batch(position(), position(0))),
        (0x0201, b"\0\1" + position()),
        (0x0001, b"\0\1\x83\0\0"),
        (0x0900, b"?"),
        (0x0004, b""),
    ]
]


def only(body, id=0x0200, **options):
    [reading] = decode(frame(id, body, **options))
    return reading


@pytest.mark.parametrize("terminal", [OF_2013, OF_2019])
def test_a_position_with_items(terminal):
    [reading] = decode(sent := frame(0x0200, position() + ITEMS, terminal))
    assert (reading.device, reading.payload, reading.protocol) == (terminal, sent, "jt808")
    assert (reading.kind, reading.time) == ("position", WHEN)
    assert (reading.latitude, reading.longitude) == (51.5, -0.125)
    named = {"odometer": 12500, "fuel": 50.1, "recorder_speed": 36, "signal": 31, "satellites": 9}
    assert reading.data == HEAD | named | {"235": "7e7d00", "1": "05"}


@pytest.mark.parametrize("rest", [b"\1", b"\x31\1\x09\1\4\0"])
def test_bytes_that_are_no_items_do_not_cost_the_position(rest):
    reading = only(position() + rest)
    assert (reading.latitude, reading.data) == (51.5, HEAD | {"rest": rest.hex()})


def test_south_and_east_no_fix_and_no_time():
    south, stale = only(position(FIX | SOUTH, clock="00" * 6)), only(position(0))
    assert (south.time, south.latitude, south.longitude) == (None, -51.5, 0.125)
    assert (stale.time, stale.latitude, stale.data["latitude"]) == (WHEN, None, 51.5)


@pytest.mark.parametrize(("bits", "alarm"), [(0x183, "sos"), (0x180, "power_cut"), (1 << 20, 20)])
def test_the_most_urgent_alarm_is_named(bits, alarm):
    reading = only(position(alarms=bits))
    assert (reading.kind, reading.data) == ("alarm", HEAD | {"alarm": alarm, "alarm_bits": bits})


def test_a_batch_that_does_not_add_up_keeps_its_positions_and_all_its_bytes():
    sent = frame(0x0704, batch(position(), position())[:-1])
    first, rest = decode(sent)
    assert (first.payload, first.data) == (position(), HEAD | {"buffered": True})
    assert (rest.kind, rest.payload) == ("unknown", sent)


def test_what_is_split_encrypted_or_too_short_is_unknown():
    split = only(b"\0\2\0\1" + position(), flags=1 << 13, length=28)
    readings = split, only(position(), flags=1 << 10), only(position()[:-1]), only(b"", 0x0704)
    assert [each.kind for each in readings] == ["unknown"] * 4


def test_a_heartbeat_is_kept_only_if_it_says_more():
    assert only(b"\x64\x1f\0", 0x0002).data == {"rest": "641f00"}


@pytest.mark.parametrize(
    ("terminal", "id"), [(f"{49015420323751:012x}", "490154203237518"), ("0000000000ab",) * 2]
)
def test_a_terminal_number_that_is_not_bcd(terminal, id):
    assert only(position(), terminal=terminal).device == id


DAMAGED = [SAMPLES[3][:20], SAMPLES[3].replace(b"\xeb", b"\xec"), frame(2, b"?", length=2), b"~~"]


@pytest.mark.parametrize("damaged", [b"", *DAMAGED])
def test_decode_refuses_what_is_damaged(damaged):
    with pytest.raises(Damaged):
        decode(damaged)


def test_any_body_with_a_right_check_gives_readings_that_can_be_stored():
    bodies = [position() + ITEMS, batch(position(), position()), registration(OF_2013)]
    for each in mutations(bodies, 700, random.Random(1)):
        readings = [one for id in (0x0100, 0x0200, 0x0704) for one in decode(frame(id, each))]
        assert_storable(readings)


@pytest.mark.parametrize("noise", [b"", b"(text)", *DAMAGED], ids=range(6))
def test_frames_are_found_among_noise_however_they_are_split(noise):
    frames = SAMPLES if not noise else SAMPLES[2:5]
    assert frames_however_split(FRAMING, noise.join([b"", *frames, b""])) == frames


def test_the_longest_frame_is_found_behind_a_flag_that_is_never_closed():
    longest = frame(0x0900, b"~" * 1027, OF_2019, flags=1 << 13, length=1023)
    assert outcome(FRAMING, [b"~", bytes(3000), longest]) == ([longest], 0)


@pytest.mark.parametrize(("terminal", "frames"), [(OF_2013, SAMPLES[:8]), (OF_2019, SAMPLES[9:17])])
def test_each_kind_is_stored_and_answered_in_its_version(gateway, terminal, frames):
    server = gateway(jt808.app())
    registered = frame(0x8100, b"\0\x7e\0" + terminal.encode(), terminal, 0)
    replies = (reply(id, terminal) for id in (0x0102, 0x0002, 0x0200, 0x0704, 0x0201, 0x0900))
    assert server.converse(*frames) == registered + b"".join(replies)
    readings = server.readings()
    assert [each.kind for each in readings] == ["status", *["position"] * 4, "unknown"]
    assert readings[0].data == {
        "maker": "ACME",
        "model": "T1",
        "terminal_id": "42",
        "plate": "京A1",
    }


def test_the_time_is_told_in_utc(gateway):
    before = time.time() - 2
    told = gateway(jt808.app()).converse(frame(0x0004))
    assert told == frame(0x8004, told[13:19], serial=0)
    moment = datetime.strptime(told[13:19].hex(), "%y%m%d%H%M%S").replace(tzinfo=UTC)
    assert before <= moment.timestamp() <= time.time()


def test_each_terminal_on_a_connection_has_its_zone(gateway):
    server = gateway(jt808.app(zone="+00:00", zones={OF_2019: "+05:30"}))
    server.converse(*(frame(0x0200, position(), each) for each in (OF_2013, OF_2019)))
    late = {each.device: (each.time - WHEN) / 3600 for each in server.readings()}
    assert late == {OF_2013: 8, OF_2019: 2.5}


def test_damaged_and_refused_frames_hold_up_no_other_and_a_repeat_is_stored_once(gateway):
    server = gateway(jt808.app(admit=lambda id: id == OF_2013))
    good, peer = frame(0x0200, position()), server.connect()
    peer.send(b"".join(DAMAGED) + frame(0x0200, position(), OF_2019) + good + good)
    assert peer.read(2 * len(reply(0x0200))) == reply(0x0200) * 2
    assert len(server.readings()) == 1
    server.expect(discarded_frames=1, errors=0)


def test_a_frame_may_be_a_datagram(gateway):
    server = gateway(jt808.app(), transport="udp")
    peer = server.connect_udp()
    peer.send(DAMAGED[1])
    assert peer.ask(frame(0x0200, position())) == reply(0x0200)
    assert [each.time for each in server.readings()] == [WHEN]


@pytest.mark.parametrize(
    ("terminal", "flags", "result", "said"),
    [(OF_2013, b"\1", b"\0", "success"), (OF_2019, b"\1\1", b"\3", "it is not supported")],
)
def test_a_command_waits_for_the_answer_with_its_serial(gateway, terminal, flags, result, said):
    server = gateway(jt808.app())
    peer = server.connect()
    peer.send(frame(0x0002, b"", terminal))
    peer.read(len(reply(0x0002, terminal)))
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.command, terminal, "停")
        expected = frame(0x8300, flags + b"\xcd\xa3", terminal, 1)
        assert peer.read(len(expected)) == expected
        for answer in b"\0\2\x83\0\1", b"\0\1\x83\0" + result:
            peer.send(frame(0x0001, answer, terminal))
        assert said in (job.result().get("result") or job.result()["error"])
    assert "too long" in server.command(terminal, "x" * 1023)["error"]
