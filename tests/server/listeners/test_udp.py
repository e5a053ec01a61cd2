"""Datagrams are frames, under every paradigm."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.server import Accept, App, Listener, Raw, Server, StartupError, engine
from support.apps import app_with_login, echo, echo_app, note_disconnects
from support.harness import PARADIGMS
from support.waiting import PATIENCE, eventually

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's socket options")
each_paradigm = pytest.mark.parametrize("paradigm", PARADIGMS)


def named_app(**options):
    """A frame is `id text`, and one with no space names no device."""
    app = App(**options)
    app.identify(lambda connection, frame: frame.split()[0].decode() if b" " in frame else None)
    return app


def udp(app, **keywords):
    return [Listener(app, 0, transport="udp", **keywords)]


def figures(harness):
    return harness.server._engine.listeners[0].figures()


@each_paradigm
def test_each_datagram_is_one_frame_and_each_reply_one_datagram(serve, paradigm):
    app = named_app()
    app.message(lambda device, frame: Raw(frame) if b"raw" in frame else frame)
    server = serve(udp(app), paradigm=paradigm)
    a, b = server.connect_to(0), server.connect_to(0)
    frames = [b"a two\nlines\n", b"a raw", b"a " + bytes(8000), *(b"a %d" % n for n in range(50))]
    for frame in frames:
        a.send(frame)
    assert b.ask(b"b hello") == b"b hello"
    assert [a.read() for _ in frames] == frames
    connection = server.server.device("a").connection
    assert (connection.peer, connection.transport) == (a.address, "udp")
    assert connection.local == ("127.0.0.1", server.server.port)


def test_with_no_identify_a_sender_is_its_own_device(serve):
    app = App()
    app.message(lambda device, frame: device.id.encode())
    server = serve(udp(app))
    a, b = server.connect_to(0), server.connect_to(0)
    assert a.ask(b"") == a.ask(b"again") != b.ask(b"other")


@each_paradigm
def test_a_reply_waits_for_the_sink_and_for_no_other_device(serve, gate, paradigm):
    app = named_app()
    sink = app.sink(lambda records: gate.wait())
    app.message(lambda device, frame: (b"store" in frame and sink.put(frame)) or frame)
    peer = serve(udp(app), paradigm=paradigm).connect_to(0)
    peer.send(b"a store")
    gate.expect()
    assert peer.ask(b"b ping") == b"b ping" and peer.hears_nothing()
    gate.open()
    assert peer.read() == b"a store"


def test_a_refused_datagram_gets_no_reply_and_leaves_nothing_behind(serve):
    app = named_app()
    handled = echo(app)
    server = serve(udp(app))
    peer = server.connect_to(0)
    peer.send(b"nameless")
    server.expect(discarded_frames=1, connections=0, devices=0, errors=0)
    assert peer.ask(b"a 1") == b"a 1"
    peer.send(b"nameless")
    assert peer.ask(b"a 2") == b"a 2" and handled == [b"a 1", b"a 2"]


def test_a_refused_datagram_is_as_secret_as_a_login(serve, caplog):
    app = echo_app()
    app.login(secret=True)(lambda connection, frame: None)
    app.identify_datagram(lambda connection, frame: None)
    server = serve(udp(app))
    server.connect_to(0).send(b"wrong hunter2")
    server.expect(discarded_frames=1, connections=0)
    assert "discarded a frame" in caplog.text and "hunter2" not in caplog.text


def test_a_frame_that_fails_costs_only_its_own_reply(serve):
    app = named_app()
    echo(app)
    peer = serve(udp(app)).connect_to(0)
    assert peer.ask(b"a 1") == b"a 1"
    peer.send(b"fail 1")
    assert peer.ask(b"a 2") == b"a 2"
    assert peer.ask(b"a 3") == b"a 3"


def test_the_connect_and_login_hooks_do_not_run(serve):
    app = app_with_login()
    app.connect(lambda connection: b"HELLO")
    echo(app)
    with pytest.raises(StartupError, match="identify_datagram"):
        Server(udp(app)).start()
    app.identify_datagram(lambda connection, frame: "meter")
    assert serve(udp(app)).connect_to(0).ask(b"21.5") == b"21.5"


def test_commands_go_to_the_last_address_unless_there_is_a_connection(serve):
    app = named_app()
    echo(app)
    server = serve([*udp(app), Listener(app, 0)])
    old, new, stream = server.connect_to(0), server.connect_to(0), server.connect_to(1)
    old.ask(b"a 1")
    new.ask(b"a 2")
    server.server.send("a", b"first")
    assert new.read() == b"first"
    stream.ask(b"a 3")
    old.ask(b"a 4")
    server.server.send("a", b"second")
    assert stream.read_line() == b"second"
    stream.finish()
    server.expect(connections=2)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.server.device("a").ask, b"third")
        assert old.read() == b"third"
        server.connect_to(0).send(b"a answer")  # From yet another port.
        assert answer.result(PATIENCE) == b"a answer"
    with pytest.raises(ConnectionError, match="70000 bytes"):
        server.server.send("a", bytes(70_000))


def test_a_silent_device_goes_offline_and_comes_back(serve, monkeypatch):
    monkeypatch.setattr(engine, "SENDER_SECONDS", 0.05)
    app = named_app()
    echo(app)
    disconnects = note_disconnects(app)
    server = serve(udp(app))
    peer = server.connect_to(0)
    peer.ask(b"a 1")
    eventually(lambda: disconnects == [("a", "idle-timeout")])
    assert not server.server.device("a").online
    assert peer.ask(b"a 2") == b"a 2"


def test_a_device_that_keeps_changing_its_port_holds_few_senders(serve):
    app = App()
    app.identify_connection(lambda connection: connection.peer[0])
    handled, disconnects = echo(app), note_disconnects(app)
    server = serve(udp(app))
    for number in range(30):
        assert server.connect_to(0).ask(b"%d" % number) == b"%d" % number
    server.expect(connections=8, devices=1)
    assert len(handled) == 30 and not disconnects


@each_paradigm
def test_a_stuck_device_that_changes_its_port_keeps_its_order_and_takes_few_places(
    serve, gate, paradigm
):
    app = named_app()
    handled = echo(app, gate)
    server = serve(udp(app), paradigm=paradigm, threads=64, max_connections=12, device_backlog=2)
    first = server.connect_to(0)
    frames = [b"wait %d" % number for number in range(60)]
    for number, frame in enumerate(frames):
        (first if number < 10 else server.connect_to(0)).send(frame)
    assert server.connect_to(0).ask(b"other 1") == b"other 1"
    gate.open()
    eventually(lambda: handled == [b"other 1", *frames])
    server.expect(connections=9)


def test_a_stuck_device_has_a_limit_and_does_not_hold_up_its_relay(serve, gate):
    app = named_app()
    echo(app, gate)
    server = serve(udp(app))
    relay = server.connect_to(0)
    for _ in range(80):
        relay.send(b"wait ".ljust(60_000))
        assert relay.ask(b"other 1") == b"other 1"
    eventually(lambda: figures(server)["dropped_datagrams"] == 10)


def test_what_has_no_room_is_counted_and_costs_the_others_nothing(serve, gate, caplog):
    app = named_app()
    handled = echo(app, gate)
    server = serve(udp(app), max_buffered="64KiB")
    flooder, other = server.connect_to(0), server.connect_to(0)
    for sent in range(1, 41):
        flooder.send(b"wait " + bytes(8000))
        eventually(lambda sent=sent: figures(server)["datagrams"] == sent)
    assert other.ask(b"b 1") == b"b 1"
    dropped = figures(server)["dropped_datagrams"]
    assert dropped > 20 and server.statistics().buffered_bytes < 100_000
    gate.open()
    eventually(lambda: len(handled) == 41 - dropped)
    server.expect(buffered_bytes=0)
    assert "too many are waiting" in caplog.text


def test_senders_have_a_limit_of_their_own(serve, caplog):
    app = named_app()
    echo(app)
    server = serve([*udp(app), Listener(app, 0)], max_connections=1)
    assert server.connect_to(0).ask(b"a 1") == b"a 1"
    server.connect_to(0).send(b"b 1")
    eventually(lambda: figures(server)["dropped_datagrams"] == 1)
    assert server.connect_to(1).ask(b"c 1") == b"c 1"
    eventually(lambda: "limit of senders" in caplog.text)


@linux_only
def test_the_kernels_drops_are_counted(serve):
    with socket.socket(type=socket.SOCK_DGRAM) as given:
        given.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        given.bind(("127.0.0.1", 0))
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            for _ in range(100):
                sender.sendto(bytes(500), given.getsockname())
        listeners = [Listener(echo_app(), given.getsockname()[1], transport="udp")]
        server = serve(listeners, sockets=[given])
        read = eventually(lambda: figures(server)["datagrams"])
        assert read < 100 and figures(server)["kernel_drops"] == 100 - read


def test_a_stop_answers_what_has_come_and_counts_what_comes_later(serve, gate, caplog):
    app = named_app()
    echo(app, gate)
    server = serve(udp(app))
    peer = server.connect_to(0)
    peer.send(b"wait 1")
    gate.expect()
    peer.send(b"wait 2")
    server.request_stop()
    eventually(lambda: server.server.device("wait").connection._outbound.reason)
    peer.send(b"wait 3")
    gate.open()
    assert server.wait()
    assert (peer.read(), peer.read()) == (b"wait 1", b"wait 2")
    assert "dropped 1 datagrams: the server is stopping" in caplog.text


@linux_only
@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_a_reply_comes_from_the_address_that_was_written_to(serve, host):
    if host == "::" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    app = App()
    app.message(lambda device, frame: device.connection.local[0].encode())
    server = serve([*udp(app, host=host), Listener(app, 0, host=host)])
    # A connected socket takes no datagram from another address.
    assert server.connect_to(0, "127.0.0.2").ask(b"where") == b"127.0.0.2"
    assert server.connect_to(1, "127.0.0.3").ask(b"where") == b"127.0.0.3"


def test_each_datagram_of_a_proxy_names_its_peer(serve, caplog):
    app = App()
    app.message(lambda device, frame: b"%b from %b" % (frame, str(device.connection).encode()))
    server = serve(udp(app), proxy_from=["127.0.0.1"])
    proxy = server.connect_to(0)
    for host in b"192.0.2.7", b"192.0.2.8", b"192.0.2.7":
        header = b"PROXY TCP4 %b 10.0.0.1 4000 7450\r\n" % host
        assert proxy.ask(header + b"hi") == b"hi from %b:4000" % host
    proxy.send(b"bare")
    eventually(lambda: "sent no PROXY header" in caplog.text)
    assert figures(server)["connections"] == 2


@pytest.mark.parametrize("paradigm", PARADIGMS[1:])
def test_senders_go_on_through_a_change_of_paradigm(serve, paradigm):
    app = App()
    app.login(lambda connection, frame: Accept("unused"))
    app.identify_datagram(lambda connection, frame: "meter")
    echo(app)
    server = serve(udp(app))
    peer = server.connect_to(0)
    assert peer.ask(b"1") == b"1"
    server.server.change(paradigm=paradigm)
    assert peer.ask(b"2") == b"2"
