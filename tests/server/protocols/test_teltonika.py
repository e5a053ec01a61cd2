import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.server import Damaged, StartupError
from bucketwheel.server.protocols import teltonika
from bucketwheel.server.protocols.teltonika import FRAMING, decode
from support.framer_models import outcome
from support.protocols import assert_storable, crc16, frames_however_split, mutations

IMEI = "123456789012345"
LOGIN = b"\x00\x0f" + IMEI.encode()
ADMITTED = b"\x01"
WHEN = 1714979289  # 2024-05-06 07:08:09 UTC
HEAD = {"speed": 36, "course": 270, "altitude": -20, "satellites": 9}


def record(codec=8, io=(), *, ms=WHEN * 1000, satellites=9, priority=0, event=0, fifth=b""):
    """`io` holds (size, id, value)."""
    id_size, count_size = {8: (1, 1), 0x8E: (2, 2), 16: (2, 1)}[codec]
    data = struct.pack(">QBiihHBH", ms, priority, -1250000, 515000000, -20, 270, satellites, 36)
    data += event.to_bytes(id_size) + b"\5" * (codec == 16) + len(io).to_bytes(count_size)
    for size in 1, 2, 4, 8:
        group = [id.to_bytes(id_size) + value.to_bytes(size) for of, id, value in io if of == size]
        data += len(group).to_bytes(count_size) + b"".join(group)
    return data + (fifth or b"\0\0" * (codec == 0x8E))


def body(*records, codec=8):
    return bytes([codec, len(records)]) + b"".join(records) + bytes([len(records)])


def packet(body):
    return bytes(4) + len(body).to_bytes(4) + body + crc16(body, 0xA001).to_bytes(4)


def track(count):
    return packet(body(*(record(ms=(WHEN + second) * 1000) for second in range(count))))


def datagram(body, ids=b"\xca\xfe\x01\x07", login=LOGIN):
    return (len(ids + login + body)).to_bytes(2) + ids + login + body


def text(codec, type, payload):
    return packet(bytes([codec, 1, type]) + len(payload).to_bytes(4) + payload + b"\1")


def counts(*numbers):
    return b"".join(number.to_bytes(4) for number in numbers)


IO = [(1, 239, 1), (1, 240, 0), (1, 200, 255), (2, 66, 12345), (4, 16, 70000), (8, 11, 2**64 - 1)]
NAMED_IO = {"ignition": True, "moving": False, "200": 255, "supply": 12.345, "odometer": 70000}
SIZED = b"\0\2" + b"\1\0\0\x11WVWZZZ1JZXW000001" + b"\1\x81\0\3\0\xff\x01"
SAMPLES = [
    LOGIN,
    track(2),
    *(packet(body(record(codec, IO), codec=codec)) for codec in (8, 0x8E, 16)),
    packet(body(record(0x8E, IO, fifth=SIZED), codec=0x8E)),
    text(12, 6, b"Ver:03.25"),
    text(13, 6, WHEN.to_bytes(4) + b"card 7"),
    text(14, 6, bytes.fromhex("0" + IMEI) + b"ok"),
]


def only(record, codec=8):
    [reading] = decode(packet(body(record, codec=codec)), IMEI)
    return reading


def test_the_crc_of_these_tests_gives_its_check_value():
    assert crc16(b"123456789", 0xA001) == 0xBB3D


@pytest.mark.parametrize("codec", [8, 0x8E, 16])
def test_a_record_of_each_codec(codec):
    sent = record(codec, IO, ms=WHEN * 1000 + 250, priority=1, event=239)
    reading = only(sent, codec)
    assert (reading.device, reading.payload, reading.protocol) == (IMEI, sent, "teltonika")
    assert (reading.kind, reading.time) == ("position", WHEN + 0.25)
    assert (reading.latitude, reading.longitude) == (51.5, -0.125)
    more = {"11": 2**64 - 1, "priority": 1, "event": 239} | (
        {"generation": 5} if codec == 16 else {}
    )
    assert reading.data == HEAD | NAMED_IO | more
    assert reading.data["ignition"] is True


