"""Jobs across a crash, a full disk, a changed app and the passing of time."""

import shutil
import signal
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import Server, StartupError
from bucketwheel.server.jobs import active_job as run_module
from bucketwheel.server.jobs import store
from bucketwheel.server.jobs.model import BadJob, Unavailable, WrongState
from support.apps import echo_app
from support.jobs import counts, ended, fleet_app, numbered, reaches, run
from support.process import serving
from support.waiting import eventually, stays

KILLED_APP = """
import os, threading
from bucketwheel.server import Accept, App

app = App()
app.login(lambda connection, frame: Accept(frame.decode()))
app.message(lambda device, frame: None)

def steps(name, plan):
    return [(f"{name}:{number}-{step}", {}) for number, step in enumerate(plan.split())]

def act(key):
    with open("calls", "a") as calls:
        calls.write(f"{key}\\n")
    if "hang" in key and not os.path.exists("second-life"):
        threading.Event().wait()
    assert "fail" not in key
    return 1

@app.job(partitions=steps)
def once(key): return act(key)

@app.job(partitions=steps, idempotent=True)
def again(key): return act(key)

@app.job(partitions=steps, combine=lambda results: act("combine:hang") * sum(results))
def summed(key): return act(key)

@app.job
def ping(device): pass
"""


def test_kill_9_in_every_state(tmp_path):
    (tmp_path / "app.py").write_text(KILLED_APP)
    admin = AdminClient(tmp_path / "bucketwheel-data")
    ids = {}

    def calls():
        path = tmp_path / "calls"
        return Counter(path.read_text().split() if path.exists() else [])

    def start(template, name, plan, until, **options):
        job = admin.submit_job(template, {"plan": plan, "name": name}, concurrency=1, **options)
        ids[name] = job["id"]
        eventually(lambda: calls()[until])
        return job["id"]

    def states():
        jobs = {job["id"]: (job["state"], counts(job)) for job in admin.jobs()}
        return {name: jobs[id] for name, id in ids.items()}

    with serving("app.py", cwd=tmp_path) as server:
        start("once", "plain", "ok fail hang ok", "plain:2-hang")
        start("again", "repeatable", "ok hang ok", "repeatable:1-hang")
        start("summed", "combining", "ok ok", "combine:hang")
        admin.stop_job(start("once", "stopped", "hang ok", "stopped:0-hang"))
        admin.cancel_job(start("again", "cancelled", "hang ok", "cancelled:0-hang"))
        start("again", "late", "hang ok", "late:0-hang", expires="1ms")
        start("once", "aborted", "fail ok", "aborted:0-fail", abort_after=1)
        ids["offline"] = admin.submit_job("ping", ids=["m"])["id"]
        ids["expired"] = admin.submit_job("ping", ids=["m"], expires=0)["id"]
        eventually(lambda: all(admin.job(ids[name])["ended_at"] for name in ("aborted", "expired")))
        server.stop(signal.SIGKILL)
    before = calls()
    (tmp_path / "second-life").touch()

    with serving("app.py", cwd=tmp_path):
        expected = {
            "plain": ("failed", {"succeeded": 2, "failed": 1, "interrupted": 1}),
            "repeatable": ("succeeded", {"succeeded": 3}),
            "combining": ("succeeded", {"succeeded": 2}),
            "stopped": ("stopped", {"interrupted": 1, "waiting": 1}),
            "cancelled": ("cancelled", {"interrupted": 1, "cancelled": 1}),
            "late": ("failed", {"expired": 2}),
            "aborted": ("aborted", {"failed": 1, "cancelled": 1}),
            "offline": ("running", {"waiting": 1}),
            "expired": ("failed", {"expired": 1}),
        }
        eventually(lambda: states() == expected)
        went_on = ["plain:3-ok", "repeatable:1-hang", "repeatable:2-ok", "combine:hang"]
        assert calls() - before == Counter(went_on)
        assert admin.job(ids["combining"])["result"] == 2
        admin.restart_job(ids["plain"])
        eventually(lambda: states()["plain"] == ("failed", {"succeeded": 3, "failed": 1}))


def test_a_crash_after_any_commit_repeats_nothing_and_loses_nothing(serve, tmp_path, monkeypatch):
    """The files are copied as a kill would leave them, and a new server takes up each copy."""
    calls, crashes = [], []
    transaction = store.Store.transaction

    @contextmanager
    def copying(self):
        with transaction(self):
            called = set(calls)  # All that a kill just before this commit could have let run.
            crashes[-1:] = [(copy, called) for copy, _ in crashes[-1:]]
            yield
        copy = tmp_path / str(len(crashes))
        shutil.copytree(tmp_path / "live", copy, ignore=shutil.ignore_patterns("*.sock", "*-shm"))
        crashes.append((copy, set(calls)))

    app = fleet_app()

    @app.job(partitions=numbered, combine=sum)
    def work(key):
        calls.append(key)
        assert key != 1 or is_mended
        return key

    with monkeypatch.context() as patch:
        patch.setattr(store.Store, "transaction", copying)
        patch.setattr(run_module, "RETRY_PAUSE_SECONDS", 0)
        is_mended = False
        with Server(app, port=0, data_dir=tmp_path / "live") as server:
            run(server.jobs, "work", {"count": 3}, concurrency=1, retries=1)
            is_mended = True
            server.jobs.restart(1)
            ended(server.jobs, 1)

    seen = set()
    for copy, called in crashes:
        calls.clear()
        with Server(app, port=0, data_dir=copy) as server:
            if not server.jobs.all():
                assert not called
                seen.add("no job")
                continue
            job = ended(server.jobs, 1)
            seen.update(counts(job))
            assert set(calls) & called <= {1}  # Only that one is ever to be tried again.
            if job["state"] == "failed":
                server.jobs.restart(1)
            assert ended(server.jobs, 1)["result"] == 3
    assert seen == {"no job", "succeeded", "failed", "interrupted"}


