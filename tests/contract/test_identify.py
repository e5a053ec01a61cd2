"""The identify hook: many devices on one socket, or one device fed by many sockets."""

import time

import pytest

from bucketwheel.server import App
from support.apps import app_with_login, echo, note_disconnects, note_errors
from support.peer import lines, numbered
from support.waiting import eventually


def by_last_word(app):
    app.identify(lambda connection, frame: frame.split()[-1].decode())
    return app


def test_each_frame_goes_to_the_device_it_names(serve):
    app = by_last_word(App())

    @app.message
    def message(device, frame):
        device.state["count"] = device.state.get("count", 0) + 1
        return f"{device.id}{device.state['count']}".encode()

    peer = serve(app).connect()
    peer.send_lines(b"a", b"b", b"a", b"c", b"b", b"a")
    assert peer.finish() == b"a1\nb1\na2\nc1\nb2\na3\n"


def test_devices_on_one_socket_share_its_reply_order(serve, gate, paradigm):
    app = by_last_word(App())
    handled = echo(app, gate)
    peer = serve(app).connect()
    peer.send_lines(b"wait a", b"quick b")
    gate.expect()
    if paradigm != "thread-per-connection":  # There, one thread runs all that a socket carries.
        eventually(lambda: handled == [b"quick b"])
        assert peer.hears_nothing()
    gate.open()
    peer.half_close()
    assert peer.read_to_end() == b"wait a\nquick b\n"


def test_as_ready_lifts_the_reply_order(serve, gate, paradigm):
    app = by_last_word(App(replies="as-ready"))
    echo(app, gate)
    peer = serve(app).connect()
    peer.send_lines(b"wait a", b"then a", b"quick b")
    gate.expect()
    if paradigm == "thread-per-connection":
        gate.open()
        assert sorted(peer.read_lines(3)) == [b"quick b", b"then a", b"wait a"]
    else:
        assert peer.read_line() == b"quick b"
        gate.open()
        assert peer.finish() == b"wait a\nthen a\n"


def test_devices_on_one_socket_share_its_backpressure(serve, gate):
    app = by_last_word(App())
    handled = echo(app, gate)
    server = serve(app, device_backlog=4)
    peer = server.connect()
    frames = [b"wait a"] * 10
    peer.send_lines(*frames)
    server.expect(paused_connections=1)
    peer.send_lines(b"late b")
    assert peer.hears_nothing()
    assert handled == []
    gate.open()
    assert peer.finish() == lines([*frames, b"late b"])


def test_many_sockets_feed_many_devices_one_frame_at_a_time_and_supersede_nobody(serve):
    app = by_last_word(App())

    @app.message
    def message(device, frame):
        count = device.state.get("count", 0)
        time.sleep(0)  # An overlapping handler would lose an update here.
        device.state["count"] = count + 1
        return b"%d" % count if frame.startswith(b"count") else frame

    server = serve(app, device_backlog=8)
    peers = [server.connect() for _ in range(4)]
    frames = [number + tank for number in numbered(30) for tank in (b" north", b" south")]
    for peer in peers:
        peer.send_lines(*frames)
    for peer in peers:
        assert peer.read_lines(len(frames)) == frames
    assert [peers[0].ask(b"count north"), peers[1].ask(b"count south")] == [b"120", b"120"]
    server.expect(connections=4, devices=2)


def test_identify_runs_after_the_login_and_sees_the_connection(serve):
    app = app_with_login()
    app.connect(lambda connection: connection.state.update(site="dock"))
    app.identify(lambda link, frame: f"{link.state['site']}/{link.id}/{frame.decode()}")
    app.message(lambda device, frame: device.id.encode())
    peer = serve(app).connect()
    peer.send_lines(b"gateway", b"a", b"b")
    assert peer.finish() == b"OK\ndock/gateway/a\ndock/gateway/b\n"


def test_an_identify_error_is_answered_in_its_place(serve):
    app = by_last_word(App())
    echo(app)
    errors = note_errors(app)
    peer = serve(app).connect()
    peer.send_lines(b"a", b" ", b"b")
    assert peer.finish() == b"a\nERR\nb\n"
    assert [(frame, type(error)) for frame, error in errors] == [(b" ", IndexError)]


def test_every_device_of_a_socket_disconnects_with_it(serve):
    app = by_last_word(App())
    echo(app)
    disconnects = note_disconnects(app)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"a", b"b", b"a")
    peer.finish()
    server.expect(devices=2, offline_devices=2)
    eventually(lambda: len(disconnects) >= 2)
    assert sorted(disconnects) == [("a", "eof"), ("b", "eof")]


def test_past_max_devices_the_idle_ones_go_offline_oldest_first(serve, gate):
    app = by_last_word(App())
    echo(app, gate)
    disconnects = note_disconnects(app)
    server = serve(app, max_devices=4, max_offline_devices=1)
    server.connect().send_lines(b"wait busy")
    gate.expect()
    peers = [server.connect(), server.connect()]

    def name(id):
        assert peers[0].ask(id.encode()) == id.encode()
        eventually(lambda: server.server.device(id)._mailbox.idle)
        peers.reverse()

    for id in ["talker", "a", "b", "talker", "c", "d"]:
        name(id)
    eventually(lambda: sorted(disconnects) == [("a", "closed"), ("b", "closed")])
    assert all(server.server.device(id).online for id in ["busy", "talker", "c", "d"])
    server.expect(devices=5, offline_devices=1)
    evicted = server.server.device("b")
    assert not evicted.online
    with pytest.raises(ConnectionError):
        evicted.send(b"command")
    name("a")
    assert server.server.device("a").online


def test_max_devices_spares_a_device_that_has_logged_in(serve):
    app = by_last_word(app_with_login())
    echo(app)
    server = serve(app, max_devices=1)
    gateway = server.log_in("gateway")
    for id in [b"gateway", b"a", b"b", b"c"]:
        assert gateway.ask(id) == id
        eventually(lambda id=id: server.server.device(id.decode())._mailbox.idle)
    assert server.server.device("gateway").online
    server.expect(devices=4, offline_devices=2)
