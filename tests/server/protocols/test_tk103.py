import pytest

from bucketwheel.server import Damaged
from bucketwheel.server.protocols import tk103
from support.framer_models import outcome
from support.protocols import commanding, frames_however_split

ID = "012345678901"
PLACE = (1714979289, 51.5, -0.125)
FIX = b"240506A5130.0000N00007.5000W036.0070809"
TAIL = b"270.0001000000L000003E8"

POSITION = b"(012345678901BR00" + FIX + TAIL + b")"
LOGIN = b"(012345678901BP05000012345678901" + FIX + TAIL + b")"
ALARM = b"(012345678901BO012" + FIX + TAIL + b")"
HEARTBEAT = b"(012345678901BP00000012345678901HSO)"
COMMAS = b"(123456789012345,DW30,060524,A,5130.0000N,7.5000W,36.0,070809,270.0,20,9)"
SAMPLES = [POSITION, LOGIN, ALARM, HEARTBEAT, COMMAS]


def place(reading):
    return reading.time, reading.latitude, reading.longitude


def test_a_position():
    [reading] = tk103.decode(POSITION)
    assert (reading.device, reading.kind, place(reading)) == (ID, "position", PLACE)
    assert reading.data == {
        "event": "BR00",
        "speed": 36,
        "course": 270,
        "on_battery": False,
        "ignition": True,
        "odometer": 1000,
    }


def test_the_comma_form_has_the_day_first():
    [reading] = tk103.decode(COMMAS)
    assert (reading.device, place(reading)) == ("123456789012345", PLACE)
    assert reading.data == {"event": "DW30", "speed": 36, "course": 270}


@pytest.mark.parametrize(
    ("frame", "device"),
    [
        (LOGIN, ID),
        (POSITION.replace(b"012345678901", b"LORRYNUMBER3"), "LORRYNUMBER3"),
        (POSITION.replace(b"012345678901", b"12345678901"), "12345678901"),
        (POSITION.replace(b"00007.5000W036.0", b"    7.5000W   36"), ID),
        (POSITION.replace(TAIL, b""), ID),
        (POSITION.replace(TAIL, b"odd,\xff"), ID),
        (POSITION.replace(TAIL, TAIL + b"+017.7"), ID),
        (COMMAS.replace(b"123456789012345,DW30", b"012345678901,BP05"), ID),
    ],
)
def test_other_layouts(frame, device):
    [reading] = tk103.decode(frame)
    assert (reading.device, place(reading), reading.data["speed"]) == (device, PLACE, 36)


@pytest.mark.parametrize(("digit", "alarm"), [(b"2", "sos"), (b"6", "fence_out"), (b"9", 9)])
def test_an_alarm(digit, alarm):
    [reading] = tk103.decode(ALARM.replace(b"BO012", b"BO01" + digit))
    assert (reading.kind, reading.data["alarm"], place(reading)) == ("alarm", alarm, PLACE)


def test_what_has_no_fix():
    [void] = tk103.decode(POSITION.replace(b"A5130", b"V5130"))
    assert (void.latitude, void.data["latitude"]) == (None, 51.5)
    assert tk103.decode(b"(123456789012345,ZC20,060524,070809,6,421)")[0].kind == "status"
    assert tk103.decode(b"(012345678901BQ81,ALARM,1)")[0].kind == "unknown"
    assert tk103.decode(POSITION[:40] + b")")[0].kind == "unknown"
    assert tk103.decode(HEARTBEAT) == []
    with pytest.raises(Damaged):
        tk103.decode(b"(0123456789012345678)")


def test_noise_and_a_cut_frame_hold_up_nothing():
    data = b")((x" + POSITION[:30] + POSITION + b"\r\n" + COMMAS + b"(0123"
    assert frames_however_split(tk103.FRAMING, data) == [POSITION, COMMAS]


def test_a_frame_past_the_limit_is_noise():
    longest = POSITION[:-1].ljust(tk103.FRAMING.max_size - 1, b"0") + b")"
    data = longest + longest[:-1] + b"0)" + POSITION
    assert outcome(tk103.FRAMING, [data]) == ([longest, POSITION], 0)


def test_a_datagram_is_cut_into_frames_and_noise():
    datagram = b"x" + POSITION + b"\r\n(1" + COMMAS[:-1]
    assert tk103.FRAMING.cut_datagram(datagram) == ([POSITION, COMMAS[:-1]], b"x(1")


def test_one_connection_may_carry_several_devices(gateway):
    server = gateway(tk103.app())
    replies = server.converse(LOGIN, COMMAS, POSITION, HEARTBEAT)
    assert replies == b"(012345678901AP05)(012345678901AP01HSO)"
    devices = sorted(each.device for each in server.readings(at_least=3))
    assert devices == [ID, ID, "123456789012345"]


def test_over_udp(gateway):
    server = gateway(tk103.app(), transport="udp")
    peer = server.connect_udp()
    peer.send(b"noise")
    assert peer.ask(POSITION + LOGIN) == b"(012345678901AP05)"
    assert [each.payload for each in server.readings()] == [POSITION, LOGIN]


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_a_routine_position_is_not_a_commands_answer(gateway, transport):
    server = gateway(tk103.app(), transport=transport)
    peer = server.connect() if transport == "tcp" else server.connect_udp()
    read = peer.read if transport == "tcp" else lambda size: peer.read()
    peer.send(HEARTBEAT)
    read(21)
    answer = POSITION.replace(b"BR00", b"BP04")
    with commanding(server, ID, "AP00") as job:
        assert read(18) == b"(012345678901AP00)"
        peer.send(POSITION + answer)
    assert job.result()["result"] == answer.decode()
    assert {each.payload for each in server.readings(at_least=2)} == {POSITION, answer}


def test_a_heartbeat_with_a_position_is_a_position():
    (reading,) = tk103.decode(COMMAS.replace(b"DW30", b"BP00"))
    assert place(reading) == PLACE
    assert tk103.decode(b"(123456789012345,BP00,HSO)") == []
