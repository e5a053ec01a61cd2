"""Devices are remembered across restarts, with when each last spoke."""

import csv
import io
import json
import signal
import sqlite3
import tarfile
import threading
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

from bucketwheel.clients.admin import AdminClient, Partial, Refused
from bucketwheel.server import Accept, App, Listener, Reject
from bucketwheel.server.cli.devices import devices, forget
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.cluster import admin_known
from bucketwheel.server.cluster.jobs.scheduler_client import ClusterSchedulerClient
from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.jobs.model import Unavailable
from bucketwheel.server.known import seeding, service, store
from bucketwheel.server.known.records import DeviceQuery, DeviceRecord
from bucketwheel.server.known.store import DeviceStore
from support.admin import AWKWARD_IDS, app_of_any_id, fetch
from support.apps import echo
from support.harness import PARADIGMS
from support.jobs import column, ended, reaches
from support.peer import Peer
from support.process import run
from support.waiting import PATIENCE, eventually
from support.workers import supervised

STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture
def server_settings(tmp_path):
    return {"data_dir": tmp_path}


@pytest.fixture
def admin(tmp_path):
    return AdminClient(tmp_path)


@pytest.fixture
def target(tmp_path):
    return Target(data_dir=str(tmp_path))


def fleet(gate=None):
    """A login is "ID" or "ID GROUP". It has one job."""
    app = App()
    echo(app, gate)

    @app.login
    def login(connection, frame):
        id, _, group = frame.decode().partition(" ")
        if id.startswith("stranger"):
            return Reject(reply=b"NO", reason="it is not ours", id=id)
        return Accept(id, reply=b"OK", group=group or None)

    @app.job
    def ping(device):
        device.send(b"ping")

    return app


def ids(rows):
    return sorted(row["id"] for row in rows)


def remember(folder, *records):
    with closing(DeviceStore(folder / "devices.db", is_shared=False, needs_seeding=False)) as file:
        file.write(records)


def seen(id, seconds_ago, app="app"):
    return DeviceRecord(id, app, None, "10.0.0.1:1", 1.0, time.time() - seconds_ago)


def refusal(function, *arguments, **options):
    with pytest.raises(Refused) as raised:
        function(*arguments, **options)
    return raised.value.status


def test_after_a_restart_the_silent_are_named_and_a_job_waits_for_all(serve, admin, tmp_path):
    remember(tmp_path, seen("asleep", 7300), seen("woken", 7300), seen("recent", 7100))
    first = serve(fleet())
    first.log_in("woken north").finish()
    first.log_in("new north").finish()
    first.close()

    second = serve(fleet())
    assert ids(admin.devices(silent_for=7200)) == ["asleep"]
    woken = admin.device("woken")
    assert (woken["first_seen"], woken["last_close"], woken["online"]) == (1.0, "eof", False)
    jobs = second.server.jobs
    assert jobs.submit("ping", group="north", dry_run=True)["first_keys"] == ["new", "woken"]
    assert jobs.submit("ping", ids=["new", "x"], dry_run=True)["first_unknown_ids"] == ["x"]
    id = jobs.submit("ping", devices="*")["id"]
    reaches(jobs, id, waiting=4)
    second.close()

    third = serve(fleet())
    for name in "asleep", "woken", "recent", "new":
        assert third.log_in(name).read_line() == b"ping"
    assert ended(third.server.jobs, id)["counts"]["succeeded"] == 4


@pytest.mark.parametrize(
    "paradigm", [PARADIGMS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in PARADIGMS[1:])]
)
def test_last_seen_follows_frames_and_not_the_connection(serve, admin, gate, paradigm):
    harness = serve(fleet(gate), paradigm=paradigm)
    names = "silent", "busy", "closed", "asked", "stuck"
    peers = {name: harness.log_in(name) for name in names}
    peers["stuck"].send_lines(b"wait")
    gate.expect()
    before = {row["id"]: row["last_seen"] for row in admin.devices()}

    peers["busy"].ask(b"hello")
    peers["closed"].finish()
    peers["stuck"].send_lines(b"more")
    harness.server.device("silent").call(lambda: None)
    answering = threading.Thread(
        target=lambda: peers["asked"].send_lines(peers["asked"].read_line())
    )
    answering.start()
    harness.server.device("asked").ask(b"there?", timeout=PATIENCE)
    answering.join()
    eventually(lambda: harness.server.device("busy").frames)
    eventually(lambda: harness.server.device("stuck").waiting == 2)
    harness.expect(connections=4)
    spoke = [row for row in admin.devices() if row["last_seen"] > before[row["id"]] + 1e-4]
    assert ids(spoke) == ["asked", "busy", "stuck"]
    assert ids(admin.devices(state="offline")) == ["closed"]
    assert ids(admin.devices("s*", state="online")) == ["silent", "stuck"]


