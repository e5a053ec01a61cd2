"""TLS handshakes run beside the reader, from a queue that pauses accepting when it is full."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from bucketwheel.server import Listener
from bucketwheel.server.devices import filters
from bucketwheel.server.net import handshakes
from bucketwheel.server.net.tls_stream import TlsStream
from support.apps import echo_app
from support.waiting import PATIENCE, eventually, settled


@pytest.fixture
def server_settings(tls_settings):
    return tls_settings


@pytest.fixture
def hold_handshakes(gate, monkeypatch):
    """Once it is called, each new handshake waits at the gate, on the one thread that runs them."""
    monkeypatch.setattr(handshakes, "MOST_THREADS", 1)

    def held(context):
        gate.wait()
        return TlsStream(context)

    yield lambda: monkeypatch.setattr(filters, "TlsStream", held)
    gate.open()


def greet(server):
    return server.connect_to(0).ask(b"hello")


def test_a_full_queue_pauses_only_the_tls_port_and_drops_nobody(
    serve, gate, hold_handshakes, monkeypatch, caplog
):
    caplog.set_level(logging.WARNING)
    monkeypatch.setattr(handshakes, "QUEUE_LENGTH", 2)
    app = echo_app()
    server = serve([Listener(app, 0, transport="tls"), Listener(app, 0)])
    established = server.connect_to(0)
    assert established.ask(b"before") == b"before"
    hold_handshakes()
    with ThreadPoolExecutor(6) as pool:
        try:
            newcomers = [pool.submit(greet, server)]
            gate.expect()
            newcomers += [pool.submit(greet, server) for _ in range(2)]
            eventually(lambda: not server.server._engine._handshakes.room)
            newcomers += [pool.submit(greet, server) for _ in range(3)]
            eventually(lambda: server.statistics().accept_pauses)
            assert settled(lambda: server.statistics().connections) == 4
            assert established.ask(b"during") == b"during"
            assert server.connect_to(1).ask(b"plain") == b"plain"
        finally:
            gate.open()
        assert [each.result(PATIENCE) for each in newcomers] == [b"hello"] * 6
    eventually(lambda: "too many TLS handshakes" in caplog.text)


def test_a_stop_waits_for_a_handshake_that_is_queued(serve, gate, hold_handshakes):
    server = serve([Listener(echo_app(), 0, transport="tls")])
    hold_handshakes()
    with ThreadPoolExecutor(1) as pool:
        newcomer = pool.submit(server.connect_to, 0)
        gate.expect()
        server.request_stop()
        eventually(lambda: server.server._engine._draining)
        assert settled(lambda: server.statistics().connections) == 1
        gate.open()
        newcomer.result(PATIENCE).close()
    assert server.wait()
