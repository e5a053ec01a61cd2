"""Which readings a target gets, across starts, stops, restores, rewinds and drops."""

import contextlib
import shutil
import sqlite3
import stat
import subprocess
import sys
import tarfile
import threading

import pytest

from bucketwheel.server import Reading, Settings, StartupError
from bucketwheel.server.backup import back_up
from bucketwheel.server.cli.sources import load_settings
from bucketwheel.server.readings.forwarding import service
from bucketwheel.server.readings.forwarding.positions import Positions
from support.collector import stored
from support.disks import run_with_small_disk
from support.forwarding import (
    caught_up,
    failing,
    figures,
    fleet,
    pairs,
    rewind,
    set_aside,
    store,
    storing_app,
    until,
)
from support.readings import execute, opened
from support.servers import reserve_port
from support.waiting import eventually


@pytest.fixture
def dead_port():
    with contextlib.ExitStack() as held:
        yield reserve_port(held)


@pytest.fixture
def run_once(forwarding, endpoint, tmp_path):
    """Start a server, store these, and stop once the endpoint has them."""

    def run_once(*readings):
        server = forwarding(endpoint.url)
        if readings:
            store(tmp_path, *readings)
        caught_up(tmp_path)
        assert server.server.stop()

    return run_once


def keys(endpoint):
    return [(each["source"], each["id"]) for each in endpoint.readings]


def test_a_new_target_gets_what_is_stored_from_then_on(run_once, endpoint, tmp_path):
    store(tmp_path, ("a", "before"))
    run_once(("a", "first run"))
    store(tmp_path, ("a", "between"))
    run_once(("a", "second run"))
    assert [x["payload"] for x in endpoint.readings] == ["first run", "between", "second run"]


def test_the_position_is_saved_before_anything_can_be_stored(serve, endpoint, tmp_path):
    app, seen = storing_app(), []

    @app.lifespan
    def lifespan():
        seen.extend(figures(tmp_path))
        yield

    serve(app, data_dir=tmp_path, forward=[endpoint.url])
    assert [(each["target"], each["position"]) for each in seen] == [(endpoint.url, 0)]
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("forward*")} == {0o600}


def test_new_credentials_keep_the_position(forwarding, endpoint, tmp_path):
    assert forwarding(endpoint.url.replace("//", "//old:one@") + "?token=1").server.stop()
    store(tmp_path, ("a", "1"))
    forwarding(endpoint.url.replace("//", "//new:two@") + "?token=2")
    caught_up(tmp_path)
    assert pairs(endpoint.readings) == [("a", "1")]


@pytest.mark.parametrize("scheme", ["http", "mqtt", "postgresql"])
def test_a_target_that_is_down_costs_nobody_else(forwarding, endpoint, tmp_path, dead_port, scheme):
    pytest.importorskip({"http": "aiohttp", "mqtt": "paho", "postgresql": "psycopg"}[scheme])
    server = forwarding(f"{scheme}://127.0.0.1:{dead_port}/x", endpoint.url)
    assert server.connect().ask(b"a 1") == b"OK"
    down = until(tmp_path, lambda target: target["error"] or target["position"])
    assert (down["backlog"], pairs(endpoint.readings)) == (1, [("a", "1")])
    assert down["lag"] > 0


@pytest.mark.parametrize("others", [[], ["json:dumps"]])
def test_a_target_that_is_behind_cannot_be_left_out(forwarding, endpoint, tmp_path, others):
    assert forwarding(endpoint.url).server.stop()
    store(tmp_path, *fleet(3))
    with pytest.raises(StartupError, match=f"has yet to get 3 .* forward drop {endpoint.url} "):
        forwarding(*others)
    assert [each["target"] for each in figures(tmp_path)] == [endpoint.url]


def test_nor_can_one_that_has_readings_set_aside(forwarding, run_once, endpoint):
    endpoint.answer = lambda _: 422
    run_once(("a", "1"))
    with pytest.raises(StartupError, match="has yet to get 1 "):
        forwarding()


