"""Protocols are told apart by their first bytes: to choose an app, and to help in the log."""

import logging

import pytest

from bucketwheel.clients.protocols import DEVICES
from bucketwheel.server import App, Listener, Server, StartupError, protocols
from bucketwheel.server.collector import collector
from bucketwheel.server.net.signatures import LONGEST_SIGNATURE, NAMES, recognise
from bucketwheel.server.protocols import syslog, teltonika
from support.apps import echo_app
from support.protocols import stored
from support.waiting import eventually

OVER_UDP = [name for name in NAMES if DEVICES[name].has_udp]
FORMS = range(12)  # A simulated device's number chooses among the forms of its protocol.


def requests(name, number=0, udp=False):
    device = DEVICES[name](number, prefix=name, seed=1, udp=udp)
    exchanges = [None if udp else device.login(), *device.report().exchanges]
    return [each.request for each in exchanges if each]


@pytest.mark.parametrize("name", NAMES)
def test_no_start_of_a_stream_passes_for_another_protocol(name):
    for number in FORMS:
        stream = b"".join(requests(name, number))
        seen = [recognise(stream[:size]) for size in range(LONGEST_SIGNATURE + 1)]
        assert {each.name for each in seen if each} == {name}


@pytest.mark.parametrize("name", OVER_UDP)
def test_a_datagram_is_recognised(name):
    datagrams = [each for number in FORMS for each in requests(name, number, udp=True)]
    assert {recognise(each).name for each in datagrams} == {name}


@pytest.mark.parametrize(
    "start", [b"", b"HELLO meter-1\n", b"$GPRMC,123519,A,4807.038,N\r\n", b'{"id": 1}', bytes(40)]
)
def test_other_bytes_are_of_no_protocol(start):
    assert recognise(start) is None


def test_one_port_serves_every_protocol_however_its_bytes_are_split(serve, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    server = serve([Listener(protocols.auto(), 0)], data_dir=tmp_path)
    for name in NAMES:
        peer, stream = server.connect(), b"".join(requests(name))
        for byte in stream[:LONGEST_SIGNATURE]:
            peer.send(bytes([byte]))
        peer.send(stream[LONGEST_SIGNATURE:])
        assert bool(peer.finish()) >= (name in ("teltonika", "hl7", "relp"))
    readings = stored(tmp_path)
    assert {each.protocol for each in readings if each.kind != "unknown"} == set(NAMES)
    assert "speaks gt06" in caplog.text and "looks like" not in caplog.text
    assert server.statistics().errors == 0


def test_one_udp_port_serves_every_protocol_that_has_datagrams(serve, tmp_path, caplog):
    server = serve([Listener(protocols.auto(), 0, transport="udp")], data_dir=tmp_path)
    server.connect_to(0).send(requests("gt06")[0])
    for name in OVER_UDP:
        server.connect_to(0).send(requests(name, udp=True)[0])
    eventually(lambda: {each.protocol for each in stored(tmp_path)} == set(OVER_UDP))
    assert "this looks like GT06" in caplog.text


def test_it_chooses_behind_a_proxy_and_tls(serve, tmp_path, tls_settings):
    listener = Listener(protocols.auto(), 0, transport="tls")
    server = serve([listener], data_dir=tmp_path, proxy_from=["127.0.0.1"], **tls_settings)
    peer = server.connect_tls(header=b"PROXY TCP4 192.0.2.7 10.0.0.1 4000 7450\r\n")
    peer.send(b"<14>hello\n")
    peer.finish()
    assert [(each.device, each.protocol) for each in stored(tmp_path)] == [("192.0.2.7", "syslog")]


@pytest.mark.parametrize(
    "start, logged",
    [
        (b"HELLO meter-1 the-secret-token-of-this-meter\n", "starts with 48 45 4c 4c 4f 20 6d 65"),
        (b"GET / HTTP/1.1\r\n", "this looks like HTTP"),
    ],
)
def test_a_stranger_is_closed_and_counted(serve, tmp_path, caplog, start, logged):
    server = serve([Listener(protocols.auto(), 0)], data_dir=tmp_path)
    peer = server.connect()
    peer.send(start)
    assert peer.finish() == b""
    server.expect(discarded_bytes=len(start), closes={"framing-error": 1}, devices=0)
    assert logged in caplog.text and "secret" not in caplog.text


def test_a_peer_that_says_too_little_is_timed_out(serve, tmp_path):
    server = serve([Listener(protocols.auto(), 0)], data_dir=tmp_path, login_timeout="30ms")
    peer = server.connect()
    peer.send(b"x")
    assert peer.read_to_end() == b""


def test_only_known_protocols_can_share_a_port():
    with pytest.raises(StartupError, match="'mine'"):
        Server([Listener({"mine": echo_app()}, 0)]).start()


@pytest.mark.parametrize("make", [teltonika.app, syslog.app, None])
def test_a_port_names_another_protocol_once(serve, tmp_path, caplog, make):
    server = serve(make() if make else collector(tmp_path), data_dir=tmp_path)
    peer = server.connect()
    peer.send(requests("gt06")[0])
    eventually(lambda: "this looks like GT06" in caplog.text)
    peer.finish()
    server.expect(connections=0)
    assert caplog.text.count("this looks like") == 1


def test_a_users_app_says_nothing_while_all_goes_well(serve, caplog):
    server = serve(echo_app())
    for start in b"<14>a line of its own\n", b"<14>unfinished":
        assert "looks like" not in caplog.text
        peer = server.connect()
        peer.send(start)
        peer.finish()
        server.expect(connections=0)
    assert "this looks like syslog" in caplog.text


def test_a_refused_sender_is_named_too(serve, caplog):
    app = App()
    app.identify(lambda connection, frame: None)
    app.message(lambda device, frame: None)
    serve([Listener(app, 0, transport="udp")]).connect_to(0).send(requests("h02", udp=True)[0])
    eventually(lambda: "this looks like H02" in caplog.text)


def test_a_tls_port_names_a_device_that_sends_in_the_clear(serve, tls_settings, caplog):
    serve(echo_app(), **tls_settings).connect_plain().send(requests("teltonika")[0])
    eventually(lambda: "this looks like Teltonika" in caplog.text)