def test_changes_reach_the_disk_unasked_and_are_bounded(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "WRITE_SECONDS", 0.01)
    monkeypatch.setattr(service, "COUNT_REST", 0)
    remember(tmp_path, seen("oldest", 9000), seen("old", 8000), seen("recent", 10))
    harness = serve(fleet(), max_known_devices=3, admin_port=0)
    peer = harness.log_in("new")

    def on_disk():
        with closing(sqlite3.connect(tmp_path / "devices.db")) as database:
            return dict(database.execute("SELECT id, last_seen FROM devices"))

    eventually(lambda: on_disk().keys() == {"old", "recent", "new"})
    spoke_at = time.time()
    peer.ask(b"hello")
    eventually(lambda: on_disk()["new"] >= spoke_at)
    gauges = "bucketwheel_known_devices 3.0", "bucketwheel_silent_devices 1.0"
    eventually(lambda: all(each in fetch(harness.server, "/metrics")[1] for each in gauges))


@pytest.mark.slow
def test_what_cannot_be_written_is_shown_and_written_later(serve, admin, monkeypatch):
    def fail(*_):
        raise StartupError("the disk is full")

    harness = serve(fleet(), max_offline_devices=0)
    with monkeypatch.context() as patch:
        patch.setattr(DeviceStore, "write", fail)
        peer = harness.log_in("meter")
        assert admin.device("meter")["last_seen"]
        peer.finish()
        eventually(lambda: harness.server.device("meter") is None)
    assert admin.device("meter")["last_close"] == "eof"


@pytest.mark.slow
def test_any_id_survives_and_stays_text(serve, admin, target, capsys, monkeypatch):
    monkeypatch.setattr(store, "PAGE_ROWS", 2)
    names = sorted({*AWKWARD_IDS, "nul\0", "\ud800", "a\\x41", "=1+1", "m[1]", "m1", "é1", "é2"})
    first = serve(app_of_any_id())
    for id in names:
        first.log_in(quote(id, errors="surrogatepass"))
    first.close()
    serve(app_of_any_id())
    assert ids(admin.devices()) == [admin.device(id)["id"] for id in names] == names
    assert ids(admin.devices("é?")) == ["é1", "é2"]
    assert ids(admin.devices("m[1]")) == ["m1", "m[1]"]
    devices("m[1]", json=True, target=target)
    assert json.loads(capsys.readouterr().out)["id"] == "m[1]"
    devices(csv=True, sort="last-seen", target=target)
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out.removeprefix("\ufeff"))))
    assert len(rows) == len(names)
    assert "'=1+1" in column(rows, "id")
    assert column(rows, "last_seen") == sorted(column(rows, "last_seen"))


def test_forget_errors_and_refusals(serve, admin, target, tmp_path, capsys):
    remember(tmp_path, seen("sold", 10))
    harness = serve(fleet())
    peer = harness.log_in("meter")
    assert refusal(admin.forget, "meter") == refusal(admin.send, "sold", "x") == 409
    assert refusal(admin.disconnect, "sold") == 409
    peer.send_lines(b"fail")
    peer.finish()
    harness.expect(connections=0)
    assert admin.device("meter")["last_error"] == "ValueError: the handler failed"
    forget("sold", target=target)
    eventually(lambda: harness.server.device("meter")._mailbox.idle)
    forget("meter", target=target)
    assert (admin.devices(), refusal(admin.forget, "sold")) == ([], 404)

    for id in b"stranger-1", b"stranger-2", b"stranger-1":
        assert harness.connect().ask(id) == b"NO"
    eventually(lambda: sum(column(admin.refused(), "count")) == 3)
    assert [(x["id"], x["count"]) for x in admin.refused()] == [
        ("stranger-2", 1),
        ("stranger-1", 2),
    ]
    capsys.readouterr()
    devices("*-2", refused=True, target=target)
    (line,) = capsys.readouterr().out.splitlines()[1:]
    assert line.endswith("stranger-2  it is not ours")
    for query in {"silent_for": "nan"}, {"state": "up"}, {"colour": "red"}:
        assert refusal(admin.request, "GET", "/devices", query) == 400


