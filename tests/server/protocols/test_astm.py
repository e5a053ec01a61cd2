import contextlib
import random
from datetime import UTC, datetime

import pytest

from bucketwheel.server import Damaged, Retry, StartupError
from bucketwheel.server.protocols import astm
from bucketwheel.server.readings.sqlite_store import SqliteStore
from support.framer_models import bytewise, outcome
from support.protocols import assert_storable, frames_however_split, mutations

ENQ, ACK, NAK, EOT, ETX, ETB = b"\x05", b"\x06", b"\x15", b"\x04", b"\x03", b"\x17"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()
RECORDS = [
    b"H|\\^&|||Counter^2.1|||||||P|1|20260301120000\r",
    b"P|1||PAT-7\r",
    b"O|1|TUBE-9^2||^^^GLU\r",
    b"R|1|^Glucose^^GLU|5.1|\xb5mol/L|3.9&S&5.8|N||F||||20260301115900\r",
    b"R|2|^^^^WBC^1|<0.1\r",
    b"L|1|N\r",
]
MESSAGE = b"".join(RECORDS)


def frame(number, text, end=ETX):
    summed = b"%d%b%b" % (number % 8, text, end)
    return b"\x02%b%02X\r\n" % (summed, sum(summed) % 256)


def frames(texts, end=ETX):
    *first, last = texts
    return [frame(n, text, end) for n, text in enumerate(first, 1)] + [frame(len(texts), last)]


FRAMES = frames(RECORDS)
SAMPLES = [ENQ, frame(1, MESSAGE), *FRAMES, frame(1, b"H|\\^", ETB), EOT]
LAYOUTS = {
    "a record in each frame": FRAMES,
    "all in one": [frame(1, MESSAGE)],
    "whole records with ETB": frames(RECORDS, ETB),
    "ETB to the end": [frame(1, MESSAGE, ETB)],
    "a byte in each, so the digit wraps": frames(bytewise(MESSAGE), ETB),
    "no CR before ETX": frames([record[:-1] for record in RECORDS]),
    "one digit for all": [frame(1, record) for record in RECORDS],
}


def payloads(server, at_least=0):
    return [reading.payload for reading in server.readings(at_least)]


def send(peer, *each):
    for data in each:
        peer.send(data)
        assert peer.read(1) == ACK


def test_the_checksum_is_the_standards():
    assert astm.text_of(b"\x021H|\\^&\r\x03E5\r\n") == b"H|\\^&\r"


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_message_is_one_reading(layout):
    (reading,) = astm.decode(b"".join(layout), "lab", UTC)
    assert (reading.device, reading.protocol, reading.kind) == ("lab", "astm", "result")
    assert (reading.payload, reading.time) == (MESSAGE, NOON)
    ids = {"patient": "PAT-7", "specimen": "TUBE-9"}
    glucose = {"test": "GLU", "name": "Glucose", "value": "5.1", "unit": "µmol/L"}
    judged = {"range": "3.9^5.8", "flag": "N", "status": "F", "time": NOON - 60}
    assert reading.data == {
        "sender": "Counter^2.1",
        "patient": "PAT-7",
        "results": [ids | glucose | judged, ids | {"test": "WBC^1", "value": "<0.1"}],
    }


def test_the_header_declares_the_marks():
    (reading,) = astm.decode(frame(1, b"H!@#$\rR!1!###NA!1|4$F$0\rL!1\r"))
    assert reading.data["results"] == [{"test": "NA", "value": "1|4!0"}]


def test_a_result_never_gets_an_earlier_patients_specimen():
    (reading,) = astm.decode(frame(1, b"H|\\^&\rP|1|A\rO|1|S\rP|2|B\rR|1|K|4\rL\r"))
    assert reading.data["results"] == [{"patient": "B", "test": "K", "value": "4"}]


def test_a_value_that_was_cut_short_is_no_result():
    (reading,) = astm.decode(frame(1, b"H|\\^&\rR|1|K|4\rR|2|NA|14", ETB))
    assert reading.data == {"results": [{"test": "K", "value": "4"}], "incomplete": True}


def test_long_ids_over_empty_results_do_not_multiply_a_message():
    text = b"H|\\^&\rP|1|%b\rO|1|%b\r%bL\r" % (b"p" * 250, b"s" * 250, b"R\r" * 5000)
    (reading,) = astm.decode(frame(1, text))
    assert len(str(reading.data)) < 20 * len(text)
    assert (reading.payload, reading.data["truncated"]) == (text, True)
    assert "incomplete" not in reading.data


def test_kinds():
    text = b"stray\rH|\\^&\rQ|1|^TUBE-9\rL|1\rH|\\^&\rL|1\r"
    assert [x.kind for x in astm.decode(frame(1, text))] == ["unknown", "query", "message"]


def test_split_at_every_byte_with_noise_between():
    stream = b"noise\x02cut" + ENQ + b"\r\n\x06".join(FRAMES) + b"\x021a\x03" + EOT + b"\x02cut"
    assert frames_however_split(astm.FRAMING, stream) == [ENQ, *FRAMES, EOT]


def test_any_bytes_are_damaged_or_can_be_stored():
    chance = random.Random(1)
    for text in mutations([MESSAGE], 2000, chance):
        with contextlib.suppress(Damaged):
            if readings := astm.decode(frame(1, text)):
                assert_storable(readings)
    for data in mutations([b"".join(SAMPLES)], 200, chance):
        assert outcome(astm.FRAMING, bytewise(data)) == outcome(astm.FRAMING, [data])


