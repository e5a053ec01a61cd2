import contextlib
import random

import pytest

from bucketwheel.server import BadRecord, Damaged
from bucketwheel.server.protocols import relp
from bucketwheel.server.readings.rows import sqlite_values
from bucketwheel.server.readings.sqlite_store import SqliteStore
from support.framer_models import bytewise, outcome
from support.protocols import frames_however_split, mutations


def frame(number, command, data=b""):
    return b"%d %b %d%b\n" % (number, command, len(data), data and b" " + data)


def opening(version=0):
    return frame(1, b"open", b"relp_version=%d\nrelp_software=test\ncommands=syslog" % version)


MESSAGE = b"<14>1 2026-03-01T12:00:00Z gate-1 pumpd - - - two\n3 syslog 1 x\nlines"
SAMPLES = [opening(), frame(2, b"syslog", MESSAGE), frame(999_999_999, b"close")]


def test_a_message_is_read_as_syslog():
    (reading,) = relp.decode(SAMPLES[1][:-1], "gate")
    assert (reading.device, reading.protocol, reading.kind) == ("gate", "relp", "log")
    assert (reading.payload, reading.data["app"]) == (MESSAGE, "pumpd")
    assert relp.decode(SAMPLES[0][:-1]) == relp.decode(SAMPLES[2][:-1]) == []


def test_a_wrong_length_is_damage():
    with pytest.raises(Damaged):
        relp.decode(b"2 syslog 9 <14>a")


def test_split_at_every_byte():
    stream = b"".join(SAMPLES) + b"\n4 close 0 \n"
    expected = [each[:-1] for each in SAMPLES] + [b"4 close 0 "]
    assert frames_however_split(relp.FRAMING, stream) == expected


@pytest.mark.parametrize(
    "bad",
    [b"<14>a", b"2 SYSLOG", b"1234567890", b"2 syslog 1\n", b"2 syslog 1 ab", b"2 syslog 9999999 "],
)
def test_what_is_not_relp_is_refused_at_once(bad):
    assert outcome(relp.FRAMING, bytewise(b"1 open 0\n" + bad)) == ([b"1 open 0"], "refused")


def test_whatever_the_framer_cuts_can_be_decoded_and_answered():
    for data in mutations([b"".join(SAMPLES)], 1000, random.Random(1)):
        whole = outcome(relp.FRAMING, [data])
        assert outcome(relp.FRAMING, bytewise(data)) == whole
        for each in whole[0]:
            relp.decode(each)
            relp.answer(each)
        with contextlib.suppress(Damaged):
            relp.decode(data)


@pytest.mark.parametrize("version", [0, 1])
def test_a_session_echoes_the_version_and_keeps_repeats(gateway, version):
    server = gateway(relp.app())
    messages = [frame(number, b"syslog", MESSAGE) for number in (2, 3)]
    replies = server.converse(opening(version), *messages, frame(4, b"close"))
    offers = b"200 OK\nrelp_version=%d\nrelp_software=bucketwheel\ncommands=syslog" % version
    assert replies == frame(1, b"rsp", offers) + (
        b"2 rsp 6 200 OK\n3 rsp 6 200 OK\n4 rsp 0\n0 serverclose 0\n"
    )
    assert [(x.device, x.payload) for x in server.readings()] == [("127.0.0.1", MESSAGE)] * 2


def test_an_unknown_command_is_kept_and_a_hint_gets_no_answer(gateway):
    server = gateway(relp.app())
    replies = server.converse(frame(2, b"starttls"), frame(0, b"abort"))
    assert replies == frame(2, b"rsp", b"500 unknown command")
    assert [reading.kind for reading in server.readings()] == ["unknown"] * 2


def test_the_answer_waits_for_the_commit(gateway, gate, monkeypatch):
    write = SqliteStore.write
    monkeypatch.setattr(SqliteStore, "write", lambda *all: (gate.wait(), write(*all)))
    peer = gateway(relp.app()).connect()
    peer.send(SAMPLES[1])
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_line() == b"2 rsp 6 200 OK"


def test_two_connections_of_one_address_get_their_own_answers(gateway):
    server = gateway(relp.app())
    peers = {10: server.connect(), 5000: server.connect()}
    for step in range(200):
        for first, peer in peers.items():
            peer.send(frame(first + step, b"syslog", b"<14>a"))
    for first, peer in peers.items():
        assert peer.read_lines(200) == [b"%d rsp 6 200 OK" % (first + x) for x in range(200)]


@pytest.mark.parametrize("error", [OSError, BadRecord])
def test_our_own_failure_gets_no_answer_so_that_the_sender_resends(gateway, error):
    def fail(device, reading):
        raise error("no")

    server = gateway(relp.app(on_reading=fail))
    assert server.converse(SAMPLES[1]) == b""


def test_a_message_that_the_store_refuses_gets_500_and_the_session_goes_on(gateway, monkeypatch):
    def write(store, readings, write=SqliteStore.write):
        if MESSAGE.decode() in sqlite_values(readings)[0]:
            raise BadRecord("no")
        write(store, readings)

    monkeypatch.setattr(SqliteStore, "write", write)
    peer = gateway(relp.app()).connect()
    peer.send(SAMPLES[1])
    assert peer.read_line() == b"2 rsp 14 500 not stored"
    assert peer.ask(b"3 syslog 5 <14>a") == b"3 rsp 6 200 OK"
