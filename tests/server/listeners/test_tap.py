"""A tap shows a device's bytes on every kind of listener, masks secrets, and drops when behind."""

import threading

import pytest

from bucketwheel.clients.admin import AdminClient, Refused
from bucketwheel.clients.protocols import DEVICES
from bucketwheel.clients.tokens import device_token, read_secret
from bucketwheel.server import Accept, App, Listener, Reject, protocols
from bucketwheel.server.collector import collector
from bucketwheel.server.devices import tap as tapping
from bucketwheel.server.protocols import wialon
from support.apps import app_with_login, echo
from support.harness import PARADIGMS
from support.waiting import eventually

slow = pytest.mark.slow


@pytest.fixture
def server_settings(tmp_path):
    return {"data_dir": tmp_path}


class Watch:
    def __init__(self, folder, devices=None, peer=None):
        self.tap = AdminClient(folder).tap(devices, peer=peer)
        self.events = []

    def of(self, kind):
        return [each for each in self.events if each["kind"] == kind]

    def until(self, kind, count=1):
        def has_come():
            self.events += self.tap.poll()
            return len(self.of(kind)) >= count

        eventually(has_come)
        return self.of(kind)

    def data(self, kind):
        return b"".join(bytes.fromhex(each["hex"]) for each in self.of(kind))


def login_app():
    echo(app := app_with_login())
    return app


def secret_app(secret):
    app = App()

    @app.login(secret=secret)
    def login(connection, frame):
        name, _, password = frame.decode().partition(" ")
        return Accept(name, reply=b"OK") if password == "sesame" else Reject(reply=b"NO")

    app.message(lambda device, frame: b"ACK")
    return app


def named_app():
    app = App()
    app.identify(lambda connection, frame: frame.split()[0].decode())
    echo(app)
    return app


@pytest.mark.parametrize(
    "paradigm",
    [each if each == "thread-pool" else pytest.param(each, marks=slow) for each in PARADIGMS],
)
def test_it_shows_one_device_from_its_login_and_through_a_reconnect(serve, tmp_path, paradigm):
    server = serve(login_app(), paradigm=paradigm)
    watch = Watch(tmp_path, "a*")
    for name in "a1", "b1", "a1":
        peer = server.log_in(name)
        assert peer.ask(b"hi") == b"hi"
        server.server.device(name).send(b"command")
        peer.send(b"half")
        peer.finish()
    watch.until("close", 2)
    assert watch.data("in") == b"a1\nhi\nhalf" * 2
    assert watch.data("out") == b"OK\nhi\ncommand\n" * 2
    assert {each["device"] for each in watch.events} == {"a1"}


@slow
def test_it_joins_an_open_tls_connection_and_shows_its_plain_bytes(serve, tmp_path, tls_settings):
    server = serve(login_app(), **tls_settings)
    peer, other = server.log_in("a"), server.log_in("b")
    watch = Watch(tmp_path, "a")
    other.ask(b"not this")
    peer.ask(b"hi")
    watch.until("out")
    assert watch.data("in") == watch.data("out") == b"hi\n"
    assert [(each["transport"], each["was_open"]) for each in watch.of("open")] == [("tls", True)]


@slow
def test_taps_choose_by_peer_and_each_gets_its_own_events(serve, tmp_path):
    server = serve(login_app())
    a, b = server.connect(), server.connect()
    port = a.address[1]
    one, net = Watch(tmp_path, peer=f"127.0.0.1:{port}"), Watch(tmp_path, peer="127.0.0.0/8")
    nobody = Watch(tmp_path, peer="192.0.2.7")
    b.ask(b"b")
    a.ask(b"a")
    net.until("out", 2)
    one.until("out")
    assert (one.data("in"), net.data("in"), nobody.tap.poll()) == (b"a\n", b"b\na\n", [])
    with pytest.raises(Refused, match="A peer is an address"):
        Watch(tmp_path, peer="nonsense")


