"""`serve --processes N`, run as a user runs it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import App, Server, StartupError, storage
from bucketwheel.server.errors import SettingError
from support.peer import Peer
from support.process import IN_OWN_GROUP, run, running, serving
from support.waiting import PATIENCE, eventually
from support.workers import (
    device,
    freeze,
    has_ended,
    hasty_order,
    is_refused,
    most_taken,
    supervised,
    visit,
    workers,
    write_app,
)

SLOW_TO_RESTART = (
    sys.executable,
    "-c",
    "import runpy; from bucketwheel.server.supervisor import supervisor; "
    "supervisor.RESTART_DELAYS = [3600]; runpy.run_module('bucketwheel', run_name='__main__')",
)
LONG_LEASE = "--lease", "1h"  # So that nothing is put right by a lease that runs out.


def test_a_server_in_a_program_refuses_processes():
    with pytest.raises(SettingError, match=r"bucketwheel serve .* --processes N"):
        Server(App(), processes=2)


def test_a_device_that_never_waits_for_a_reply_keeps_its_order(tmp_path):
    with supervised(tmp_path, *LONG_LEASE, processes=3) as server:
        assert hasty_order(server, tmp_path, 150) == list(range(150))


def test_connections_are_spread_and_a_dead_workers_device_moves_at_once(tmp_path):
    with supervised(tmp_path, *LONG_LEASE) as server, ExitStack() as held:
        first = workers(server)
        waiters = [visit(server.port)[0] for _ in range(60)]
        burst = [held.enter_context(closing(Peer(server.port))) for _ in range(100)]
        waiters += [int(peer.ask(b"burst-%d" % n)) for n, peer in enumerate(burst)]
        assert set(waiters) == first and most_taken(waiters) <= 30
        assert set(map(int, (tmp_path / "imported-by").read_text().split())) == first

        with device(server.port, b"meter") as before:
            epoch = int(before.ask(b"hi").split()[2])
            os.kill(before.pid, signal.SIGKILL)
        server.expect(rf"ERROR worker \S+ \(pid {before.pid}\) was ended by signal 9")
        with device(server.port, b"meter") as after:
            assert int(after.ask(b"hi").split()[2]) > epoch
        eventually(lambda: visit(server.port)[0] not in first)
        held.close()
        assert server.stop() == 0
    assert server.output.count("listening on") == 1
    assert set(re.findall(r"WARNING \[\S+/(\d)\] handling hi", server.output)) == {"1", "2", "3"}


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_a_signal_to_the_group_counts_once_and_the_os_queue_is_served(tmp_path, number):
    flags = "--max-connections", 1
    with supervised(tmp_path, *flags, command=IN_OWN_GROUP) as server, ExitStack() as held:
        busy = [held.enter_context(device(server.port)) for _ in range(2)]
        for peer in busy:
            peer.send_lines(b"hold")
        server.expect(r"(?s)handling hold.*handling hold")
        queued = [held.enter_context(closing(Peer(server.port))) for _ in range(5)]
        for n, peer in enumerate(queued):
            peer.send_lines(b"queued-%d" % n, b"hi")
        os.killpg(server.process.pid, number)
        eventually(lambda: is_refused(server.port))
        (tmp_path / "go").touch()
        assert [peer.finish().count(b" one ") for peer in busy + queued] == [1] * 7
        assert server.wait() == 0
    assert server.output.count("Stopping") == 1
    assert not (tmp_path / "bucketwheel-data/admin.sock").exists()


def test_workers_end_with_a_killed_supervisor_even_if_they_hold_the_gil(tmp_path):
    with supervised(tmp_path, processes=1) as server, device(server.port) as peer:
        with pytest.raises(StartupError), storage.claim(tmp_path / "bucketwheel-data"):
            pass
        peer.send_lines(b"compute")
        server.expect("computing")
        server.stop(signal.SIGKILL)
        eventually(lambda: has_ended(peer.pid))
    with storage.claim(tmp_path / "bucketwheel-data"):
        assert is_refused(server.port)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("raise KeyError('no' + 'pe')", "KeyError: 'nope'"),
        pytest.param("os._exit(7)", "exited with status 7", marks=pytest.mark.slow),
    ],
)
def test_a_first_start_that_fails_says_why_once(tmp_path, more, cause):
    write_app(tmp_path, more=more)
    result = run("serve", "app.py", "--processes", 2, "--port", 0, cwd=tmp_path)
    assert (result.returncode, result.stderr.count(cause)) == (1, 1)
    assert "listening" not in result.stderr


@pytest.mark.slow
def test_a_second_signal_abandons_the_drain(tmp_path):
    with supervised(tmp_path, "--log-format", "json", processes=1) as server:
        port = int(server.expect(r"listening on \S+:(\d+)")[1])
        with device(port) as peer:
            peer.send_lines(b"hold")
            server.expect("handling hold")
            server.process.terminate()
            server.expect("Stopping")
            assert server.stop() == 1
    records = [json.loads(line) for line in server.output.splitlines()]
    (abandoned,) = (each for each in records if "abandoned 1 unanswered" in each["message"])
    assert abandoned["worker"].endswith("/1")


@pytest.mark.slow
def test_sighup_brings_new_code_and_loses_no_connection_and_bad_code_changes_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # A Unix socket's whole path could be too long.
    done = threading.Event()
    with ExitStack() as held:
        manager = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        manager.bind("notify")
        manager.settimeout(PATIENCE)
        server = held.enter_context(supervised(tmp_path, env={"NOTIFY_SOCKET": "notify"}))
        old = workers(server)

        def keep_visiting():
            while not done.wait(0.005):
                yield visit(server.port)[1]

        visits = held.enter_context(ThreadPoolExecutor()).submit(set, keep_visiting())
        held.callback(done.set)
        write_app(tmp_path, "broken", "1 / 0")
        server.process.send_signal(signal.SIGHUP)
        server.expect("2 of 2 workers keep the old: ZeroDivisionError")
        assert workers(server) == old

        AdminClient(tmp_path / "bucketwheel-data").change(threads=7)
        write_app(tmp_path, "second")
        server.process.send_signal(signal.SIGHUP)
        server.expect("replaced every worker")
        assert len(workers(server) - old) == len(workers(server)) == 2
        done.set()
        assert visits.result() == {"one", "second"}
        assert AdminClient(tmp_path / "bucketwheel-data").status()["total_threads"] == 2 * 7
        assert server.stop() == 0
        notices = [manager.recv(100).split(b"=")[0] for _ in range(6)]
        assert notices == b"READY RELOADING READY RELOADING READY STOPPING".split()


@pytest.mark.slow
def test_a_frozen_worker_is_passed_over_and_then_replaced(tmp_path):
    with supervised(tmp_path, "--lease", 3) as server, device(server.port, b"meter") as frozen:
        freeze(frozen.pid)
        assert frozen.pid not in {visit(server.port)[0] for _ in range(50)}
        with device(server.port, b"meter") as moved:
            assert moved.ask(b"hi")
            assert has_ended(frozen.pid)  # So none of its handlers can ever go on.
        server.expect("silent for a whole lease")


@pytest.mark.slow
def test_a_supervisor_that_was_stopped_past_the_lease_keeps_workers_and_devices(tmp_path):
    with supervised(tmp_path, "--lease", 2, processes=1) as server, device(server.port) as peer:
        answer = peer.ask(b"hi")
        freeze(server.process.pid)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2.5)
        peer.send_lines(b"hi")
        server.process.send_signal(signal.SIGCONT)
        assert peer.read_line() == answer  # The same process, and the same epoch.
        assert server.stop() == 0
    assert "killing" not in server.output and "lease has ended" not in server.output


@pytest.mark.slow
def test_a_crash_loop_slows_down_and_a_connection_waits_it_out(tmp_path):
    with supervised(tmp_path, processes=1) as server:
        write_app(tmp_path, more="1 / 0")
        os.kill(*workers(server), signal.SIGTERM)
        server.expect(r"(?s)status 0. Starting another now.*in 0.25 s.*in 0.5 s")
        with closing(Peer(server.port)) as early:
            write_app(tmp_path, "mended")
            assert early.ask(b"meter") and b"mended" in early.ask(b"hi")


@pytest.mark.slow
def test_a_second_signal_abandons_a_start_that_is_stuck(tmp_path):
    more = "@app.lifespan\ndef stuck():\n    print('opening')\n    time.sleep(100)\n    yield"
    write_app(tmp_path, more=more)
    with running("serve", "app.py", "--processes", 1, "--port", 0, cwd=tmp_path) as server:
        server.expect("opening")
        server.process.terminate()
        server.expect("Stopping")
        assert server.stop() == 1
    assert "abandoned the start" in server.output


@pytest.mark.slow
def test_a_stop_while_the_app_loads_still_serves_the_queue(tmp_path):
    more = "print('loading')\nwhile not os.path.exists('go'):\n    time.sleep(0.01)"
    write_app(tmp_path, more=more)
    with running("serve", "app.py", "--processes", 1, "--port", 0, cwd=tmp_path) as server:
        server.expect("loading")
        (listener,) = psutil.Process(server.process.pid).net_connections("tcp")
        with closing(Peer(listener.laddr.port)) as early:
            early.send_lines(b"meter", b"hi")
            server.process.terminate()
            server.expect("Stopping")
            (tmp_path / "go").touch()
            assert b" one " in early.finish()
        assert server.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_mended", [True, False])
def test_a_stop_between_restarts_serves_the_queue_or_fails(tmp_path, is_mended):
    write_app(tmp_path)
    arguments = "app.py", "--processes", 1
    with serving(*arguments, cwd=tmp_path, command=SLOW_TO_RESTART) as server:
        os.kill(*workers(server), signal.SIGKILL)
        server.expect("Starting another in 3600 s")
        write_app(tmp_path, more="" if is_mended else "1 / 0")
        with closing(Peer(server.port)) as queued:
            queued.send_lines(b"meter", b"hi")
            assert server.stop() == (0 if is_mended else 1)
    assert ("handling hi" if is_mended else "ZeroDivisionError") in server.output
