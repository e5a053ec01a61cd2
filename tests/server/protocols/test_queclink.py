import pytest

from bucketwheel.server import Damaged, StartupError
from bucketwheel.server.protocols import queclink
from support.protocols import commanding, frames_however_split

IMEI = "123456789012345"
TIME = 1714979289
BLOCK = b"1,36.0,270,20.0,-0.125000,51.500000,20240506070809,0234,0015,001A,00FF,00"


def report(body, start=b"+RESP:GTFRI", head=b"020102,123456789012345", end=b"20240506070815,0001"):
    return b"%b,%b,,%b,%b$" % (start, head, body, end)


POSITION = report(b"0,0,1," + BLOCK + b",90")
SEVERAL = report(b"0,0,3," + b",".join(BLOCK.replace(b"0809", b"080%d" % n) for n in (7, 8, 9)))
HEARTBEAT = b"+ACK:GTHBD,020102,123456789012345,,20240506070815,11F0$"
ANSWER = report(b"RTL,00A1", b"+ACK:GTRTO")
SAMPLES = [POSITION, SEVERAL, HEARTBEAT, ANSWER, report(BLOCK, b"+BUFF:GTSOS")]


def test_a_position():
    [reading] = queclink.decode(POSITION)
    assert (reading.device, reading.kind, reading.payload) == (IMEI, "position", POSITION)
    assert (reading.time, reading.latitude, reading.longitude) == (TIME, 51.5, -0.125)
    assert reading.data == {
        "event": "GTFRI",
        "speed": 36,
        "course": 270,
        "altitude": 20,
        "hdop": 1,
        "mcc": 234,
        "mnc": 15,
        "lac": 26,
        "cell": 255,
    }


def test_each_block_is_a_reading_with_its_own_part_of_the_frame():
    readings = queclink.decode(SEVERAL)
    assert [each.time for each in readings] == [TIME - 2, TIME - 1, TIME]
    assert b"".join(each.payload for each in readings) == SEVERAL
    assert [each.payload.count(b"51.5") for each in readings] == [1, 1, 1]


def test_two_decimals_before_the_send_time_are_no_block():
    assert len(queclink.decode(report(BLOCK + b",7.3,12.5"))) == 1


def test_an_accuracy_of_zero_is_no_fix():
    [reading] = queclink.decode(report(b"0" + BLOCK[1:]))
    assert (reading.latitude, reading.data["latitude"]) == (None, 51.5)


@pytest.mark.parametrize(
    ("frame", "device"),
    [
        (report(BLOCK, head=IMEI.encode()), IMEI),
        (report(BLOCK, head=b"8020040200,A1000000000F9B,VIN12345678901234"), "A1000000000F9B"),
        (report(BLOCK, end=b",0001"), IMEI),
        (report(b",,,,-0.125000,51.500000,20240506070809"), IMEI),
    ],
)
def test_what_is_round_a_block_varies(frame, device):
    [reading] = queclink.decode(frame)
    assert (reading.device, reading.time, reading.latitude) == (device, TIME, 51.5)


def test_other_reports():
    [stored] = queclink.decode(report(BLOCK, b"+BUFF:GTSOS"))
    assert (stored.kind, stored.data["alarm"], stored.data["buffered"]) == ("alarm", "sos", True)
    [bare] = queclink.decode(report(b"3.5", b"+RESP:GTBPL"))
    assert (bare.kind, bare.time, bare.data["alarm"]) == ("alarm", TIME + 6, "low_battery")
    [setting] = queclink.decode(report(b"0001", b"+ACK:GTTOW"))
    assert (setting.kind, setting.data) == ("status", {"event": "GTTOW"})
    assert queclink.decode(report(BLOCK, b"+RESP:GTIGF"))[0].data["ignition"] is False
    assert queclink.decode(report(b"", end=b"what"))[0].kind == "unknown"
    assert queclink.decode(HEARTBEAT) == []
    with pytest.raises(Damaged, match="names no device"):
        queclink.decode(b"+RESP:GTFRI,020102,,$")


def test_noise_and_a_cut_frame_hold_up_nothing():
    ended_by_nul = HEARTBEAT[:-1] + b"\0"
    data = b"+RSP\x01$" + POSITION[:50] + POSITION + b"\r\n" + ended_by_nul + POSITION[:9]
    assert frames_however_split(queclink.FRAMING, data) == [POSITION, ended_by_nul]


def test_by_default_only_a_heartbeat_is_answered(gateway):
    server = gateway(queclink.app())
    assert server.converse(POSITION, b"+RESP:GTFRI,$", HEARTBEAT) == b"+SACK:GTHBD,020102,11F0$"
    assert [each.payload for each in server.readings()] == [POSITION]
    server.expect(discarded_frames=1, errors=0)


def test_with_sack_a_repeat_is_acknowledged_and_stored_once(gateway):
    server = gateway(queclink.app(sack=True))
    assert server.converse(SEVERAL, SEVERAL) == b"+SACK:0001$" * 2
    assert len(server.readings()) == 3


def test_a_device_that_is_not_admitted_gets_nothing(gateway):
    server = gateway(queclink.app(sack=True, admit=lambda id: id != IMEI))
    assert server.converse(POSITION, HEARTBEAT) == b""
    assert server.readings() == []


def test_a_datagram_may_hold_several_frames_of_one_device(gateway):
    server = gateway(queclink.app(sack=True), transport="udp")
    stranger = POSITION.replace(IMEI.encode(), b"9" * 15)
    replies = server.connect_udp().ask(POSITION + stranger + HEARTBEAT + b"\r\n")
    assert replies == b"+SACK:0001$+SACK:GTHBD,020102,11F0$"
    assert [(each.device, each.payload) for each in server.readings()] == [(IMEI, POSITION)]
    server.expect(discarded_frames=1)


def test_a_command_gets_the_answer_with_its_serial_number(gateway):
    server = gateway(queclink.app(sack=True))
    peer = server.connect()
    peer.send(POSITION)
    peer.read(11)
    line = b"AT+GTRTO=gv300,1,,,,,,00a1$"
    with commanding(server, IMEI, line.decode()) as job:
        assert peer.read(len(line)) == line
        peer.send(ANSWER.replace(b"00A1", b"00A0") + ANSWER)
    assert job.result()["result"] == ANSWER.decode()
    assert peer.read(22) == b"+SACK:0001$" * 2
    assert len(server.readings()) == 3
    assert "a command is AT+GTxxx" in server.command(IMEI, "reboot")["error"]


def test_sack_is_checked():
    with pytest.raises(StartupError, match="sack must be true or false"):
        queclink.app(sack="no")
