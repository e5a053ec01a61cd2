"""Field scenarios below the level of frames, under each paradigm: probes, limits, lost peers."""

import ctypes
import logging
import socket
import struct
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest

from bucketwheel.server import App
from bucketwheel.server.net.listeners import listen
from bucketwheel.server.settings import Settings
from support.apps import app_with_login, echo, echo_app
from support.harness import PARADIGMS
from support.peer import Peer
from support.process import COMMAND, serving
from support.waiting import eventually, stays

KIB = 1 << 10
SO_ATTACH_FILTER = 26
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's socket options")

APP = """
from bucketwheel.server import App

app = App()

@app.message
def message(device, frame):
    if frame == b"open":
        device.state["files"] = [open(__file__) for _ in range(20)]
    return frame
"""


@pytest.fixture(params=PARADIGMS)
def server_settings(request):
    return {"paradigm": request.param}


def test_connections_past_the_limit_wait_their_turn(serve, caplog):
    server = serve(echo_app(), max_connections=2)
    first, second = server.connect(), server.connect()
    assert first.ask(b"1") + second.ask(b"2") == b"12"
    third = server.connect()
    server.expect(accept_pauses=1, connections=2)
    eventually(lambda: "--max-connections" in caplog.text)
    assert stays(lambda: server.statistics().connections == 2)
    first.close()
    assert third.ask(b"3") == b"3"


@pytest.mark.parametrize("greets", [False, True])
def test_port_probes_log_nothing(serve, caplog, greets):
    meters = app_with_login()
    echo(meters)
    if greets:
        meters.connect(lambda connection: b"WELCOME")
    caplog.set_level(logging.INFO)
    server = serve(meters, login_timeout=0.05)
    server.connect().close()
    server.connect().reset()
    server.connect()
    eventually(lambda: sum(server.statistics().closes.values()) == 3)
    server.expect(connections=0, devices=0, errors=0)
    assert not caplog.messages


@pytest.fixture
def short_of_descriptors(tmp_path, server_settings):
    """start(*flags) runs a server that may have 100 descriptors, and returns it with connect()."""
    (tmp_path / "app.py").write_text(APP)
    limited = "sh", "-c", 'ulimit -n 100 && exec "$@"', "sh", COMMAND
    with ExitStack() as stack:

        def start(*flags):
            flags += "--paradigm", server_settings["paradigm"]
            server = stack.enter_context(serving("app.py", *flags, cwd=tmp_path, command=limited))
            return server, lambda: stack.enter_context(closing(Peer(server.port)))

        yield start


def test_the_default_limit_leaves_descriptors_for_the_app(short_of_descriptors):
    server, connect = short_of_descriptors()
    peers = [connect() for _ in range(120)]
    server.expect("not accepting .at the limit of connections")
    assert peers[0].ask(b"open") == b"open"


def test_without_descriptors_accepting_backs_off_and_recovers(short_of_descriptors):
    server, connect = short_of_descriptors("--max-connections", 1000)
    peers = [connect() for _ in range(120)]
    server.expect("not accepting .too many open files")
    time.sleep(0.3)  # A few retries.
    assert peers[0].ask(b"served") == b"served"
    for peer in peers[:60]:
        peer.close()
    assert peers[-1].ask(b"recovered") == b"recovered"
    assert server.output.count("not accepting") <= 11


@linux_only
def test_an_accepted_socket_inherits_the_default_keepalive():
    with (
        listen(Settings(port=0)) as [([listener], _)],
        socket.create_connection(listener.getsockname()),
    ):
        listener.setblocking(True)
        with listener.accept()[0] as accepted:
            options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
            assert [accepted.getsockopt(socket.IPPROTO_TCP, n) for n in options] == [120, 30, 4]
            assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def vanish(peer):
    """Have the peer's own socket drop every packet, as if its link had gone."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
    program = struct.pack("HP", 1, ctypes.addressof(drop_all))
    peer._socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)


@linux_only
@pytest.mark.slow
def test_keepalive_finds_vanished_peers_and_spares_a_silent_one(serve, gate):
    quick = {"keepalive_idle": 1, "keepalive_interval": 1, "keepalive_probes": 1}
    server = serve(echo_app(gate), write_timeout=2, **quick)
    silent, idle, awaiting = server.connect(), server.connect(), server.connect()
    assert idle.ask(b"hello") == b"hello"
    awaiting.send_lines(b"wait")
    gate.expect()
    vanish(idle)
    vanish(awaiting)  # Its reply is never acknowledged, so it gets no probe.
    gate.open()
    server.expect(closes={"keepalive-timeout": 2}, connections=1)
    assert silent.ask(b"still here") == b"still here"


@pytest.mark.slow
def test_a_large_frame_gets_past_peers_that_stall_trickle_or_never_read(serve):
    """Each kind fills the budget of a server of its own. They wait out their 3 s together."""
    app = App()
    app.message(lambda device, frame: bytes(256 * KIB) if frame == b"dump" else b"%d" % len(frame))
    servers = [serve(app, max_buffered=64 * KIB) for _ in range(3)]
    stalling, trickling, deaf = (server.connect() for server in servers)
    stalling.send(bytes(100 * KIB))
    trickling.send(bytes(100 * KIB))
    deaf.send_lines(*[b"dump"] * 64)
    done = threading.Event()

    def trickle():
        with suppress(OSError):
            while not done.wait(0.05):
                trickling.send(b"x")

    trickler = threading.Thread(target=trickle)
    trickler.start()
    try:
        honest = []
        for server in servers:
            eventually(lambda server=server: server.statistics().buffered_bytes >= 100 * KIB)
            honest.append(server.connect())
            honest[-1].send_in_background(bytes(200 * KIB) + b"\n")
        assert [peer.read_line() for peer in honest] == [b"204800"] * 3
    finally:
        done.set()
        trickler.join()
    servers[0].expect(closes={"buffer-full": 1})
    servers[1].expect(closes={"buffer-full": 1})