@pytest.mark.parametrize("transport", ["tcp", pytest.param("udp", marks=slow)])
def test_an_auto_port_shows_readings_and_garbage(serve, tmp_path, transport):
    server = serve([Listener(protocols.auto(), 0, transport=transport)])
    device = DEVICES["teltonika"](1, prefix="t", seed=1, udp=transport == "udp")
    watch, everything = Watch(tmp_path, device.id), Watch(tmp_path)
    garbage = b"\x1b[2J\xff no protocol starts in this way at all"
    server.connect_to(0).send(garbage)
    everything.until("close")
    assert everything.data("in") == garbage

    exchanges = [device.login()] * (transport == "tcp") + list(device.report().exchanges)
    peer = server.connect_to(0)
    for each in exchanges:
        peer.send(each.request)
    watch.until("out", len(exchanges))
    assert watch.data("in") == b"".join(each.request for each in exchanges)
    assert watch.of("reading")[0]["reading"]["protocol"] == "teltonika"


@slow
def test_a_device_is_found_on_a_connection_that_has_long_carried_others(serve, tmp_path):
    server = serve(named_app())
    peer, watch = server.connect(), Watch(tmp_path, "a")
    for _ in range(tapping.NAMES_BEFORE_PAUSE):
        peer.ask(b"b other")
    (stream,) = server.server._engine.taps._streams.values()
    eventually(lambda: stream.other_names == tapping.NAMES_BEFORE_PAUSE)
    assert watch.tap.poll() == []  # The loop has now paused the recording.
    for frame in b"b other", b"a first", b"c last":
        peer.ask(frame)
    watch.until("out", 2)
    assert (watch.data("in"), watch.data("out")) == (b"a firstc last\n", b"a first\nc last\n")


def test_a_secret_is_masked_wherever_its_reads_are_split(serve, tmp_path):
    server = serve(secret_app(lambda frame: b"sesame" in frame))
    watch = Watch(tmp_path)
    login = b"a sesame\n"
    peer = server.connect()
    for count, byte in enumerate(login[:-1], 1):
        peer.send(bytes([byte]))
        watch.until("waiting", count)  # So that each byte is a read of its own.
    peer.send(b"\n21.5\na ses")
    assert peer.read_lines(2) == [b"OK", b"ACK"]
    watch.until("out", 2)
    late = Watch(tmp_path)  # It starts in the middle of a repeated login.
    peer.send(b"ame\n22\na sesam")
    peer.finish()
    watch.until("close")
    late.until("close")
    assert watch.data("in") == b"*********21.5\n*********22\n*******"
    assert late.data("in") == b"*********22\n*******"


@slow
@pytest.mark.parametrize("secret", [True, lambda frame: frame[100] == 0], ids=["True", "raises"])
def test_a_refused_login_is_masked_and_found_by_its_id(serve, tmp_path, secret):
    server = serve(secret_app(secret))
    watch = Watch(tmp_path, "a")
    for name in b"ab", b"a":
        peer = server.connect()
        peer.send(name + b" wrong\nb sesame\n")
        assert peer.read_line() == b"NO"
        peer.send(b"b sesame\n")
        peer.finish()
    assert [each["reason"] for each in watch.until("close")] == ["rejected"]
    assert (watch.data("in"), watch.data("out")) == (b"*" * 26, b"NO\n")


@slow
@pytest.mark.parametrize("has_secret", [True, False])
def test_the_collector_shows_an_id_and_never_a_token(serve, tmp_path, has_secret):
    (path := tmp_path / "secret").write_text("s" * 40)
    token = device_token(read_secret(path), "m").encode()
    server = serve(collector(tmp_path), device_secret_file=path if has_secret else None)
    watch = Watch(tmp_path)
    for count, line in enumerate([b"HELLO m %b\n" % token, b"HELLO %b x\n" % token, b"junk\n"], 1):
        peer = server.connect()
        peer.send(line)
        peer.finish()
        watch.until("close", count)
    junk = b"*****" if has_secret else b"junk\n"
    assert watch.data("in") == b"HELLO m " + b"*" * (65 + 73) + junk


@slow
def test_wialon_masks_a_password_that_it_does_not_check(serve, tmp_path):
    peer = serve(wialon.app()).connect()
    watch = Watch(tmp_path)
    peer.send(b"#L#77;sesame\r\n#P#\r\n#L#77;sesame\r\n")
    peer.finish()
    watch.until("close")
    assert watch.data("in").replace(b"*", b"").split() == [b"#L#77;#P#", b"#L#77;"]


