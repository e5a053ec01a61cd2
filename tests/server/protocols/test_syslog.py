import logging.handlers
import random
import socket
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.protocols import syslog
from bucketwheel.server.protocols.syslog_parser import minute_start
from support.certificates import client_context, write_authority
from support.protocols import assert_storable, frames_however_split, mutations

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
NEW = (
    b"<165>1 2026-03-01T13:00:00.25+01:00 gate-1 pumpd 77 FLOW "
    b'[origin ip="10.0.0.7" ip="10.0.0.8"][tank@1 note="a \\"b\\" \\] \\\\ \\n"] '
    b"\xef\xbb\xbfd\xc3\xa9bit 4"
)
OLD = b"<34>Mar  1 12:00:07 gate-1 pumpd[77]: flow: 4"
SAMPLES = [NEW + b"\n", OLD + b"\n", b"%d %b" % (len(NEW), NEW), b"<14>plain\0"]


def fields(message):
    (reading,) = syslog.decode(message, zone=UTC)
    return {key: x for key, x in reading.data.items() if key not in ("facility", "severity")}


def payloads(server, at_least=0):
    return [reading.payload for reading in server.readings(at_least)]


def test_rfc_5424():
    (reading,) = syslog.decode(NEW, "gate")
    assert (reading.device, reading.protocol, reading.kind) == ("gate", "syslog", "log")
    assert (reading.payload, reading.time) == (NEW, NOON + 0.25)
    assert reading.data == {
        "facility": 20,
        "severity": 5,
        "host": "gate-1",
        "app": "pumpd",
        "process": "77",
        "message_id": "FLOW",
        "structured_data": {
            "origin": {"ip": ["10.0.0.7", "10.0.0.8"]},
            "tank@1": {"note": 'a "b" ] \\ \\n'},
        },
        "message": "débit 4",
    }


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (b"<14>1 - - - - - -", {"message": ""}),
        (b"<14>1 - - - - - [a]", {"structured_data": {"a": {}}, "message": ""}),
        (b"<14>1 - - a - - - [x] y\nz", {"app": "a", "message": "[x] y\nz"}),
        (b'<14>1 - h - - - [a b="c] d', {"host": "h", "message": '[a b="c] d'}),
        (b"<14>1 - h - - - -5 degrees", {"host": "h", "message": "-5 degrees"}),
        (b"<14>1 of the 4 pumps has now stopped", {"message": "1 of the 4 pumps has now stopped"}),
        (OLD, {"host": "gate-1", "app": "pumpd", "process": "77", "message": "flow: 4"}),
        (b"<14>Mar 01 12:00:07 pumpd: on", {"app": "pumpd", "message": "on"}),
        (b"<14>Mar  1 12:00:07 fe80::1 is up", {"host": "fe80::1", "message": "is up"}),
        (b"<14>Mar  1 12:00:07 rebooting", {"message": "rebooting"}),
        (b"<14>2026-03-01T12:00:00Z h a: on", {"host": "h", "app": "a", "message": "on"}),
        (b"<14>pumpd[7]: on\r\n\0", {"app": "pumpd", "process": "7", "message": "on"}),
        (b"<14>pumpd[7] on", {"app": "pumpd", "process": "7", "message": "on"}),
        (b"<14>[12.5] usb[a] on", {"message": "[12.5] usb[a] on"}),
        (b"<14>see http://a", {"message": "see http://a"}),
        (b"<14>Xyz  1 12:00:07 h on", {"message": "Xyz  1 12:00:07 h on"}),
        (b"<14>a\0b\xe9\xed\xa0\x80", {"message": "a\ufffdb" + "\ufffd" * 4}),
        (b"<192>a", {"message": "<192>a"}),
        (b"<>a", {"message": "<>a"}),
    ],
)
def test_what_fits_no_field_is_the_text(message, expected):
    assert fields(message) == expected


@pytest.mark.parametrize("stamp", [b"-", b"2026-02-30T12:00:00Z", b"9999-12-31T23:59:59Z"])
def test_a_bad_time_costs_nothing_else(stamp):
    (reading,) = syslog.decode(b"<14>1 %b h - - - - on" % stamp)
    assert (reading.time, reading.data["host"], reading.data["message"]) == (None, "h", "on")


@pytest.mark.parametrize(
    ("today", "month", "day", "year"),
    [
        ((2026, 3, 1), 3, 1, 2026),
        ((2027, 1, 1), 12, 31, 2026),
        ((2026, 12, 31), 1, 1, 2027),
        ((2026, 3, 1), 9, 1, 2025),
        ((2029, 1, 5), 2, 29, 2028),
    ],
)
def test_an_old_time_gets_the_year_that_fits(today, month, day, year):
    days = int(datetime(*today, tzinfo=UTC).timestamp()) // 86_400
    expected = datetime(year, month, day, 12, tzinfo=UTC).timestamp()
    assert minute_start(month, day, 12, 0, UTC, days) == expected


