import random
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.server import Damaged
from bucketwheel.server.protocols import ruptela
from bucketwheel.server.protocols.ruptela import FRAMING, decode
from support.protocols import assert_storable, crc16, frames_however_split, mutations

IMEI = "123456789012345"
WHEN = 1714979289  # 2024-05-06 07:08:09 UTC
ACK = bytes.fromhex("0002 64 01 13bc")
HEAD = {"speed": 36, "course": 270.5, "altitude": 20.5, "satellites": 9, "hdop": 1.2, "event": 7}


def sealed(body):
    return len(body).to_bytes(2) + body + crc16(body, 0x8408).to_bytes(2)


def packet(command, payload=b"", imei=IMEI):
    return sealed(int(imei).to_bytes(8) + bytes([command]) + payload)


def record(io=(), *, part=None, seconds=WHEN, latitude=515000000):
    """`io` holds (size, id, value). With a part byte it is a record of command 68."""
    id_size = 1 if part is None else 2
    data = seconds.to_bytes(4) + b"\0" + (b"" if part is None else bytes([part]))
    data += struct.pack(">BiiHHBHB", 0, -1250000, latitude, 205, 27050, 9, 36, 12)
    data += (7).to_bytes(id_size)
    for size in 1, 2, 4, 8:
        group = [id.to_bytes(id_size) + value.to_bytes(size) for of, id, value in io if of == size]
        data += bytes([len(group)]) + b"".join(group)
    return data


def records(command, *records, imei=IMEI):
    return packet(command, bytes([0, len(records)]) + b"".join(records), imei)


IO = [(1, 251, 1), (2, 29, 12345), (4, 65, 70000), (8, 123, 2**63)]
PARTS = [record(IO[:1], part=0x20), record(IO[1:], part=0x21), record([(1, 3000, 5)], part=0x22)]
SAMPLES = [
    records(1, record(IO), record(seconds=WHEN + 1)),
    records(68, *PARTS, record(part=0)),
    packet(16),
    packet(15, b"model"),
    packet(9, b"\1P0301"),
    packet(7, b"version 3"),
    packet(3, b"?"),
]
DATA = HEAD | {"ignition": True, "supply": 12.345, "odometer": 70000, "123": 2**63}


def test_records():
    first, second = decode(SAMPLES[0])
    assert (first.device, first.payload, first.protocol) == (IMEI, record(IO), "ruptela")
    assert (first.kind, first.latitude, first.longitude) == ("position", 51.5, -0.125)
    assert (first.time, first.data, second.time, second.data) == (WHEN, DATA, WHEN + 1, HEAD)


def test_the_parts_of_a_record_are_one_position():
    merged, single = decode(SAMPLES[1])
    assert (merged.payload, merged.data) == (b"".join(PARTS), DATA | {"3000": 5})
    assert single.data == HEAD


def test_parts_whose_first_came_in_another_packet_are_kept():
    later = record(part=0x11, seconds=WHEN + 1)
    readings = decode(records(68, PARTS[1], PARTS[2], PARTS[0], later))
    assert [each.payload for each in readings] == [PARTS[1] + PARTS[2], PARTS[0], later]


def test_without_a_fix_only_the_time_and_the_values_are_kept():
    [reading] = decode(records(1, record(IO[:1], latitude=-(2**31))))
    assert (reading.time, reading.latitude, reading.longitude) == (WHEN, None, None)
    assert reading.data == {"event": 7, "ignition": True}


def test_an_imei_keeps_its_leading_zero():
    assert decode(records(1, record(), imei="013226005507399"))[0].device == "013226005507399"


@pytest.mark.parametrize("frame", [b"", SAMPLES[0][:-1] + b"?", SAMPLES[0] + b"\0", ACK])
def test_decode_refuses_what_is_damaged(frame):
    with pytest.raises(Damaged):
        decode(frame)


def test_any_body_with_a_right_crc_gives_readings_that_can_be_stored():
    for each in mutations([sample[10:-2] for sample in SAMPLES], 2000, random.Random(1)):
        if each and (readings := decode(packet(each[0], each[1:]))):
            assert_storable(readings)


def test_frames_are_found_among_noise_however_they_are_split():
    assert frames_however_split(FRAMING, b"AT\r\n\0\0\xff".join([b"", *SAMPLES, b""])) == SAMPLES


def test_each_kind_is_stored_and_gets_its_reply(gateway):
    server = gateway(ruptela.app())
    replies = [ACK, ACK, *(sealed(bytes([command, 1])) for command in (116, 115, 109))]
    assert server.converse(*SAMPLES) == b"".join(replies)
    readings = server.readings()
    kinds = ["position"] * 4 + ["unknown", "unknown", "status", "unknown"]
    assert [each.kind for each in readings] == kinds
    assert (readings[0].data, readings[6].data) == (DATA, {"text": "version 3"})


def test_records_that_cannot_be_decoded_are_stored_whole_and_acknowledged(gateway):
    server = gateway(ruptela.app())
    frames = [records(1, record()[:-1]), records(68, record(part=0) + b"?")]
    assert server.converse(*frames) == ACK * 2
    assert [each.payload for each in server.readings() if each.kind == "unknown"] == frames


def test_damaged_and_refused_frames_hold_up_no_other_and_a_repeat_is_stored_once(gateway):
    server = gateway(ruptela.app(admit=lambda id: id == IMEI))
    good, peer = records(1, record()), server.connect()
    peer.send(good[:-1] + b"?" + records(1, record(), imei="9" * 15) + good + good)
    assert peer.read(12) == ACK * 2
    assert peer.finish() == b""
    assert len(server.readings()) == 1
    server.expect(discarded_frames=2, errors=0)


def test_a_command_waits_for_its_answer(gateway):
    server = gateway(ruptela.app())
    peer = server.connect()
    peer.send(packet(16))
    peer.read(6)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(server.command, IMEI, "version")
        assert peer.read(12) == sealed(b"\x6cversion")
        peer.send(SAMPLES[0] + packet(7, b"no")[:-1] + b"?" + packet(7, b"3.1"))
        assert job.result()["result"] == "3.1"
    assert peer.finish() == ACK
