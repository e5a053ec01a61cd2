import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bucketwheel.server import Settings, StartupError
from bucketwheel.server.net.proxy import ProxyError, parse_header
from support.apps import echo_app, note_disconnects


def v2(command, family, body=b""):
    return b"\r\n\r\n\0\r\nQUIT\n" + bytes([command, family]) + len(body).to_bytes(2) + body


def v2_addresses(family, source, destination):
    hosts = socket.inet_pton(family, source) + socket.inet_pton(family, destination)
    return hosts + (40000).to_bytes(2) + (7450).to_bytes(2)


V1 = b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 7450\r\n"
IPV4 = v2_addresses(socket.AF_INET, "192.0.2.7", "192.0.2.1")
V2 = v2(0x21, 0x11, IPV4)
HEALTH_CHECKS = [b"PROXY UNKNOWN\r\n", v2(0x20, 0)]


@pytest.mark.parametrize(
    ("header", "host"),
    [
        (V1, "192.0.2.7"),
        (b"PROXY TCP6 2001:DB8:0::7 ::1 40000 7450\r\n", "2001:db8::7"),
        (b"PROXY TCP6 ::ffff:192.0.2.7 ::1 40000 7450\r\n", "192.0.2.7"),
        (b"PROXY UNKNOWN anything at all\r\n", None),
        (V2, "192.0.2.7"),
        (v2(0x21, 0x11, IPV4 + b"\x04\x00\x03abc"), "192.0.2.7"),
        (v2(0x21, 0x21, v2_addresses(socket.AF_INET6, "2001:db8::7", "::1")), "2001:db8::7"),
        (v2(0x21, 0x31, bytes(216)), None),
        (v2(0x20, 0x11, IPV4), None),
    ],
)
def test_a_header_is_read_once_all_of_it_is_there(header, host):
    assert not any(parse_header(header[:end]) for end in range(len(header)))
    parsed = parse_header(header + b"reading\r\n")
    assert (parsed.size, parsed.peer) == (len(header), host and (host, 40000))


@pytest.mark.parametrize(
    "data",
    [
        b"H",
        b"PROXY " + b"x" * 101,
        V1.replace(b"\r", b""),
        V1.replace(b"TCP4", b"TCP6"),
        V1.replace(b"40000", b"65536"),
        V1.replace(b"40000", b"-1"),
        V1.replace(b" 7450", b""),
        b"PROXY TCP6 fe80::1%\x1b[2J ::1 1 2\r\n",
        v2(0x11, 0x11, IPV4),
        v2(0x22, 0x11, IPV4),
        v2(0x21, 0x41, IPV4),
        v2(0x21, 0x21, IPV4),
    ],
)
def test_a_bad_header_is_refused(data):
    with pytest.raises(ProxyError):
        parse_header(data)


@given(st.sampled_from([V1, V2]), st.integers(0, 40), st.binary(max_size=4))
def test_a_damaged_header_raises_nothing_else(header, at, junk):
    data = header[:at] + junk + header[at + 1 :]
    try:
        parsed = parse_header(data)
    except ProxyError:
        return
    assert parsed is None or parsed.size <= len(data)


@pytest.fixture
def app():
    """Greets each peer with its address."""
    app = echo_app()
    app.connect(lambda connection: "{} {}".format(*connection.peer).encode())
    return app


@pytest.mark.parametrize("header", [V1, V2])
@pytest.mark.parametrize("step", [1, 100])
def test_the_connect_hook_sees_the_real_peer(serve, app, header, step):
    peer = serve(app, proxy_from="127.0.0.0/8").connect()
    data = header + b"reading\n"
    for start in range(0, len(data), step):
        peer.send(data[start : start + step])
    assert peer.finish() == b"192.0.2.7 40000\nreading\n"


def test_the_server_may_speak_first_after_the_header(serve, app):
    peer = serve(app, proxy_from="127.0.0.1").connect()
    peer.send(V2)
    assert peer.read_line() == b"192.0.2.7 40000"


def test_tls_follows_the_header(serve, app, tls_settings):
    peer = serve(app, proxy_from="127.0.0.1", **tls_settings).connect_tls(header=V2)
    peer.send_lines(b"reading")
    assert peer.finish() == b"192.0.2.7 40000\nreading\n"


def test_a_header_from_elsewhere_is_only_data(serve, app):
    peer = serve(app, proxy_from="192.0.2.0/24, ::1").connect()
    peer.send(V1)
    assert peer.finish().splitlines() == [b"127.0.0.1 %d" % peer.address[1], V1.strip()]


def test_a_proxy_must_send_a_header(serve, app, caplog):
    server = serve(app, proxy_from="127.0.0.1")
    peer = server.connect()
    peer.send_lines(b"password")
    assert peer.finish() == b""
    server.expect(closes={"proxy-error": 1}, frames=0)
    assert "sent no PROXY header" in caplog.text
    assert "password" not in caplog.text


@pytest.mark.parametrize("check", [b"", *HEALTH_CHECKS])
@pytest.mark.parametrize("tls", [False, True])
def test_a_health_check_logs_nothing_and_is_no_device(serve, app, caplog, tls_settings, check, tls):
    disconnects = note_disconnects(app)
    server = serve(app, proxy_from="127.0.0.1", **tls_settings if tls else {})
    peer = server.connect_plain()
    peer.send(check)
    assert peer.finish() == b""
    server.expect(closes={"eof": 1}, connections=0, devices=0)
    assert not caplog.records and not disconnects


@pytest.mark.parametrize("check", HEALTH_CHECKS)
def test_a_health_check_that_speaks_is_served_as_the_proxy(serve, app, check):
    peer = serve(app, proxy_from="127.0.0.1").connect()
    peer.send(check + b"ping\n")
    assert peer.finish() == b"127.0.0.1 %d\nping\n" % peer.address[1]


@pytest.mark.parametrize("text", ["10.0.0.5/8", "proxy.example", "", 7, [7]])
def test_a_doubtful_network_is_refused(text):
    with pytest.raises(StartupError, match="proxy_from must be"):
        Settings(proxy_from=text)
