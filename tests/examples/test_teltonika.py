import pytest

from support.examples import converse, crc16, load, printed
from support.framer_models import split_at

IMEI = "123456789012345"
LOGIN = b"\x00\x0f" + IMEI.encode()
ADMITTED = b"\x01"


def envelope(body):
    return bytes(4) + len(body).to_bytes(4) + body + crc16(body, 0xA001).to_bytes(4)


def packet(count, codec=8):
    records = b"".join(bytes([number, 0xFF]) * 15 for number in range(count))
    return envelope(bytes([codec, count]) + records + bytes([count]))


def counts(*numbers):
    return b"".join(number.to_bytes(4) for number in numbers)


@pytest.fixture
def start(serve, monkeypatch):
    def start(allow=None):
        monkeypatch.delenv("TELTONIKA_ALLOW", raising=False)
        if allow is not None:
            monkeypatch.setenv("TELTONIKA_ALLOW", allow)
        return serve(load("teltonika")["app"])

    return start


def test_the_crc_of_these_tests_gives_its_check_value():
    assert crc16(b"123456789", 0xA001) == 0xBB3D


def test_a_login_and_packets_in_one_write(start, capsys):
    replies = converse(start(), LOGIN + packet(1) + packet(2, codec=0x8E))
    assert replies == ADMITTED + counts(1, 2)
    assert printed(capsys) == [
        {"imei": IMEI, "codec": "08", "count": 1, "data": "00ff" * 15},
        {"imei": IMEI, "codec": "8e", "count": 2, "data": "00ff" * 15 + "01ff" * 15},
    ]


def test_a_long_packet_split_inside_both_lengths(start):
    assert len(packet(40)) == 1215
    chunks = split_at(LOGIN + packet(40), [1, 17, 17 + 6, 17 + 1024])
    assert converse(start(), *chunks) == ADMITTED + counts(40)


def test_keepalives_are_neither_frames_nor_noise(start):
    server = start()
    replies = converse(server, LOGIN, b"\xff", packet(1) + b"\xff\xff" + packet(2), b"\xff")
    assert replies == ADMITTED + counts(1, 2)
    server.expect(frames=2, discarded_bytes=0, errors=0)


@pytest.mark.parametrize(
    "damaged", [packet(1)[:-1] + b"?", envelope(b"\x08\x01.\x02"), envelope(b""), packet(1, 0x77)]
)
def test_a_damaged_packet_is_asked_for_again_and_stored_once(start, capsys, damaged):
    server = start()
    assert converse(server, LOGIN, damaged, packet(1)) == ADMITTED + counts(0, 1)
    assert len(printed(capsys)) == 1
    server.expect(discarded_frames=1)


def test_the_answer_to_a_command_is_stored_and_gets_no_count(start, capsys):
    answer = envelope(b"\x0c\x01\x06\x00\x00\x00\x02ok\x01")
    assert converse(start(), LOGIN + answer + packet(2)) == ADMITTED + counts(2)
    assert [line["codec"] for line in printed(capsys)] == ["0c", "08"]


def test_only_listed_trackers_are_admitted(start, capsys):
    server = start(allow=f"111, {IMEI}\r\n")
    stranger = server.connect()
    stranger.send(b"\x00\x0f" + b"9" * 15 + packet(1))
    assert stranger.read_to_end() == b"\x00"
    stranger.close()
    assert converse(server, LOGIN) == ADMITTED
    assert printed(capsys) == []


def test_an_absurd_length_closes_after_the_packet_before_it(start, caplog):
    peer = start().connect()
    peer.send(LOGIN + packet(1) + bytes(4) + b"\x7f\xff\xff\xff")
    assert peer.read_to_end() == ADMITTED + counts(1)
    assert "length of 2147483647" in caplog.text


def test_a_packet_may_hold_32_kib(start):
    largest = envelope(b"\x08\x01" + bytes(32 * 1024 - 3) + b"\x01")
    assert converse(start(), LOGIN + largest) == ADMITTED + counts(1)


def test_a_cut_packet_is_not_stored(start, capsys):
    assert converse(start(), LOGIN, packet(1), packet(2)[:-3]) == ADMITTED + counts(1)
    assert len(printed(capsys)) == 1


def test_what_cannot_be_stored_is_not_acknowledged(start, full_disk):
    assert converse(start(), LOGIN + packet(1)) == ADMITTED
