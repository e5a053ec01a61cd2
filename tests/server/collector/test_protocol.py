import sqlite3
import time

import pytest

from bucketwheel.server import Server
from bucketwheel.server.collector import app as collector_app
from bucketwheel.server.collector import collector
from bucketwheel.server.readings.sqlite_store import SqliteStore
from support.collector import converse, logged_in, stored
from support.waiting import eventually

MIB = 2**20


@pytest.fixture
def port(tmp_path):
    with Server(collector(str(tmp_path)), data_dir=str(tmp_path), port=0) as server:
        yield server.port


@pytest.mark.parametrize(
    "sent",
    [
        b"HELLO Meter-1\n21.5\n",
        b"hello Meter-1\r\n21.5\r\n",
        b"  Hello \t Meter-1  \r21.5\r",
        b"\xef\xbb\xbfHELLO Meter-1\n21.5\n",
        b"\xef\xbb\xbf\r\n \nHELLO Meter-1\n\n \t\n21.5\n\n",
    ],
)
def test_a_hello_as_people_type_it(tmp_path, port, sent):
    assert converse(port, sent) == [b"OK", b"OK"]
    assert stored(tmp_path) == [("Meter-1", "21.5")]


def test_any_payload_is_stored_as_it_came(tmp_path, port):
    name = "é'\";--" + "x" * 121
    texts = [
        "007",
        "1e3",
        " padded ",
        "°C",
        "HELLO",
        "say hello a",
        "'); DROP TABLE readings; --",
        "\f",
    ]
    blobs = [b"a\0b", b"\xff\xfe", b"\xed\xa0\x80", bytes(set(range(256)) - set(b"\r\n"))]
    lines = [f"HELLO {name}".encode(), *map(str.encode, texts), *blobs]
    assert converse(port, b"\n".join(lines) + b"\n") == [b"OK"] * len(lines)
    assert stored(tmp_path) == [(name, payload) for payload in texts + blobs]


@pytest.mark.parametrize("again", [b"HELLO a", b" hello \t a ", b"\xef\xbb\xbfHELLO a token"])
def test_a_second_hello_with_the_same_id_gets_ok_and_is_not_stored(tmp_path, port, again):
    assert converse(port, b"HELLO a\n1\n%s\n2\n" % again) == [b"OK"] * 4
    assert stored(tmp_path) == [("a", "1"), ("a", "2")]


@pytest.mark.parametrize(
    "other",
    [b"HELLO b", b"hello A", b"\0\xffHELLO b", b"HELLO a t=21 h=40", b"21.HELLO a " + b"0f" * 32],
)
def test_nothing_is_stored_after_a_hello_with_another_id(tmp_path, port, other):
    later = b"2\nHELLO a\n" * 1500  # More than one batch.
    replies = converse(port, b"HELLO a\n1\n%s\n%s" % (other, later))
    assert replies[:2] == [b"OK"] * 2
    assert replies[2].startswith(b"ERR this connection has logged in")
    assert all(reply.startswith(b"ERR") for reply in replies[3:])
    assert stored(tmp_path) == [("a", "1")]


def test_a_hello_with_another_id_closes_only_its_own_connection(serve, tmp_path, gate, monkeypatch):
    gets_reply = collector_app.gets_reply
    monkeypatch.setattr(collector_app, "gets_reply", lambda line: gate.wait() or gets_reply(line))
    server = serve(collector(tmp_path))
    old = server.log_in("HELLO a")
    old.send_lines(b"1")
    gate.expect()
    old.send_lines(b"2")
    device = server.server.device("a")
    eventually(lambda: device.waiting >= 1)
    old.half_close()
    new = server.connect()
    new.send_lines(b"HELLO a", b"HELLO b", b"of b")
    eventually(lambda: device.waiting >= 3)
    gate.open()
    assert [line[:3] for line in new.read_to_end().splitlines()] == [b"OK", b"ERR", b"ERR"]
    assert stored(tmp_path) == [("a", "1"), ("a", "2")]


@pytest.mark.parametrize("first", [b"21.5", b"HELLO", b"HELLOm", b"HELLO a b", b"\xff\0"])
def test_another_first_line_gets_the_expected_form(tmp_path, port, first):
    assert converse(port, first + b"\nHELLO m\n1\n") == [b"ERR expected HELLO <device-id>"]
    assert stored(tmp_path) == []


@pytest.mark.parametrize(
    "name", [b"x" * 129, b"\xff", b"a\0", b"\x1b[2J", "a\u202e".encode(), "a\xa0b".encode()]
)
def test_a_bad_id_is_refused(port, name):
    [reply] = converse(port, b"HELLO " + name + b"\n")
    assert reply.startswith(b"ERR a device id is 1 to 128 bytes")


def test_a_line_is_refused_as_soon_as_it_passes_the_limit(tmp_path, port):
    with logged_in(port, "m") as (peer, replies):
        peer.sendall(b"x" * MIB + b"\n" + b"y" * (MIB + 1))
        assert replies.read() == b"OK\nERR a line is longer than the limit of 1048576 bytes\n"
    assert stored(tmp_path) == [("m", "x" * MIB)]


@pytest.mark.parametrize(("sent", "accepted"), [(b"HELLO m\n21.5\n21.", 2), (b"HELLO m", 0)])
def test_an_unterminated_last_line_is_logged_and_refused(tmp_path, port, caplog, sent, accepted):
    *replies, last = converse(port, sent)
    assert replies == [b"OK"] * accepted
    assert last.startswith(b"ERR ")
    assert last.removeprefix(b"ERR ").decode() in caplog.text
    assert stored(tmp_path) == [("m", "21.5")] * bool(accepted)


def test_each_line_of_a_batch_that_does_not_fit_gets_err(tmp_path, monkeypatch, caplog):
    def refuse(store, readings):
        raise sqlite3.OperationalError("database or disk is full")

    monkeypatch.setattr(SqliteStore, "write", refuse)
    monkeypatch.setattr(collector_app, "STORE_SECONDS", 0.1)
    with Server(collector(tmp_path), data_dir=tmp_path, port=0) as server:
        replies = converse(server.port, b"HELLO m\n1\n\nHELLO m s3cret\nACK 7\n2\n")
        assert server.statistics().discarded_frames == 3
    refusal = b"ERR not stored: database or disk is full"
    assert replies == [b"OK", refusal, b"OK", refusal]
    assert "disk is full" in caplog.text
    assert "s3cret" not in caplog.text
    assert stored(tmp_path) == []


@pytest.mark.slow
def test_no_line_times_out_behind_a_store_that_is_slow_but_works(serve, tmp_path, monkeypatch):
    write = SqliteStore.write
    monkeypatch.setattr(SqliteStore, "write", lambda *given: time.sleep(0.01) or write(*given))
    monkeypatch.setattr(collector_app, "STORE_SECONDS", 1.0)
    monkeypatch.setattr(collector_app, "BATCH_LINES", 1)
    app = collector(tmp_path)
    app.readings.batch = 1
    assert converse(serve(app).server.port, b"HELLO m\n" + b"1\n" * 150) == [b"OK"] * 151
