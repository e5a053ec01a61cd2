import re

import pytest

from bucketwheel.fastcore import FrameStream
from bucketwheel.server import Damaged, StartupError
from bucketwheel.server.protocols import h02
from bucketwheel.server.protocols.text_framers import H02Framer
from support.protocols import commanding, frames_however_split

ID = "1234567890"
PLACE = (1714979289, 51.5, -0.125)
FIX = b"070809,A,5130.0000,N,00007.5000,W,019.44,270,060524"


def frame(kind, *fields):
    return b",".join([b"*HQ,1234567890", kind, *fields]) + b"#"


POSITION = frame(b"V1", FIX, b"FFFFFFFF")
ANSWER = frame(b"V4", b"S20", b"DONE", b"130305", FIX, b"FFFFFBFF")
HEARTBEAT = frame(b"HTBT", b"100")
BINARY = bytes.fromhex("24 1234567890 070809 060524 51300000 06 0000750006 019270 ffffffff")
SAMPLES = [POSITION, ANSWER, HEARTBEAT, BINARY, frame(b"NBR", b"070809", b"234")]


def place(reading):
    return reading.time, reading.latitude, reading.longitude


def test_a_text_position():
    [reading] = h02.decode(POSITION)
    assert (reading.device, reading.kind, place(reading)) == (ID, "position", PLACE)
    assert reading.data == {"speed": 36.003, "course": 270, "status": 2**32 - 1, "ignition": True}


def test_a_binary_position():
    [reading] = h02.decode(BINARY)
    assert (reading.device, reading.kind, place(reading)) == (ID, "position", PLACE)
    assert (reading.data["speed"], reading.data["course"]) == (35.188, 270)
    assert (reading.data["battery_level"], reading.data["ignition"]) == (6, True)
    [south_east] = h02.decode(BINARY.replace(b"\x00\x06\x01", b"\x00\x0a\x01"))
    assert place(south_east)[1:] == (-51.5, 0.125)


@pytest.mark.parametrize(
    "data",
    [
        ANSWER,
        frame(b"V19", FIX, b"", b"+4400", b"8944", b"FFFFFBFF"),
        frame(b"V5", FIX, b"fffffbff", b"more").replace(b"HQ", b"th"),
        frame(b"V1", b"070809,A,5130.0000,N,7.5000,W,  3.34,odd,95,060524,FFFFFBFF"),
    ],
)
def test_other_layouts(data):
    [reading] = h02.decode(data)
    assert (place(reading), reading.data["ignition"]) == (PLACE, False)


@pytest.mark.parametrize(
    ("bit", "alarm"), [(0, "shock"), (1, "sos"), (2, "speeding"), (18, "sos"), (19, "power_cut")]
)
def test_an_alarm_is_a_bit_that_is_low(bit, alarm):
    [reading] = h02.decode(frame(b"V1", FIX, b"%08X" % (2**32 - 1 - 2**bit)))
    assert (reading.kind, reading.data["alarm"]) == ("alarm", alarm)


def test_what_has_no_fix():
    for data in POSITION.replace(b",A,", b",V,"), BINARY.replace(b"\x00\x06\x01", b"\x00\x04\x01"):
        [reading] = h02.decode(data)
        assert (reading.latitude, reading.data["latitude"]) == (None, 51.5)
    assert h02.decode(frame(b"V4", b"S20", b"OK"))[0].kind == "status"
    assert h02.decode(frame(b"VP1", b"V", b"234"))[0].kind == "unknown"
    assert h02.decode(POSITION.replace(b",N,", b",,"))[0].kind == "unknown"
    assert h02.decode(HEARTBEAT) == []
    with pytest.raises(Damaged):
        h02.decode(BINARY[:-1])


@pytest.mark.parametrize("tail", [b"", b"\xff\x00\x01", b"\xff\x00$", b"$" + bytes(17) + b"*"])
def test_a_tail_of_any_length_is_passed_over(tail):
    data = (BINARY + tail) * 2 + POSITION + b"\r\n" + BINARY + tail
    assert frames_however_split(h02.FRAMING, data) == [BINARY, BINARY, POSITION, BINARY]


def test_a_binary_position_does_not_wait_for_the_next_frame():
    stream = FrameStream(h02.FRAMING)
    stream.feed(BINARY + b"\xff\x00\x01")
    assert (stream.next_frame(), stream.next_frame(), stream.unfinished) == (BINARY, None, 0)


def test_noise_and_cut_text_hold_up_nothing():
    dollars = frame(b"V4", b"$123456789012345")
    data = b"$GPRMC,*" + POSITION[:30] + BINARY + POSITION[:30] + dollars + b"$\x12"
    assert frames_however_split(h02.FRAMING, data) == [BINARY, dollars]


def test_an_id_of_eight_bytes(gateway):
    long = BINARY[:6] + b"\x12\x34\x5f" + BINARY[6:]
    assert frames_however_split(H02Framer(8), (long + bytes(10)) * 2) == [long, long]
    server = gateway(h02.app(id_bytes=8))
    server.converse(long + bytes(10))
    [reading] = server.readings(at_least=1)
    assert (reading.device, place(reading)) == ("123456789012345", PLACE)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("V4", rb"\*HQ,1234567890,V4,V1,\d{14}#"),
        ("R12", rb"\*HQ,1234567890,R12,\d{6}#"),
        ("none", b""),
    ],
)
def test_replies(gateway, reply, expected):
    server = gateway(h02.app(reply=reply))
    replies = server.converse(BINARY + b"\xff\x00\x01", POSITION, HEARTBEAT)
    assert re.fullmatch(expected + rb"\*HQ,1234567890,HTBT#", replies)
    assert [each.payload for each in server.readings()] == [BINARY, POSITION]
    server.expect(discarded_bytes=0)


def test_over_udp(gateway):
    server = gateway(h02.app(), transport="udp")
    peer = server.connect_udp()
    peer.send(BINARY + b"\xff\x00\x01")
    assert peer.ask(POSITION + b"\r\n").startswith(b"*HQ,1234567890,V4,V1,")
    assert [place(each) for each in server.readings()] == [PLACE, PLACE]


def test_the_position_in_a_commands_answer_is_stored(gateway):
    seen = []
    server = gateway(h02.app(on_reading=lambda device, reading: seen.append(reading.payload)))
    peer = server.connect()
    peer.send(HEARTBEAT)
    peer.read(20)
    with commanding(server, ID, "S20,1,1") as job:
        assert re.fullmatch(rb"\*HQ,1234567890,S20,\d{6},1,1#", peer.read(30))
        peer.send(ANSWER)
    assert job.result()["result"] == ANSWER.decode()
    assert [each.payload for each in server.readings(1)] == seen == [ANSWER]
    assert "printable ASCII" in server.command(ID, "S20#*HQ")["error"]


@pytest.mark.parametrize("options", [{"reply": "V1"}, {"reply": []}, {"id_bytes": 6}])
def test_options_are_checked(options):
    with pytest.raises(StartupError, match=f"h02's {next(iter(options))} must be"):
        h02.app(**options)
