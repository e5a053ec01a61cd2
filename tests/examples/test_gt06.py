import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.examples import converse, crc16, load, printed
from support.framer_models import bytewise, outcome, split_at

GT06 = load("gt06")["GT06"]


def packet(kind, content, serial, short_by=0):
    body = bytes([kind]) + content + serial.to_bytes(2)
    start, width = (b"xx", 1) if len(body) < 254 else (b"yy", 2)
    checked = (len(body) + 2 - short_by).to_bytes(width) + body
    return start + checked + crc16(checked, 0x8408, 0xFFFF).to_bytes(2) + b"\r\n"


def heartbeat(serial, **options):
    return packet(0x13, b"\x4b\x04\x03\x00\x01", serial, **options)


LOGIN = packet(0x01, bytes.fromhex("0123456789012345"), 1)
LOGGED_IN = bytes.fromhex("7878 05 01 0001 d9dc 0d0a")
BEAT_5 = bytes.fromhex("7878 05 13 0005 afd5 0d0a")
BEAT_6 = bytes.fromhex("7878 05 13 0006 9d4e 0d0a")
FALSE_START = b"AT\r\nx"  # With the login's own start, it claims 120 bytes.


@pytest.fixture
def server(serve):
    return serve(load("gt06")["app"])


def test_a_false_start_is_given_up_at_the_end(server):
    assert converse(server, FALSE_START + LOGIN) == LOGGED_IN
    server.expect(discarded_bytes=len(FALSE_START), errors=0)


def test_a_false_start_is_given_up_at_the_frame_timeout(serve):
    peer = serve(load("gt06")["app"], frame_timeout=0.1).connect()
    peer.send(FALSE_START + LOGIN)
    assert peer.read(10) == LOGGED_IN
    peer.send(heartbeat(5))
    assert peer.read(10) == BEAT_5


def test_a_length_that_is_short_by_two(server):
    replies = converse(server, LOGIN, heartbeat(5, short_by=2) + heartbeat(6))
    assert replies == LOGGED_IN + BEAT_5 + BEAT_6


def test_a_bad_crc_is_skipped_and_the_connection_kept(server, capsys):
    damaged = heartbeat(5).replace(b"\x4b", b"\x4c")
    peer = server.connect()
    peer.send(LOGIN + damaged + heartbeat(6))
    assert peer.read(20) == LOGGED_IN + BEAT_6
    assert [line["serial"] for line in printed(capsys)] == [6]
    server.expect(discarded_bytes=len(damaged))


def test_all_are_stored_but_only_some_answered(server, capsys):
    position, long = packet(0x12, b"\r\nxx", 2), packet(0x94, bytes(300), 3)
    replies = converse(server, LOGIN + position + long + packet(0x16, b"!", 4) + LOGIN)
    assert replies == LOGGED_IN + packet(0x16, b"", 4) + LOGGED_IN
    first, *rest = printed(capsys)
    assert first == {"imei": "123456789012345", "type": "12", "serial": 2, "content": "0d0a7878"}
    assert [line["type"] for line in rest] == ["94", "16"]


def test_the_first_packet_must_be_a_login(server, capsys):
    assert converse(server, heartbeat(5)) == b""
    assert printed(capsys) == []


def test_what_cannot_be_stored_is_not_acknowledged(server, full_disk):
    assert converse(server, LOGIN + heartbeat(5)) == LOGGED_IN


noise = st.lists(st.sampled_from([b"x", b"y", b"\r\n", b"\0", b"\x05", b"\xff"])).map(b"".join)


@given(st.lists(st.tuples(noise, noise, st.sampled_from([0, 2])), max_size=4), st.data())
def test_every_packet_is_found_in_noise_however_it_is_split(parts, data):
    stream = b"".join(junk + packet(0x12, content, 7, short) for junk, content, short in parts)
    expected = [b"\x12" + content + b"\x00\x07" for _, content, _ in parts], 0
    cuts = data.draw(st.lists(st.integers(0, len(stream))))
    for chunks in [stream], split_at(stream, cuts), bytewise(stream):
        assert outcome(GT06(), chunks) == expected


@pytest.mark.parametrize("size", [0, 250, 251])
def test_encode_picks_the_width_of_the_length(size):
    assert GT06().encode(b"\x80" + bytes(size) + b"\x00\x09") == packet(0x80, bytes(size), 9)
