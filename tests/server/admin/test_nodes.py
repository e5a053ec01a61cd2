"""Devices are listed, commanded and disconnected from any node."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import quote

import msgspec
import pytest

from bucketwheel.clients.admin import AdminClient, Partial, Refused
from bucketwheel.server import App, Raw
from bucketwheel.server.admin import devices as listing
from bucketwheel.server.cli.devices import devices
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.cli.status import cluster as cluster_command
from bucketwheel.server.cli.status import status
from bucketwheel.server.cluster import admin_backend, admin_handlers
from bucketwheel.server.devices.connection import sent_commands
from bucketwheel.server.errors import RequestError
from support.admin import AWKWARD_IDS, app_of_any_id, fetch
from support.apps import app_with_login, echo, echo_app
from support.traces import tracing, with_frames
from support.waiting import PATIENCE, eventually, stays


@pytest.fixture
def start(cluster, tmp_path):
    """start(make_app, "ab") gives a node for each letter, with `admin` and `target`."""

    def start(make_app, names="ab", **settings):
        nodes = [cluster.add(make_app(), n, data_dir=tmp_path / n, **settings) for n in names]
        for each in nodes:
            each.admin = AdminClient(each.server.settings.data_dir)
            each.target = Target(data_dir=str(each.server.settings.data_dir))
        eventually(lambda: all(len(each.node.members) == len(names) for each in nodes))
        return nodes

    return start


def identifying_app():
    app = App()
    app.identify(lambda _, frame: frame.decode())
    echo(app)
    return app


def logged_in(harness, id):
    peer = harness.log_in(quote(id, errors="surrogatepass"))
    assert peer.ask(b"up") == b"up"
    return peer


def break_calls(harness, *calls):
    async def fail(_):
        raise RequestError(f"node {harness.node.name} is broken", 500)

    for call in calls:
        harness.server.wiring.peers.answer(call, fail)


@contextmanager
def in_doubt(harness):
    async def doubt():
        harness.node.lease._set_valid_until(0)

    harness.link.is_cut = True
    harness.node.run(doubt)
    try:
        yield
    finally:
        harness.link.is_cut = False
        harness.node.calls.call(harness.node.lease._has_vanished.set)
        eventually(lambda: harness.node.lease.is_valid)


def refusal(function, *arguments, **options):
    with pytest.raises(Refused) as raised:
        function(*arguments, **options)
    return raised.value.status, str(raised.value)


def test_each_device_is_listed_once_where_it_is_now(start, monkeypatch, capsys):
    monkeypatch.setattr(listing, "DESCRIBED", 2)  # Several pages.
    a, b = start(app_of_any_id)
    for id in AWKWARD_IDS:
        logged_in(a, id)
    first = b.admin.device("..")
    old = a.server.device("..")
    logged_in(b, "..")
    eventually(lambda: a.statistics().connections == len(AWKWARD_IDS) - 1)
    for asked in a, b:
        rows = asked.admin.devices()
        assert sorted((row["id"], row["node"]) for row in rows) == sorted(
            (id, "b" if id == ".." else "a") for id in AWKWARD_IDS
        )
        moved = asked.admin.device("..")
        assert (moved["node"], moved["online"], moved["connections"]) == ("b", True, 1)
        assert moved["epoch"] == b.server.device("..").epoch > first["epoch"] == old.epoch
    devices(target=a.target)
    assert capsys.readouterr().out.split("\n")[0].split()[-2:] == ["NODE", "EPOCH"]


def test_a_command_leaves_once_from_the_node_that_has_the_socket(start):
    a, b = start(app_of_any_id)
    logged_in(a, "lone\udc80").finish()
    peer = logged_in(b, "lone\udc80")
    a.admin.send("lone\udc80", "one")
    sent = sent_commands.count
    a.server.send("lone\udc80", Raw(b"\xff"))
    b.server.send("lone\udc80", b"two")
    assert sent_commands.count == sent + 2
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(a.admin.send, "lone\udc80", "v?", wait=PATIENCE, match="v=")
        assert peer.read_lines(3) == [b"one", b"\xfftwo", b"v?"]
        peer.send_lines(b"v=2")
        assert asked.result() == b"v=2"
    assert refusal(a.admin.send, "lone\udc80", "q", wait=0.01)[0] == 504
    assert refusal(a.admin.send, "lone\udc80", "two\nlines")[0] == 400
    assert peer.finish() == b"q\n"
    assert refusal(a.admin.send, "lone\udc80", "late")[0] == 409
    assert refusal(a.admin.send, "nobody", "x")[0] == 404
    for id in "lone\udc80", "nobody":
        with pytest.raises(ConnectionError, match="offline"):
            a.server.send(id, b"x")


def test_a_device_that_is_only_a_connection_is_named_for_its_node(start):
    a, b = start(echo_app)
    peers = [each.connect() for each in (a, b)]
    assert [peer.ask(b"up") for peer in peers] == [b"up", b"up"]
    assert {row["id"] for row in a.admin.devices()} == {"connection-1@a", "connection-1@b"}
    assert [node["devices"] for node in a.admin.cluster()["nodes"]] == [1, 1]
    a.admin.send("connection-1@b", "hello")
    a.admin.disconnect("connection-1@b")
    assert (peers[1].read_line(), peers[1].finish(), peers[0].finish()) == (b"hello", b"", b"")


def test_under_identify_every_socket_counts_whoever_holds_the_id(start):
    a, b, c = start(identifying_app, "abc")
    shared = a.connect()
    assert [shared.ask(id) for id in (b"d", b"e")] == [b"d", b"e"]
    held = b.connect()
    assert held.ask(b"d") == b"d"
    assert (c.admin.device("d")["node"], c.admin.device("d")["connections"]) == ("b", 2)
    held.finish()
    b.expect(connections=0)
    c.admin.send("d", "command")
    assert shared.read_line() == b"command"
    assert c.admin.device("d")["online"]
    assert b.connect().ask(b"d") == b"d"
    assert c.admin.disconnect("d") == {"id": "d", "connections": 2, "other_devices": 1}
    eventually(lambda: [each.statistics().closes.get("disconnected") for each in (a, b)] == [1, 1])


def test_a_node_that_fails_to_answer_is_never_left_out_in_silence(start, capsys, monkeypatch):
    monkeypatch.setattr("bucketwheel.server.cluster.rpc.peers.LEAVING_SECONDS", 0)
    a, b = start(app_of_any_id)
    here, there = logged_in(a, "here"), logged_in(b, "there")
    break_calls(
        b,
        admin_handlers.LIST,
        admin_handlers.FIND,
        admin_handlers.DISCONNECT,
        admin_handlers.HEALTH,
    )
    with pytest.raises(Partial, match="partial: node b is broken") as raised:
        a.admin.devices()
    assert [row["id"] for row in raised.value.found] == ["here"]
    assert [each["node"] for each in raised.value.missing] == ["b"]
    with pytest.raises(SystemExit, match="partial: node b"):
        devices(json=True, target=a.target)
    assert [row["id"] for row in json.loads(capsys.readouterr().out)] == ["here"]
    for function in a.admin.device, a.admin.disconnect, lambda id: a.admin.send(id, "x"):
        code, message = refusal(function, "there")
        assert (code, "node b is broken" in message) == (503, True)
    assert [node["state"] for node in a.admin.cluster()["nodes"]] == ["running", "unreachable"]
    a.admin.send("here", "fine")
    assert (here.finish(), there.finish()) == (b"fine\n", b"")


def test_a_command_whose_node_is_lost_is_not_sent_again(start, cluster):
    a, b = start(app_of_any_id, lease=2)
    peer = logged_in(b, "d")
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(refusal, a.admin.send, "d", "once", wait=PATIENCE)
        assert peer.read_line() == b"once"
        cluster.cut_off(b)
        code, message = asked.result()
    cluster.mend(b)
    assert code == 502
    assert message == "The command may have been sent to 'd': node b has left the cluster."
    assert peer.finish() == b""


@pytest.mark.slow
def test_a_frozen_node_gives_an_error_and_no_late_command(start):
    a, b = start(app_of_any_id)
    peer, thaw = logged_in(b, "d"), threading.Event()
    a.admin.send("d", "early")
    b.node.calls.call(thaw.wait)
    try:
        code, message = refusal(a.admin.send, "d", "late")
    finally:
        thaw.set()
    assert (code, message) == (503, "Nothing was sent to 'd': node b did not answer in time.")
    a.admin.send("d", "after")
    assert peer.finish() == b"early\nafter\n"


def test_a_node_in_doubt_says_so_and_sends_nothing(start, capsys):
    a, b = start(app_of_any_id, lease=3600)
    here, there = logged_in(a, "here"), logged_in(b, "there")
    with in_doubt(a):
        assert fetch(a.server, "/healthz") == (503, "in-doubt\n")
        assert "bucketwheel_in_doubt 1.0" in fetch(a.server, "/metrics")[1]
        status(target=a.target)
        assert "a, in doubt of its lease" in capsys.readouterr().out
        assert [node["state"] for node in b.admin.cluster()["nodes"]] == ["in-doubt", "running"]
        for asked, id in (a, "here"), (a, "there"), (b, "here"):
            assert refusal(asked.admin.send, id, "x")[0] == 503
            with pytest.raises(ConnectionError, match="node a is in doubt"):
                asked.server.send(id, b"x")
        with pytest.raises(Partial, match="node a is in doubt"):
            a.admin.devices()
    assert fetch(a.server, "/healthz") == (200, "ok\n")
    assert (here.finish(), there.finish()) == (b"", b"")


def test_cluster_lists_the_nodes_the_leader_and_their_devices(start, capsys):
    a, b = start(app_of_any_id)
    logged_in(b, "gone").finish()
    logged_in(b, "online")
    b.expect(offline_devices=1)
    eventually(lambda: a.node.leader and len(a.node.devices.rows) == 2)
    cluster_command(json=True, target=a.target)
    shown = json.loads(capsys.readouterr().out)
    assert shown["leader"] == a.node.leader.name
    assert [(n["name"], n["address"], n["devices"], n["online"]) for n in shown["nodes"]] == [
        ("a", a.server.address, 0, 0),
        ("b", b.server.address, 2, 1),
    ]
    cluster_command(target=b.target)
    assert "2 nodes, holding 2 devices. The leader is " in capsys.readouterr().out


def test_cluster_asks_etcd_with_no_node_nearby(serve, etcd, capsys):
    node = serve(app_of_any_id(), node_name="far", data_dir=None, admin_port=None, **etcd)
    logged_in(node, "d")
    eventually(lambda: node.server.wiring.node.term)
    flags = {"etcd": etcd["etcd"], "etcd_prefix": etcd["etcd_prefix"]}
    cluster_command(json=True, **flags)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["leader"], [each["devices"] for each in shown["nodes"]]) == ("far", [1])
    cluster_command(**flags | {"etcd_prefix": "another"})
    assert "No node is in this cluster" in capsys.readouterr().err


def test_a_server_alone_says_that_it_is_in_no_cluster(serve, tmp_path, admin):
    server = serve(echo_app()).server
    with pytest.raises(SystemExit, match=r"in no cluster.*--processes"):
        cluster_command(target=Target(data_dir=str(tmp_path)))
    assert not admin.status().keys() & {"node", "claims", "workers"}
    assert "claims" not in fetch(server, "/metrics")[1]


def test_a_command_straight_after_a_login_waits_for_the_handover(start, gate):
    def make_app():
        app = app_with_login()
        echo(app, gate)
        return app

    a, b, c = start(make_app, "abc")
    old = a.log_in("meter")
    old.send_lines(b"wait")
    gate.expect()
    new = b.log_in("meter")
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(c.server.send, "meter", b"PING")
        waited = stays(lambda: not sent.done())
        gate.open()
        sent.result(PATIENCE)
    assert waited and new.read_line() == b"PING"
    assert old.read_to_end() == b"wait\n"


def test_a_node_whose_watch_cache_lags_does_not_send_to_the_old_socket(start, monkeypatch):
    monkeypatch.setattr(admin_backend, "HOLDER_SECONDS", PATIENCE)
    a, b, c = start(app_of_any_id, "abc")
    old = logged_in(a, "meter")
    eventually(lambda: c.node.holder_of("meter"))
    a.link.is_behind = c.link.is_behind = True
    new = b.log_in("meter")
    with ThreadPoolExecutor() as threads:
        sent = threads.submit(c.server.send, "meter", b"PING")
        was_spared = old.hears_nothing()
        a.link.is_behind = c.link.is_behind = False
        sent.result(PATIENCE)
    assert was_spared and new.read_line() == b"PING"


def test_a_page_of_devices_has_the_keys_that_older_nodes_send():
    page = msgspec.convert(
        {"sightings": [[{}, True, True, False]], "next": 2}, admin_handlers.DevicePage
    )
    assert page == admin_handlers.DevicePage([admin_handlers.DeviceInfo({}, True, True, False)], 2)


def test_a_nodes_trace_has_its_own_turns_under_its_name(start):
    a, b = start(app_of_any_id)
    with tracing(a.admin, a) as [trace]:
        logged_in(a, "here")
        logged_in(b, "there")
    (turn,) = with_frames(trace)
    assert (turn["device"], turn["thread"].partition("/")[0]) == ("here", "a")
