"""Jobs as each device's queue of commands: their order, and what waiting costs."""

import os
import signal
import socket
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing
from pathlib import Path

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import Server
from bucketwheel.server.cluster.jobs import leader
from bucketwheel.server.jobs import active_job, catch_up, job_done, messages, scheduler
from bucketwheel.server.jobs.model import BadJob, WrongState
from support.apps import app_with_login
from support.jobs import column, counts, ended, fleet_app, reaches
from support.peer import Peer
from support.process import run, serving
from support.waiting import PATIENCE, eventually, stays


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(catch_up, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(active_job, "HANDOVER_PAUSE_SECONDS", 0)
    monkeypatch.setattr(active_job, "RETRY_PAUSE_SECONDS", 0)
    monkeypatch.setattr(leader, "TICK_SECONDS", 0.02)


def with_say(app):
    @app.job(idempotent=True)
    def say(device, text: bytes):
        answer = device.ask(text, timeout=PATIENCE)
        if answer == b"no":
            raise TimeoutError
        return answer

    return app


@pytest.fixture
def app():
    return with_say(fleet_app())


def say(jobs, text, ids=("m",), **options):
    return jobs.submit("say", {"text": text}, ids=ids, **options)["id"]


def obey(peer, texts):
    for text in texts:
        assert peer.read_line() == text.encode()
        peer.send_lines(b"done")


def behind(jobs, id):
    return [each.get("behind") for each in jobs.partitions(id)]


def in_memory(jobs):
    return len(jobs._scheduler._scheduler.runs)


def test_one_at_a_time_in_the_order_submitted_and_other_devices_do_not_wait(serve, app):
    harness = serve(app)
    jobs = harness.server.jobs
    first, second = say(jobs, "a", retries=1), say(jobs, "b", ids=["m", "other"])
    say(jobs, "c")
    assert (behind(jobs, first), behind(jobs, second)) == ([None], [first, None])
    obey(harness.log_in("other"), "b")
    peer = harness.log_in("m")
    assert peer.read_line() == b"a"
    reaches(jobs, second, succeeded=1, waiting=1)
    assert (behind(jobs, second), jobs.get(second)["awaited"]) == ([first, None], 1)
    peer.send_lines(b"no")  # A retry keeps its place.
    obey(peer, "abc")


def test_a_stopped_job_holds_no_place_and_resume_and_restart_join_the_back(serve, app):
    harness = serve(app)
    jobs = harness.server.jobs
    expired, resumed, stopped = say(jobs, "a", expires="50ms"), say(jobs, "b"), say(jobs, "x")
    ended(jobs, expired)
    cancelled, _ = say(jobs, "y"), say(jobs, "c")
    jobs.stop(resumed), jobs.stop(stopped), jobs.cancel(cancelled), jobs.resume(resumed)
    peer = harness.log_in("m")
    assert peer.read_line() == b"c"
    jobs.restart(expired)
    peer.send_lines(b"done")
    obey(peer, "ba")
    assert ended(jobs, expired)["state"] == "succeeded"
    assert peer.hears_nothing()


def test_a_job_that_is_cancelled_while_it_awaits_a_thread_frees_its_device(serve, app, gate):
    harness = serve(app, job_threads=1)
    jobs, peer = harness.server.jobs, harness.log_in("m")
    harness.server._pool.submit("poll", gate.wait)
    gate.expect()
    id = say(jobs, "x")
    eventually(lambda: jobs._scheduler._scheduler.queues.holders("m"))
    ended(jobs, jobs.cancel(id)["id"])
    peer = harness.log_in("m")
    say(jobs, "a")
    gate.open()
    obey(peer, "a")


@pytest.mark.parametrize("action", ["stop", "cancel"])
def test_the_next_goes_as_soon_as_the_job_ahead_leaves(serve, app, action):
    harness = serve(app)
    jobs, first, peer = harness.server.jobs, harness.log_in("first"), harness.log_in("m")
    slow = say(jobs, "a", ids=["first", "m"], concurrency=1)
    assert first.read_line() == b"a"
    assert behind(jobs, say(jobs, "b")) == [slow]
    getattr(jobs, action)(slow)
    obey(peer, "b")


def test_now_goes_first_and_waits_for_nothing_that_runs(serve, app):
    @app.job
    def shout(device):
        device.send(b"!")

    harness = serve(app)
    jobs = harness.server.jobs
    say(jobs, "a"), say(jobs, "b"), say(jobs, "n", now=True), say(jobs, "o", now=True)
    peer = harness.log_in("m")
    obey(peer, "no")
    assert peer.read_line() == b"a"
    jobs.submit("shout", ids=["m"], now=True)
    assert peer.read_line() == b"!"


def test_a_command_waits_for_the_frames_that_came_with_the_login(serve, gate):
    app, handled = with_say(app_with_login()), []

    @app.message
    def slowly(device, frame):
        gate.wait()
        handled.append(frame)

    harness = serve(app)
    id = say(harness.server.jobs, "a")
    peer = harness.log_in("m")
    peer.send_lines(b"1", b"2")
    gate.expect()
    for _ in range(5):
        assert peer.hears_nothing()
    gate.open()
    assert peer.read_line() == b"a"
    assert handled == [b"1", b"2"]
    peer.send_lines(b"done")
    assert ended(harness.server.jobs, id)["state"] == "succeeded"


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports a round trip.")
def test_a_command_waits_longer_for_a_device_that_is_far_away(serve, app, monkeypatch):
    monkeypatch.setattr(catch_up, "ROUND_TRIPS", 1e9)  # Loopback's take microseconds.
    harness = serve(app)
    say(harness.server.jobs, "a")
    peer = harness.log_in("m")
    assert 0 < harness.server.device("m").connection._outbound.round_trip < 1
    for _ in range(5):
        assert peer.hears_nothing()
    monkeypatch.setattr(catch_up, "ROUND_TRIPS", 2)
    obey(peer, "a")


def test_a_queued_partition_expires_only_once_its_device_is_offline(serve, app):
    harness = serve(app)
    jobs, peer = harness.server.jobs, harness.log_in("m")
    say(jobs, "a", retries=1)
    assert peer.read_line() == b"a"
    late = say(jobs, "b", expires=0)
    assert stays(lambda: counts(jobs.get(late)) == {"waiting": 1})
    peer.close()
    assert counts(ended(jobs, late)) == {"expired": 1}


def test_waiting_jobs_leave_memory_and_all_run_through_a_few_places(serve, app, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_ACTIVE_JOBS", 2)
    harness = serve(app)
    jobs, names = harness.server.jobs, "abcdef"
    ids = [say(jobs, text, ids=[name]) for name in names for text in "12"]
    eventually(lambda: not in_memory(jobs))
    peers = [harness.log_in(name) for name in names]
    with ThreadPoolExecutor(len(peers)) as pool:
        list(pool.map(obey, peers, ["12"] * len(peers)))
    assert {ended(jobs, id)["state"] for id in ids} == {"succeeded"}


def test_the_order_survives_a_change_of_leader(cluster):
    old, new = (cluster.add(with_say(fleet_app()), name) for name in "ab")
    jobs = old.server.jobs
    first, *_ = [say(jobs, text) for text in "cab"]
    jobs.stop(first), jobs.resume(first), say(jobs, "n", now=True, idempotency_key="k")
    peer = new.log_in("m")
    assert peer.read_line() == b"n"
    assert old.server.stop()
    assert say(new.server.jobs, "n", now=True, idempotency_key="k") == 4
    say(new.server.jobs, "d")
    peer.send_lines(b"done")
    obey(peer, "abcd")


@pytest.mark.slow
def test_results_stay_however_many_jobs_follow_and_a_new_leader_reads_them_all(cluster):
    old = cluster.add(with_say(fleet_app())).server
    for number in range(21):
        for _ in range(10):
            old.jobs.cancel(say(old.jobs, "x"))
        say(old.jobs, str(number))
    assert old.stop()
    new = cluster.add(with_say(fleet_app()))
    assert column(new.server.jobs.all(), "id") == list(range(1, 232))
    obey(new.log_in("m"), map(str, range(21)))


def test_an_idempotency_key_makes_one_job(serve, app, tmp_path):
    with Server(app, port=0, data_dir=tmp_path) as server, ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: say(server.jobs, "a", idempotency_key="k"), range(4))) == {1}
    jobs = serve(app, data_dir=tmp_path).server.jobs
    assert say(jobs, "a", idempotency_key="k") == 1
    with pytest.raises(WrongState, match="used for job 1"):
        say(jobs, "b", idempotency_key="k")
    with pytest.raises(BadJob, match="1 to 255"):
        say(jobs, "a", idempotency_key="")
    assert len(jobs.all()) == 1