@pytest.mark.slow
def test_a_job_chooses_among_its_own_apps_devices(serve, admin, tmp_path):
    other = App()
    other.identify(lambda _, frame: frame.decode())
    echo(other)
    apps = fleet(), other
    apps[0].name, other.name = "fleet", "other"
    listeners = [Listener(apps[0], port=0), Listener(other, port=0, transport="udp")]
    first = serve(listeners)
    first.log_in("meter").finish()
    assert first.connect_to(1).ask(b"sensor") == b"sensor"
    first.close()
    jobs = serve(listeners).server.jobs
    assert {x["id"]: x["app"] for x in admin.devices()} == {"meter": "fleet", "sensor": "other"}
    assert jobs.submit("ping", devices="*", dry_run=True)["first_keys"] == ["meter"]


@pytest.mark.parametrize(("format", "wanted"), [(1, ["meter-1"]), (2, ["meter-1", "van-1"])])
def test_a_new_file_starts_from_the_readings(serve, admin, tmp_path, monkeypatch, format, wanted):
    with closing(sqlite3.connect(tmp_path / "readings.db")) as database:
        database.executescript((STORED / f"format-{format}" / "readings.sql").read_text())
        query = "SELECT device, max(received_at) FROM readings GROUP BY device"
        latest = dict(database.execute(query))
    may_seed, real_seed = threading.Event(), DeviceStore.seed
    monkeypatch.setattr(seeding, "READINGS_A_STEP", 1)
    with monkeypatch.context() as patch:
        patch.setattr(service, "SEEDING_WAIT_SECONDS", 0)
        patch.setattr(DeviceStore, "seed", lambda *x: may_seed.wait(PATIENCE) and real_seed(*x))
        harness = serve(fleet())
        assert refusal(admin.devices) == 503
        with pytest.raises(Unavailable, match="still being read"):
            harness.server.jobs.submit("ping", devices="*")
        may_seed.set()
    assert {x["id"]: x["last_seen"] for x in admin.devices()} == pytest.approx(latest, abs=1e-4)
    admin.forget(wanted[0])
    harness.close()
    serve(fleet())
    assert ids(admin.devices()) == wanted[1:]


def test_a_job_for_one_device_reads_no_other_from_the_file(serve, tmp_path, monkeypatch):
    remember(tmp_path, *(seen(f"meter-{n}", 9000) for n in range(20)))
    jobs, read, records = serve(fleet()).server.jobs, [], store._records
    monkeypatch.setattr(store, "_records", lambda text: read.extend(records(text)) or records(text))
    assert jobs.submit("ping", devices="meter-7", dry_run=True)["first_keys"] == ["meter-7"]
    assert [each.id for each in read] == ["meter-7"]


def test_writes_merge_in_any_order(tmp_path):
    old = DeviceRecord("d", "a", "north", "h:1", 1.0, 2.0, "eof", 3.0, "boom", 2.0)
    new = DeviceRecord("d", "b", None, "h:2", 4.0, 5.0)
    seeded = DeviceRecord("d", None, None, None, 0.5, 4.5)
    for number, order in enumerate([(old, new, seeded), (seeded, new, old), (new, seeded, old)]):
        with closing(DeviceStore(tmp_path / str(number), is_shared=True, needs_seeding=False)) as x:
            for record in order:
                x.write([record])
            merged = DeviceRecord("d", "b", None, "h:2", 0.5, 5.0, "eof", 3.0, "boom", 2.0)
            assert x.page(DeviceQuery(), "") == ([merged], None)


