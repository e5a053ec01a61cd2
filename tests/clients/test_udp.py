import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.clients import BlockingClient, ReplyTimeout
from bucketwheel.clients.cli import simulate
from support.waiting import PATIENCE


@pytest.fixture
def server():
    with socket.socket(type=socket.SOCK_DGRAM) as bound:
        bound.bind(("127.0.0.1", 0))
        bound.settimeout(PATIENCE)
        yield bound


def test_each_frame_is_a_datagram_and_an_empty_one_ends_nothing(server):
    with BlockingClient(*server.getsockname(), udp=True) as client, ThreadPoolExecutor() as threads:
        replies = threads.submit(client.pipeline, [b"one", b"two"])
        (first, sender), (second, _) = server.recvfrom(99), server.recvfrom(99)
        for reply in b"1\n", b"", b"2\n":
            server.sendto(reply, sender)
        assert (first, second, replies.result()) == (b"one\n", b"two\n", [b"1", b"2"])


def test_a_lost_datagram_is_a_time_out_and_a_long_one_is_refused(server):
    with BlockingClient(*server.getsockname(), udp=True, timeout=0.01) as client:
        with pytest.raises(ReplyTimeout):
            client.request(b"lost")
        with pytest.raises(ValueError, match="65,507"):
            client.request(bytes(70_000))


@pytest.mark.parametrize("protocol", ["teltonika", "syslog"])
def test_simulate_fails_where_nothing_takes_its_datagrams(server, capsys, protocol):
    server.connect(server.getsockname())  # It keeps the port, and now refuses every other sender.
    port = server.getsockname()[1]
    with pytest.raises(SystemExit, match="1"):
        simulate(protocol=protocol, udp=True, port=port, devices=1, rate=100, seconds=0.2, seed=1)
    assert "Connection refused" in capsys.readouterr().err
