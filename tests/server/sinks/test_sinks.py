"""Sinks outside a turn, in a cluster, and as an operator sees them."""

import asyncio
import json
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import Accept, App, BadRecord, StartupError
from support.apps import app_with_login, note_errors
from support.peer import Peer, lines
from support.process import run, serving
from support.sinks import Table, kept, storing
from support.waiting import eventually, settled, stays


def test_outside_a_turn_put_returns_once_the_record_is_written(serve, gate):
    table = storing(app := App(), gate)
    serve(app)
    with ThreadPoolExecutor(1) as pool:
        putting = pool.submit(table.sink.put, b"wait")
        gate.expect()
        assert stays(lambda: not putting.done())
        gate.open()
    asyncio.run(table.sink.put_async(b"2"))
    assert table.rows == [b"wait", b"2"]
    with pytest.raises(BadRecord):
        table.sink.put(b"bad")


def test_with_no_server_a_test_can_call_a_handler_or_the_sink():
    table = storing(app := App())
    assert app.hooks.message(None, b"1") == b"1"
    table.sink([b"2", b"3"])
    assert table.calls == [[b"1"], [b"2", b"3"]]


def test_put_raises_where_it_would_deadlock(serve):
    app, refusals = App(), []
    table = Table(app)

    def try_to_put():
        with pytest.raises(RuntimeError) as raised:
            table.sink.put(b"never")
        refusals.append(str(raised.value))

    copying = app.sink(lambda rows: try_to_put())

    async def other_task():
        try_to_put()
        await table.sink.put_async(b"awaited")

    @app.message
    async def message(device, frame):
        await asyncio.create_task(other_task())
        copying.put(frame)
        return frame

    assert serve(app).connect().ask(b"1") == b"1"
    assert table.rows == [b"awaited"]
    assert "put_async" in refusals[0] and "a sink cannot put" in refusals[1]


