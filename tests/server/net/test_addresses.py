"""IPv6, and sockets that the server is given."""

import errno
import socket

import pytest

from bucketwheel.server import App, StartupError
from bucketwheel.server.devices.connections import Connections
from support.apps import echo, echo_app

needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6 here")


@needs_ipv6
@pytest.mark.parametrize(
    ("bound", "host"), [("::1", "::1"), ("[::1]", "::1"), ("::ffff:127.0.0.1", "127.0.0.1")]
)
def test_a_peer_of_an_ipv6_socket_shows_in_its_own_family(serve, bound, host):
    app = App()
    app.message(lambda device, frame: device.connection.peer[0].encode())
    assert serve(app, host=bound).connect_plain(host).ask(b"who") == host.encode()


@needs_ipv6
def test_an_ipv4_proxy_is_recognised_on_an_ipv6_socket(serve):
    peer = serve(echo_app(), host="::ffff:127.0.0.1", proxy_from="127.0.0.1").connect()
    assert peer.ask(b"PROXY UNKNOWN\r\nhello") == b"hello"


def test_a_stop_leaves_a_given_sockets_queue_to_the_next_server(serve, gate):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        old_app = App()
        handled_by_old = echo(old_app, gate)
        # At its limit of one connection, so that the next is in the queue when it stops.
        old = serve(old_app, sockets=[listener], paradigm="thread-per-connection", threads=1)
        old.connect().send_lines(b"wait")
        gate.expect()
        before = old.connect()
        before.send_lines(b"before")
        old.request_stop()
        gate.open()
        assert old.wait()
        between = old.connect()
        between.send_lines(b"between")
        serve(echo_app(), sockets=[listener])
        assert (before.read_line(), between.read_line()) == (b"before", b"between")
        assert handled_by_old == [b"wait"]


def test_a_connection_queued_before_the_start_gets_keepalive_too(serve, monkeypatch):
    create, seen = Connections.create, []

    def note_options(self, listener, fd, *addresses):
        with socket.fromfd(fd, socket.AF_INET, socket.SOCK_STREAM) as accepted:
            seen.append(accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
            seen.append(accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL))
        return create(self, listener, fd, *addresses)

    monkeypatch.setattr(Connections, "create", note_options)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        serve(echo_app(), sockets=[listener]).expect(connections=1)
    assert seen == [True, 30]


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_a_socket_that_does_not_listen_is_refused(serve, kind):
    with socket.socket(type=kind) as given, pytest.raises(StartupError, match="no listening TCP"):
        serve(echo_app(), sockets=[given])


class MacSocket(socket.socket):
    """macOS defines SO_ACCEPTCONN, but its getsockopt does not know it."""

    def getsockopt(self, level, option, *more):
        if (level, option) == (socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise OSError(errno.ENOPROTOOPT, "Protocol not available")
        return super().getsockopt(level, option, *more)


def test_a_given_socket_is_served_where_the_system_cannot_say_that_it_listens(serve):
    with MacSocket(fileno=socket.create_server(("127.0.0.1", 0)).detach()) as listener:
        assert serve(echo_app(), sockets=[listener]).connect().ask(b"hello") == b"hello"


def test_there_too_a_socket_that_cannot_be_the_listener_is_refused(serve):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        MacSocket() as unbound,
        MacSocket() as connected,
        MacSocket(type=socket.SOCK_DGRAM) as datagrams,
    ):
        connected.connect(listener.getsockname())
        datagrams.bind(("127.0.0.1", 0))
        for given in unbound, connected, datagrams:
            with pytest.raises(StartupError, match="no listening TCP"):
                serve(echo_app(), sockets=[given])
