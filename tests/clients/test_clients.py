"""What both clients promise. Each test runs once with each, against a scripted server."""

import inspect
import socket
import ssl
import struct
import subprocess
import sys
import threading

import pytest
import trio
import trustme

from bucketwheel.clients import (
    Backoff,
    BlockingClient,
    Commands,
    ConnectFailed,
    ConnectionLost,
    Login,
    LoginRejected,
    ReplyTimeout,
    TrioClient,
)
from bucketwheel.fastcore import Framer, Lines, Raw
from support.mock_server import MockServer, answering, refusing_port

HELLO = Login.hello("d")
QUICK = Backoff(attempts=3, first=0.001)
echo = answering(lambda line: line)


class TrioAsBlocking:
    """Runs each of a TrioClient's calls to its end."""

    def __init__(self, *arguments, **options):
        self._client = TrioClient(*arguments, **options)

    def __getattr__(self, name):
        member = getattr(self._client, "aclose" if name == "close" else name)
        if not inspect.iscoroutinefunction(member):
            return member
        return lambda *arguments, **options: trio.run(lambda: member(*arguments, **options))


@pytest.fixture(params=[BlockingClient, TrioAsBlocking])
def connect(request):
    clients = []

    def connect(port, **options):
        clients.append(request.param("127.0.0.1", port, **{"backoff": QUICK, **options}))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture(scope="module")
def contexts():
    """A server's TLS context, and that of a client which trusts it."""
    authority = trustme.CA()
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    client = ssl.create_default_context()
    authority.configure_trust(client)
    return server, client


@pytest.fixture(params=["plain", "tls"])
def tls(request):
    return request.getfixturevalue("contexts") if request.param == "tls" else (None, None)


def test_logs_in_once_and_asks(connect, tls):
    with MockServer(echo, tls[0]) as server:
        client = connect(server.port, login=HELLO, tls=tls[1])
        assert (client.connect(), client.connect()) == (True, False)
        assert client.request(b"a") == b"a"
        assert client.pipeline(iter([b"b", b"", Raw(b"c\n")])) == [b"b", b"", b"c"]
        assert client.pipeline([]) == []
    assert server.lines == [[b"HELLO d", b"a", b"b", b"", b"c"]]


def test_a_pipeline_longer_than_every_buffer_does_not_deadlock(connect, tls):
    frames = [b"%08d" % number * 4096 for number in range(1000)]  # 32 MB each way.
    with MockServer(echo, tls[0]) as server:
        assert connect(server.port, tls=tls[1]).pipeline(frames) == frames


def test_a_pipeline_does_not_wait_for_replies(connect):
    def script(peer):
        peer.write(b"\n".join([peer.read(), peer.read(), peer.read()]))

    with MockServer(script) as server:
        assert connect(server.port).pipeline([b"a", b"b", b"c"]) == [b"a", b"b", b"c"]


def withholds_a_reply(peer):
    """Withholds the reply to "slow" until the next request, where it would do most harm."""
    held = b""
    for line in peer:
        if line == b"slow":
            held = b"late\n"
        else:
            peer.write(held + line)


def test_a_late_reply_never_passes_for_the_next(connect):
    with MockServer(withholds_a_reply) as server:
        client = connect(server.port, timeout=1)
        with pytest.raises(ReplyTimeout, match="no answer within 1 s"):
            client.request(b"slow")
        assert client.request(b"next") == b"next"
    assert server.lines == [[b"slow"], [b"next"]]


def test_nor_does_the_reply_to_a_cancelled_request():
    async def main():
        async with TrioClient("127.0.0.1", server.port) as client:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(client.request, b"slow")
                while server.lines != [[b"slow"]]:
                    await trio.sleep(0.001)
                nursery.cancel_scope.cancel()
            return await client.request(b"next")

    with MockServer(withholds_a_reply) as server:
        assert trio.run(main) == b"next"


def test_nor_does_the_reply_to_a_one_way_frame(connect):
    with MockServer(withholds_a_reply) as server:
        client = connect(server.port)
        client.send(b"slow")
        assert client.request(b"next") == b"next"
    assert server.lines == [[b"slow"], [b"next"]]


@pytest.mark.parametrize(("extra", "counted"), [(b"extra\n", 2), (b"ext", 0)])
def test_nor_does_a_frame_that_nobody_asked_for(connect, extra, counted):
    def script(peer):
        for line in peer:
            peer.socket.sendall(line + b"\n" + extra)

    with MockServer(script) as server:
        client = connect(server.port)
        assert [client.request(b"a"), client.request(b"b")] == [b"a", b"b"]
        assert client.unasked_frames == counted


