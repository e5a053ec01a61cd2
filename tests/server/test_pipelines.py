"""Pipelines, under each paradigm: with the default order, and with a strategy that picks stages."""

import itertools
import time

import pytest

from bucketwheel.server import App, Lines, Reply, Stage, StartupError
from support.apps import app_with_login, note_disconnects, note_errors
from support.harness import PARADIGMS
from support.peer import lines, numbered
from support.waiting import eventually, settled

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture(
    params=list(itertools.product(PARADIGMS, ["round-robin", "min-cost"])), ids="+".join
)
def server_settings(request):
    return dict(zip(["paradigm", "strategy"], request.param, strict=True))


def same(device, item):
    return item


def noting(seen):
    """A batch stage that passes its items on, and adds them to seen."""
    return Stage(lambda device, items: seen.extend(items) or items, batch=50)


def test_a_stage_passes_on_drops_or_acknowledges_and_replies_keep_their_order(serve):
    def sort(device, number):
        return [number, None, Reply(b"early %d" % number)][number % 3]

    app = App()
    app.pipeline(
        lambda device, frame: int(frame),  # The first is 0, which is an item like any other.
        sort,
        Stage(lambda device, numbers: [b"stored %d" % each for each in numbers], batch=7),
    )
    server = serve(app)
    peer = server.connect()
    peer.send_lines(*numbered(90))
    wanted = [[b"stored %d" % n, b"early %d" % (n + 2)] for n in range(0, 90, 3)]
    assert peer.finish() == lines(itertools.chain(*wanted))
    server.expect(frames=90, errors=0, buffered_bytes=0)


def test_no_reply_leaves_before_the_last_stage_has_returned(serve, gate):
    app = App()
    app.pipeline(
        lambda device, frame: Reply(frame) if frame == b"early" else frame,
        lambda device, item: gate.wait() or item,
    )
    peer = serve(app).connect()
    peer.send_lines(b"slow", b"early")
    gate.expect()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_lines(2) == [b"slow", b"early"]


def test_a_batch_is_of_one_device_and_each_result_stands_for_its_item(serve):
    batches = []

    def judge(device, items):
        batches.append((device.id, items))
        return [{b"0": None, b"1": Reply(b"one")}.get(number, number) for _, number in items]

    app = app_with_login()
    app.pipeline(lambda device, frame: (device.id, frame), Stage(judge, batch=4), same)
    server = serve(app)
    peers = [server.log_in(name) for name in "ab"]
    for peer in peers:
        peer.send_lines(*numbered(20))
    assert [peer.finish() for peer in peers] == [lines([b"one", *numbered(20)[2:]])] * 2
    assert all(owner == id for id, items in batches for owner, _ in items)
    assert 1 < max(len(items) for _, items in batches) <= 4


def test_one_call_at_a_time_and_each_stage_in_order_even_if_unordered(serve):
    running, seen = [], [[], [], []]

    def stage(number):
        def call(device, item):
            running.append(number)
            time.sleep(0)
            seen[number].append(item)
            assert running == [number]
            running.pop()
            return item

        return call

    app = App(ordered=False)
    app.pipeline(*map(stage, range(3)))
    peer = serve(app).connect()
    peer.send_lines(*numbered(40))
    assert peer.read_lines(40) == numbered(40)
    assert seen == [numbered(40)] * 3


def test_a_stage_waits_while_the_buffer_after_it_is_full(serve):
    waiting, depths = [], []

    def take(device, items):
        depths.append(len(waiting))
        del waiting[: len(items)]
        return items

    app = App()
    app.pipeline(lambda device, frame: waiting.append(frame) or frame, Stage(take, 99, buffer=5))
    peer = serve(app).connect()
    peer.send_lines(*numbered(60))
    assert peer.read_lines(60) == numbered(60)
    assert max(depths) == 5


def test_items_in_buffers_count_towards_the_backlog_that_pauses_reading(serve, gate):
    app = App()
    app.pipeline(same, Stage(lambda device, items: gate.wait() or [b"OK"] * len(items), 999))
    server = serve(app, device_backlog=8)
    peer = server.connect()
    peer.send_in_background(lines(numbered(200, size=8 * KIB)))
    server.expect(paused_connections=1)
    assert settled(lambda: server.statistics().buffered_bytes) < 512 * KIB
    gate.open()
    assert peer.read_lines(200) == [b"OK"] * 200


def test_cost_and_selectivity_are_measured(serve):
    def slow(device, item):
        time.sleep(0.001)
        return item

    app = App()
    app.pipeline(Stage(lambda device, frame: None if int(frame) % 4 else frame, name="sift"), slow)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(*numbered(20))
    peer.finish()
    server.expect(frames=20)
    first, last = server.server._engine.steps
    assert (first.name, first.items, first.passed) == ("sift", 20, 5)
    assert (last.name, last.calls, last.waiting, last.selectivity) == ("slow", 5, 0, 1)
    assert first.selectivity == pytest.approx(0.25, abs=0.01)
    assert last.cost >= 0.001