def test_one_that_is_up_to_date_is_forgotten(forwarding, run_once, tmp_path):
    run_once(("a", "1"))
    forwarding()
    assert figures(tmp_path) == []


def test_a_store_that_is_made_afresh_is_forwarded_from_its_start(run_once, endpoint, tmp_path):
    run_once(*fleet(5))
    for path in tmp_path.glob("readings.db*"):
        path.unlink()
    store(tmp_path, *fleet(8))
    run_once()
    assert pairs(endpoint.readings) == fleet(5) + fleet(8)
    assert len(set(keys(endpoint))) == 13


@pytest.mark.parametrize("restored", ["readings.db", "both", "a plain copy"])
def test_a_restored_store_skips_nothing(run_once, endpoint, tmp_path, tmp_path_factory, restored):
    elsewhere = tmp_path_factory.mktemp("backup")
    run_once(*fleet(12)[:4])
    back_up(tmp_path, elsewhere / "all.tar")
    shutil.copyfile(tmp_path / "readings.db", elsewhere / "readings.db")
    run_once(*fleet(12)[4:8])

    if restored == "a plain copy":  # Onto the same inode, so only the position can tell.
        shutil.copyfile(elsewhere / "readings.db", tmp_path / "readings.db")
    else:
        for name in ["readings.db", "forward.db"] if restored == "both" else [restored]:
            with tarfile.open(elsewhere / "all.tar") as tar:
                (tmp_path / name).write_bytes(tar.extractfile(name).read())
    run_once(*fleet(12)[8:])
    assert pairs(endpoint.readings) == fleet(12)
    assert len(set(keys(endpoint))) == 12

    rewind(tmp_path)  # A restored reading keeps its source, so that a repeat can be dropped.
    run_once()
    assert len(endpoint.readings) == 20 and len(set(keys(endpoint))) == 12


def test_a_folder_put_back_by_cp_reuses_no_source_and_id(
    run_once, endpoint, tmp_path, tmp_path_factory
):
    def copy(source, target):
        for name in "readings.db", "forward.db":
            execute(tmp_path / name, "PRAGMA wal_checkpoint(TRUNCATE)")
        subprocess.run(["cp", "-a", f"{source}/.", target], check=True)

    run_once(*fleet(12)[:4])
    copy(tmp_path, older := tmp_path_factory.mktemp("copy"))
    run_once(*fleet(12)[4:8])
    copy(older, tmp_path)  # Each inode stays.
    run_once(*fleet(12)[8:])
    assert pairs(endpoint.readings) == fleet(12)
    assert len(set(keys(endpoint))) == 12


def test_a_source_that_begins_while_it_forwards_is_used_at_once(forwarding, endpoint, tmp_path):
    forwarding(endpoint.url)
    store(tmp_path, ("a", "1"))
    caught_up(tmp_path)
    with opened(tmp_path / "readings.db", is_shared=True) as other_worker:
        other_worker.renew_source()
    store(tmp_path, ("a", "2"))
    eventually(lambda: len(endpoint.readings) == 2)
    assert len({source for source, _ in keys(endpoint)}) == 2


def test_a_batch_that_was_under_way_does_not_undo_a_rewind(forwarding, named, tmp_path, gate):
    got = []

    def send(readings):
        got.extend(each.id for each in readings)
        if got == [1, 2]:
            gate.wait()

    forwarding(named(send))
    store(tmp_path, ("a", "1"))
    caught_up(tmp_path)
    store(tmp_path, ("a", "2"))
    gate.expect()
    rewind(tmp_path)
    gate.open()
    caught_up(tmp_path)
    assert got == [1, 2, 1, 2]


@pytest.mark.usefixtures("patient_stop")
def test_a_stop_sends_what_the_drain_has_stored(forwarding, endpoint, tmp_path):
    server = forwarding(endpoint.url)
    server.connect().send_lines(*(" ".join(each).encode() for each in fleet(500)))
    eventually(lambda: server.statistics().frames)
    assert server.server.stop()
    assert pairs(endpoint.readings) == stored(tmp_path)
    assert figures(tmp_path)[0]["backlog"] == 0


