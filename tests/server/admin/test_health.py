"""The health port, and each cause of not being ready, brought about for real."""

import asyncio
import re
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from bucketwheel.server import Accept, App, BadRecord, StartupError, health
from bucketwheel.server import server as server_module
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.cli.status import status
from bucketwheel.server.collector import collector
from support.admin import fetch, get
from support.apps import app_with_login, echo, echo_app
from support.disks import run_with_small_disk
from support.harness import PARADIGMS
from support.waiting import Gate, eventually
from support.workers import device, supervised, workers

READY = 200, "ok\n"
STALL_SECONDS = 0.1
SECRET = "s3cret"
# thread-pool alone keeps `make test` quick.
EACH_PARADIGM = [PARADIGMS[0], *(pytest.param(x, marks=pytest.mark.slow) for x in PARADIGMS[1:])]


@pytest.fixture
def server_settings(tmp_path):
    return {"data_dir": tmp_path, "admin_port": 0, "health_port": 0}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(server_module, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(health, "STALL_SECONDS", STALL_SECONDS)
    monkeypatch.setattr(health, "HOOK_PERIOD_SECONDS", 0.01)


def samples(url):
    families = text_string_to_metric_families(get(url, "/metrics")[1])
    return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}


def expect_ready(harness):
    eventually(lambda: get(harness.server.health_url, "/readyz") == READY)


def expect_not_ready(harness, line):
    url = harness.server.health_url
    eventually(lambda: get(url, "/readyz") == (503, f"{line}\n"))
    eventually(lambda: fetch(harness.server, "/healthz") == (503, f"{line}\n"))
    eventually(lambda: samples(url)["bucketwheel_not_ready", line.split()[0]] == 1)
    eventually(lambda: samples(url)["bucketwheel_ready",] == 0)
    assert get(url, "/livez") == READY


def expect_to_stay_ready(harness):
    def uptime():
        return samples(harness.server.health_url)["bucketwheel_uptime_seconds",]

    until = uptime() + 3 * STALL_SECONDS
    while uptime() < until:
        assert get(harness.server.health_url, "/readyz") == READY


def test_the_port_serves_three_paths_and_nothing_else(serve):
    url = serve(echo_app(), data_dir=None, admin_port=None).server.health_url
    assert get(url, "/livez") == get(url, "/readyz") == READY
    assert samples(url)["bucketwheel_ready",] == 1
    for path in "/", "/status", "/devices", "/healthz", "/jobs", "/failed", "/cluster":
        assert get(url, path)[0] == 404
    assert get(url, "/send?id=a", "POST")[0] == get(url, "/settings", "PATCH")[0] == 404
    assert get(url, "/readyz", "POST")[0] == 405


def test_the_port_is_off_by_default_and_follows_the_host(serve):
    def url(**settings):
        return serve(echo_app(), data_dir=None, admin_port=None, **settings).server.health_url

    assert url(health_port=None) is None
    assert url().startswith("http://127.0.0.1:")
    assert url(host="127.0.0.2").startswith("http://127.0.0.2:")
    assert url(host="127.0.0.2", health_host="127.0.0.3").startswith("http://127.0.0.3:")


def test_a_port_that_is_taken_stops_the_start(serve):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=f"{port} for health checks: .* --health-port"):
            serve(echo_app(), health_port=port)


