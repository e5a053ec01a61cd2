"""What fleets do in the field. The other files of this folder cover the rest of it."""

import logging
import re
import time

import pytest

from bucketwheel.server import Accept, App
from support.apps import app_with_login, echo, echo_app, note_errors
from support.peer import lines, numbered
from support.waiting import eventually, settled

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
def meters():
    app = app_with_login()
    echo(app)
    return app


def test_devices_that_keep_replacing_each_other_get_one_warning(serve, meters, caplog):
    server = serve(meters)
    peers = [server.log_in("twin")]
    for _ in range(6):
        peers.append(server.log_in("twin"))
        assert peers[-2].read_to_end() == b""
        peers[-2].close()
        server.expect(connections=1)
    server.expect(id_conflicts=4)
    [warning] = caplog.messages
    assert "'twin'" in warning
    assert re.findall(r":(\d+) ", warning) == [str(peer.address[1]) for peer in peers[2:4]]


def test_ordinary_reconnects_get_no_warning(serve, gate, caplog):
    app = app_with_login()
    echo(app, gate)
    server = serve(app)
    server.log_in("meter")  # Left silent, as after a lost link.
    for _ in range(6):  # Each is still open at the next login, since its handler has not returned.
        peer = server.log_in("meter")
        peer.send_lines(b"wait")
        peer.close()
    gate.open()
    server.expect(connections=0, frames=6, id_conflicts=0)
    assert not caplog.messages


@pytest.mark.parametrize("transport", ["tcp"])  # So many handshakes would take seconds.
def test_500_devices_from_one_address_at_once_are_all_answered_and_never_merged(serve):
    app = App()
    app.message(lambda device, frame: device.id.encode())
    server = serve(app)
    peers = [server.connect() for _ in range(500)]
    for peer in peers:
        peer.send_lines(b"who am I")
    assert len({peer.read_line() for peer in peers}) == 500


def test_a_storm_of_slow_logins_leaves_workers_for_connected_devices(serve, gate, paradigm):
    app = echo_app()

    @app.login
    def login(connection, frame):
        if frame != b"early":
            gate.wait()
        return Accept(frame.decode(), reply=b"OK")

    server = serve(app, threads=None if paradigm == "thread-per-connection" else 8)
    early = server.log_in("early")
    storm = [server.connect() for _ in range(40)]
    for peer, name in zip(storm, numbered(40), strict=True):
        peer.send_lines(name)
    gate.expect()
    settled(lambda: gate.arrivals)
    assert early.ask(b"reading") == b"reading"
    gate.open()
    assert [peer.read_line() for peer in storm] == [b"OK"] * 40


def test_one_line_does_not_wait_for_another_devices_100_000(serve, paradigm):
    app = App()
    answered, backlog_done = [], []

    @app.message
    def message(device, frame):
        if frame == b"one":
            return frame
        if not answered:
            time.sleep(0.001)
        backlog_done.append(frame)
        return None

    server = serve(app, threads=2 if paradigm == "thread-per-connection" else 1)
    flood = server.connect()
    # A thread for each of 100,000 frames would take too long for a test.
    frames = numbered(3000 if paradigm == "thread-per-request" else 100_000)
    flood.send_in_background(lines(frames))
    eventually(lambda: backlog_done)
    assert server.connect().ask(b"one") == b"one"
    assert len(backlog_done) < len(frames)
    answered.append(True)
    server.expect(frames=len(frames) + 1)
    assert backlog_done == frames


def test_a_reset_in_mid_frame_costs_only_the_cut_frame(serve, gate):
    app = App()
    handled = echo(app, gate)
    server = serve(app)
    peer = server.connect()
    peer.send(b"wait\nwhole\ncu")
    gate.expect()
    peer.reset()
    gate.open()
    server.expect(closes={"reset": 1}, discarded_bytes=2)
    assert handled == [b"wait", b"whole"]


@pytest.mark.parametrize("transport", ["tcp"])
def test_connections_whose_last_frame_fails_are_all_closed(serve):
    server = serve(echo_app())
    for _ in range(100):
        peer = server.connect()
        peer.send(b"cut")
        assert peer.finish() == b""
    server.expect(connections=0, closes={"eof": 100})


def test_a_frame_that_always_fails_can_be_set_aside_and_acknowledged(serve, meters):
    set_aside = note_errors(meters, reply=b"ACK")
    server = serve(meters)
    for _ in range(2):
        peer = server.log_in("meter")
        assert peer.ask(b"fail \xff") == b"ACK"
        assert peer.ask(b"next") == b"next"
    assert [frame for frame, _ in set_aside] == [b"fail \xff"] * 2