def test_job_done_is_called_for_each_end_and_again_if_it_raises(serve, app, monkeypatch):
    monkeypatch.setattr(scheduler, "LONGEST_RETRY_SECONDS", 0)
    monkeypatch.setattr(job_done, "POLL_SECONDS", 0.01)
    calls = []

    @app.job_done
    def done(job):
        calls.append(job["state"])
        assert len(calls) > 1

    jobs = serve(app).server.jobs
    id = say(jobs, "a", expires=0)
    eventually(lambda: len(calls) == 2)
    jobs.restart(id)
    eventually(lambda: len(calls) == 3)
    assert stays(lambda: calls == ["failed"] * 3)


def test_a_server_that_has_yet_to_join_is_given_no_job_to_report(serve, app):
    calls, may_return = [], threading.Event()

    @app.job_done
    def done(job):
        calls.append(job["id"])
        may_return.wait(PATIENCE)

    jobs = serve(app).server.jobs
    first = say(jobs, "a", expires=0)
    eventually(lambda: calls == [first])
    second = say(jobs, "b", expires=0)
    ended(jobs, second)
    assert jobs._scheduler.request(messages.Borrow(site=99)) is None
    may_return.set()
    eventually(lambda: calls == [first, second])


def test_a_list_in_place_of_a_glob_is_refused(serve, app):
    with pytest.raises(BadJob, match="Give a list as ids"):
        serve(app).server.jobs.submit("say", {"text": "a"}, devices=["m"])