@pytest.mark.parametrize(
    ("value", "named"),
    [
        ((2, 17, 0xFFF6), {"acceleration_x": -10}),
        ((2, 25, 0xFF38), {"temperature1": -2.0}),
        ((2, 67, 4100), {"battery": 4.1}),
        ((2, 182, 7), {"hdop": 0.7}),
        ((8, 78, 0x01020304050607F8), {"ibutton": "f807060504030201"}),
        ((1, 253, 2), {"253": 2, "alarm": "harsh_braking"}),
        ((1, 253, 0), {"253": 0}),
        ((4, 65535, 7), {"65535": 7}),
    ],
)
def test_a_value_gets_its_name_and_unit(value, named):
    assert only(record(0x8E, [value]), 0x8E).data == HEAD | named


def test_values_of_any_length():
    data = only(record(0x8E, fifth=SIZED), 0x8E).data
    assert data == HEAD | {"vin": "WVWZZZ1JZXW000001", "385": "00ff01"}
    assert only(record(fifth=b"\1\x09" + bytes(range(16)))).data["9"] == bytes(range(16)).hex()


def test_a_panic_is_an_alarm():
    reading = only(record(priority=2))
    assert (reading.kind, reading.data["alarm"], reading.latitude) == ("alarm", "sos", 51.5)


def test_without_a_fix_the_coordinates_are_only_in_data():
    stale, fixed = decode(packet(body(record(satellites=0), record())))
    assert (stale.latitude, stale.longitude, fixed.latitude) == (None, None, 51.5)
    assert (stale.data["latitude"], stale.data["longitude"]) == (51.5, -0.125)


def test_a_time_that_no_store_takes_does_not_cost_the_position():
    reading = only(record(ms=2**64 - 1))
    assert (reading.time, reading.latitude) == (None, 51.5)


def test_text_is_kept_as_a_status():
    texts = [(each.kind, each.time, each.data) for one in SAMPLES[-3:] for each in decode(one)]
    assert texts == [
        ("status", None, {"text": "Ver:03.25"}),
        ("status", WHEN, {"text": "card 7"}),
        ("status", None, {"text": "ok"}),
    ]
    assert decode(text(12, 6, b"a\0\xff"))[0].data == {"text": "a\ufffd\ufffd"}


def test_decode_takes_a_login_and_a_datagram():
    assert decode(LOGIN) == []
    assert [(each.device, each.time) for each in decode(datagram(body(record())))] == [(IMEI, WHEN)]


@pytest.mark.parametrize(
    "frame",
    [b"", track(1)[:-1] + b"?", track(1) + b"\0", datagram(body(record()))[:-1], LOGIN[:-1]],
)
def test_decode_refuses_what_is_damaged(frame):
    with pytest.raises(Damaged):
        decode(frame)


def test_any_body_with_a_right_crc_gives_readings_that_can_be_stored():
    for each in mutations([sample[8:-4] for sample in SAMPLES[1:]], 2000, random.Random(1)):
        if len(each) >= 3 and (readings := decode(packet(each))):
            assert_storable(readings)


def test_frames_are_found_among_keepalives_and_noise_however_they_are_split():
    stream = b"\xff" + b"\xff\xff".join(SAMPLES) + b"AT\r\n\0" + track(1) + LOGIN
    assert frames_however_split(FRAMING, stream) == [*SAMPLES, track(1), LOGIN]


@pytest.mark.parametrize("start", [b"G", b"\x78\x78", b"\0\x26", b"\0\x0fabc"])
def test_another_protocol_is_refused_at_its_first_wrong_byte(start):
    assert outcome(FRAMING, [start + LOGIN]) == ([], "refused")


def test_each_kind_is_stored_and_only_records_get_a_count(gateway):
    server = gateway(teltonika.app())
    replies = server.converse(b"\xff" + b"\xff".join(SAMPLES), LOGIN, track(40))
    assert replies == ADMITTED + counts(2, 1, 1, 1, 1) + ADMITTED + counts(40)
    readings = server.readings()
    assert [each.kind for each in readings] == ["position"] * 6 + ["status"] * 3 + ["position"] * 40
    assert {each.device for each in readings} == {IMEI}
    assert readings[2].data == HEAD | NAMED_IO | {"11": 2**64 - 1}
    server.expect(discarded_bytes=0, errors=0)


def test_a_damaged_packet_is_asked_for_again_and_stored_once(gateway):
    server = gateway(teltonika.app())
    damaged, damaged_text = track(1)[:-1] + b"?", text(12, 6, b"ok")[:-1] + b"?"
    replies = server.converse(LOGIN, damaged, damaged_text, track(1), track(1))
    assert replies == ADMITTED + counts(0, 1, 1)
    assert len(server.readings()) == 1
    server.expect(discarded_frames=2)


