import json
import re
import signal
import subprocess

import pytest

from bucketwheel.server.collector.database import Writer
from support.process import COMMAND, environment, run, running
from support.waiting import PATIENCE


@pytest.fixture
def writer(tmp_path):
    (tmp_path / "bucketwheel-data").mkdir()
    writer = Writer(tmp_path / "bucketwheel-data/readings.db")
    with writer.running():
        yield writer


def test_text_shows_each_reading_on_one_harmless_line(tmp_path, writer):
    writer.append("[red]m", ["21.5 °C [/b]".encode(), b"\x1b[2J\\", "\x9b\u202e".encode()])
    writer.append("n", [b"\xff\0\x1b"])
    lines = run("readings", cwd=tmp_path).stdout.splitlines()
    assert [re.sub(r"^\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z  ", "", line) for line in lines] == [
        "[red]m  21.5 °C [/b]",
        r"[red]m  \x1b[2J\\",
        r"[red]m  \x9b\u202e",
        r"n  \xff\x00\x1b",
    ]


def test_json_of_one_device_loses_no_byte(tmp_path, writer):
    writer.append("other", [b"1"])
    writer.append("007", ["é\x9b".encode(), b"\xff\0"])
    shown = run("readings", "007", "--json", cwd=tmp_path).stdout
    assert shown.isascii()
    rows = [json.loads(line) for line in shown.splitlines()]
    assert all(isinstance(row.pop("received_at"), float) for row in rows)
    assert rows == [
        {"id": 2, "device": "007", "payload": "é\x9b"},
        {"id": 3, "device": "007", "payload": None, "payload_base64": "/wA="},
    ]


def test_follow_shows_old_readings_then_new_ones(tmp_path, writer):
    writer.append("m", [b"old"])
    with running("readings", "m", "--follow", cwd=tmp_path) as follower:
        follower.expect("old")
        writer.append("other", [b"unwanted"])
        writer.append("m", [b"new"])
        follower.expect("new")
        follower.stop(signal.SIGINT)
    assert [line.split()[1:] for line in follower.output.splitlines()] == [
        ["m", "old"],
        ["m", "new"],
    ]


def test_a_closed_pipe_ends_it_quietly(tmp_path, writer):
    writer.append("m", [b"x" * 1000] * 1000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([COMMAND, "readings"], cwd=tmp_path, env=environment(), **pipes) as cat:
        cat.stdout.readline()
        cat.stdout.close()
        assert cat.stderr.read() == b""
        assert cat.wait(PATIENCE) == -signal.SIGPIPE


def test_no_match_is_said_on_stderr(tmp_path, writer):
    result = run("readings", "nobody", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "")
    assert "No readings from nobody" in result.stderr


def test_a_wrong_folder_is_explained_and_not_made(tmp_path):
    result = run("readings", cwd=tmp_path, env={"BUCKETWHEEL_DATA_DIR": "typo"})
    assert result.returncode == 1
    assert result.stderr.startswith("bucketwheel: There is no typo/readings.db")
    assert list(tmp_path.iterdir()) == []