def test_jobs_of_format_1_queue_by_their_ids(serve, app, tmp_path):
    dump = (Path(__file__).parents[1] / "stored/format-1/jobs.sql").read_text()
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        database.executescript(dump.replace("stopped", "running").replace('"command"', '"say"'))
    harness = serve(app, data_dir=tmp_path)
    assert behind(harness.server.jobs, say(harness.server.jobs, "b", ids=["meter-2"])) == [1]
    obey(harness.log_in("meter-2"), ["PING", "b"])


SLEEPER_APP = """
import os, threading
from bucketwheel.server import Accept, App

app = App()
app.login(lambda connection, frame: Accept(frame.decode()))
app.message(lambda device, frame: None)

@app.job
def say(device, text: bytes):
    return device.ask(text)

@app.job_done
def done(job):
    with open("done", "a") as file:
        file.write(f"{job['id']}\\n")
    if not os.path.exists("second-life"):
        threading.Event().wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["alone", "processes", "etcd"])
def test_a_sleeper_gets_its_commands_in_order_once_each_through_kill_9(tmp_path, mode, request):
    (tmp_path / "app.py").write_text(SLEEPER_APP)
    admin, texts = AdminClient(tmp_path / "bucketwheel-data"), [f"c{n}" for n in range(12)]
    flags = ["--processes=2"] if mode == "processes" else []
    if mode == "etcd":
        settings = request.getfixturevalue("etcd") | {"lease": 2}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]

    def reported():
        path = tmp_path / "done"
        return sorted(map(int, path.read_text().split())) if path.exists() else []

    with serving("app.py", "--data-dir=bucketwheel-data", *flags, cwd=tmp_path) as server:
        admin.submit_job("say", {"text": "never"}, ids=["m"], expires=0)
        for text in texts:
            admin.submit_job("say", {"text": text}, ids=["m"])
        eventually(lambda: reported() == [1])
        kill_with_workers(server)
    (tmp_path / "second-life").touch()

    with (
        serving("app.py", "--data-dir=bucketwheel-data", *flags, cwd=tmp_path) as server,
        closing(Peer(server.port)) as peer,
    ):
        assert "behind job 2" in run("job", "show", "5", cwd=tmp_path).stdout
        metrics = scrape(tmp_path / "bucketwheel-data")
        assert 'bucketwheel_jobs{state="running"} 12.0' in metrics
        assert 'bucketwheel_job_partitions{state="waiting"} 12.0' in metrics
        peer.send_lines(b"m", b"stored-1", b"stored-2")
        obey(peer, texts)
        eventually(lambda: set(reported()) == set(range(1, 14)))
        assert reported() == [1, *range(1, 14)]  # The kill cut job 1's call short.
        assert peer.hears_nothing()
        assert [next(admin.partitions(id))["result"] for id in range(2, 14)] == ["done"] * 12


def scrape(folder):
    with closing(socket.socket(socket.AF_UNIX)) as admin, chdir(folder):
        admin.connect("admin.sock")
        admin.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        with admin.makefile() as answer:
            return answer.read()


def kill_with_workers(server):
    pid = server.process.pid
    workers = "".join(x.read_text() for x in Path(f"/proc/{pid}/task").glob("*/children")).split()
    server.process.send_signal(signal.SIGSTOP)  # So that it replaces none.
    for worker in workers:
        os.kill(int(worker), signal.SIGKILL)
    server.stop(signal.SIGKILL)