def test_the_same_text_twice_is_two_events(gateway):
    server = gateway(teltonika.app())
    server.converse(LOGIN + text(12, 6, b"card 7") * 2)
    assert len(server.readings()) == 2


def test_what_cannot_be_decoded_is_stored_whole_and_acknowledged(gateway):
    server = gateway(teltonika.app())
    largest = body(bytes(32 * 1024 - 3))
    odd = body(b"GH3000", codec=7), body(record()[:-1]), body(record() + b"??"), largest
    frames = [packet(each) for each in (*odd, body(record())[:-1] + b"\2")]
    assert server.converse(LOGIN, *frames) == ADMITTED + counts(1) * 5
    assert [(each.kind, each.payload) for each in server.readings()] == [
        ("unknown", frame) for frame in frames
    ]


def test_a_refused_tracker_is_told_and_its_data_is_not_stored(gateway):
    server = gateway(teltonika.app(admit=lambda id: id == IMEI))
    for first in b"\x00\x0f" + b"9" * 15, track(2):
        peer = server.connect()
        peer.send(first + track(1))
        assert peer.read_to_end() == b"\x00"
    assert server.readings() == []


def test_a_second_login_as_another_tracker_closes_the_connection(gateway):
    server = gateway(teltonika.app())
    peer = server.connect()
    peer.send(LOGIN + b"\x00\x0f" + b"9" * 15 + track(1))
    assert peer.read_to_end() == ADMITTED + b"\x00"
    assert server.readings() == []


def test_an_absurd_length_closes_after_the_packet_before_it(gateway, caplog):
    peer = gateway(teltonika.app()).connect()
    peer.send(LOGIN + track(1) + bytes(4) + b"\x7f\xff\xff\xff")
    assert peer.read_to_end() == ADMITTED + counts(1)
    assert "longer than the limit of 32780 bytes" in caplog.text


def test_a_cut_packet_is_not_stored(gateway):
    server = gateway(teltonika.app())
    assert server.converse(LOGIN, track(1), track(2)[:-3]) == ADMITTED + counts(1)
    assert len(server.readings()) == 1


def test_a_datagram_is_acknowledged_with_its_ids_and_stored_once(gateway):
    server = gateway(teltonika.app(), transport="udp")
    peer, records = server.connect_udp(), body(record(), record(io=IO))
    assert peer.ask(datagram(records)) == bytes.fromhex("0005 cafe 01 07 02")
    assert peer.ask(datagram(records, b"\0\0\1\x08")) == bytes.fromhex("0005 0000 01 08 02")
    assert [(each.device, each.latitude) for each in server.readings()] == [(IMEI, 51.5)] * 2
    assert "only over TCP" in server.command(IMEI, "getinfo")["error"]


def test_a_damaged_or_refused_datagram_gets_no_reply(gateway):
    server = gateway(teltonika.app(admit=lambda id: id == IMEI), transport="udp")
    peer, records = server.connect_udp(), body(record())
    stranger = datagram(records, login=b"\x00\x0f" + b"9" * 15)
    for each in datagram(records)[:-1], stranger, track(1), LOGIN:
        peer.send(each)
    assert peer.ask(datagram(records, b"\0\1\1\2")) == bytes.fromhex("0005 0001 01 02 01")
    assert len(server.readings()) == 1
    server.expect(discarded_frames=4, errors=0)


@pytest.mark.parametrize(
    ("codec", "type", "outcome"),
    [(12, 6, {"result": "RTC:7"}), (14, 6, {"result": "RTC:7"}), (14, 0x11, {"state": "failed"})],
)
def test_a_command_waits_for_its_answer_while_records_flow(gateway, codec, type, outcome):
    server = gateway(teltonika.app(command_codec=codec))
    peer, imei = server.connect(), bytes.fromhex("0" + IMEI) * (codec == 14)
    peer.send(LOGIN)
    assert peer.read(1) == ADMITTED
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.command, IMEI, "getinfo")
        expected = text(codec, 5, imei + b"getinfo")
        assert peer.read(len(expected)) == expected
        damaged = text(codec, 6, imei + b"no")[:-1] + b"?"
        peer.send(track(1) + damaged + text(codec, type, imei + b"RTC:7" * (type == 6)))
        assert outcome.items() <= job.result().items()
    assert peer.finish() == counts(1)


def test_a_wrong_command_codec_is_refused():
    with pytest.raises(StartupError, match="command_codec must be 12 or 14, not 13"):
        teltonika.app(command_codec=13)