def test_peers_that_never_read_fill_max_buffered_and_stall_nobody(serve):
    app = App()
    app.message(lambda device, frame: bytes(256 * KIB) if frame == b"dump" else frame[:8])
    server = serve(app, max_buffered=MIB)
    for _ in range(6):
        server.connect().send_lines(*[b"dump"] * 64)
    eventually(lambda: server.statistics().buffered_bytes >= MIB)
    assert settled(lambda: server.statistics().buffered_bytes) < 4 * MIB
    honest, frames = server.connect(), numbered(200)
    honest.send_lines(*frames)
    assert honest.read_lines(200) == frames
    assert not server.statistics().closes


def test_frames_that_never_finish_fill_max_buffered_and_stall_no_small_frame(serve):
    server = serve(echo_app(), max_buffered=256 * KIB)
    hoarders = [server.connect() for _ in range(8)]
    for peer in hoarders:
        peer.send_in_background(bytes(100 * KIB))
    eventually(lambda: server.statistics().buffered_bytes >= 256 * KIB)
    honest, frames = server.connect(), numbered(200)
    honest.send_lines(*frames)
    assert honest.read_lines(200) == frames
    for peer in hoarders:
        peer.close()
    server.expect(connections=1, buffered_bytes=0)


@pytest.mark.parametrize(
    ("logs_in", "budget", "size"),
    [(False, 64 * KIB, 16 * KIB), (True, 64 * KIB, 16 * KIB), (True, 6 * MIB, 40 * KIB)],
    ids=["strangers", "devices", "from the reserve"],
)
def test_peers_that_fill_max_buffered_leave_room_for_a_smaller_frame(serve, logs_in, budget, size):
    app = app_with_login()
    echo(app)
    server = serve(app, max_buffered=budget)
    honest = server.log_in("honest")
    hoarders = [server.log_in(f"{n}") if logs_in else server.connect() for n in range(8)]
    for peer in hoarders:
        peer.send_in_background(bytes(900 * KIB))
    eventually(lambda: server.statistics().buffered_bytes >= budget)

    def passes_with_no_peer_closed_for_it():
        closes = server.statistics().closes
        assert honest.ask(bytes(size)) == bytes(size)
        return server.statistics().closes == closes

    # The stalled ones are closed every few seconds, which may coincide with one try.
    assert passes_with_no_peer_closed_for_it() or passes_with_no_peer_closed_for_it()


def test_honest_frames_that_each_exceed_max_buffered_all_finish(serve):
    app = App()
    app.message(lambda device, frame: b"%d" % len(frame))
    server = serve(app, max_buffered=128 * KIB)
    peers = [server.connect() for _ in range(6)]
    for peer in peers:
        peer.send_in_background(lines([bytes(200 * KIB)] * 2))
    assert [peer.read_lines(2) for peer in peers] == [[b"204800"] * 2] * 6
    server.expect(buffered_bytes=0, closes={})


def test_a_stuck_handler_is_logged_once_with_its_device_and_stack(serve, gate, caplog):
    app = app_with_login()

    @app.message
    def store_reading(device, frame):
        gate.wait()
        return frame

    peer = serve(app, slow_handler=0.3).log_in("meter")
    peer.send_lines(b"reading")
    eventually(lambda: "in store_reading\n    gate.wait()" in caplog.text)
    time.sleep(0.3)  # Past the server's next look.
    gate.open()
    assert peer.read_line() == b"reading"
    assert sum("handler of 'meter' is still running" in each for each in caplog.messages) == 1


def test_a_device_cannot_forge_a_line_under_a_programs_own_formatter(serve, caplog):
    app = app_with_login()

    @app.message
    def message(device, frame):
        text = frame.decode().replace("|", "\n")
        device.discard(frame, text)
        raise ValueError(text)

    peer = serve(app).log_in("meter\x1b[2J\u2028")
    peer.send_lines("x|FORGED \x1b[31m\x9b\u202e".encode())
    assert peer.read_to_end() == b""
    log = "\n".join(map(logging.Formatter().format, caplog.records)).split("\n")
    assert r"  ValueError: x\nFORGED \x1b[31m\x9b\u202e" in log
    assert all(line.isprintable() and not line.lstrip().startswith("FORGED") for line in log)