def test_metrics_show_no_device_and_no_url_of_a_target(serve, tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        target = f"http://127.0.0.1:{refusing.getsockname()[1]}/hooks/{SECRET}"
        harness = serve(collector(tmp_path), forward=[target])
        assert harness.log_in(f"HELLO {SECRET}").ask(SECRET.encode()) == b"OK"
        url = harness.server.health_url
        eventually(lambda: samples(url).get(("bucketwheel_forward_failing", "1")))
        assert SECRET in fetch(harness.server, "/metrics")[1]
        assert SECRET not in get(url, "/metrics")[1]
        assert get(url, "/readyz") == READY  # An outage there costs the devices nothing.

        found = samples(url)
        size = (tmp_path / "readings.db").stat().st_size
        assert found["bucketwheel_store_file_bytes", "readings.db"] > size > 0  # With its log.
        assert 0 < found["bucketwheel_store_free_bytes",] <= found["bucketwheel_store_disk_bytes",]
        harness.close()


@pytest.mark.parametrize("paradigm", EACH_PARADIGM)
def test_all_threads_hung(serve, gate, paradigm):
    harness = serve(echo_app(gate), paradigm=paradigm, threads=2)
    for _ in range(2):
        harness.connect().send_lines(b"wait")
    gate.expect(2)
    expect_not_ready(harness, "frames-stalled")
    gate.open()
    expect_ready(harness)


@pytest.mark.slow
def test_a_frame_that_waits_for_its_hung_thread(serve, gate):
    harness = serve(echo_app(gate), paradigm="thread-per-object", objects_per_thread=2)
    first, second = harness.connect(), harness.connect()
    assert first.ask(b"x") == second.ask(b"x") == b"x"
    first.send_lines(b"wait")
    gate.expect()
    second.send_lines(b"x")
    expect_not_ready(harness, "frames-stalled")


@pytest.mark.slow
def test_async_handlers_hung(serve, gate):
    app = App()

    @app.message
    async def hang(device, frame):
        while not gate.is_open:
            await asyncio.sleep(0.01)

    harness = serve(app)
    for _ in range(2):
        harness.connect().send_lines(b"x")
    expect_not_ready(harness, "frames-stalled")
    gate.open()
    expect_ready(harness)


@pytest.mark.slow
@pytest.mark.parametrize("paradigm", PARADIGMS)
def test_stuck_devices_count_only_if_they_are_several_and_nothing_has_finished_since(
    serve, gate, paradigm
):
    harness = serve(echo_app(gate), paradigm=paradigm)
    harness.connect().send_lines(b"wait", b"behind it")
    gate.expect()
    expect_to_stay_ready(harness)
    harness.connect().send_lines(b"wait")
    expect_not_ready(harness, "frames-stalled")
    assert harness.connect().ask(b"x") == b"x"
    expect_ready(harness)
    expect_to_stay_ready(harness)


@pytest.mark.parametrize("paradigm", EACH_PARADIGM)
@pytest.mark.parametrize("threads", [4, pytest.param(64, marks=pytest.mark.slow)])
def test_logins_stuck_while_frames_finish(serve, gate, paradigm, threads):
    app = App()
    echo(app)

    @app.login
    def login(connection, frame):
        if frame != b"early":
            gate.wait()
        return Accept(frame.decode(), reply=b"OK")

    harness = serve(app, paradigm=paradigm, threads=threads)
    early = harness.log_in("early")
    for name in b"a", b"b":
        harness.connect().send_lines(name)
    gate.expect(2)
    eventually(lambda: early.ask(b"x") and get(harness.server.health_url, "/readyz") != READY)
    expect_not_ready(harness, "logins-stalled")
    gate.open()
    expect_ready(harness)


def app_with_sink(write, **options):
    app = app_with_login()
    sink = app.sink(write, **options)
    app.message(lambda device, frame: sink.put(frame) or b"OK")
    app.error(lambda connection, frame, error: b"ERR")
    return app


@pytest.mark.parametrize("fault", ["raises", pytest.param("hangs", marks=pytest.mark.slow)])
def test_a_failing_sink(serve, gate, fault):
    def database(records):
        if fault == "hangs":
            gate.wait()
        if not gate.is_open:
            raise OSError(f"cannot store {records}")

    harness = serve(app_with_sink(database))
    peer = harness.log_in("meter")
    peer.send_lines(SECRET.encode())
    expect_not_ready(harness, "sink-failing database")
    assert SECRET not in get(harness.server.health_url, "/metrics")[1]
    gate.open()
    assert peer.read_line() == b"OK"
    expect_ready(harness)


@pytest.mark.slow
def test_a_sink_with_nothing_left_to_try_is_given_devices_again(serve):
    def database(records):
        raise OSError("down")

    harness = serve(app_with_sink(database, timeout=1))
    peer = harness.log_in("meter")
    peer.send_lines(b"x")
    eventually(lambda: get(harness.server.health_url, "/readyz")[0] == 503)
    assert peer.read_line() == b"ERR"
    expect_ready(harness)


@pytest.mark.slow
def test_a_bad_record_is_no_outage(serve):
    def database(records):
        raise BadRecord("not a number")

    harness = serve(app_with_sink(database))
    assert harness.log_in("meter").ask(b"x") == b"ERR"
    expect_ready(harness)
    expect_to_stay_ready(harness)


ON_A_FULL_DISK = """
import socket, time, urllib.error, urllib.request
from bucketwheel.server import Server
from bucketwheel.server.collector import collector

def get(path):
    try:
        return direct.open(server.health_url + path).read().decode()
    except urllib.error.HTTPError as error:
        return f"{error.code} {error.read().decode()}"

def expect(body):
    deadline = time.monotonic() + 15
    while (found := get("/readyz")) != body:
        assert time.monotonic() < deadline, found
        time.sleep(0.01)

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
with Server(collector("disk"), data_dir="disk", port=0, health_port=0) as server:
    with socket.create_connection(("127.0.0.1", server.port)) as peer:
        replies = peer.makefile("rb")
        peer.sendall(b"HELLO meter\\n")
        assert replies.readline() == b"OK\\n"
        expect("ok\\n")
        take_the_rest()
        expect("503 disk-full\\n")
        assert "bucketwheel_store_free_bytes 0.0" in get("/metrics")

        reply = b"OK\\n"
        while reply == b"OK\\n":  # Until the room that the store had set aside is used up.
            peer.sendall(b"x" * 50_000 + b"\\n")
            reply = replies.readline()
        expect("503 store-failing readings\\ndisk-full\\n")
        assert "bucketwheel_store_failing 1.0" in get("/metrics")
        assert get("/livez") == "ok\\n"

        os.remove("disk/filler")
        peer.sendall(b"x\\n")
        assert replies.readline() == b"OK\\n"
        expect("ok\\n")
        replies.close()
"""


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    run_with_small_disk(ON_A_FULL_DISK, cwd=tmp_path)


def test_draining(serve, gate, tmp_path, capsys):
    harness = serve(echo_app(gate))
    harness.connect().send_lines(b"wait")
    gate.expect()
    harness.request_stop()
    expect_not_ready(harness, "draining")
    status(target=Target(data_dir=str(tmp_path)))
    assert "Not ready     draining\n" in capsys.readouterr().out


@pytest.mark.slow
def test_in_doubt(cluster):
    node = cluster.add(echo_app(), lease=2)
    expect_ready(node)
    node.link.is_cut = True
    try:
        expect_not_ready(node, "in-doubt")
    finally:
        node.link.is_cut = False
    expect_ready(node)


@pytest.mark.parametrize("kind", ["plain", pytest.param("async", marks=pytest.mark.slow)])
def test_a_health_hook_that_is_false_raises_or_hangs(serve, gate, monkeypatch, caplog, kind):
    monkeypatch.setattr(health, "HOOK_TIMEOUT_SECONDS", 0.1)
    app, state = echo_app(), "well"
    app.name = "meters"

    def check():
        if state == "raises":
            raise OSError(f"password {SECRET} was refused")
        if state == "hangs":
            gate.wait()
        return state != "false"

    async def check_async():
        if state == "hangs":
            await asyncio.Event().wait()  # Only a cancellation ends it.
        return check()

    app.health(check if kind == "plain" else check_async)
    harness = serve(app)
    for fault, words in {
        "false": "returned false",
        "raises": "raised",
        "hangs": "has not answered",
    }.items():
        expect_ready(harness)
        state = fault
        expect_not_ready(harness, f"app-unhealthy meters: @app.health {words}")
        assert harness.connect().ask(b"x") == b"x"
        state = "well"
    assert gate.arrivals <= 1  # No second call joins one that hangs.
    gate.open()
    expect_ready(harness)
    assert caplog.text.count(f"OSError: password {SECRET}") == 1


@pytest.mark.slow
def test_a_health_hook_that_hangs_does_not_hold_up_the_stop(serve):
    app, never = echo_app(), Gate()
    app.health(never.wait)
    harness = serve(app)
    never.expect()
    try:
        assert get(harness.server.health_url, "/readyz")[0] == 503
        assert harness.server.stop()
    finally:
        never.open()


@pytest.mark.slow
def test_under_processes_one_hung_worker_shows_whichever_answers(tmp_path):
    """The command, with the real ten seconds."""
    with supervised(tmp_path, "--health-port", 0, "--threads", 1) as server:
        url = server.expect(r"/metrics are at (\S+),")[1]
        assert get(url, "/readyz") == READY
        with device(server.port) as peer:
            peer.send_lines(b"hold")
            eventually(lambda: get(url, "/readyz") != READY)
            assert {get(url, "/readyz") for _ in range(30)} == {(503, "frames-stalled\n")}
            ready = re.findall(r"^bucketwheel_ready\{.*\} (.*)", get(url, "/metrics")[1], re.M)
            assert sorted(ready) == ["0.0", "1.0"]
            assert get(url, "/livez") == READY
            (tmp_path / "go").touch()
            eventually(lambda: get(url, "/readyz") == READY)
        assert server.stop() == 0


@pytest.mark.slow
def test_under_processes_a_reload_does_not_show_and_the_drain_does(tmp_path):
    with supervised(tmp_path, "--health-port", 0) as server:
        url, old = server.expect(r"/metrics are at (\S+),")[1], workers(server)
        server.process.send_signal(signal.SIGHUP)
        while workers(server) & old:
            assert get(url, "/readyz") == READY
        with device(server.port) as peer:
            peer.send_lines(b"hold")
            server.expect("handling hold")
            server.process.terminate()
            eventually(lambda: get(url, "/readyz") == (503, "draining\n"))
            (tmp_path / "go").touch()
        assert server.wait() == 0


def test_a_probe_does_not_wait_for_the_disk(serve, gate, tmp_path, monkeypatch):
    monkeypatch.setattr(health, "DISK_PERIOD_SECONDS", 0.005)
    harness = serve(echo_app(), data_dir=tmp_path)
    expect_ready(harness)

    def slow_and_full(folder):
        gate.wait()
        return True

    monkeypatch.setattr(health, "_is_full", slow_and_full)
    gate.expect()
    assert get(harness.server.health_url, "/readyz") == READY
    gate.open()
    expect_not_ready(harness, "disk-full")
