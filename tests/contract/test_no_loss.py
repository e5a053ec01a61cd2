"""Promise 3: every whole frame that was read is handled; all else is counted and logged."""

import pytest

from bucketwheel.server import App, FramingError, Lines
from support.apps import app_with_login, echo, echo_app, note_errors
from support.peer import lines, numbered
from support.waiting import eventually


@pytest.mark.parametrize("leave", ["close", "reset"])
def test_frames_are_handled_after_their_sender_has_gone(serve, gate, leave):
    app = App()
    handled = echo(app, gate)
    server = serve(app)
    peer = server.connect()
    frames = [b"wait", *numbered(100)]
    peer.send_lines(*frames)
    gate.expect()
    getattr(peer, leave)()
    gate.open()
    server.expect(frames=len(frames), connections=0, discarded_frames=0, discarded_bytes=0)
    assert handled == frames


def test_a_sender_that_logs_in_sends_and_leaves_without_waiting_loses_nothing(serve):
    app = app_with_login()
    handled = echo(app)
    server = serve(app)
    frames = numbered(30)
    for frame in frames:
        peer = server.connect()
        peer.send_lines(b"meter-" + frame, frame)
        peer.close()
    eventually(lambda: len(handled) >= len(frames))
    assert sorted(handled) == sorted(frames)


def test_a_sender_that_leaves_while_its_reading_is_paused_loses_nothing(serve, gate):
    app = App()
    handled = echo(app, gate)
    server = serve(app, device_backlog=4)
    peer = server.connect()
    early, late = [b"wait", *numbered(20)], numbered(20, size=100)
    peer.send_lines(*early)
    server.expect(paused_connections=1)
    peer.send_lines(*late)
    peer.close()  # The replies will now draw a reset, with frames still in the server's kernel.
    gate.open()
    server.expect(frames=len(early + late), connections=0)
    assert handled == early + late


def test_after_a_half_close_the_server_finishes_flushes_and_closes(serve, gate):
    server = serve(echo_app(gate))
    peer = server.connect()
    frames = [b"wait", *numbered(100)]
    peer.send_lines(*frames)
    peer.half_close()
    gate.expect()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_to_end() == lines(frames)
    server.expect(connections=0, dropped_replies=0, buffered_bytes=0)


def test_any_bytes_but_line_ends_reach_the_handler(serve):
    payload = bytes(byte for byte in range(256) if byte not in b"\r\n")
    assert serve(echo_app()).connect().ask(payload) == payload


def test_an_unterminated_last_line_is_counted_and_logged_but_not_handled(serve, caplog):
    server = serve(echo_app())
    peer = server.connect()
    peer.send(b"whole\ncut sho")
    assert peer.finish() == b"whole\n"
    server.expect(discarded_bytes=len(b"cut sho"), frames=1)
    eventually(lambda: caplog.records)


def test_the_error_hook_can_answer_an_unterminated_last_line(serve):
    app = echo_app()
    errors = note_errors(app)
    peer = serve(app).connect()
    peer.send(b"whole\ncut sho")
    assert peer.finish() == b"whole\nERR\n"
    assert [(frame, type(error)) for frame, error in errors] == [(b"cut sho", FramingError)]


def test_tail_deliver_hands_over_the_last_line_after_a_clean_close(serve):
    server = serve(echo_app(framing=Lines(tail="deliver")))
    peer = server.connect()
    peer.send(b"whole\nlast")
    assert peer.finish() == b"whole\nlast\n"
    server.expect(discarded_bytes=0)


@pytest.mark.parametrize("replies_first", [False, True], ids=["idle", "replying"])
def test_tail_deliver_does_not_trust_a_line_ended_by_a_reset(serve, gate, replies_first):
    app = App(framing=Lines(tail="deliver"))
    handled = echo(app, gate)
    errors = note_errors(app)
    server = serve(app, device_backlog=1 if replies_first else 100)
    peer = server.connect()
    peer.send(b"wait\nwhole\ncut sho")
    gate.expect()
    peer.reset()  # While reading is paused, a send meets the reset first, and a read then sees EOF.
    gate.open()
    server.expect(discarded_bytes=len(b"cut sho"), connections=0)
    eventually(lambda: errors)
    assert handled == [b"wait", b"whole"]
    assert [frame for frame, _ in errors] == [b"cut sho"]
