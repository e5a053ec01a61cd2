"""The online and disconnect hooks end with the truth under UDP, with several apps, and on nodes."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import App, Listener, engine
from support.apps import app_with_login, echo, note_changes
from support.waiting import PATIENCE, eventually, stays


def identifying_app():
    app = App()
    app.identify(lambda connection, frame: frame.decode())
    return app


def noting(make_app, changes, label=None, name="app"):
    app = make_app()
    app.name = name
    echo(app)
    note_changes(app, changes, label)
    return app


def joined(*nodes):
    eventually(lambda: all(len(each.node.members) == len(nodes) for each in nodes))
    return nodes


@pytest.mark.slow
def test_a_device_is_online_until_its_last_sender_times_out(serve, monkeypatch):
    monkeypatch.setattr(engine, "SENDER_SECONDS", 1.0)
    changes = []
    server = serve([Listener(noting(identifying_app, changes), 0, transport="udp")])
    first, second = server.connect_to(0), server.connect_to(0)
    assert first.ask(b"d") == second.ask(b"d") == b"d"
    eventually(lambda: changes == [("d", True), ("d", False)])
    assert first.ask(b"d") == b"d"
    assert changes[2] == ("d", True)


def test_each_app_that_heard_of_a_device_hears_that_it_has_left(serve):
    changes = []
    server = serve([Listener(noting(app_with_login, changes, x, x), 0) for x in "xy"])
    old, new = server.connect_to(0), server.connect_to(1)
    assert old.ask(b"d") == new.ask(b"d") == b"OK"
    old.finish()
    new.finish()
    server.expect(connections=0)
    assert changes[:2] == [("d", True, "x"), ("d", True, "y")]
    assert sorted(changes[2:]) == [("d", False, "x"), ("d", False, "y")]


@pytest.mark.parametrize("make_app", [app_with_login, identifying_app])
def test_a_new_node_announces_a_device_after_the_old_one_s_hook(cluster, gate, make_app):
    changes = []
    slow = make_app()
    echo(slow)
    slow.disconnect(lambda device, reason: gate.wait() or changes.append(("d", False, "a")))
    a, b = cluster.add(slow), cluster.add(noting(make_app, changes, "b"))
    peer = a.connect()
    peer.ask(b"d")
    peer.close()
    gate.expect()
    b.connect().send_lines(b"d")
    b.expect(claims=1)
    assert stays(lambda: changes == [])
    gate.open()
    eventually(lambda: changes == [("d", False, "a"), ("d", True, "b")])


@pytest.mark.slow
def test_a_device_that_leaves_its_holder_is_online_by_its_socket_elsewhere(cluster):
    changes = []
    a, b = joined(*(cluster.add(noting(identifying_app, changes, x)) for x in "ab"))
    idle, leaving = a.connect(), b.connect()
    assert idle.ask(b"d") == leaving.ask(b"d") == b"d"
    leaving.close()
    story = [("d", True, "a"), ("d", True, "b"), ("d", False, "b"), ("d", True, "a")]
    eventually(lambda: changes == story)
    idle.close()
    eventually(lambda: changes == [*story, ("d", False, "a")])


@pytest.mark.slow
def test_a_failed_frame_that_runs_on_another_node_does_not_hide_the_disconnect(cluster, tmp_path):
    changes = []
    a, b = joined(
        *(cluster.add(noting(identifying_app, changes), data_dir=tmp_path / x) for x in "ab")
    )
    admin, first, second = AdminClient(tmp_path / "a"), a.connect(), b.connect()
    first.send_lines(b"fail")
    eventually(lambda: list(admin.failed_frames()))
    first.close()
    eventually(lambda: len(changes) == 2)
    second.send_lines(b"fail")
    b.expect(errors=1)
    admin.retry_failed()
    b.expect(claims=2)
    second.close()
    b.expect(connections=0)
    assert changes[-1] == ("fail", False)


@pytest.mark.slow
def test_an_app_hears_of_a_device_that_left_through_another_app_and_node(cluster):
    changes = []
    a, b = joined(
        *(
            cluster.add([Listener(noting(app_with_login, changes, x, x), 0) for x in "xy"])
            for _ in "ab"
        )
    )
    old, new = a.connect_to(0), b.connect_to(1)
    assert old.ask(b"d") == new.ask(b"d") == b"OK"
    old.read_to_end()
    old.close()
    assert new.ask(b"up") == b"up"
    assert stays(lambda: changes == [("d", True, "x"), ("d", True, "y")])
    new.close()
    eventually(lambda: {app: is_online for _, is_online, app in changes} == {"x": 0, "y": 0})


@pytest.mark.slow
@pytest.mark.parametrize("make_app", [app_with_login, identifying_app])
def test_a_storm_across_nodes_ends_with_the_truth(cluster, tmp_path, monkeypatch, make_app):
    monkeypatch.setattr("bucketwheel.server.cluster.events.ANSWER_SECONDS", PATIENCE)
    changes = []
    nodes = joined(*(cluster.add(noting(make_app, changes), data_dir=tmp_path / x) for x in "abc"))
    events = AdminClient(tmp_path / "a").events()

    def roam(number):
        routes = random.Random(number)
        for attempt in range(5):
            peer = routes.choice(nodes).connect()
            peer.ask(b"%d" % number)
            if attempt < 4 or number % 2:
                peer.reset() if routes.random() < 0.5 else peer.close()

    with ThreadPoolExecutor(40) as pool:
        list(pool.map(roam, range(40)))
    eventually(lambda: sum(each.statistics().connections for each in nodes) == 20)
    truth = {str(number): number % 2 == 0 for number in range(40)}
    eventually(lambda: dict(changes) == truth)
    assert stays(lambda: dict(changes) == truth)

    hooked = list(changes)
    streamed = [(x["id"], x["event"] == "online") for _, x in zip(hooked, events, strict=False)]
    events.close()
    assert sorted(streamed, key=lambda x: x[0]) == sorted(hooked, key=lambda x: x[0])