def test_nor_does_a_frame_behind_the_logins_reply(connect):
    def script(peer):
        peer.read()
        peer.write(b"OK\nwelcome")
        echo(peer)

    with MockServer(script) as server:
        assert connect(server.port, login=HELLO).request(b"a") == b"a"


def test_a_command_is_answered_and_is_no_reply(connect, tls):
    def script(peer):
        peer.write(b"CMD 1 before\n" + peer.read() + b"\nCMD 2 and after")
        peer.read(), peer.read()

    with MockServer(script, tls[0]) as server:
        client = connect(server.port, commands=Commands.collector(bytes.upper), tls=tls[1])
        assert client.request(b"a") == b"a"
        assert server.peers[0].closed.wait(10)
    assert server.lines == [[b"a", b"ACK 1 BEFORE", b"ACK 2 AND AFTER"]]


def test_an_idle_client_answers_until_the_server_closes(connect, tls):
    def script(peer):
        for command in b"!ping", b"noise\n!quiet\n!again":
            peer.write(command)
            peer.read()

    commands = Commands(lambda frame: frame[:1] == b"!", {b"!ping": b"1", b"!again": b"2"}.get)
    with MockServer(script, tls[0]) as server:
        client = connect(server.port, commands=commands, tls=tls[1])
        with pytest.raises(ConnectionLost):
            client.listen(float("inf"))
    assert (server.lines, client.unasked_frames) == ([[b"1", b"2"]], 1)


def test_a_device_that_obeys_nothing_neither_confirms_a_command_nor_takes_it_for_a_reply(connect):
    with MockServer(answering(lambda line: b"CMD 1 reboot\n" + line)) as server:
        client = connect(server.port, login=HELLO)
        assert [client.request(b"a"), client.request(b"b")] == [b"a", b"b"]
        client.listen(0.001)
    assert (server.lines, client.unasked_frames) == ([[b"HELLO d", b"a", b"b"]], 2)


def dies_at_b(peer):
    for line in peer:
        if line == b"b" and peer.number == 0:
            return
        peer.write(b"OK" if line == HELLO.frame else line)


def test_an_unanswered_frame_is_not_sent_again(connect):
    with MockServer(dies_at_b) as server:
        client = connect(server.port, login=HELLO)
        with pytest.raises(ConnectionLost) as raised:
            client.pipeline([b"a", b"b"])
        assert raised.value.replies == [b"a"]
        assert client.request(b"c") == b"c"
    assert server.lines == [[b"HELLO d", b"a", b"b"], [b"HELLO d", b"c"]]


def test_resend_repeats_only_the_unanswered(connect):
    with MockServer(dies_at_b) as server:
        client = connect(server.port, login=HELLO)
        assert client.pipeline([b"a", b"b"], resend=1) == [b"a", b"b"]
    assert server.lines == [[b"HELLO d", b"a", b"b"], [b"HELLO d", b"b"]]


def test_resend_gives_up(connect):
    with MockServer(lambda peer: peer.read()) as server, pytest.raises(ConnectionLost):
        connect(server.port).request(b"a", resend=2)
    assert server.lines == [[b"a"]] * 3


@pytest.mark.parametrize("reset", [False, True])
def test_a_connection_closed_while_idle_is_replaced(connect, reset):
    idle = threading.Event()

    def script(peer):
        peer.write(peer.read())
        idle.wait(10)
        peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    with MockServer(script) as server:
        client = connect(server.port)
        assert client.request(b"a") == b"a"
        idle.set()
        assert server.peers[0].closed.wait(10)
        assert client.request(b"b") == b"b"


@pytest.mark.parametrize("data", [b"cut", b"far too long a line\n"])
def test_bytes_that_make_no_frame_are_no_reply(connect, data):
    def script(peer):
        peer.read()
        peer.socket.sendall(data)

    with MockServer(script) as server, pytest.raises(ConnectionLost):
        connect(server.port, framing=Lines(max_size=8)).request(b"a")


def test_connecting_backs_off_and_gives_up(connect):
    pauses = []

    class Recorded(Backoff):
        def delay(self, failures):
            pauses.append(failures)
            return 0

    with refusing_port() as port, pytest.raises(ConnectFailed, match=f"{port}: Connection refused"):
        connect(port, backoff=Recorded(attempts=4)).connect()
    assert pauses == [1, 2, 3]


