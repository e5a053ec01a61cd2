import re
import subprocess
import sys
from pathlib import Path

import hl7
import pytest

from support.examples import converse, load, printed
from support.waiting import PATIENCE


def message(id, value=b"7\r", sender=b"PUMP|ICU"):
    header = rb"MSH|^~\&|%s|LAB|MAIN|20260301120000||ORU^R01|%s|P|2.5" % (sender, id)
    return header + b"\rOBX|1|ST|RATE||" + value


def block(content):
    return b"\x0b" + content + b"\x1c\r"


def verdicts(replies):
    return re.findall(rb"\x0bMSH[^\r]*\rMSA\|([^\r]*)\r\x1c\r", replies)


@pytest.fixture
def server(serve):
    return serve(load("hl7_mllp")["app"])


def test_two_messages_in_one_write_and_the_connection_stays_open(server):
    peer = server.connect()
    peer.send(block(message(b"A")) + block(message(b"B")))
    replies = b""
    while replies.count(b"\x1c\r") < 2:
        replies += peer.read(1)
    assert verdicts(replies) == [b"AA|A", b"AA|B"]
    assert peer.hears_nothing()


@pytest.mark.parametrize("noise", [b"\0\0", b"link up\n", b"\x0bMSH|^~"])
def test_noise_and_abandoned_blocks_are_skipped_and_counted(server, noise):
    replies = converse(server, noise + block(message(b"A")) + noise + block(message(b"B")))
    assert verdicts(replies) == [b"AA|A", b"AA|B"]
    server.expect(discarded_bytes=2 * len(noise))


def test_content_is_stored_as_it_came(server, capsys):
    values = [b"7\x1cz\r", b"7\r\n\rNTE|1\r", b"no last CR", b"caf\xe9\r", b"A" * (2 << 20)]
    messages = [message(b"A", value) for value in values]
    assert verdicts(converse(server, *map(block, messages))) == [b"AA|A"] * len(values)
    stored = [line["message"].encode(errors="surrogateescape") for line in printed(capsys)]
    assert stored == messages


def test_a_cut_message_is_neither_stored_nor_answered(server, capsys):
    replies = converse(server, block(message(b"A")) + block(message(b"B"))[:-1])
    assert verdicts(replies) == [b"AA|A"]
    assert [line["control_id"] for line in printed(capsys)] == ["A"]


def test_each_message_names_its_sender(server, capsys):
    replies = converse(server, block(message(b"A")) + block(message(b"B", sender=b"SCALE|ER")))
    assert verdicts(replies) == [b"AA|A", b"AA|B"]
    senders = {line["control_id"]: line["sender"] for line in printed(capsys)}
    assert senders == {"A": "PUMP|ICU", "B": "SCALE|ER"}


def test_the_acknowledgement_is_hl7_addressed_to_the_sender(server):
    ack = hl7.parse(converse(server, block(message(b"A")))[1:-2].decode())
    fields = [str(ack.segment("MSH")[number]) for number in (3, 4, 5, 6, 9, 11, 12)]
    assert fields == ["LAB", "MAIN", "PUMP", "ICU", "ACK^R01", "P", "2.5"]


def test_what_is_not_hl7_gets_ae(server):
    replies = converse(server, block(b"hello") + block(b"\xef\xbb\xbf" + message(b"A")))
    assert verdicts(replies) == [b"AE|", b"AA|A"]


def test_what_cannot_be_stored_gets_ae(server, full_disk):
    assert verdicts(converse(server, block(message(b"A")))) == [b"AE|A"]


def test_mllp_send(server, capsys, tmp_path):
    file = tmp_path / "messages.hl7"
    file.write_bytes(block(message(b"A")) + block(message(b"B")))
    program = Path(sys.executable).with_name("mllp_send")
    command = [program, "-f", file, "-p", str(server.server.port), "127.0.0.1"]
    output = subprocess.check_output(command, timeout=PATIENCE)
    assert re.findall(rb"MSA\|(\w+\|\w+)", output) == [b"AA|A", b"AA|B"]
    assert [line["control_id"] for line in printed(capsys)] == ["A", "B"]
