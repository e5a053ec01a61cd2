import logging
import zlib
from contextlib import closing

import pytest

from bucketwheel.server import Damaged, Listener, StartupError
from bucketwheel.server.protocols import h02, wialon
from support.peer import Peer
from support.protocols import crc16, frames_however_split

ID = "123456789012345"
PLACE = (1714979289, 51.5, -0.125)
SHORT = b"060524;070809;5130.0000;N;00007.5000;W;36;270;20;9"
FULL = SHORT + ";0.8;5;NA;14.7,0.5;00AB;count:1:-5,fuel:2:45.8,заряд:3:a:b;c,speed:1:x".encode()


def old(kind, body=b""):
    return b"#%b#%b\r\n" % (kind, body)


def new(kind, body, style=b"%04X"):
    body += b"|" if kind == b"B" else b";"
    return old(kind, body + style % crc16(body, 0xA001))


def compressed(packet):
    packed = zlib.compress(packet)
    return b"\xff" + len(packed).to_bytes(2, "little") + packed


def place(reading):
    return reading.time, reading.latitude, reading.longitude


LOGIN = new(b"L", b"2.0;123456789012345;secret")
OLD_LOGIN = old(b"L", b"123456789012345;secret")
BATCH = SHORT + b"|" + FULL
SAMPLES = [
    *(LOGIN, OLD_LOGIN, old(b"P"), old(b"M", b"hello"), compressed(old(b"D", FULL))),
    *(old(b"SD", SHORT), old(b"D", FULL), old(b"B", BATCH)),
]


def test_a_full_position():
    [reading] = wialon.decode(new(b"D", FULL), ID, "2.0")
    assert (reading.device, reading.kind, place(reading)) == (ID, "position", PLACE)
    assert reading.data == {
        "speed": 36,
        "course": 270,
        "altitude": 20,
        "satellites": 9,
        "hdop": 0.8,
        "inputs": 5,
        "adc": [14.7, 0.5],
        "ibutton": "00AB",
        "parameters": {"count": -5, "fuel": 45.8, "заряд": "a:b;c", "speed": "x"},
    }


def test_a_batch_has_a_payload_for_each_reading():
    for readings in wialon.decode(old(b"B", BATCH)), wialon.decode(new(b"B", BATCH), "", "2.0"):
        assert [(each.payload, place(each)) for each in readings] == [(SHORT, PLACE), (FULL, PLACE)]
    too_long = old(b"B", b"x|" * (wialon.MAX_BATCH + 1))
    assert [each.payload for each in wialon.decode(too_long)] == [too_long]


@pytest.mark.parametrize("satellites", [b"2", b"NA", b""])
def test_a_fix_needs_three_satellites(satellites):
    [reading] = wialon.decode(old(b"SD", SHORT[:-1] + satellites))
    assert (reading.latitude, reading.data["latitude"]) == (None, 51.5)


def test_what_has_no_position():
    [absent] = wialon.decode(old(b"D", b"NA;" * 15 + b"SOS:1:1"))
    assert (absent.kind, absent.data["alarm"], absent.time) == ("alarm", "sos", absent.received_at)
    assert wialon.decode(old(b"M", b"hi\0"))[0].data == {"text": "hi\ufffd"}
    for frame in old(b"SD", b"1;2"), old(b"SD", SHORT.replace(b"N", b"?")), old(b"I", b"1"):
        assert wialon.decode(frame)[0].kind == "unknown"
    assert wialon.decode(old(b"P"), version="2.0") == wialon.decode(LOGIN) == []


def test_a_crc_is_compared_as_a_number():
    assert wialon.decode(b"#SD#" + SHORT + b";7525", version="2.0")
    assert wialon.decode(new(b"SD", SHORT, b"0x%x"), version="2.0")
    with pytest.raises(Damaged, match="CRC"):
        wialon.decode(b"#SD#" + SHORT + b";7524", version="2.0")


def test_without_a_login_the_crc_tells_the_version():
    assert (
        wialon.unpack(new(b"D", FULL), "").body == wialon.unpack(old(b"D", FULL), "").body == FULL
    )


def test_decompression_is_bounded():
    with pytest.raises(Damaged, match="decompresses to over"):
        wialon.decode(compressed(old(b"M", bytes(1 << 20))))


def test_noise_holds_up_nothing():
    frames = [LOGIN, compressed(old(b"P")), old(b"M", b"#D#\xff")]
    assert frames_however_split(wialon.FRAMING, b"x\xff##\n".join([b"", *frames, b""])) == frames


@pytest.mark.parametrize(("login", "packet"), [(LOGIN, new), (OLD_LOGIN, old)])
def test_a_session(gateway, login, packet):
    server = gateway(wialon.app(password="secret"))
    replies = server.converse(
        *(login, packet(b"SD", SHORT), packet(b"SD", SHORT), compressed(packet(b"D", FULL))),
        *(packet(b"B", BATCH), old(b"P"), packet(b"M", b"hi"), packet(b"D", b"odd"), login),
    )
    assert replies == b"#AL#1 #ASD#1 #ASD#1 #AD#1 #AB#2 #AP# #AM#1 #AD#1 #AL#1 ".replace(
        b" ", b"\r\n"
    )
    kinds = [each.kind for each in server.readings() if each.device == ID]
    assert kinds == ["position"] * 4 + ["status", "unknown"]


