"""How long the server waits for a peer, and that it never blames one for its own slowness.

Time is the subject here, so these tests sleep. Where a peer must outlive a time-out by keeping
active, the time-out is many times its pace.
"""

import time

import pytest

from bucketwheel.server import Accept, App, Framer
from support.apps import app_with_login, echo, echo_app, note_disconnects, note_errors
from support.peer import lines, numbered

KIB, MIB = 1 << 10, 1 << 20
SHORT = 0.05
AMPLE = 0.6


def test_a_peer_that_never_logs_in_is_closed(serve):
    app = app_with_login()
    echo(app)
    server = serve(app, login_timeout=AMPLE)
    device, silent, halting = server.log_in("meter"), server.connect(), server.connect()
    halting.send(b"met")
    assert silent.read_to_end() == halting.read_to_end() == b""
    server.expect(closes={"login-timeout": 2}, connections=1)
    assert device.ask(b"still here") == b"still here"


def test_a_login_that_keeps_returning_none_times_out(serve):
    app = echo_app()
    app.login(lambda connection, frame: time.sleep(0.02))
    server = serve(app, login_timeout=0.2)
    peer = server.connect()
    peer.send_lines(*numbered(5000))  # The hook is never without one, for 100 s.
    assert peer.read_to_end() == b""
    server.expect(closes={"login-timeout": 1})


def test_a_slow_login_hook_is_not_the_peers_fault(serve, gate):
    app = echo_app()

    @app.login
    def login(connection, frame):
        gate.wait()
        return Accept("meter", reply=b"OK") if frame == b"password" else None

    peer = serve(app, login_timeout=AMPLE).connect()
    peer.send_lines(b"name")
    gate.expect()
    time.sleep(AMPLE + 0.2)
    gate.open()
    assert peer.hears_nothing()
    assert peer.ask(b"password") == b"OK"


def test_an_unfinished_frame_times_out_after_those_before_it_are_answered(serve):
    app = echo_app()
    errors = note_errors(app)
    server = serve(app, frame_timeout=SHORT)
    peer = server.connect()
    peer.send(b"whole\ncut")
    assert peer.read_to_end() == b"whole\nERR\n"
    assert [frame for frame, _ in errors] == [b"cut"]
    server.expect(closes={"frame-timeout": 1}, discarded_bytes=3)


def test_a_framer_may_resynchronise_at_the_frame_timeout(serve):
    class Fours(Framer):
        def split(self, data, eof):
            return (bytes(data[:4]), 4) if len(data) >= 4 else (None, len(data) if eof else 0)

    server = serve(echo_app(framing=Fours()), frame_timeout=SHORT)
    peer = server.connect()
    peer.send(b"??")
    server.expect(discarded_bytes=2)
    peer.send(b"good")
    assert peer.read(4) == b"good"


def test_a_frame_that_arrives_slowly_but_steadily_is_handled(serve):
    peer = serve(echo_app(), frame_timeout=AMPLE, idle_timeout=AMPLE).connect()
    for _ in range(20):
        peer.send(b"x")
        time.sleep(AMPLE / 15)
    assert peer.ask(b"") == b"x" * 20


def test_no_read_timeout_runs_while_the_server_has_paused_reading(serve, gate):
    server = serve(echo_app(gate), frame_timeout=AMPLE, idle_timeout=AMPLE, device_backlog=1)
    peer = server.connect()
    peer.send(b"wait\nunfini")
    server.expect(paused_connections=1)
    time.sleep(AMPLE + 0.2)
    gate.open()
    assert peer.read_line() == b"wait"
    assert peer.ask(b"shed") == b"unfinished"


def test_idleness_counts_from_the_last_reply(serve, gate):
    server = serve(echo_app(gate), idle_timeout=AMPLE)
    peer = server.connect()
    peer.send_lines(b"wait")
    gate.expect()
    time.sleep(AMPLE * 0.7)
    opened = time.monotonic()
    gate.open()
    assert peer.read_to_end() == b"wait\n"
    assert time.monotonic() - opened >= AMPLE
    server.expect(closes={"idle-timeout": 1})


def test_a_silent_one_way_sender_stays_connected(serve, transport):
    app = App()
    app.message(lambda device, frame: None)
    limit = AMPLE if transport == "tls" else SHORT  # The handshake has to fit in it.
    server = serve(app, login_timeout=limit, frame_timeout=SHORT, write_timeout=SHORT)
    peer = server.connect()
    for count in 1, 2:
        time.sleep(limit / 2 + 2.5 * SHORT)
        peer.send_lines(b"reading")
        server.expect(frames=count, closes={})


def test_zero_turns_a_timeout_off(serve):
    app = app_with_login()
    echo(app)
    peer = serve(app, login_timeout=0, frame_timeout=0, write_timeout=0, idle_timeout=0).connect()
    peer.send(b"met")
    time.sleep(2 * SHORT)
    assert peer.ask(b"er") == b"OK"


def test_a_peer_that_never_reads_times_out_and_its_frames_are_handled(serve):
    app = app_with_login()
    app.message(lambda device, frame: frame.ljust(256 * KIB))
    disconnects = note_disconnects(app)
    server = serve(app, write_timeout=SHORT)
    server.log_in("deaf").send(lines(numbered(64)))
    server.expect(closes={"write-timeout": 1}, frames=64, buffered_bytes=0, connections=0)
    assert disconnects == [("deaf", "write-timeout")]


def test_a_slow_but_steady_reader_does_not_time_out(serve):
    app = App()
    app.message(lambda device, frame: bytes(8 * MIB))
    peer = serve(app, write_timeout=AMPLE).connect()
    peer.send_lines(b"dump")
    # Too slow to free a third of the server's socket buffer, and so wake it, within the time-out.
    for _ in range(24):
        peer.read(32 * KIB)
        time.sleep(AMPLE / 15)
    assert peer.read_line() == bytes(8 * MIB - 24 * 32 * KIB)


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_a_peers_own_end_is_the_reason(serve, ending):
    server = serve(echo_app())
    peer = server.connect()
    assert peer.ask(b"hello") == b"hello"
    getattr(peer, ending)()
    server.expect(closes={"eof" if ending == "close" else "reset": 1})
