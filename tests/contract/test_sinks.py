"""Replies wait for commits, and threads do not."""

import pytest

from bucketwheel.server import App, BadRecord, Reply, Stage
from support.apps import app_with_login, note_disconnects, note_errors
from support.peer import lines, numbered
from support.sinks import Table, storing
from support.waiting import eventually, settled, stays


def test_a_reply_leaves_only_after_the_commit_and_devices_share_the_next(serve, gate, paradigm):
    table = storing(app := app_with_login(), gate)
    server = serve(app, threads=None if paradigm == "thread-per-connection" else 2)
    first, *others = [server.log_in(name) for name in "abcdef"]
    first.send_lines(b"wait")
    gate.expect()
    for number, peer in enumerate(others):
        peer.send_lines(b"%d" % number)
    first.send_lines(b"next")
    eventually(lambda: len(table.handled) == 7)
    server.expect(frames=7)
    assert all(peer.hears_nothing() for peer in (first, others[0]))
    gate.open()
    assert first.read_lines(2) == [b"wait", b"next"]
    assert [peer.read_line() for peer in others] == numbered(5)
    assert [sorted(call) for call in table.calls] == [[b"wait"], [*numbered(5), b"next"]]


@pytest.mark.parametrize("replies", ["in-order", "as-ready"])
def test_a_reply_waits_for_its_devices_earlier_records_but_a_login_does_not(serve, gate, replies):
    table = storing(app := app_with_login(replies=replies), gate)
    server = serve(app)
    old = server.log_in("meter")
    old.send_lines(b"wait")
    gate.expect()
    new = server.log_in("meter")
    new.send_lines(b"ping")
    eventually(lambda: b"ping" in table.handled or server.server.wiring.node)
    assert server.log_in("other").ask(b"ping") == b"ping"
    assert new.hears_nothing()
    gate.open()
    assert (old.read_line(), new.read_line()) == (b"wait", b"ping")


def test_what_a_handler_put_before_it_raised_is_dropped(serve):
    table = storing(app := App())
    note_errors(app)
    peer = serve(app).connect()
    peer.send_lines(b"1", b"fail", b"2")
    assert peer.read_lines(3) == [b"1", b"ERR", b"2"]
    assert table.rows == [b"1", b"2"]


def test_an_outage_pauses_reading_and_loses_nothing(serve):
    table = storing(app := app_with_login())
    table.is_down = True
    server = serve(app, device_backlog=8)
    peer, frames = server.log_in("meter"), numbered(200)
    peer.send_in_background(lines(frames))
    server.expect(paused_connections=1)
    eventually(lambda: len(table.handled) >= 8)
    assert settled(lambda: len(table.handled)) == 8
    assert server.log_in("other").ask(b"ping") == b"ping"
    table.is_down = False
    assert peer.read_lines(200) == frames
    assert table.rows == frames


def test_a_bad_record_fails_its_own_frame_and_the_error_hook_answers_in_its_place(serve, gate):
    table = storing(app := App(), gate)
    errors = note_errors(app)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"wait")
    gate.expect()
    peer.send_lines(b"1", b"bad", b"2", b"ping", b"bad again", b"3")
    server.expect(frames=7)
    gate.open()
    assert peer.read_lines(7) == [b"wait", b"1", b"ERR", b"2", b"ping", b"ERR", b"3"]
    assert table.rows == [b"wait", b"1", b"2", b"3"]
    assert [(frame, type(error)) for frame, error in errors] == [
        (b"bad", BadRecord),
        (b"bad again", BadRecord),
    ]


def test_with_no_error_hook_no_later_reply_can_pass_for_a_bad_frames(serve):
    storing(app := App())
    peer = serve(app).connect()
    peer.send_lines(b"1", b"bad", b"2")
    assert peer.finish() == b"1\n"


def test_a_frame_fails_at_the_time_out_even_while_the_call_hangs(serve, gate):
    storing(app := App(), gate, timeout=0.01)
    errors = note_errors(app)
    peer = serve(app).connect()
    peer.send_lines(b"wait", b"2", b"ping")
    assert peer.read_lines(3) == [b"ERR", b"ERR", b"ping"]
    assert all(isinstance(error, TimeoutError) for _, error in errors)