def test_a_bad_crc_gets_its_code_and_holds_up_nothing(gateway):
    server = gateway(wialon.app())
    damaged = [new(kind, SHORT).replace(b"270", b"271") for kind in (b"SD", b"D", b"B", b"M")]
    replies = server.converse(LOGIN, *damaged, new(b"SD", SHORT))
    assert replies.split() == b"#AL#1 #ASD#13 #AD#16 #AB# #AM#01 #ASD#1".split()
    assert len(server.readings()) == 1
    server.expect(discarded_frames=4)


@pytest.mark.parametrize(
    ("options", "frames", "replies"),
    [
        ({"admit": lambda id: False}, LOGIN, b"#AL#0"),
        ({"password": "other"}, LOGIN, b"#AL#01"),
        ({}, LOGIN.replace(b"345", b"346"), b"#AL#10"),
        ({}, old(b"L", b";secret"), b"#AL#0"),
        ({}, old(b"P"), b"#AL#0"),
        ({}, OLD_LOGIN + OLD_LOGIN.replace(b"345", b"346"), b"#AL#1 #AL#0"),
    ],
)
def test_after_a_refused_login_nothing_is_stored(gateway, caplog, options, frames, replies):
    caplog.set_level(logging.DEBUG, "bucketwheel")
    server = gateway(wialon.app(**options))
    assert server.converse(frames + old(b"SD", SHORT)).split() == replies.split()
    assert server.readings() == []
    assert "secret" not in caplog.text


def test_a_datagram_names_its_device_and_version(gateway):
    server = gateway(wialon.app(), transport="udp")
    peer = server.connect_udp()
    peer.send(old(b"SD", SHORT))
    assert peer.ask(b"one" + old(b"SD", SHORT)[:-2]) == b"#ASD#1\r\n"
    assert peer.ask(compressed(b"2.0;two" + new(b"D", FULL))) == b"#AD#1\r\n"
    assert peer.ask(b"2.0;two" + old(b"D", FULL)) == b"#AD#16\r\n"
    assert [(each.device, place(each)) for each in server.readings()] == [
        ("one", PLACE),
        ("two", PLACE),
    ]


def test_a_datagram_cannot_get_round_the_password(gateway):
    server = gateway(wialon.app(password="secret"), transport="udp")
    server.connect_udp().send(b"one" + old(b"SD", SHORT))
    server.expect(discarded_frames=1)
    assert server.readings() == []


def test_an_open_port_cannot_write_as_a_device_that_gave_the_password(gateway):
    apps = wialon.app(password="secret"), h02.app()
    server = gateway([Listener(app, port=0) for app in apps])
    assert server.connect().ask(LOGIN.rstrip(b"\n")).startswith(b"#AL#1")
    with closing(Peer(server.server.ports[1])) as stranger:
        stranger.send(b"*HQ,%b,NBR,070809#" % ID.encode())
        stranger.finish()
    assert server.readings() == []


def test_a_second_login_sets_the_version_again(gateway):
    server = gateway(wialon.app())
    damaged = new(b"SD", SHORT).replace(b"5130", b"5131")
    replies = server.converse(OLD_LOGIN, LOGIN, damaged, new(b"SD", SHORT))
    assert replies.split() == [b"#AL#1", b"#AL#1", b"#ASD#13", b"#ASD#1"]


def test_two_packets_in_a_datagram_are_not_read_as_one_position():
    datagram = (ID.encode() + old(b"SD", SHORT)) * 2
    assert [(x.kind, x.payload) for x in wialon.decode(datagram)] == [("unknown", datagram)]


def test_a_damaged_login_is_not_logged_when_it_is_compressed(gateway, caplog):
    packed = zlib.compress(LOGIN.replace(b"secret", b"secret!"), level=0)  # It stays readable.
    server = gateway(wialon.app())
    server.converse(LOGIN, b"\xff" + len(packed).to_bytes(2, "little") + packed)
    assert "its CRC is wrong" in caplog.text
    assert "secret" not in caplog.text


def test_the_password_is_checked():
    with pytest.raises(StartupError, match="password must be text"):
        wialon.app(password=1234)


def test_a_command_is_a_message_to_the_driver(gateway):
    server = gateway(wialon.app())
    peer = server.connect()
    assert peer.ask(LOGIN.removesuffix(b"\n")) == b"#AL#1\r"
    [device] = server.server._engine.registry.devices()
    assert server.command(device.id, "Come back")["result"] == "sent"
    assert peer.read_line() == b"#M#Come back\r"
    assert "one line" in server.command(device.id, "a\r\n#AL#0")["error"]
