import random
import re
from datetime import UTC, datetime

import hl7 as python_hl7
import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.protocols import hl7
from bucketwheel.server.readings.sqlite_store import SqliteStore
from support.protocols import assert_storable, frames_however_split, mutations

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC).timestamp()


def message(id="A", sender="PUMP|ICU", tail="", body="OBX|1|NM|RATE||7\r", codec="utf-8"):
    header = rf"MSH|^~\&|{sender}|LAB|MAIN|20260301120000||ORU^R01|{id}|P|2.5{tail}"
    return f"{header}\r{body}".encode(codec)


def block(*contents):
    return b"\x0b" + b"".join(contents) + b"\x1c\r"


def verdicts(replies):
    return re.findall(r"\rMSA\|([^\r]*)", replies.decode("latin-1"))


def fail(device, reading):
    raise OSError("no space left")


RESULT = message(
    body="PID|1||PAT-7^^^MAIN~OTHER||Doe^Jo\r"
    "OBR|1|ORDER-1|TUBE-9^LAB||||20260301115800\r"
    "OBX|1|NM|2345-7^Glucose^LN||5.1|mmol/L^^UCUM|3.9-5.8|N|||F|||20260301125900.5+0100\r"
    "OBX|2|TX|NOTE||a\\F\\b\\.br\\c\\E\\F\\E\\\\H\\\nd\r"
)
FHS = b"FHS|^~\\&|ENGINE|IT|LAB|MAIN|||||F1\r"
BHS = b"BHS|^~\\&|ENGINE|IT|LAB|MAIN|||||B1\r"
FILE = FHS + BHS + message("A") + message("B") + b"BTS|2\r" + BHS + b"BTS|0\rFTS|2\r"
CONTENTS = [
    RESULT,
    FILE,
    message(tail="|||AL|AL"),
    message(sender="PUMP|四", tail="||||||BIG-5", codec="big5"),
    message(sender="PUMP|万", tail="||||||~ISO IR87||ISO 2022-1994", codec="iso2022_jp"),
]
SAMPLES = [block(content) for content in CONTENTS]


def test_a_message_is_one_reading():
    (reading,) = hl7.decode(RESULT, zone=UTC)
    assert (reading.device, reading.protocol, reading.kind) == ("PUMP|ICU", "hl7", "result")
    assert (reading.payload, reading.time) == (RESULT, NOON)
    ids = {"patient": "PAT-7", "specimen": "TUBE-9"}
    glucose = {"test": "2345-7", "name": "Glucose", "value": "5.1", "unit": "mmol/L"}
    judged = {"range": "3.9-5.8", "flag": "N", "status": "F", "time": NOON - 59.5}
    note = {"test": "NOTE", "value": "a|b\nc\\F\\\\H\\\nd", "time": NOON - 120}
    assert reading.data == {
        "type": "ORU^R01",
        "control_id": "A",
        "version": "2.5",
        "patient": "PAT-7",
        "results": [ids | glucose | judged, ids | note],
    }


@pytest.mark.parametrize("ending", [b"\r\n", b"\n"])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\r\n"])
def test_a_message_as_an_editor_saves_it(start, ending):
    clean = RESULT.replace(b"\nd", b"")
    (reading,) = hl7.decode(start + clean.replace(b"\r", ending) + ending)
    assert reading.data == hl7.decode(clean)[0].data


@pytest.mark.parametrize(
    ("name", "codec", "text"),
    [
        ("", "utf-8", "Süd"),
        ("", "latin-1", "Süd"),
        ("8859/5", "iso8859-5", "Юг"),
        ("UNICODE UTF-8", "utf-8", "南"),
        ("BIG-5", "big5", "四"),  # In this and the next two, the second byte is |.
        ("GB 18030-2000", "gb18030", "亅"),
        ("~ISO IR87||ISO 2022-1994", "iso2022_jp", "万"),
    ],
)
def test_character_sets(gateway, name, codec, text):
    server = gateway(hl7.app())
    body = f"OBX|1|ST|SITE||{text}|m\r"
    reply = server.converse(block(message("A", f"PUMP|{text}", f"||||||{name}", body, codec)))
    header, answer, _ = reply[1:-2].decode(codec).split("\r")
    assert (header.split("|")[5], answer) == (text, "MSA|AA|A")
    assert header.endswith(name)
    (reading,) = server.readings()
    assert reading.device == f"PUMP|{text}"
    assert reading.data["results"] == [{"test": "SITE", "value": text, "unit": "m"}]


def test_the_options_serve_a_message_that_names_no_zone_or_charset(gateway):
    server = gateway(hl7.app(zone="Asia/Tokyo", charset="shift_jis"))
    assert verdicts(server.converse(block(message(sender="ポ|", codec="shift_jis")))) == ["AA|A"]
    assert [(x.device, x.time) for x in server.readings()] == [("ポ|", NOON - 9 * 3600)]