def test_a_reply_waits_for_each_sink_and_for_what_the_error_hook_puts(serve, gate):
    app = App()
    quick, slow = Table(app), Table(app, gate)

    @app.message
    def message(device, frame):
        slow.sink.put(b"wait")
        quick.sink.put(frame)
        return frame

    @app.error
    def error(connection, frame, error):
        quick.sink.put(b"noted " + frame)
        return b"ERR"

    peer = serve(app).connect()
    peer.send_lines(b"1", b"bad")
    eventually(lambda: quick.rows == [b"1"])
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_lines(2) == [b"1", b"ERR"]
    assert quick.rows == [b"1", b"noted bad"]


def test_an_error_hook_whose_own_record_is_bad_acknowledges_nothing(serve):
    table = storing(app := App())
    app.error(lambda connection, frame, error: table.sink.put(b"bad") or b"OK")
    peer = serve(app).connect()
    peer.send_lines(b"1", b"fail")
    assert peer.finish() == b"1\n"


def test_a_batch_handlers_records_hold_back_all_its_replies(serve, gate):
    app = App()
    table = Table(app, gate, batch=2)

    @app.message(batch=10)
    def message(device, frames):
        for frame in frames:
            table.sink.put(frame)
        return frames

    peer = serve(app).connect()
    peer.send_lines(b"1", b"2", b"3", b"4", b"wait")
    gate.expect()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_lines(5) == table.rows == [b"1", b"2", b"3", b"4", b"wait"]
    assert max(map(len, table.calls)) == 2


def test_a_stages_records_hold_back_its_frames_however_they_leave_the_pipeline(serve, gate):
    app = App()
    table = Table(app, gate)
    errors = note_errors(app)

    def store(device, frame):
        table.sink.put(frame)
        return Reply(b"early") if frame == b"2" else frame

    def finish(device, frame):
        if frame == b"bad and fails":
            raise ValueError
        return frame

    app.pipeline(store, Stage(lambda device, items: items, batch=3), finish)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"wait", b"2", b"bad", b"bad and fails", b"5")
    server.expect(frames=5)
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_lines(5) == [b"wait", b"early", b"ERR", b"ERR", b"5"]
    assert sorted(frame for frame, _ in errors) == [b"bad", b"bad and fails"]


def test_large_held_replies_pause_the_device_and_a_bad_frame_still_gets_through(serve, gate):
    app = App()
    table = Table(app, gate)
    note_errors(app)
    app.message(lambda device, frame: table.sink.put(frame) or b"x" * 300_000)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"wait", b"bad", *numbered(10))
    assert settled(lambda: server.statistics().frames) < 7
    gate.open()
    assert [len(each) for each in peer.read_lines(12)] == [300_000, 3, *[300_000] * 10]


def test_held_replies_outlast_a_change_of_paradigm(serve, gate):
    storing(app := app_with_login(), gate)
    note_errors(app)
    server = serve(app)
    peer = server.log_in("meter")
    peer.send_lines(b"wait", b"bad", b"3")
    server.expect(frames=3)
    is_pool = server.server.paradigm_name == "thread-pool"
    server.server.change(paradigm="thread-per-connection" if is_pool else "thread-pool")
    gate.open()
    assert peer.read_lines(3) == [b"wait", b"ERR", b"3"]


def test_a_stop_waits_for_every_record_before_the_lifespan_ends(serve, gate):
    table = storing(app := app_with_login(), gate)
    app.disconnect(lambda device, reason: table.sink.put(b"left"))

    @app.lifespan
    def lifespan():
        table.sink.put(b"began")
        yield
        table.sink.put(b"ended")

    server = serve(app)
    peer = server.log_in("meter")
    peer.send_lines(b"wait")
    peer.half_close()
    gate.expect()
    server.request_stop()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_to_end() == b"wait\n"
    assert server.wait()
    assert table.rows == [b"began", b"wait", b"left", b"ended"]


def test_the_disconnect_hook_waits_for_the_devices_records(serve, gate):
    storing(app := app_with_login(), gate)
    disconnects = note_disconnects(app)
    peer = serve(app).log_in("meter")
    peer.send_lines(b"wait")
    gate.expect()
    peer.close()
    assert stays(lambda: not disconnects)
    gate.open()
    eventually(lambda: disconnects)


def test_an_abandoned_drain_acknowledges_nothing_that_is_not_written(serve):
    table = storing(app := App())
    table.is_down = True
    server = serve(app, drain_timeout=0.05)
    peer = server.connect()
    peer.send_lines(b"1", b"ping")
    server.expect(frames=2)
    server.request_stop()
    assert not server.wait()
    table.is_down = False
    assert peer.read_to_end() == b""
    assert stays(lambda: table.rows == [])