@slow
def test_a_tap_that_falls_behind_drops_and_says_so(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(tapping, "UNPOLLED_SECONDS", 1000)
    peer = serve(login_app()).log_in("a")
    watch = Watch(tmp_path, "a")
    frame = b"x" * 100_000
    for _ in range(100):
        assert peer.ask(frame) == frame
    assert watch.until("dropped")[0]["count"] > 0
    assert len(watch.data("in") + watch.data("out")) < 10 << 20


@slow
def test_taps_are_limited_and_end_when_nobody_polls(serve, tmp_path, monkeypatch):
    taps = serve(login_app()).server._engine.taps
    watches = [Watch(tmp_path) for _ in range(tapping.MAX_TAPS)]
    with pytest.raises(Refused, match="taps are running already"):
        Watch(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tapping, "UNPOLLED_SECONDS", 0)
        eventually(lambda: not taps.is_on)
    assert [each["kind"] for each in watches[0].tap.poll()] == ["gap"]
    watches[0].tap.close()
    assert not taps.is_on


@slow
def test_taps_may_start_and_end_while_devices_come_and_go(serve, tmp_path):
    server, done, answers = serve(login_app()), threading.Event(), []

    def visit():
        while not done.is_set():
            peer = server.log_in("a")
            answers.append(peer.ask(b"hi"))
            peer.finish()
            peer.close()

    visitor = threading.Thread(target=visit)
    visitor.start()
    try:
        for _ in range(10):
            watch = Watch(tmp_path, "a")
            watch.until("out")
            watch.tap.close()
    finally:
        done.set()
        visitor.join()
    assert set(answers) == {b"hi"}


@slow
def test_it_follows_a_device_to_a_node_that_joins_later(cluster, tmp_path):
    first = cluster.add(login_app(), "one", data_dir=tmp_path / "one")
    watch = Watch(tmp_path / "one", "a")
    first.log_in("a").finish()
    watch.until("close")
    second = cluster.add(login_app(), "two", data_dir=tmp_path / "two")
    eventually(lambda: any("joined" in each["reason"] for each in watch.until("gap")))
    second.log_in("a").finish()
    assert [each["node"] for each in watch.until("close", 2)] == ["one", "two"]
    assert watch.data("in") == b"a\na\n"


@slow
def test_a_peer_behind_a_proxy_is_found_on_an_app_with_no_login(serve, tmp_path):
    echo(app := App())
    server = serve(app, proxy_from=["127.0.0.1"])
    watch = Watch(tmp_path, peer="192.0.2.7")
    for host in b"192.0.2.8", b"192.0.2.7":
        peer = server.connect()
        peer.send(b"PROXY TCP4 %b 192.0.2.1 4100 7450\r\n" % host)
        assert peer.ask(host) == host
    watch.until("out")
    assert watch.data("in") == b"192.0.2.7\n"


@slow
def test_wialon_masks_a_login_that_follows_other_bytes(serve, tmp_path):
    server = serve([Listener(protocols.auto(), 0)])
    watch = Watch(tmp_path)
    login = b"#L#77;sesame\r\n"
    for count, start in enumerate([b"AT\r", login + b"#SD#0101", login + b"#M#hi"], 1):
        peer = server.connect_to(0)
        peer.send(start + login)
        peer.finish()
        watch.until("close", count)
    assert b"#L#77;" in watch.data("in") and b"sesame" not in watch.data("in")
    assert watch.of("reading") == []


@slow
def test_the_collector_shows_a_uuid_and_no_token_that_was_cut_short(serve, tmp_path):
    (path := tmp_path / "secret").write_text("s" * 40)
    uuid, most_of_a_token = "0123456789abcdef" * 2, device_token(read_secret(path), "m")[:60]
    server, watch = serve(collector(tmp_path), device_secret_file=path), Watch(tmp_path)
    for count, id in enumerate([uuid, most_of_a_token], 1):
        peer = server.connect()
        peer.send(f"HELLO {id} m\n".encode())
        peer.finish()
        watch.until("close", count)
    assert watch.data("in").rstrip(b"*") == f"HELLO {uuid} ".encode()
    assert {each["id"] for each in AdminClient(tmp_path).refused()} == {uuid, None}