@pytest.mark.parametrize(
    ("option", "zone"), [(None, None), ("+09:00", "Asia/Tokyo"), ("Asia/Kolkata", "Asia/Kolkata")]
)
def test_an_old_time_is_in_the_given_zone_or_else_the_servers(gateway, option, zone):
    now = int(time.time())
    stamp = datetime.fromtimestamp(now, zone and ZoneInfo(zone)).strftime("%b %e %T")
    server = gateway(syslog.app(zone=option))
    server.converse(f"<14>{stamp} h a: on\n".encode())
    assert [reading.time for reading in server.readings()] == [now]


def test_an_empty_datagram_is_no_reading():
    assert syslog.decode(b"") == syslog.decode(b"\n") == []


def test_any_bytes_make_a_reading_that_can_be_stored():
    for message in mutations(SAMPLES, 3000, random.Random(1)):
        if readings := syslog.decode(message):
            assert_storable(readings)


def test_split_at_every_byte():
    frames = frames_however_split(syslog.FRAMING, b"".join(SAMPLES))
    assert frames == [NEW, OLD, NEW, b"<14>plain"]


STREAMS = {
    b"5 <14>w<14>x\r\n5 <14>y\n<14>z\0": [b"<14>w", b"<14>x", b"<14>y", b"<14>z"],
    b"2026-03-01 boot\n404 not found\n": [b"2026-03-01 boot", b"404 not found"],
    b"<14>x\0\n<14>y\n<14>z": [b"<14>x", b"<14>y", b"<14>z"],
    b"<14>same\n<14>same\n": [b"<14>same", b"<14>same"],
}


def test_each_message_is_stored_for_its_address_and_nothing_is_sent(gateway):
    server = gateway(syslog.app())
    assert [server.converse(stream) for stream in STREAMS] == [b""] * len(STREAMS)
    assert payloads(server) == [each for messages in STREAMS.values() for each in messages]
    assert {reading.device for reading in server.readings()} == {"127.0.0.1"}
    server.expect(errors=0, discarded_bytes=0)


def test_counted_messages_with_no_priority_need_the_option(gateway):
    server = gateway(syslog.app(trailer="count"))
    server.converse(b"8 pump: on9 pump: off")
    assert payloads(server) == [b"pump: on", b"pump: off"]


def test_an_absurd_count_is_refused_from_its_header(gateway, caplog):
    server = gateway(syslog.app())
    peer = server.connect()
    peer.send(b"<14>x\n99999999 <14>")
    assert peer.read_to_end() == b""
    assert payloads(server, 1) == [b"<14>x"]
    assert "longer than the limit" in caplog.text


def test_lines_that_wait_for_a_nul_are_released_when_the_sender_goes_quiet(gateway):
    server = gateway(syslog.app(), frame_timeout=0.05)
    server.connect().send(b"<14>w\0<14>x\n<14>y\n")
    assert payloads(server, 3) == [b"<14>w", b"<14>x", b"<14>y"]


def test_a_datagram_is_one_message(gateway):
    server = gateway(syslog.app(), transport="udp")
    peer = server.connect_udp()
    for datagram in b"<14>a\nb\n", b"5 <14>c":
        peer.send(datagram)
    found = [(x.device, x.data["message"]) for x in server.readings(2)]
    assert found == [("127.0.0.1", "a\nb"), ("127.0.0.1", "5 <14>c")]
    assert peer.hears_nothing()


def test_a_certificate_names_the_device(gateway, tls_settings, tmp_path):
    settings = tls_settings | {"tls_client_ca": write_authority(tmp_path)}
    server = gateway(syslog.app(), transport="tls", **settings)
    server.connect_tls(client_context("gate-7")).send(b"5 <14>a")
    assert [reading.device for reading in server.readings(1)] == ["gate-7"]


def test_a_sender_that_is_not_admitted_stores_nothing(gateway, caplog):
    server = gateway(syslog.app(admit=lambda id: id != "127.0.0.1"))
    server.converse(b"<14>a\n")
    assert payloads(server) == []
    assert "admit= has refused '127.0.0.1'" in caplog.text


def test_pythons_sysloghandler(gateway):
    server = gateway(syslog.app())
    address = "127.0.0.1", server.server.port
    handler = logging.handlers.SysLogHandler(address, socktype=socket.SOCK_STREAM)
    logger = logging.Logger("meter")
    logger.addHandler(handler)
    logger.warning("low")
    logger.error("it failed:\n  no power")
    handler.close()
    found = [(x.data["severity"], x.data["message"]) for x in server.readings(2)]
    assert found == [(4, "low"), (3, "it failed:\n  no power")]


@pytest.mark.parametrize("options", [{"zone": "Mars"}, {"zone": 8}, {"zone": ""}, {"trailer": "x"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(StartupError, match=f"{next(iter(options))} must be"):
        syslog.app(**options)