def test_a_login_that_is_cut_off_is_tried_again(connect):
    with MockServer(lambda peer: echo(peer) if peer.number == 2 else peer.read()) as server:
        assert connect(server.port, login=HELLO).request(b"a") == b"a"
    assert server.lines == [[b"HELLO d"], [b"HELLO d"], [b"HELLO d", b"a"]]


def test_a_rejected_login_is_not(connect):
    with MockServer(echo) as server, pytest.raises(LoginRejected, match=r"'no\\x1b'") as raised:
        connect(server.port, login=Login(b"no\x1b")).request(b"a", resend=3)
    assert raised.value.reply == b"no\x1b"
    assert server.lines == [[b"no\x1b"]]


class Sized(Framer):
    def split(self, data, eof):
        end = 1 + data[0]
        return (data[1:end], end) if len(data) >= end else (None, 0)

    def encode(self, reply):
        return bytes([len(reply)]) + reply


def test_a_greeting_and_a_login_with_their_own_framing(connect):
    def script(peer):
        peer.write(b"who?")
        peer.write(b"hello " + peer.read())
        peer.socket.sendall(peer.file.read(4))

    login = Login(b"me", reply=lambda reply: reply.endswith(b"me"), framing=Lines())
    with MockServer(script) as server:
        client = connect(server.port, greeting=True, login=login, framing=Sized())
        assert client.request(b"a\nb") == b"a\nb"


def test_one_way_frames_all_arrive_though_the_server_answers_them(connect, tls):
    frames = [b"%08d" % number * 8192 for number in range(300)]
    with MockServer(echo, tls[0]) as server:
        client = connect(server.port, tls=tls[1])
        for frame in frames:
            client.send(frame)
        client.close()
        assert server.lines == [frames]


def test_silent_frames_share_the_connection_with_requests(connect):
    with MockServer(answering(lambda line: b"!" if line == b"?" else None)) as server:
        client = connect(server.port, login=Login(b"me", reply=None))
        client.send(b"a", silent=True)
        assert client.request(b"?") == b"!"
    assert server.lines == [[b"me", b"a", b"?"]]


def test_close_says_so_if_one_way_frames_went_unread(connect):
    sent = threading.Event()
    with MockServer(lambda peer: sent.wait(10)) as server:
        client = connect(server.port)
        client.send(b"a")
        sent.set()
        with pytest.raises(ConnectionLost):
            client.close()


@pytest.mark.parametrize("trusted", [False, True])
def test_a_wrong_certificate_fails_at_once(connect, contexts, trusted):
    options = {"tls": ssl.create_default_context()}
    if trusted:
        options = {"tls": contexts[1], "server_hostname": "other.test"}
    with MockServer(echo, contexts[0]) as server, pytest.raises(ConnectFailed, match="certificate"):
        connect(server.port, login=HELLO, **options).connect()
    assert server.lines == [[]]


@pytest.mark.parametrize("frame", [b"a\nb", b"a\n", b"a\r", b"too long a line", "text"])
def test_a_bad_frame_is_refused_before_anything_is_sent(connect, frame):
    with (
        refusing_port() as port,
        pytest.raises((TypeError, ValueError), match=r"cannot send|bytes"),
    ):
        connect(port, framing=Lines(max_size=8)).pipeline([b"fine", frame])


def test_tasks_that_share_a_client_get_their_own_replies():
    replies = {}

    async def ask(client, frame):
        replies[frame] = await client.request(frame)

    async def main():
        async with TrioClient("127.0.0.1", server.port) as client, trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(ask, client, b"%d" % number)

    with MockServer(echo) as server:
        trio.run(main)
    assert replies == {b"%d" % number: b"%d" % number for number in range(20)}


def test_a_cancelled_listen_keeps_its_connection():
    async def main():
        async with TrioClient("127.0.0.1", server.port, login=HELLO) as client:
            with trio.move_on_after(0.01):
                await client.listen(float("inf"))
            await client.request(b"a")

    with MockServer(echo) as server:
        trio.run(main)
    assert server.lines == [[b"HELLO d", b"a"]]


def test_a_cancelled_block_closes_its_socket():
    async def main():
        with trio.CancelScope() as scope:
            async with client:
                await client.request(b"a")
                scope.cancel()

    with MockServer(echo) as server:
        client = TrioClient("127.0.0.1", server.port)
        trio.run(main)
        assert server.peers[0].closed.wait(10)


def test_the_blocking_client_imports_no_trio_server_or_locust():
    code = (
        "import sys, bucketwheel.loadtest; from bucketwheel.clients import BlockingClient;"
        "print({'trio', 'locust', 'bucketwheel.server'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