def test_a_stop_does_not_wait_for_calls_that_hang(
    forwarding, endpoint, named, tmp_path, gate, monkeypatch, caplog
):
    monkeypatch.setattr(service, "CATCH_UP_SECONDS", 0.01)
    monkeypatch.setattr(service, "LAST_CALL_SECONDS", 0.01)
    endpoint.answer = lambda _: gate.wait() or 200
    server = forwarding(endpoint.url, name := named(lambda _: gate.wait()))
    store(tmp_path, ("a", "1"))
    gate.expect(2)
    assert server.server.stop()
    assert f"left a call to {name} unanswered" in caplog.text
    gate.open()
    eventually(lambda: all(x.name != "bucketwheel-forward" for x in threading.enumerate()))
    assert [each["position"] for each in figures(tmp_path)] == [0, 0]


@pytest.mark.slow
def test_keep_deletes_nothing_that_is_still_to_be_forwarded(forwarding, endpoint, tmp_path):
    old = [Reading("a", str(number), received_at=1.0) for number in range(4)]
    store(tmp_path, old[0])
    assert forwarding(endpoint.url).server.stop()
    store(tmp_path, *old[1:])
    endpoint.answer = lambda _: 503
    server = forwarding(endpoint.url, keep="1s")
    eventually(lambda: len(stored(tmp_path)) < 4)
    failing(tmp_path)
    assert server.server.stop()
    assert [payload for _, payload in stored(tmp_path)] == ["1", "2", "3"]

    endpoint.answer = lambda request: 422 if ("a", "2") in pairs(request.readings) else 200
    forwarding(endpoint.url, keep="1s")
    eventually(lambda: not stored(tmp_path))
    assert pairs(endpoint.readings) == [("a", "1"), ("a", "3")]
    assert [payload for payload, _ in set_aside(tmp_path)] == ["2"]


def test_it_goes_on_while_its_position_cannot_be_saved(forwarding, endpoint, tmp_path, caplog):
    def execute(statement):
        with contextlib.closing(sqlite3.connect(tmp_path / "forward.db")) as database:
            database.execute(statement)

    endpoint.answer = lambda request: 422 if ("a", "1") in pairs(request.readings) else 200
    forwarding(endpoint.url)
    execute("CREATE TRIGGER full BEFORE UPDATE ON targets BEGIN SELECT RAISE(FAIL, 'full'); END")
    store(tmp_path, ("a", "1"), ("a", "2"))
    eventually(lambda: endpoint.readings)
    assert "was not saved" in caplog.text and figures(tmp_path)[0]["position"] == 0
    execute("DROP TRIGGER full")
    store(tmp_path, ("a", "3"))
    assert caught_up(tmp_path)["set_aside"] == 1
    assert pairs(endpoint.readings) == [("a", "2"), ("a", "3")]


ON_A_FULL_DISK = """
import sqlite3, time
from contextlib import closing
from pathlib import Path
from bucketwheel.server import App, BadRecord, Reading, Server
from bucketwheel.server.readings.forwarding.state import ForwardingState
from bucketwheel.server.readings.sqlite_store import SqliteStore

def send(readings):
    if any(each.device == "bad" for each in readings):
        raise BadRecord("refused")

def wait(is_done):
    deadline = time.monotonic() + 10
    while not is_done():
        assert time.monotonic() < deadline, state.figures()
        time.sleep(0.01)

app = App()
app.message(lambda device, frame: None)
with (
    Server(app, port=0, data_dir="disk", forward=["__main__:send"], keep="1s"),
    closing(ForwardingState(Path("disk"))) as state,
    closing(SqliteStore(Path("disk/readings.db"))) as store,
    closing(sqlite3.connect("disk/readings.db")) as database,
):
    store.write([Reading("good", "first", received_at=0)])
    take_the_rest()
    for _ in range(1500):  # More commits than the log holds.
        state.positions.rewind("__main__:send", 0)
    store.write([Reading(device, "x" * 500, received_at=0) for device in ["good", "bad"] * 50])
    wait(lambda: not database.execute("SELECT id FROM readings").fetchall())
    assert [(x["position"], x["set_aside"]) for x in state.figures()] == [(101, 50)]
"""