def test_a_file_of_a_later_format_stops_the_start(serve, tmp_path):
    with closing(sqlite3.connect(tmp_path / "devices.db")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(StartupError, match=r"devices\.db has format 2"):
        serve(fleet())


@pytest.mark.slow
def test_answers_cover_every_node_and_name_one_that_fails(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("bucketwheel.server.cluster.rpc.peers.LEAVING_SECONDS", 0)
    for name, records in {
        "a": [seen("moved", 9000), seen("of-a", 9000)],
        "b": [seen("moved", 10), seen("of-b", 9000)],
    }.items():
        (tmp_path / name).mkdir()
        remember(tmp_path / name, *records)
    a, b = (cluster.add(fleet(), name, data_dir=tmp_path / name) for name in "ab")
    eventually(lambda: len(a.node.members) == len(b.node.members) == 2)
    admin, jobs = AdminClient(tmp_path / "a"), a.server.jobs
    peer = b.log_in("live")
    assert ids(admin.devices(silent_for=7200)) == ["of-a", "of-b"]
    assert (admin.device("moved")["node"], admin.device("live")["node"]) == ("b", "b")
    assert jobs.submit("ping", devices="*", dry_run=True)["total"] == 4
    assert jobs.submit("ping", ids=["of-b", "x"], dry_run=True)["first_unknown_ids"] == ["x"]
    assert refusal(admin.send, "of-b", "x") == refusal(admin.forget, "live") == 409
    assert b.connect().ask(b"stranger") == b"NO"
    assert column(eventually(admin.refused), "node") == ["b"]
    admin.forget("moved")
    id = jobs.submit("ping", devices="of-b")["id"]
    assert a.log_in("of-b").read_line() == b"ping"
    assert ended(jobs, id)["counts"]["succeeded"] == 1

    async def fail(_):
        raise RequestError("node b is broken", 500)

    b.server.wiring.peers.answer(admin_known.STORED, fail)
    with pytest.raises(Partial, match="node b is broken") as raised:
        admin.devices()
    assert ids(raised.value.found) == ["live", "of-a", "of-b"]
    assert peer.finish() == b""


@pytest.mark.slow
def test_workers_share_one_file_which_outlasts_a_kill_and_is_backed_up(tmp_path):
    folder, names = tmp_path / "bucketwheel-data", [f"meter-{n}" for n in range(10)]
    folder.mkdir()
    remember(folder, seen("asleep", 9000))
    admin = AdminClient(folder)
    with supervised(tmp_path) as server:
        for name in names:
            with closing(Peer(server.port)) as peer:
                peer.ask(name.encode())
        assert ids(admin.devices()) == ["asleep", *names]
        eventually(lambda: admin.status()["known_devices"] == 11)
        assert "\nbucketwheel_silent_devices " in _metrics(admin)
        eventually(lambda: not admin.device("meter-0")["connections"])
        admin.forget("meter-0")
        server.stop(signal.SIGKILL)
    assert run("backup", "copy.tar", cwd=tmp_path).returncode == 0
    with tarfile.open(tmp_path / "copy.tar") as tar:
        assert [name for name in tar.getnames() if "devices" in name] == ["devices.db"]
    with supervised(tmp_path):
        assert ids(admin.devices()) == ["asleep", *names[1:]]
        assert ids(admin.devices(silent_for=7200)) == ["asleep"]


def _metrics(admin):
    with closing(admin._place.connect(PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()


@pytest.mark.slow
def test_under_etcd_a_device_that_has_moved_is_not_silent(serve, etcd, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "WRITE_SECONDS", 0.01)
    monkeypatch.setattr(service, "COUNT_REST", 0)
    (tmp_path / "a").mkdir()
    remember(tmp_path / "a", seen("moved", 9000), seen("asleep", 9000))
    a, b = (serve(fleet(), node_name=x, data_dir=tmp_path / x, **etcd) for x in "ab")
    admin = AdminClient(a.server.settings.data_dir)
    eventually(lambda: admin.status()["silent_devices"] == 2)
    b.log_in("moved")
    eventually(lambda: admin.status()["silent_devices"] == 1)
    assert ids(admin.devices(silent_for=7200)) == ["asleep"]
    assert b.server.jobs.submit("ping", devices="*", dry_run=True)["total"] == 2


@pytest.mark.slow
def test_a_node_that_has_left_is_named_until_it_is_forgotten(serve, etcd, tmp_path, monkeypatch):
    monkeypatch.setattr(ClusterSchedulerClient, "_max_wait", 0)
    for name in "ab":
        (tmp_path / name).mkdir()
        remember(tmp_path / name, seen(f"of-{name}", 9000))
    a, b = (serve(fleet(), node_name=x, data_dir=tmp_path / x, **etcd) for x in "ab")
    admin, jobs = AdminClient(a.server.settings.data_dir), a.server.jobs
    eventually(lambda: len(a.server.wiring.node.device_files.rows) == 2)
    assert refusal(admin.forget_node, "b") == 409
    b.close()
    eventually(lambda: len(a.server.wiring.node.members) == 1)
    with pytest.raises(Partial, match="node b has left") as raised:
        admin.devices(silent_for=7200)
    assert (ids(raised.value.found), column(raised.value.missing, "node")) == (["of-a"], ["b"])
    with pytest.raises(Unavailable, match="forget --node b"):
        jobs.submit("ping", devices="*", dry_run=True)
    assert refusal(admin.device, "of-b") == 503
    assert jobs.submit("ping", devices="of-a", dry_run=True)["total"] == 1
    assert admin.devices(state="online") == []
    admin.forget_node("b")
    assert ids(admin.devices()) == ["of-a"]
    assert refusal(admin.forget_node, "b") == refusal(admin.device, "of-b") == 404
