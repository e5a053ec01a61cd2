import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from bucketwheel.server import StartupError
from bucketwheel.server.collector import app as collector_app
from bucketwheel.server.collector import collector
from bucketwheel.server.jobs.model import BadJob
from support.collector import converse, stored
from support.waiting import GLANCE


def test_only_its_own_ack_answers_a_command_and_no_ack_gets_a_reply(serve, tmp_path, monkeypatch):
    app = collector(tmp_path)
    command, server = app.jobs["command"].function, serve(app)
    peer = server.log_in("HELLO d")
    assert peer.ask(b"21.5") == b"OK"
    device = server.server.device("d")
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(collector_app, "ANSWER_SECONDS", GLANCE)
        command(device, "first")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(command, device, "état 2")
        assert peer.read_lines(2) == [b"CMD 1 first", "CMD 2 état 2".encode()]
        peer.send_lines(b"ACK 1", b"ACK 22", b"ACK 2x", b" ack  2 done \xff", b"21.6")
        assert answer.result() == " ack  2 done \\xff"
    assert peer.finish() == b"OK\nOK\n"
    assert [line for _, line in stored(tmp_path)] == ["21.5", "ACK 1", "ACK 22", "ACK 2x", "21.6"]


def test_a_reading_that_only_looks_like_an_ack_gets_its_reply(serve, tmp_path):
    port = serve(collector(tmp_path)).server.port
    assert converse(port, b"HELLO d\nACK\nACK x\nACKS 1\nx ACK 1\n") == [b"OK"] * 5


def test_no_number_is_used_twice_across_threads_and_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(collector_app, "NUMBERS_AT_ONCE", 7)
    parrot, sent = SimpleNamespace(ask=lambda data, **_: data), []
    for _ in range(3):  # Each is dropped with no closing, as in a crash.
        with ThreadPoolExecutor(4) as threads:
            command = collector(tmp_path).jobs["command"].function
            sent += threads.map(command, [parrot] * 10, "x" * 10)
    assert len(set(sent)) == 30


def test_the_numbers_have_a_format_version_and_a_newer_one_is_refused(tmp_path):
    parrot = SimpleNamespace(ask=lambda data, **_: data)
    collector(tmp_path).jobs["command"].function(parrot, "x")
    with closing(sqlite3.connect(tmp_path / "commands.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StartupError, match="has format 2"):
        collector(tmp_path).jobs["command"].function(parrot, "x")


@pytest.mark.parametrize("text", ["a\nb", "a\rb", "a\n"])
def test_a_line_break_is_refused_at_submission(tmp_path, text):
    template = collector(tmp_path).jobs["command"]
    assert template.arguments({"text": "60"}) == {"text": "60"}
    with pytest.raises(BadJob, match="no line break"):
        template.arguments({"text": text})