@pytest.mark.slow
def test_on_a_full_disk_the_position_moves_and_keep_deletes(tmp_path):
    run_with_small_disk(ON_A_FULL_DISK, cwd=tmp_path)


def test_a_later_format_is_refused(forwarding, tmp_path):
    Positions(tmp_path).close()
    with contextlib.closing(sqlite3.connect(tmp_path / "forward.db")) as database:
        assert database.execute("PRAGMA user_version").fetchall() == [(1,)]
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StartupError, match="has format 2"):
        forwarding()


def test_each_source_of_settings_takes_several_targets(tmp_path, monkeypatch):
    given = ["http://127.0.0.1/a?b=1,2", "my.module:send"]
    (config := tmp_path / "config.toml").write_text(f"forward = {given}")
    loaded = [Settings(forward=given), load_settings({"forward": given}, None)]
    loaded.append(load_settings({}, config))
    monkeypatch.setenv("BUCKETWHEEL_FORWARD", "\n".join(given))
    loaded.append(load_settings({}, None))
    assert [list(map(str, each.forward)) for each in loaded] == [given] * 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"forward": ["ftp://me:hunter2@127.0.0.1"]}, "must be module:function, or a URL"),
        ({"forward": ["http://me:hunter2/x@127.0.0.1"]}, "percent-encoded"),
        ({"forward": ["me:hunter2@127.0.0.1"]}, "must be module:function, or a URL"),
        ({"forward": ["http://a:hunter2@127.0.0.1", "http://127.0.0.1"]}, "twice"),
        ({"forward": ["http:///x?token=hunter2"]}, "names no host"),
        ({"forward": ["http://127.0.0.1?ca_file=x"]}, "needs https://"),
        ({"forward": ["https://127.0.0.1?ca_file=missing"]}, "Cannot load the TLS files"),
        ({"forward": ["http://127.0.0.1?password_file=missing"]}, "Cannot read the password_file"),
        ({"forward": ["mqtt://a:hunter2@127.0.0.1"]}, "must end with a topic"),
        ({"forward": ["mqtt://127.0.0.1/a/+"]}, "no wildcard"),
        ({"forward": ["mqtt://127.0.0.1/{devcie}"]}, "no other name in braces"),
        ({"forward": ["mqtt://127.0.0.1/t?qos=0"]}, "qos is not one of"),
        ({"forward": ["postgresql://127.0.0.1/x?token=hunter2"]}, "invalid URI query parameter"),
        ({"forward": ["json:dumps"], "store": "postgresql://127.0.0.1"}, "cannot be used together"),
        ({"forward": ["json:dumps"], "data_dir": None}, "needs a data_dir"),
    ],
)
def test_a_wrong_setting_stops_the_start(serve, tmp_path, settings, cause):
    with pytest.raises(StartupError, match=cause) as caught:
        serve(storing_app(), **{"data_dir": tmp_path} | settings)
    assert "hunter2" not in str(caught.value)
    assert not (tmp_path / "forward.db").exists()


@pytest.mark.parametrize(
    ("scheme", "module", "package"),
    [
        ("mqtt", "paho", "paho-mqtt"),
        ("kafka", "confluent_kafka", "confluent-kafka"),
        ("postgresql", "psycopg", r"'psycopg\[binary\]'"),
    ],
)
def test_a_missing_extra_names_its_command(forwarding, monkeypatch, scheme, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(StartupError, match=f"-m pip install {package}$"):
        forwarding(f"{scheme}://127.0.0.1/x")
