"""GET /events: what it says, what a slow reader costs, and how it ends."""

import signal
import time
from contextlib import ExitStack, closing
from urllib.parse import quote

import pytest

from bucketwheel.clients.admin import AdminClient, AdminError, HungUp, Refused
from bucketwheel.server.admin import events as route
from bucketwheel.server.cluster import events as gathering
from bucketwheel.server.cluster.events import in_order
from bucketwheel.server.devices import event_log
from bucketwheel.server.devices.event_log import MAX_EVENTS, EventLog
from support.admin import AWKWARD_IDS, app_of_any_id
from support.peer import Peer
from support.process import serving
from support.waiting import PATIENCE, eventually


def log_of(harness):
    return harness.server._runtime.events


def brief(event):
    return event["event"], event.get("id"), event.get("node")


def test_an_app_with_no_hooks_has_events_until_the_stop(serve, admin):
    harness = serve(app_of_any_id())
    events = admin.events()
    for id in AWKWARD_IDS:
        harness.log_in(quote(id, errors="surrogatepass")).finish()
        harness.expect(connections=0)
    seen = [next(events) for _ in 2 * AWKWARD_IDS]
    assert [(each["event"], each["id"], each["reason"]) for each in seen] == [
        change for id in AWKWARD_IDS for change in [("online", id, None), ("offline", id, "eof")]
    ]
    assert seen[0]["peer"].startswith("127.0.0.1:") and seen[0]["app"] == "support.admin"
    assert seen[0]["time"] == pytest.approx(time.time(), abs=60)
    assert harness.log_in("last").ask(b"up") == b"up"
    assert harness.server.stop()
    assert [(x["event"], x["reason"]) for x in events] == [
        ("online", None),
        ("offline", "shutdown"),
    ]


def test_no_turn_runs_and_nothing_is_kept_once_the_reader_has_left(serve, admin):
    harness = serve(app_of_any_id())
    admin.events().close()
    eventually(lambda: log_of(harness).readers == 0)
    announcer = harness.server._engine.registry.announcer
    announcer._post_turn = lambda *turn: posted.append(turn)
    posted = []
    harness.log_in("meter").finish()
    harness.expect(connections=0)
    assert posted == log_of(harness)._ring == []


def test_each_reader_gets_every_event_or_its_count(monkeypatch):
    monkeypatch.setattr(event_log, "MAX_EVENTS", 4)
    log = EventLog()
    with log.reading() as slow, log.reading() as quick:
        for number in range(10):
            log.add({"id": number})
            events, quick = log.read(quick)
            assert events == [{"id": number}]
        (gap, *rest), _ = log.read(slow)
        assert (gap["event"], gap["count"]) == ("missed", 6)
        assert [each["id"] for each in rest] == [6, 7, 8, 9]


@pytest.mark.slow
def test_a_slow_reader_is_told_how_many_it_missed(serve, admin):
    log, total = log_of(serve(app_of_any_id())), 3 * MAX_EVENTS
    with closing(admin.events()) as events:
        for number in range(total):
            log.add({"event": "online", "id": number})
        assert len(log._ring) == MAX_EVENTS
        expected = gaps = 0
        while expected < total:
            event = next(events)
            gaps += event["event"] == "missed"
            assert event.get("id", expected) == expected
            expected += event.get("count", 1)
    assert gaps and expected == total


@pytest.mark.slow
def test_a_reader_that_never_reads_does_not_hold_up_a_stop(serve, admin):
    harness = serve(app_of_any_id(), drain_timeout=3600)
    events = admin.events()
    for _ in range(MAX_EVENTS):
        log_of(harness).add({"event": "online", "id": "x" * 1000})
    assert harness.server.stop()
    with pytest.raises(HungUp):
        list(events)


@pytest.mark.slow
def test_a_quiet_stream_stays_open_and_streams_are_limited(serve, admin, monkeypatch):
    monkeypatch.setattr(route, "KEEPALIVE_SECONDS", 0)
    harness = serve(app_of_any_id())
    with ExitStack() as opened:
        streams = [opened.enter_context(closing(admin.events())) for _ in range(route.MAX_STREAMS)]
        with pytest.raises(Refused, match="open already"):
            admin.events()
        harness.log_in("meter")
        assert {next(each)["id"] for each in streams} == {"meter"}


def test_an_earlier_claim_s_event_overtakes_a_later_one_s():
    left, came, other = ({"id": id, "epoch": epoch} for id, epoch in [("d", 1), ("d", 2), ("e", 1)])
    assert in_order([came], [other, left]) == ([left, came], [other])
    assert in_order([came, left], []) == ([left, came], [])


@pytest.fixture
def start(cluster, tmp_path, monkeypatch):
    for name in "ANSWER_SECONDS", "LAST_FETCH_SECONDS":
        monkeypatch.setattr(gathering, name, PATIENCE / 2)

    def start(name):
        nodes.append(cluster.add(app_of_any_id(), name, data_dir=tmp_path / name))
        eventually(lambda: all(name in each.node.nodes.rows for each in nodes))
        return nodes[-1]

    nodes = []
    return start


@pytest.mark.slow
def test_a_stream_follows_nodes_that_join_and_stop(start, tmp_path):
    a, b = start("a"), start("b")
    with closing(AdminClient(tmp_path / "a").events()) as events:
        c = start("c")
        eventually(lambda: log_of(c).readers)
        for node in b, c:
            assert node.log_in("meter").ask(b"up") == b"up"
        assert c.server.stop()
        a.log_in("last")
        assert [brief(next(events)) for _ in range(4)] == [
            ("online", "meter", "b"),
            ("online", "meter", "c"),
            ("offline", "meter", "c"),
            ("online", "last", "a"),
        ]
    eventually(lambda: log_of(a).readers == log_of(b).readers == 0)


@pytest.mark.slow
def test_a_node_that_is_lost_is_reported(start, cluster, tmp_path):
    _, b = start("a"), start("b")
    with closing(AdminClient(tmp_path / "a").events()) as events:
        cluster.cut_off(b)
        gap = next(events)
    cluster.mend(b)
    assert (gap["event"], gap["count"]) == ("missed", None) and "node b" in gap["cause"]


@pytest.mark.slow
def test_a_stream_covers_all_workers_and_lets_them_be_replaced(tmp_path):
    with serving("--processes", 2, "--data-dir", ".", cwd=tmp_path) as server, ExitStack() as peers:
        events = AdminClient(tmp_path).events()
        for number in range(20):
            peer = peers.enter_context(closing(Peer(server.port)))
            assert peer.ask(b"HELLO d%d" % number) == b"OK"
        changes = (each for each in events if each["event"] != "missed")  # As under load.
        seen = [next(changes) for _ in range(20)]
        assert {each["id"] for each in seen} == {f"d{number}" for number in range(20)}
        assert len({each["node"] for each in seen}) == 2
        server.process.send_signal(signal.SIGHUP)
        assert {each["event"] for each in changes} == {"offline"}
        events = AdminClient(tmp_path).events()
        assert server.stop() == 0
    with pytest.raises(AdminError, match="No server"):
        AdminClient(tmp_path).events()
