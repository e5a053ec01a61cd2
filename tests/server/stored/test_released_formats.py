"""What a release stored opens whole. Each folder beside this is a dump of one's data folder."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from bucketwheel.clients.admin import AdminClient
from support.peer import Peer
from support.process import run, serving
from support.waiting import eventually


@pytest.mark.parametrize("flags", [[], ["--processes=2"]])
def test_format_1(tmp_path, flags):
    for dump in Path(__file__).with_name("format-1").glob("*.sql"):
        with closing(sqlite3.connect(tmp_path / f"{dump.stem}.db")) as database:
            database.executescript(dump.read_text())

    with (
        serving("--data-dir=.", *flags, cwd=tmp_path) as server,
        closing(Peer(server.port)) as peer,
    ):
        admin = AdminClient(tmp_path)
        assert [peer.ask(line) for line in (b"HELLO meter-2", b"new")] == [b"OK", b"OK"]
        assert admin.job(1)["state"] == "stopped"
        admin.resume_job(1)
        assert peer.read_line() == b"CMD 1001 PING"
        peer.send_lines(b"ACK 1001")
        eventually(lambda: admin.job(1)["state"] == "succeeded")
        assert [each["result"] for each in admin.partitions(1)] == ["ACK 1 fine", "ACK 1001"]
        assert server.stop() == 0

    with closing(sqlite3.connect(tmp_path / "readings.db")) as database:
        assert database.execute("SELECT id, device, payload FROM readings").fetchall() == [
            (1, "meter-1", "t=21.5"),
            (2, "meter-1", b"\xff\0"),
            (3, "meter-2", "new"),
        ]


def test_format_2_of_the_readings(tmp_path):
    with closing(sqlite3.connect(tmp_path / "readings.db")) as database:
        database.executescript((Path(__file__).parent / "format-2/readings.sql").read_text())

    with serving("--data-dir=.", cwd=tmp_path) as server, closing(Peer(server.port)) as peer:
        assert [peer.ask(line) for line in (b"HELLO van-1", b"new")] == [b"OK", b"OK"]
    shown = run("readings", "van-1", "--json", "--data-dir=.", cwd=tmp_path).stdout
    indexed, *later = map(json.loads, shown.splitlines())
    assert indexed == {
        "id": 65535,
        "device": "van-1",
        "received_at": 1772357400.25,
        "payload": None,
        "payload_base64": "/wA=",
        "protocol": "gt06",
        "kind": "position",
        "time": 1772357399.0,
        "latitude": 51.5,
        "longitude": -0.125,
        "data": {"speed": 50},
    }
    assert [(each["id"], each["payload"]) for each in later] == [(65536, "t"), (65537, "new")]
