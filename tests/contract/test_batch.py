"""A message hook with batch=N."""

import pytest

from bucketwheel.server import App
from support.apps import app_with_login, note_errors
from support.peer import lines, numbered
from support.waiting import eventually


def test_a_batch_is_never_waited_for(serve):
    app = App()
    app.message(batch=100)(lambda device, frames: [b"%d" % len(frames)])
    assert serve(app).connect().ask(b"alone") == b"1"


def test_a_batch_is_up_to_n_waiting_frames_of_one_device(serve):
    app = app_with_login()
    batches = {"a": [], "b": []}

    @app.message(batch=4)
    def message(device, frames):
        batches[device.id].append(frames)
        return frames

    server = serve(app)
    peers = {name: server.log_in(name) for name in batches}
    sent = {name: [name.encode() + number for number in numbered(30)] for name in batches}
    for name, peer in peers.items():
        peer.send_lines(*sent[name])
    for name, peer in peers.items():
        assert peer.finish() == lines(sent[name])
        assert [frame for batch in batches[name] for frame in batch] == sent[name]
        assert max(map(len, batches[name])) == 4
    server.expect(frames=60)


def test_a_none_in_a_batch_is_no_reply(serve):
    app = App()
    app.message(batch=8)(lambda device, frames: [frame or None for frame in frames])
    peer = serve(app).connect()
    peer.send_lines(b"a", b"", b"b")
    assert peer.finish() == b"a\nb\n"


def test_frames_from_two_connections_are_each_answered_on_their_own(serve, gate):
    app = app_with_login()
    app.message(batch=8)(lambda device, frames: gate.wait() or frames)
    server = serve(app)
    old = server.log_in("meter")
    old.send_lines(b"first")
    gate.expect()
    old.send_lines(b"old")
    new = server.log_in("meter")
    new.send_lines(b"new")
    assert new.hears_nothing()
    gate.open()
    assert new.finish() == b"new\n"
    assert old.read_to_end() == b"first\nold\n"


def test_a_raise_fails_every_frame_of_the_batch(serve):
    app = App()
    errors = note_errors(app)
    app.message(batch=8)(lambda device, frames: 1 / 0)
    peer = serve(app).connect()
    peer.send_lines(b"a", b"b", b"c")
    assert peer.finish() == b"ERR\n" * 3
    assert [frame for frame, _ in errors] == [b"a", b"b", b"c"]


@pytest.mark.parametrize(
    "answer",
    [lambda frames: frames[1:], lambda frames: [*frames, b"extra"], lambda frames: b"OK"],
    ids=["too-few", "too-many", "not-a-list"],
)
def test_a_batch_without_one_reply_for_each_frame_acknowledges_none(serve, answer):
    app = App()
    app.message(batch=8)(lambda device, frames: answer(frames))
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"a", b"b")
    assert peer.read_to_end() == b""
    eventually(lambda: server.statistics().errors)


def test_under_identify_a_batch_takes_frames_from_many_sockets(serve, gate, paradigm):
    if paradigm == "thread-per-connection":
        pytest.skip("each frame runs on its own connection's thread")
    app = App()
    app.identify(lambda connection, frame: "tank")
    batches = []
    app.message(batch=10)(lambda device, frames: gate.wait() or batches.append(frames))
    server = serve(app)
    server.connect().send_lines(b"first")
    gate.expect()
    for _ in range(3):
        server.connect().send_lines(b"later")
    eventually(lambda: server.server.device("tank").waiting == 4)
    gate.open()
    eventually(lambda: batches == [[b"first"], [b"later"] * 3])