def test_split_at_every_byte():
    stream = b"noise\x0bcut" + block(b"a\x1cb") + b"\0\x0bc\x1c" + block(b"d") + b"\x0be\x1c"
    assert frames_however_split(hl7.FRAMING, stream) == [b"a\x1cb", b"c", b"d", b"e"]
    assert frames_however_split(hl7.FRAMING, b"".join(SAMPLES)) == CONTENTS


def test_any_bytes_can_be_stored_and_answered():
    for content in mutations(CONTENTS, 2000, random.Random(1)):
        if readings := hl7.decode(content):
            assert_storable(readings)
        hl7.answer(hl7.parts_of(content, None), lambda x: hl7.acknowledgements(x, hl7.STORED, True))


def test_the_acknowledgement_is_hl7_addressed_to_the_sender(gateway):
    ack = python_hl7.parse(gateway(hl7.app()).converse(block(message()))[1:-2].decode())
    fields = [str(ack.segment("MSH")[number]) for number in (3, 4, 5, 6, 9, 11, 12)]
    assert fields == ["LAB", "MAIN", "PUMP", "ICU", "ACK^R01^ACK", "P", "2.5"]
    assert str(ack.segment("MSA")) == "MSA|AA|A"


def test_the_acknowledgement_has_the_messages_own_marks(gateway):
    reply = gateway(hl7.app()).converse(block(message().translate(bytes.maketrans(b"|^", b"#$"))))
    assert re.fullmatch(rb"\x0bMSH#\$~\\&#LAB#.*#ACK\$R01\$ACK#.*\rMSA#AA#A\r\x1c\r", reply)


def test_each_message_names_its_device_or_else_its_address_does(gateway):
    server = gateway(hl7.app())
    senders = {"A": "PUMP|ICU", "B": "SCALE|ER", "C": "|"}
    replies = server.converse(*(block(message(*each)) for each in senders.items()))
    assert verdicts(replies) == ["AA|A", "AA|B", "AA|C"]
    found = {reading.data["control_id"]: reading.device for reading in server.readings()}
    assert found == senders | {"C": "127.0.0.1"}


def test_content_is_stored_as_it_came_and_a_cut_message_is_not(gateway):
    server = gateway(hl7.app())
    bodies = ["NTE|\x1cz\r", "NTE|1\r\n\rNTE|2\r", "NTE|no last CR", "NTE|" + "A" * (2 << 20)]
    messages = [message(body=body) for body in bodies]
    assert verdicts(server.converse(*map(block, messages), SAMPLES[0][:-2])) == ["AA|A"] * 4
    assert [(x.kind, x.payload) for x in server.readings()] == [("message", x) for x in messages]


def test_only_the_same_bytes_are_a_repeat(gateway):
    server = gateway(hl7.app())
    replies = server.converse(block(message()), block(message()), block(RESULT))
    assert verdicts(replies) == ["AA|A"] * 3
    assert [reading.payload for reading in server.readings()] == [message(), RESULT]


def test_the_acknowledgement_waits_for_the_commit(gateway, gate, monkeypatch):
    write = SqliteStore.write
    monkeypatch.setattr(SqliteStore, "write", lambda *all: (gate.wait(), write(*all)))
    peer = gateway(hl7.app()).connect()
    peer.send(block(message(tail="|||AL|NE")))
    assert peer.hears_nothing()
    gate.open()
    assert verdicts(peer.finish()) == ["CA|A"]


# MSH-15 and MSH-16: the codes when the message is stored, and when it is not.
MODES = {
    "|": ("AA", "AR"),
    "AL|NE": ("CA", "CE"),
    "AL|": ("CA", "CE"),
    "NE|AL": ("AA", "AR"),
    "AL|AL": ("CA AA", "CE"),
    "ER|SU": ("AA", "CE"),
    "SU|ER": ("CA", "AR"),
    "SU|SU": ("CA AA", ""),
    "NE|NE": ("", ""),
}


@pytest.mark.parametrize("fails", [False, True])
def test_each_mode_gets_what_it_asks_for_in_a_block_each(gateway, fails):
    server = gateway(hl7.app(on_reading=fail if fails else None))
    for mode, codes in MODES.items():
        replies = server.converse(block(message(tail=f"|||{mode}")))
        assert verdicts(replies) == [f"{code}|A" for code in codes[fails].split()], mode
        assert replies.count(b"\x0b") == len(codes[fails].split())
    assert len(server.readings()) == (0 if fails else len(MODES))


