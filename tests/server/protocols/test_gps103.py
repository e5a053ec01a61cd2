from contextlib import closing

import pytest

from bucketwheel.server import Damaged
from bucketwheel.server.protocols import gps103
from bucketwheel.server.sinks.failed import FailedStore, FrameFilter
from support.protocols import commanding, frames_however_split
from support.waiting import eventually

IMEI = "123456789012345"
TIME = 1714979289


def report(event=b"tracker", local=b"2405052308", clock=b"070809.000", tail=b",19.44,270.00"):
    start = b"imei:123456789012345,%b,%b,,F,%b" % (event, local, clock)
    return start + b",A,5130.0000,N,00007.5000,W" + tail + b";"


LOGIN = b"##,imei:123456789012345,A;"
HEARTBEAT = b"123456789012345;"
NO_FIX = b"imei:123456789012345,help me,2405052308,,L,,,1a,,ff,,,;"
POSITION = report(tail=b",19.44,270.00,20,1,0,45.1%,,")
SAMPLES = [LOGIN, HEARTBEAT, POSITION, NO_FIX, report(b"acc on", b"24/05/06 09:08")]


def test_a_position():
    [reading] = gps103.decode(POSITION)
    assert (reading.device, reading.kind, reading.payload) == (IMEI, "position", POSITION)
    assert (reading.time, reading.latitude, reading.longitude) == (TIME, 51.5, -0.125)
    assert reading.data == {
        "event": "tracker",
        "speed": 36.003,
        "course": 270,
        "altitude": 20,
        "ignition": True,
        "door": False,
    }


@pytest.mark.parametrize(
    ("local", "clock", "expected"),
    [
        (b"2405052308", b"070809", TIME),
        (b"240506150809", b"070809.5", TIME + 0.5),
        (b"24/05/06 07:08", b"070809.00", TIME),
        (b"2405070308", b"190809", TIME + 12 * 3600),
        (b"2405060708", b"", None),
    ],
)
def test_the_day_is_the_one_nearest_to_the_local_time(local, clock, expected):
    [reading] = gps103.decode(report(local=local, clock=clock))
    assert (reading.time, reading.latitude) == (expected, 51.5)


@pytest.mark.parametrize("tail", [b"", b",,", b",odd,\xff\0,,x"])
@pytest.mark.parametrize("event", [b"", b"T:+28.0", b"001"])
def test_no_event_or_tail_costs_the_position(event, tail):
    [reading] = gps103.decode(report(event, tail=tail))
    assert (reading.kind, reading.latitude) == ("position", 51.5)


def test_events():
    assert gps103.decode(report(b"ac alarm"))[0].data["alarm"] == "power_cut"
    assert gps103.decode(report(b"door alarm"))[0].data["alarm"] == "door alarm"
    assert gps103.decode(report(b"acc off"))[0].data["ignition"] is False


def test_what_has_no_fix():
    [cell] = gps103.decode(NO_FIX)
    assert (cell.kind, cell.latitude) == ("alarm", None)
    assert cell.data == {"event": "help me", "alarm": "sos", "lac": 26, "cell": 255}
    [void] = gps103.decode(POSITION.replace(b",A,", b",V,"))
    assert (void.latitude, void.data["latitude"]) == (None, 51.5)
    assert gps103.decode(b"imei:123456789012345,help me,;")[0].data["alarm"] == "sos"
    assert gps103.decode(b"imei:123456789012345,OBD,2405052308,1,2;")[0].kind == "unknown"
    assert gps103.decode(LOGIN) == gps103.decode(HEARTBEAT) == []
    with pytest.raises(Damaged):
        gps103.decode(b"123456789012345,what;")


def test_endings_noise_and_a_heartbeat_joined_to_a_report():
    frames = [LOGIN, HEARTBEAT, POSITION[:-1] + b"\r", POSITION[:-1] + b"*", POSITION]
    data = b"#12;" + b"\n".join(frames[:-1]) + HEARTBEAT[:-1] + POSITION
    assert frames_however_split(gps103.FRAMING, data) == frames


def test_replies(gateway):
    server = gateway(gps103.app())
    replies = server.converse(LOGIN, POSITION, HEARTBEAT, NO_FIX)
    assert replies == b"LOADON**,imei:123456789012345,E;"
    assert [each.payload for each in server.readings()] == [POSITION, NO_FIX]


def test_over_udp(gateway):
    server = gateway(gps103.app(), transport="udp")
    peer = server.connect_udp()
    assert peer.ask(LOGIN) == b"LOAD"
    peer.send(POSITION[:-1])
    assert peer.ask(HEARTBEAT[:-1]) == b"ON"
    assert [each.time for each in server.readings()] == [TIME]


@pytest.mark.parametrize(("text", "event"), [("J", b"jt"), ("C,30s", b"tracker")])
def test_a_command(gateway, text, event):
    server = gateway(gps103.app())
    peer = server.connect()
    peer.send(LOGIN)
    peer.read(4)
    line = b"**,imei:123456789012345,%b;" % text.encode()
    with commanding(server, IMEI, text) as job:
        assert peer.read(len(line)) == line
        peer.send(report(b"move") + report(event))
    assert job.result()["result"] == report(event).decode()
    assert len(server.readings(at_least=2)) == 2


def test_an_answer_that_fails_is_kept_as_failed(gateway):
    server = gateway(gps103.app(on_reading=lambda device, reading: 1 / 0))
    peer = server.connect()
    peer.send(LOGIN)
    peer.read(4)
    with commanding(server, IMEI, "B"):
        peer.read(len(b"**,imei:123456789012345,B;"))
        peer.send(report())
    with closing(FailedStore(server.data_dir)) as failed:
        eventually(lambda: [each.frame for each in failed.page(FrameFilter(), 0)] == [report()])