@pytest.mark.parametrize(
    "options", [{"batch": 0}, {"batch": None}, {"timeout": 0}, {"timeout": "1"}]
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(StartupError, match=next(iter(options))):
        App().sink(**options)


def test_an_async_hook_takes_a_lock_with_async_with(serve, gate):
    app, inside = App(), []
    errors = note_errors(app)

    @app.message
    async def message(device, frame):
        if frame == b"blocking":
            with app.lock("name"):
                pass
        with suppress(TimeoutError):
            async with asyncio.timeout(0.01 if frame == b"gives up" else None), app.lock("name"):
                inside.append(frame)
                while not gate.is_open:
                    await asyncio.sleep(0.001)
        return frame

    server = serve(app)
    first, second = server.connect(), server.connect()
    first.send_lines(b"1")
    eventually(lambda: inside)
    assert second.ask(b"gives up") == b"gives up"
    second.send_lines(b"2", b"blocking")
    assert stays(lambda: inside == [b"1"])
    gate.open()
    assert second.read_lines(2) == [b"2", b"ERR"]
    assert "async with" in str(errors[0][1])


def test_a_handover_waits_for_the_records_and_the_error_hooks_of_the_old_node(cluster, gate):
    apps = app_with_login(), app_with_login()
    old, new = storing(apps[0], gate), storing(apps[1])
    note_errors(apps[0])
    a, b = map(cluster.add, apps)
    first = a.log_in("meter")
    first.send_lines(b"wait", b"bad", b"3")
    a.expect(frames=3)
    second = b.log_in("meter")
    second.send_lines(b"4")
    eventually(lambda: a.server.device("meter").waiting)  # The call that would let it go.
    assert stays(lambda: new.handled == [])
    gate.open()
    assert second.read_line() == b"4"
    assert (old.rows, first.read_to_end()) == ([b"wait", b"3"], b"wait\nERR\n3\n")


def test_a_retry_on_one_node_claims_the_device_from_another(cluster, tmp_path):
    apps = app_with_login(), app_with_login()
    old, new = storing(apps[0]), storing(apps[1])
    a, b = cluster.add(apps[0], data_dir=tmp_path), cluster.add(apps[1])
    first = a.log_in("meter")
    first.send_lines(b"bad")
    assert first.finish() == b""
    second = b.log_in("meter")
    old.takes_all = True
    assert AdminClient(tmp_path).retry_failed() == {"handled": 1, "failed": 0}
    assert second.ask(b"2") == b"2"
    assert (old.rows, new.rows) == ([b"bad"], [b"2"])


def test_which_frames_are_kept(serve, tmp_path):
    app = App()

    @app.login(secret=lambda frame: b"secret" in frame)
    def login(connection, frame):
        return Accept(str(int(frame)), b"OK")

    storing(app)
    app.error(lambda connection, frame, error: None if b"silent" in frame else b"ERR")
    server = serve(app, data_dir=tmp_path)
    peer = server.connect()
    peer.send_lines(b"no login", b"7", b"fail", b"bad", b"fail silent secret", b"fail silent")
    peer.send(b"silent and cut sho")
    assert peer.finish() == b"ERR\nOK\nERR\nERR\n"
    server.expect(connections=0)
    assert sorted(kept(server)) == [("7", "bad"), ("7", "fail silent")]


def test_if_the_file_cannot_be_written_only_a_device_that_resends_is_closed(serve, tmp_path):
    app = app_with_login()
    app.message(
        lambda device, frame: b"%d" % int(frame) if device.id == "asker" else int(frame) and None
    )
    server = serve(app, data_dir=tmp_path)
    sender, asker = server.log_in("sender"), server.log_in("asker")
    sender.send_lines(b"1", b"first")
    eventually(lambda: kept(server))
    assert asker.ask(b"1") == b"1"
    (tmp_path / "failed.db").rename(tmp_path / "away")
    asker.send_lines(b"lost")
    assert asker.finish() == b""
    sender.send_lines(b"second")
    sender.half_close()
    server.expect(connections=1, errors=3)
    (tmp_path / "away").rename(tmp_path / "failed.db")
    server.expect(connections=0)
    assert kept(server) == [("sender", "first"), ("sender", "second")]


def test_a_retry_gets_past_a_device_that_is_paused_at_its_share(serve, tmp_path):
    app, handled, mended = app_with_login(), [], []
    app.message(lambda device, frame: handled.append(frame) if mended else 1 / 0)
    server = serve(app, data_dir=tmp_path, max_failed=10_000)
    frames = [b"%d" % number for number in range(30)]
    server.log_in("meter").send_lines(*frames)
    assert settled(lambda: len(eventually(lambda: kept(server)))) < 10
    mended.append(True)
    assert AdminClient(tmp_path).retry_failed()["failed"] == 0
    assert (sorted(handled), kept(server)) == (sorted(frames), [])


def test_another_apps_frames_are_run_only_by_id(serve, tmp_path):
    storing(first := App())
    first.name = "doors"
    server = serve(first, data_dir=tmp_path)
    peer = server.connect()
    peer.send_lines(b"bad")
    peer.finish()
    server.close()
    storing(second := App()).takes_all = True
    serve(second, data_dir=tmp_path)
    assert AdminClient(tmp_path).retry_failed()["handled"] == 0
    assert AdminClient(tmp_path).retry_failed(ids=[1])["handled"] == 1


def test_the_login_hooks_records_are_its_devices(serve, gate):
    table = storing(app := App(), gate)
    app.login(lambda connection, frame: table.sink.put(b"wait") or Accept("meter", b"OK"))
    peer = serve(app).log_in("meter")
    peer.send_lines(b"ping")
    eventually(lambda: table.handled)
    assert peer.hears_nothing()
    gate.open()
    assert peer.read_line() == b"ping"


def test_a_record_of_no_frame_times_out_too_and_is_logged(serve, caplog):
    table = storing(app := App(), timeout=0.01)
    table.is_down = True
    app.connect(lambda connection: table.sink.put(b"connected"))
    note_errors(app)
    assert serve(app).connect().ask(b"1") == b"ERR"
    assert "dropped 1 records that no frame put, [b'connected']" in caplog.text


def test_put_in_identify_raises(serve):
    table = storing(app := App())
    app.identify(lambda connection, frame: table.sink.put(frame) or "meter")
    errors = note_errors(app)
    assert serve(app).connect().ask(b"1") == b"ERR"
    assert "would stop all reading" in str(errors[0][1])


def test_a_handler_that_outlives_the_drain_may_put_and_is_not_acknowledged(serve, gate):
    app = App()
    table = Table(app)

    @app.message(batch=2)
    def message(device, frames):
        gate.wait()
        table.sink.put(b"late")
        return frames

    server = serve(app, drain_timeout=0.05)
    peer = server.connect()
    peer.send_lines(b"1", b"2")
    gate.expect()
    server.request_stop()
    assert not server.wait()
    gate.open()
    eventually(lambda: server.statistics().frames)
    assert (table.rows, peer.read_to_end()) == ([], b"")


def test_an_async_lifespan_that_fails_while_serving_stops_the_server(serve, gate, caplog):
    storing(app := App())

    async def background():
        await asyncio.to_thread(gate.wait)
        raise OSError("the pool is gone")

    @app.lifespan
    async def lifespan():
        async with asyncio.TaskGroup() as group:
            group.create_task(background())
            yield

    server = serve(app)
    gate.open()
    assert not server.wait()
    assert "the pool is gone" in caplog.text


def test_a_task_cannot_block_the_apps_loop_on_a_device(serve):
    app = App()
    errors = note_errors(app)

    async def call(device):
        device.call(lambda: None)

    @app.message
    async def message(device, frame):
        await asyncio.gather(call(device))

    assert serve(app).connect().ask(b"1") == b"ERR"
    assert "to_thread" in str(errors[0][1])


def test_a_newer_format_stops_the_start(serve, tmp_path):
    with closing(sqlite3.connect(tmp_path / "failed.db")) as database:
        database.execute("PRAGMA user_version = 2")
    storing(app := App())
    with pytest.raises(StartupError, match="format 2"):
        serve(app, data_dir=tmp_path)


def test_an_operator_sees_a_lone_suspect_skips_it_and_runs_it_again(serve, tmp_path):
    table = storing(app := app_with_login())
    note_errors(app)
    server = serve(app, data_dir=tmp_path)

    def command(*arguments):
        done = run(*arguments, "--data-dir", tmp_path, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    peer = server.log_in("meter\x1b")
    peer.send_lines(b"poison\xff\x1b", b"2")
    admin = AdminClient(tmp_path)
    eventually(lambda: admin.status()["sinks"][0]["suspects"] and table.failures > 3)
    assert "failing alone: meter\\x1b" in command("status")
    assert "ValueError: it cannot be parsed" in command("top", "--interval", "0.1")
    assert peer.hears_nothing()

    assert command("failed", "skip") == "Setting aside 1 frame.\n"
    assert peer.read_lines(2) == [b"ERR", b"2"]
    assert "meter\\x1b  'poison\\xff\\x1b'  ValueError: it cannot be parsed" in command("failed")
    table.takes_all = True
    assert command("failed", "retry", "1") == "1 frame handled, 0 failed again.\n"
    assert table.rows == [b"2", b"poison\xff\x1b"]


APP = """
import os, sqlite3
from bucketwheel.server import Accept, App

app = App()
app.login(lambda connection, frame: Accept(frame.decode(), b"OK"))
database = sqlite3.connect("rows.db", check_same_thread=False, timeout=30)
database.execute("CREATE TABLE IF NOT EXISTS rows (device, number)")

@app.sink
def store(rows):
    with database:
        database.executemany("INSERT INTO rows VALUES (?, ?)", [(id, int(x)) for id, x in rows])

@app.message
def message(device, frame):
    if frame.startswith(b"0") and not os.path.exists("mended"):
        raise ValueError("not yet")
    store.put((device.id, frame))
    return frame
"""


def stored(folder):
    with closing(sqlite3.connect(folder / "rows.db")) as database:
        return database.execute("SELECT * FROM rows ORDER BY rowid").fetchall()


@pytest.mark.slow
def test_after_kill_9_every_acknowledged_record_is_stored_in_order(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    acknowledged, is_loaded = {}, threading.Event()

    def device(port, id):
        with closing(Peer(port)) as peer, suppress(OSError, AssertionError):
            peer.ask(id.encode())
            peer.send_in_background(lines(b"%d" % n for n in range(1, 200_000)))
            while True:
                acknowledged[id] = int(peer.read_line())
                if len(acknowledged) == 8 and acknowledged[id] > 5000:
                    is_loaded.set()

    with ThreadPoolExecutor(8) as pool, serving("app.py", cwd=tmp_path) as server:
        for id in "abcdefgh":
            pool.submit(device, server.port, id)
        assert is_loaded.wait(30)
        server.stop(signal.SIGKILL)
    rows = stored(tmp_path)
    for id, last in acknowledged.items():
        numbers = [number for device, number in rows if device == id]
        assert numbers == list(range(1, len(numbers) + 1))
        assert last <= len(numbers)


@pytest.mark.slow
def test_one_bad_record_among_100_000_fails_only_its_own_frame(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with serving("app.py", cwd=tmp_path) as server:
        peers = [Peer(server.port) for _ in range(100)]
        for number, peer in enumerate(peers):
            frames = [b"x" if (number, n) == (30, 1000) else b"%d" % n for n in range(1, 1001)]
            peer.send_lines(b"m-%d" % number, *frames)
        assert sum(peer.finish().count(b"\n") - 1 for peer in peers) == 99_999
        for peer in peers:
            peer.close()
    assert len(set(stored(tmp_path))) == 99_999
    (frame,) = json.loads(run("failed", "--json", cwd=tmp_path).stdout)
    assert (frame["app"], frame["device"], frame["frame"]) == ("app", "m-30", "x")
    assert run("failed", "drop", cwd=tmp_path).stdout == "Dropped 1 frame.\n"
    assert run("failed", "--json", cwd=tmp_path).stdout == "[]\n"


@pytest.mark.slow
def test_workers_share_the_failed_frames_and_sum_their_sinks(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with serving("app.py", "--processes", 2, cwd=tmp_path) as server:
        peers = [Peer(server.port) for _ in range(20)]
        for number, peer in enumerate(peers):
            peer.send_lines(b"m-%d" % number, b"1", b"02")
        admin = AdminClient(tmp_path / "bucketwheel-data")
        eventually(lambda: admin.status()["failed_frames"] == 20)
        (tmp_path / "mended").touch()
        assert run("failed", "retry", cwd=tmp_path).stdout == "20 frames handled, 0 failed again.\n"
        (sink,) = [each for each in admin.status()["sinks"] if each["name"] == "store"]
        assert (sink["records"], sink["backlog"], admin.skip_suspects()) == (40, 0, 0)
        for peer in peers:
            peer.close()
    assert sorted(stored(tmp_path)) == sorted((f"m-{n}", x) for n in range(20) for x in (1, 2))
