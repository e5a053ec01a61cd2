"""`async def` hooks and Retry: a device still has one call at a time, and no thread is held."""

import asyncio
import threading

import pytest

from bucketwheel.server import Accept, App, Reject, Retry, Stage
from support.apps import app_with_login, note_errors
from support.peer import numbered
from support.sinks import Table
from support.waiting import eventually, stays


async def opened(gate):
    while not gate.is_open:
        await asyncio.sleep(0.001)


def awaiting(app, gate):
    """Make app echo from a coroutine. Returns the frames that have begun."""
    begun = []

    @app.message
    async def message(device, frame):
        begun.append(frame)
        await (opened(gate) if frame.startswith(b"wait") else asyncio.sleep(0))
        if frame.startswith(b"fail"):
            raise ValueError("the handler failed")
        return "text" if frame == b"text" else frame

    return begun


def test_a_waiting_call_holds_its_device_and_no_thread(serve, gate, paradigm):
    begun = awaiting(app := app_with_login(), gate)
    server = serve(app, threads=None if paradigm == "thread-per-connection" else 1)
    waiting = [server.log_in(name) for name in "abc"]
    for peer in waiting:
        peer.send_lines(b"wait", b"next")
    server.expect(tasks=3)
    assert server.log_in("other").ask(b"now") == b"now"
    assert b"next" not in begun
    gate.open()
    assert all(peer.read_lines(2) == [b"wait", b"next"] for peer in waiting)
    server.expect(tasks=0, frames=7)


def test_every_hook_may_be_async_and_all_run_on_the_apps_one_loop(serve):
    app, events, loops = App(), [], set()

    async def note(event):
        await asyncio.sleep(0)
        loops.add((asyncio.get_running_loop(), threading.current_thread().name))
        events.append(event)

    @app.lifespan
    async def lifespan():
        await note("began")
        yield
        await note("ended")

    @app.sink
    async def store(rows):
        await note(rows)

    @app.connect
    async def connect(connection):
        await note("connect")
        return b"HI"

    @app.login
    async def login(connection, frame):
        await note("login")
        return None if frame == b"again" else Accept(frame.decode(), b"OK")

    @app.message
    async def message(device, frame):
        await asyncio.sleep(0)
        store.put((device.connection.peer[1], 1 // int(frame)))
        return frame

    @app.error
    async def error(connection, frame, error):
        await note(type(error))
        return b"ERR"

    @app.disconnect
    async def disconnect(device, reason):
        await note(device.id)

    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"again", b"meter", b"0", b"1")
    assert peer.finish() == b"HI\nOK\nERR\n1\n"
    row = [(peer.address[1], 1)]
    server.close()
    assert events == [
        "began",
        "connect",
        "login",
        "login",
        ZeroDivisionError,
        row,
        "meter",
        "ended",
    ]
    assert [name for _, name in loops] == ["bucketwheel-app-loop"]


@pytest.mark.parametrize("ordered", [True, False])
def test_an_error_takes_its_frames_place(serve, gate, ordered):
    awaiting(app := App(ordered=ordered), gate)
    note_errors(app)
    peer = serve(app).connect()
    peer.send_lines(b"1", b"fail", b"text", b"4")
    assert peer.read_lines(4) == [b"1", b"ERR", b"ERR", b"4"]


def test_an_unordered_apps_calls_overlap_up_to_max_tasks(serve, gate):
    begun = awaiting(app := App(ordered=False), gate)
    server = serve(app, max_tasks=3)
    peer, frames = server.connect(), [b"wait" + each for each in numbered(8)]
    peer.send_lines(*frames)
    server.expect(tasks=3)
    eventually(lambda: len(begun) >= 3)
    assert stays(lambda: len(begun) == 3)
    gate.open()
    assert peer.read_lines(8) == frames


def test_an_async_error_hook_answers_each_frame_of_a_batch_in_order(serve):
    app, seen = App(), []

    @app.message(batch=10)
    def message(device, frames):
        seen.append(frames)
        if b"fail" in frames:
            raise ValueError
        return frames

    @app.error
    async def error(connection, frame, error):
        await asyncio.sleep(0)
        seen.append(frame)
        return b"ERR " + frame

    peer = serve(app).connect()
    peer.send_lines(b"1", b"fail", b"3")
    assert peer.read_lines(3) == [b"ERR 1", b"ERR fail", b"ERR 3"]
    assert seen == [[b"1", b"fail", b"3"], b"1", b"fail", b"3"]


def test_an_async_login_may_reject_or_raise(serve):
    app = App()
    app.message(lambda device, frame: frame)
    note_errors(app)

    @app.login
    async def login(connection, frame):
        return Reject(b"NO %d" % int(frame))

    peer = serve(app).connect()
    peer.send_lines(b"x", b"7", b"never")
    assert peer.read_to_end() == b"ERR\nNO 7\n"


def test_a_change_and_a_stop_keep_a_waiting_call(serve, gate):
    awaiting(app := App(), gate)
    server = serve(app)
    peer = server.connect()
    peer.send_lines(b"wait", b"next")
    server.expect(tasks=1)
    is_pool = server.server.paradigm_name == "thread-pool"
    server.server.change(paradigm="thread-per-object" if is_pool else "thread-pool")
    server.request_stop()
    peer.half_close()
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_to_end() == b"wait\nnext\n"
    assert server.wait()


def test_an_abandoned_drain_cancels_a_waiting_call(serve, gate):
    begun = awaiting(app := App(), gate)
    server = serve(app, drain_timeout=0.05)
    peer = server.connect()
    peer.send_lines(b"wait", b"next")
    server.expect(tasks=1)
    server.request_stop()
    assert not server.wait()
    assert (server.statistics().tasks, begun, peer.read_to_end()) == (0, [b"wait"], b"")


@pytest.mark.parametrize("kind", ["plain", "async", "batch", "first stage", "later stage"])
def test_retry_keeps_the_frame_first_and_drops_its_records(serve, gate, kind, paradigm):
    app, tries = app_with_login(), []
    table = Table(app)

    def handle(device, frame):
        table.sink.put(frame)
        if frame == b"again" and not gate.is_open:
            tries.append(frame)
            raise Retry(after=0.001)
        return frame

    async def handle_later(device, frame):
        return handle(device, frame)

    def pass_on(device, frame):
        return frame

    match kind:
        case "plain" | "async":
            app.message(handle if kind == "plain" else handle_later)
        case "batch":
            app.message(batch=9)(lambda device, frames: [handle(device, x) for x in frames])
        case _:
            app.pipeline(
                *([handle, pass_on] if kind == "first stage" else [pass_on, Stage(handle)])
            )

    server = serve(app, threads=None if paradigm == "thread-per-connection" else 1)
    peer = server.log_in("meter")
    peer.send_lines(b"again", b"2", b"3")
    eventually(lambda: len(tries) > 2)
    assert server.log_in("other").ask(b"now") == b"now"
    gate.open()
    assert peer.read_lines(3) == [b"again", b"2", b"3"]
    assert table.rows == [b"now", b"again", b"2", b"3"]
    server.expect(frames=4, errors=0)