def test_each_layout_is_stored_again_in_a_new_transfer(gateway):
    server = gateway(astm.app())
    for layout in LAYOUTS.values():
        assert server.converse(ENQ, EOT, ENQ, *layout, EOT) == ACK * (2 + len(layout))
    server.converse(*[ENQ, frame(1, MESSAGE), EOT] * 2)
    assert payloads(server) == [MESSAGE] * (len(LAYOUTS) + 2)


def test_the_ack_of_the_last_record_waits_for_the_commit(gateway, gate, monkeypatch):
    write = SqliteStore.write
    monkeypatch.setattr(SqliteStore, "write", lambda *all: (gate.wait(), write(*all)))
    server = gateway(astm.app())
    peer = server.connect()
    send(peer, ENQ, *FRAMES[:-1])
    peer.send(FRAMES[-1])
    assert peer.hears_nothing()
    gate.open()
    assert peer.read(1) == ACK
    assert payloads(server) == [MESSAGE]


def test_a_repeated_frame_is_acknowledged_and_dropped(gateway):
    server = gateway(astm.app())
    assert server.converse(ENQ, *[x for x in FRAMES for _ in "12"], EOT) == ACK * 13
    assert payloads(server) == [MESSAGE]


def test_a_damaged_frame_gets_nak_and_is_counted(gateway):
    server = gateway(astm.app())
    damaged = FRAMES[1].replace(b"7", b"8")
    assert server.converse(ENQ, FRAMES[0], damaged, *FRAMES[1:]) == ACK * 2 + NAK + ACK * 5
    assert payloads(server) == [MESSAGE]
    server.expect(discarded_frames=1)


def test_two_analysers_at_one_address_are_not_mixed(gateway):
    server = gateway(astm.app())
    peers = server.connect(), server.connect()
    for each in ENQ, *FRAMES:
        for peer in peers:
            send(peer, each)
    assert [(x.device, x.payload) for x in server.readings()] == [("127.0.0.1", MESSAGE)] * 2


@pytest.mark.parametrize("ending", [EOT, ENQ, b""], ids=["EOT", "ENQ", "close"])
def test_what_was_acknowledged_of_an_unfinished_message_is_kept(gateway, ending):
    server = gateway(astm.app())
    peer = server.connect()
    send(peer, ENQ, *FRAMES[:4])
    peer.send(ending) if ending else peer.close()
    (reading,) = server.readings(1)
    assert (reading.payload, reading.data["incomplete"]) == (b"".join(RECORDS[:4]), True)


def test_so_it_is_at_a_stop(gateway):
    server = gateway(astm.app())
    send(peer := server.connect(), ENQ, FRAMES[0])
    server.request_stop()
    peer.read_to_end()
    peer.close()
    assert server.wait()
    assert payloads(server) == RECORDS[:1]


def test_so_it_is_while_the_address_has_another_connection(gateway, monkeypatch):
    monkeypatch.setattr(astm, "SILENCE_SECONDS", 0)
    server = gateway(astm.app())
    send(other := server.connect(), ENQ)
    server.converse(ENQ, FRAMES[0])
    send(other, ENQ)
    assert payloads(server) == RECORDS[:1]


def test_an_unfinished_message_on_which_on_reading_fails_is_kept_and_holds_up_no_other(
    gateway, monkeypatch
):
    monkeypatch.setattr(astm, "SILENCE_SECONDS", 0)
    server = gateway(astm.app(on_reading=lambda device, reading: reading.data["results"]))
    assert server.converse(ENQ, *FRAMES[:2], EOT) == ACK * 3
    assert server.converse(ENQ, *FRAMES, EOT) == ACK * 7
    stored = [(reading.kind, reading.payload) for reading in server.readings()]
    assert stored == [("unknown", b"".join(RECORDS[:2])), ("result", MESSAGE)]


def test_unfinished_messages_do_not_pile_up_while_no_enq_comes(gateway, monkeypatch):
    monkeypatch.setattr(astm, "SILENCE_SECONDS", 0)
    server = gateway(astm.app())
    send(server.connect(), ENQ)
    for _ in range(3):
        server.converse(FRAMES[0])
    assert payloads(server) == RECORDS[:1] * 2


def test_an_endless_message_is_stored_in_pieces(gateway, monkeypatch):
    monkeypatch.setattr(astm, "MAX_MESSAGE_BYTES", 100)
    server = gateway(astm.app())
    server.converse(ENQ, *FRAMES)
    assert payloads(server) == [b"".join(RECORDS[:4]), b"".join(RECORDS[4:])]


def test_a_frame_that_is_tried_again_is_no_repeat(gateway):
    errors = [Retry(after=0.001)]

    def once(device, reading):
        if errors:
            raise errors.pop()

    server = gateway(astm.app(on_reading=once))
    assert server.converse(ENQ, *FRAMES) == ACK * 7
    assert payloads(server) == [MESSAGE]


def test_a_message_that_is_not_stored_gets_no_last_ack_even_when_repeated(gateway):
    def spoil(device, reading):
        reading.time = "noon"

    server = gateway(astm.app(on_reading=spoil))
    assert server.converse(ENQ, *FRAMES, FRAMES[-1]) == ACK * 6
    assert payloads(server) == []


def test_options(gateway):
    server = gateway(astm.app(zone="+01:00", charset="cp1251"))
    server.converse(ENQ, frame(1, MESSAGE.replace(b"Counter", b"\xc6")))
    (reading,) = server.readings()
    assert (reading.time, reading.data["sender"]) == (NOON - 3600, "Ж^2.1")


@pytest.mark.parametrize("charset", ["utf-16", "klingon", "hex", "unicode_escape", 8])
def test_a_bad_charset_is_named(charset):
    with pytest.raises(StartupError, match="charset must be"):
        astm.app(charset=charset)
