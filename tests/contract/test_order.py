"""Promise 1: one device's frames run in order and one at a time; replies leave in order, whole."""

import collections
import time

import pytest

from bucketwheel.server import App
from support.apps import app_with_login, echo, echo_app
from support.peer import lines, numbered
from support.waiting import eventually, stays

OVERLAPPING = {"thread-pool", "thread-per-request"}


@pytest.mark.parametrize("buckets", [1, 64])
def test_each_device_is_handled_in_order_and_never_twice_at_once(serve, buckets):
    app = app_with_login()
    steps = collections.defaultdict(list)

    @app.message
    def message(device, frame):
        steps[device.id].append(("start", frame))
        time.sleep(0)  # Lets any other thread in.
        steps[device.id].append(("end", frame))
        return frame

    server = serve(app, buckets=buckets)
    peers = [server.log_in(f"meter-{number}") for number in range(8)]
    frames = numbered(60)
    for start in range(0, len(frames), 5):
        for peer in peers:
            peer.send_lines(*frames[start : start + 5])
    for peer in peers:
        assert peer.read_lines(len(frames)) == frames
    in_order = [(step, frame) for frame in frames for step in ("start", "end")]
    assert list(steps.values()) == [in_order] * len(peers)


def test_a_frame_that_arrives_as_a_turn_ends_is_not_stranded(serve):
    server = serve(echo_app())
    peers = [server.connect() for _ in range(3)]
    for frame in numbered(150):
        for peer in peers:
            peer.send_lines(frame)
        assert [peer.read_line() for peer in peers] == [frame] * len(peers)


def test_frames_are_the_same_wherever_the_stream_is_cut(serve):
    server = serve(echo_app())
    stream = b"a\r\nbb\rc\n\nd\r\n"
    peers = {cut: server.connect() for cut in range(1, len(stream))}
    for cut, peer in peers.items():
        peer.send(stream[:cut])
    server.connect().ask(b"Lets the server read the first parts.")
    for cut, peer in peers.items():
        peer.send(stream[cut:])
        assert peer.finish() == b"a\nbb\nc\n\nd\n"


def test_order_holds_across_a_reconnect(serve, gate):
    app = app_with_login()
    handled = echo(app, gate)
    server = serve(app)
    old = server.log_in("meter")
    old.send_lines(b"wait", b"second")
    gate.expect()
    old.close()
    new = server.log_in("meter")
    new.send_lines(b"third")
    assert stays(lambda: handled == [])
    gate.open()
    assert new.read_line() == b"third"
    assert handled == [b"wait", b"second", b"third"]


def test_order_holds_across_many_quick_reconnects(serve):
    app = app_with_login()
    handled = echo(app)
    server = serve(app)
    frames = numbered(90)
    for start in range(0, len(frames), 3):
        peer = server.log_in("meter")
        peer.send_lines(*frames[start : start + 3])
        peer.half_close()
    eventually(lambda: len(handled) >= len(frames))
    assert handled == frames


def test_order_holds_across_reconnects_that_do_not_wait_for_the_login(serve):
    app = app_with_login()
    handled = echo(app)
    server = serve(app)
    frames = numbered(60)
    for frame in frames:
        peer = server.connect()
        peer.send_lines(b"meter", frame)
        peer.half_close()
    eventually(lambda: len(handled) >= len(frames))
    assert handled == frames


def test_unordered_frames_overlap_where_threads_are_shared_but_replies_keep_order(
    serve, gate, paradigm
):
    app = App(ordered=False)
    handled = echo(app, gate)
    peer = serve(app).connect()
    peer.send_lines(b"wait", b"quick")
    gate.expect()
    if paradigm in OVERLAPPING:
        eventually(lambda: handled == [b"quick"])
    else:
        assert stays(lambda: handled == [])
    assert peer.hears_nothing()
    gate.open()
    assert peer.finish() == b"wait\nquick\n"


def test_large_replies_from_unordered_handlers_leave_whole(serve):
    app = App(ordered=False)
    app.message(lambda device, frame: frame * 50_000)
    peer = serve(app).connect()
    frames = numbered(20, size=4)
    peer.send_lines(*frames)
    assert peer.finish() == lines(frame * 50_000 for frame in frames)
