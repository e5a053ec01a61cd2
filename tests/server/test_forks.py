"""What a handler's forked child has of the server: nothing."""

import json
import os
import signal
import sys
from contextlib import closing, contextmanager, suppress

import psutil
import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import storage
from support.peer import Peer
from support.process import running, serving
from support.waiting import eventually
from support.workers import has_ended, is_refused, workers

APP = """
import json, logging, multiprocessing, os, pathlib, signal, socket, time
from contextlib import ExitStack
from bucketwheel.server import App
from bucketwheel.server.storage import write_lock
from bucketwheel.server.logs import log

app = App()
forking = multiprocessing.get_context("fork")
own = socket.create_server(("127.0.0.1", 0))
socket.setdefaulttimeout(60)
held = ExitStack()

def linger(answer):
    for number in range(20):
        log.warning("line %d from the child", number)
    stops = signal.SIGTERM, signal.SIGHUP
    answer.send({
        "pid": os.getpid(),
        "handlers": [signal.getsignal(each) == signal.SIG_DFL for each in stops],
        "mask": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "wakeup": signal.set_wakeup_fd(-1),
        "own": [own.getsockname()[1], os.get_blocking(own.fileno())],
        "pipe": os.readlink(f"/proc/self/fd/{answer.fileno()}").startswith("pipe"),
    })
    time.sleep(60)

@app.message
def fork(device, frame):
    if frame == b"pool":
        with forking.Pool(2) as pool:
            return b"%d" % sum(pool.map(abs, [-1, -2]))
    held.enter_context(held.enter_context(write_lock(pathlib.Path("some.db"), True)))
    ours, theirs = forking.Pipe(duplex=False)
    with log.filters[0]._lock:  # As another thread may have it at the fork.
        forking.Process(target=linger, args=[theirs]).start()
    return json.dumps(ours.recv()).encode()
"""
EMBEDDED = """
import asyncio, signal
from app import app
from bucketwheel.server import Server

async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    with Server(app, port=0, admin_port=0, data_dir="bucketwheel-data") as server:
        print("listening on", server.address, flush=True)
        await stop.wait()

asyncio.run(main())
"""


@contextmanager
def started(folder, way):
    (folder / "app.py").write_text(APP)
    flags = ["--processes", 1] if way == "worker" else []
    with (
        running("-c", EMBEDDED, command=[sys.executable], cwd=folder)
        if way == "embedded"
        else serving("app.py", "--admin-port", 0, "--host", "localhost", *flags, cwd=folder)
    ) as server:
        yield server


def assert_child_has_only_the_apps_socket(server):
    with closing(Peer(server.port)) as peer:
        child = json.loads(peer.ask(b"linger"))
    try:
        sockets = psutil.Process(child["pid"]).net_connections("tcp")
        assert [each.laddr.port for each in sockets] == child["own"][:1]
    finally:
        os.kill(child["pid"], signal.SIGKILL)


WAYS = ["alone", "embedded", pytest.param("worker", marks=pytest.mark.slow)]


@pytest.mark.parametrize("way", WAYS)
def test_a_pool_ends_its_processes_and_not_the_server(tmp_path, way):
    with started(tmp_path, way) as server:
        with closing(Peer(server.port)) as peer:
            assert [peer.ask(b"pool") for _ in range(12)] == [b"3"] * 12
        assert "Stopping" not in server.output
        assert server.stop() == 0


POOL_IN_LIFESPAN = """
import multiprocessing, os, time
from concurrent.futures import ProcessPoolExecutor
from bucketwheel.server import App
app = App()

@app.lifespan
def lifespan():
    global pool
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        pool.submit(abs, 0).result()
        yield

@app.message
def compute(device, frame):
    device.send(b"begun")
    while not os.path.exists("go"):
        time.sleep(0.01)
    return b"%d" % pool.submit(abs, -3).result()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_pool_serves_the_drain_after_a_signal_for_every_process(tmp_path, number):
    (tmp_path / "app.py").write_text(POOL_IN_LIFESPAN)
    with serving("app.py", cwd=tmp_path) as server, closing(Peer(server.port)) as peer:
        assert peer.ask(b"compute") == b"begun"
        for pid in *workers(server), server.process.pid:
            os.kill(pid, number)
        server.expect("Stopping")
        (tmp_path / "go").touch()
        assert peer.finish() == b"3\n"
        assert server.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("way", WAYS)
def test_a_child_that_outlives_a_killed_server_holds_nothing_of_it(tmp_path, way):
    with started(tmp_path, way) as server, closing(Peer(server.port)) as peer:
        parents = [server.process.pid, *workers(server)]
        child = json.loads(peer.ask(b"linger"))
        try:
            server.expect("line 19 from the child")
            assert (child["handlers"], child["mask"], child["wakeup"]) == ([True, True], [], -1)
            process = psutil.Process(child["pid"])
            assert [each.laddr.port for each in process.net_connections("tcp")] == child["own"][:1]
            assert child["own"][1] and child["pipe"]
            assert not [each for each in process.net_connections("unix") if each.laddr]
            assert not [each for each in process.open_files() if each.path.endswith("lock")]

            server.process.kill()
            eventually(lambda: all(map(has_ended, parents)))
            assert peer.read_to_end() == b""
            assert is_refused(server.port)
            with storage.claim(tmp_path / "bucketwheel-data"):
                assert not has_ended(child["pid"])
            os.kill(child["pid"], signal.SIGTERM)
            eventually(lambda: has_ended(child["pid"]))
        finally:
            with suppress(ProcessLookupError):
                os.kill(child["pid"], signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_child_keeps_no_connection_between_nodes(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with serving("app.py", "--processes", 2, cwd=tmp_path) as server:

        def calls_another(pid):
            sockets = psutil.Process(pid).net_connections("tcp")
            ports = {each.laddr.port for each in sockets if not each.raddr}
            return any(each.laddr.port not in ports for each in sockets)

        admin = AdminClient(tmp_path / "bucketwheel-data")
        eventually(lambda: admin.status() and all(map(calls_another, workers(server))))
        assert_child_has_only_the_apps_socket(server)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_child_keeps_no_connection_to_etcd(tmp_path, etcd):
    (tmp_path / "app.py").write_text(APP)
    flags = "--etcd", etcd["etcd"], "--etcd-prefix", etcd["etcd_prefix"]
    with serving("app.py", *flags, cwd=tmp_path) as server:
        assert_child_has_only_the_apps_socket(server)