@pytest.fixture
def app(gate):
    app = fleet_app()

    @app.job(partitions=numbered)
    def held(key):
        gate.wait()

    @app.job
    def ping(device): ...

    return app


def test_nothing_starts_while_the_disk_is_full_and_nothing_is_lost(serve, app, gate, tmp_path):
    @app.job(partitions=numbered)
    def bulky(key):
        gate.wait()
        return "x" * 100_000

    jobs = serve(app, data_dir=tmp_path).server.jobs

    def limit_pages(count):
        jobs._scheduler._scheduler.call(
            lambda: jobs._scheduler._store._db.execute(f"PRAGMA max_page_count = {count}")
        )

    id = jobs.submit("bulky", {"count": 3}, concurrency=1)["id"]
    gate.expect()
    limit_pages(1)
    gate.open()
    reaches(jobs, id, succeeded=1, waiting=2)
    with pytest.raises(Unavailable, match="disk is full"):
        jobs.submit("held", {"count": 1})
    assert stays(lambda: gate.arrivals == 1)
    limit_pages(10**6)
    assert counts(ended(jobs, id)) == {"succeeded": 3}
    assert [len(each["result"]) for each in jobs.partitions(id)] == [100_000] * 3
    assert (gate.arrivals, len(jobs.all())) == (3, 1)


def test_a_newer_format_is_refused(app, tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.db")) as database:
        database.execute(f"PRAGMA user_version = {store.SCHEMA_VERSION + 1}")
    with pytest.raises(StartupError, match=r"jobs\.db has format 3"):
        Server(app, port=0, data_dir=tmp_path).start()


def test_a_job_whose_template_has_gone_ends_and_says_why(serve, app, tmp_path):
    with Server(app, port=0, data_dir=tmp_path) as server:
        server.jobs.submit("ping", ids=["m"])
    del app.jobs["ping"]
    jobs = serve(app, data_dir=tmp_path).server.jobs
    assert counts(jobs.get(1)) == {"expired": 1}
    assert "no job named 'ping'" in jobs.get(1)["error"]
    with pytest.raises(BadJob):
        jobs.restart(1)


def test_a_numbered_connection_is_not_taken_for_one_of_an_earlier_server(serve, tmp_path):
    app = echo_app()

    @app.job
    def reboot(device):
        device.send(b"REBOOT")

    with Server(app, port=0, data_dir=tmp_path) as server:
        server.jobs.submit("reboot", ids=["connection-1"])
    harness = serve(app, data_dir=tmp_path)
    assert harness.connect().ask(b"hello") == b"hello"
    with pytest.raises(WrongState, match="earlier server"):
        harness.server.jobs.restart(1)


def test_only_ended_jobs_are_pruned(serve, app, gate, monkeypatch):
    monkeypatch.setattr(store, "KEEP_SECONDS", 0)
    kept = [1, 4]
    gate.open()
    jobs = serve(app).server.jobs
    jobs.submit("ping", ids=["offline"])
    for _ in range(3):
        run(jobs, "held", {"count": 1})
    assert [job["id"] for job in jobs.all()] == kept
    query = "SELECT DISTINCT job FROM partitions"
    rows = jobs._scheduler._scheduler.call(
        lambda: jobs._scheduler._store._db.execute(query).fetchall()
    )
    assert rows == [(id,) for id in kept]


def test_a_page_of_large_results_reads_only_its_own(serve, monkeypatch):
    monkeypatch.setattr(store, "PAGE_BYTES", 3000)
    app = fleet_app()

    @app.job(partitions=numbered)
    def large(key):
        if key % 5 == 0:
            raise TimeoutError
        return "x" * 1000

    jobs = serve(app).server.jobs
    id = run(jobs, "large", {"count": 20})["id"]
    read, fetched = jobs._scheduler._store._read, []

    def noting(*arguments):
        rows = read(*arguments)
        fetched.append([number for number, *_ in rows])
        return rows

    monkeypatch.setattr(jobs._scheduler._store, "_read", noting)
    assert jobs.page(id)["next"] == 4
    jobs.page(id, 4, "succeeded"), jobs.page(id, 1, "failed"), jobs.page(id, 19)
    assert fetched == [[0, 1, 2, 3], [4, 6, 7], [5, 10, 15], [19]]


def test_a_page_of_jobs_reads_no_further_than_it_must(serve, monkeypatch):
    monkeypatch.setattr(store, "PAGE_BYTES", 1000)
    app = fleet_app()

    @app.job(partitions=numbered, combine="".join)
    def large(key):
        return "x" * 1000

    jobs = serve(app).server.jobs
    for _ in range(10):
        run(jobs, "large", {"count": 1})
    decode, decoded = store.decode_job, []
    monkeypatch.setattr(store, "decode_job", lambda text: decoded.append(text) or decode(text))
    assert [job["id"] for job in jobs.all()] == list(range(1, 11))
    assert len(decoded) < 20  # Each page looks at one more.