def test_an_error_in_a_stage_goes_to_the_error_hook_with_its_frame(serve):
    app = App()
    app.pipeline(lambda device, frame: int(frame), lambda device, n: b"%d" % (6 // n), same)
    errors = note_errors(app)
    peer = serve(app).connect()
    peer.send_lines(b"1", b"0", b"x", b"2")
    assert peer.read_lines(4) == [b"6", b"ERR", b"ERR", b"3"]
    assert {frame: type(error) for frame, error in errors} == {
        b"0": ZeroDivisionError,
        b"x": ValueError,
    }


def test_without_an_error_hook_earlier_replies_leave_and_later_frames_are_handled(serve):
    app, seen = App(), []
    app.pipeline(lambda device, frame: b"%d" % int(frame), noting(seen))
    peer = serve(app).connect()
    peer.send_lines(b"1", b"x", b"2")
    assert peer.read_to_end() == b"1\n"
    eventually(lambda: seen == [b"1", b"2"])


def test_a_batch_stage_that_raises_or_miscounts_fails_all_its_items(serve):
    def faulty(device, items):
        return {b"none": None, b"few": items[1:], b"text": "OK"}[items[0]]

    app = App()
    app.pipeline(same, Stage(faulty, batch=9), same)
    errors = note_errors(app)
    peer = serve(app).connect()
    for frame in (b"raises", b"none", b"few", b"text"):
        peer.send_lines(*[frame] * 3)
        assert peer.read_lines(3) == [b"ERR"] * 3
    assert [type(error) for _, error in errors[::3]] == [KeyError, TypeError, ValueError, TypeError]


def test_a_framing_error_comes_after_the_frames_before_it(serve):
    app, seen = App(Lines(max_size=8)), []
    app.pipeline(same, noting(seen))
    app.error(lambda connection, frame, error: b"ERR after %d" % len(seen))
    peer = serve(app).connect()
    peer.send_lines(b"a", b"b", b"far too long a line")
    assert peer.read_to_end() == b"a\nb\nERR after 2\n"


def test_a_reconnect_keeps_the_order_and_each_reply_on_its_own_connection(serve, gate):
    app, seen = app_with_login(), []
    app.pipeline(lambda device, frame: gate.wait() or frame, noting(seen))
    counts = []
    app.disconnect(lambda device, reason: counts.append(len(seen)))
    server = serve(app)
    frames = numbered(40)
    old = server.log_in("meter")
    old.send_lines(*frames[:20])
    gate.expect()
    new = server.log_in("meter")
    new.send_lines(*frames[20:])
    gate.open()
    assert (old.finish(), new.finish()) == (lines(frames[:20]), lines(frames[20:]))
    assert seen == frames
    assert eventually(lambda: counts) == [40]


def test_identify_mixes_devices_and_sockets(serve):
    app, seen = App(), []
    app.identify(lambda connection, frame: str(int(frame) % 3))
    app.pipeline(same, noting(seen))
    disconnects = note_disconnects(app)
    server = serve(app)
    shares = numbered(120)[:60], numbered(120)[60:]
    peers = [server.connect() for _ in shares]
    for start in range(0, 60, 10):
        for peer, share in zip(peers, shares, strict=True):
            peer.send_lines(*share[start : start + 10])
    assert [peer.finish() for peer in peers] == [lines(share) for share in shares]
    for share, device in itertools.product(shares, range(3)):
        assert [frame for frame in seen if frame in share[device::3]] == share[device::3]
    eventually(lambda: {id for id, _ in disconnects} == {"0", "1", "2"})


def test_a_drain_empties_the_buffers(serve, gate):
    app = App()
    app.pipeline(same, lambda device, item: gate.wait() or item, noting([]))
    server = serve(app)
    peer = server.connect()
    peer.send_lines(*numbered(80))
    gate.expect()
    server.request_stop()
    gate.open()
    assert peer.finish() == lines(numbered(80))
    assert server.wait()


@pytest.mark.parametrize("early", [False, True], ids=["last-stage", "early-replies"])
def test_a_peer_that_never_reads_stops_its_own_pipeline_and_no_other(serve, early):
    def inflate(device, frame):
        return Reply(frame.ljust(256 * KIB))

    app = App()
    if early:
        app.pipeline(lambda d, frame: frame if frame == b"0" else inflate(d, frame), noting([]))
    else:
        app.pipeline(same, inflate)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(*numbered(64))
    eventually(lambda: server.statistics().buffered_bytes >= MIB)
    assert settled(lambda: server.statistics().buffered_bytes) < 2 * MIB
    assert server.connect().ask(b"other").strip() == b"other"
    peer.reset()
    server.expect(frames=65, buffered_bytes=0)


def test_a_pipeline_that_could_not_work_is_refused():
    for stages, message in [
        ([], "at least one stage"),
        ([Stage(same, batch=0)], "batch must be"),
        ([Stage(same, buffer=1.5)], "buffer must be"),
        ([lambda item: item], r"must take \(device, item\)"),
    ]:
        with pytest.raises(StartupError, match=message):
            App().pipeline(*stages)
    for first, second in [("message", "pipeline"), ("pipeline", "message"), ("pipeline",) * 2]:
        app = App()
        getattr(app, first)(same)
        with pytest.raises(StartupError, match="no more"):
            getattr(app, second)(same)