def test_a_message_that_the_store_refused_is_no_repeat(gateway):
    times = [None, "noon"]
    server = gateway(hl7.app(on_reading=lambda _, x: setattr(x, "time", times.pop())))
    refusal = server.converse(block(message()))
    assert verdicts(refusal) == ["AR|A"]
    assert b"\rERR|^^^207||207^" in refusal
    assert verdicts(server.converse(block(message()))) == ["AA|A"]
    assert len(server.readings()) == 1


@pytest.mark.parametrize(("answer", "expected"), [("AE", ["AE|A"]), ("silence", [])])
def test_on_failure(gateway, answer, expected):
    server = gateway(hl7.app(on_reading=fail, on_failure=answer))
    assert verdicts(server.converse(block(message()))) == expected


def test_original_mode(gateway):
    server = gateway(hl7.app(original_mode=True))
    assert verdicts(server.converse(block(message(tail="|||AL|AL")))) == ["AA|A"]


def test_an_acknowledgement_is_not_acknowledged(gateway):
    ack = message(body="MSA|CA|1\r").replace(b"ORU", b"ACK")
    assert gateway(hl7.app()).converse(block(ack), block(b"\x06"), block()) == b""


def test_what_is_not_hl7_is_kept_and_gets_ae_with_the_cause(gateway):
    server = gateway(hl7.app())
    contents = [b"hello", message(sender="x" * 3000 + "|"), message(codec="utf-16")]
    replies = server.converse(*map(block, contents))
    assert verdicts(replies) == ["AE|"] * 3
    assert re.findall(rb"100\^(\w+)", replies) == [b"No", b"No", b"UTF16"]
    assert [(x.kind, x.payload) for x in server.readings()] == [("unknown", x) for x in contents]


def test_a_file_of_batches_is_answered_in_one_block_wrapped_as_it_was(gateway):
    server = gateway(hl7.app())
    reply = server.converse(block(FILE))[1:-2].decode()
    segments = [segment.split("|") for segment in reply.split("\r")[:-1]]
    assert [f"{each[0]} {each[-1]}" for each in segments] == [
        *["FHS F1", "BHS B1", "MSH 2.5", "MSA A", "MSH 2.5", "MSA B", "BTS 2"],
        *["BHS B1", "BTS 0", "FTS 2"],
    ]
    assert [len(batch) for batch in python_hl7.parse_file(reply)] == [2, 0]
    assert [reading.payload for reading in server.readings()] == [message("A"), message("B")]


def test_segments_that_belong_to_no_message_are_kept():
    kinds = [x.kind for x in hl7.decode(BHS + b"OBX|1\r" + message() + b"BTS|1\rOBX|2\r")]
    assert kinds == ["unknown", "result", "unknown"]


def test_long_ids_over_empty_results_do_not_multiply_a_message():
    text = message(body=f"PID|1||{'p' * 250}\rOBR|1|{'s' * 250}\r" + "OBX\r" * 5000)
    (reading,) = hl7.decode(text)
    assert len(str(reading.data)) < 20 * len(text)
    assert (reading.payload, reading.data["truncated"]) == (text, True)


def test_a_batch_cannot_carry_a_sender_that_is_not_admitted(gateway):
    server = gateway(hl7.app(admit=lambda id: id != "ROGUE|X" and id != "ENGINE|IT"))
    batch = block(BHS, message("A"), message("B", "ROGUE|X"), message("C", "SCALE|ER"))
    replies = server.converse(block(message("Z", "ROGUE|X")), batch)
    assert verdicts(replies) == ["AA|A", "AR|B", "AA|C"]
    assert [reading.device for reading in server.readings()] == ["PUMP|ICU", "SCALE|ER"]
    server.expect(discarded_frames=2)


def test_nor_can_a_block_that_starts_with_no_header(gateway):
    server = gateway(hl7.app(admit=lambda id: id != "ROGUE|X"))
    assert verdicts(server.converse(block(b"BTS|0\r", message("Z", "ROGUE|X")))) == ["AR|Z"]
    assert server.readings() == []


def test_a_batch_that_is_resent_once_its_sender_is_admitted_is_no_repeat(gateway):
    admitted = {"PUMP|ICU"}
    server = gateway(hl7.app(admit=admitted.__contains__))
    batch = block(BHS, message("A"), message("B", "SCALE|ER"))
    assert verdicts(server.converse(batch, batch)) == ["AA|A", "AR|B"] * 2
    assert len(server.readings()) == 1
    admitted.add("SCALE|ER")
    assert verdicts(server.converse(batch)) == ["AA|A", "AA|B"]
    assert server.readings()[-1].device == "SCALE|ER"


@pytest.mark.parametrize("option", ["zone", "charset", "original_mode", "on_failure"])
def test_a_bad_option_is_named(option):
    with pytest.raises(StartupError, match=f"{option} must be"):
        hl7.app(**{option: "maybe"})
