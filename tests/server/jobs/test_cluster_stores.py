"""What a cluster's leader stores, in etcd or in a shared jobs.db, and who may write there."""

import os
import signal
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import Server, StartupError
from bucketwheel.server.cluster.jobs import etcd_store, leader
from bucketwheel.server.cluster.jobs.journal import HEAD_KEY, Journal
from bucketwheel.server.cluster.store import Put, StoreRefused, Transaction, Unreachable
from bucketwheel.server.jobs import store
from bucketwheel.server.jobs.model import LeadershipLost, Unavailable
from bucketwheel.server.jobs.store import Store
from support.jobs import column, counts, ended, fleet_app, numbered, reaches, run
from support.process import serving
from support.waiting import eventually


@pytest.fixture
def calls():
    return []


@pytest.fixture
def app(calls, monkeypatch):
    monkeypatch.setattr(leader, "TICK_SECONDS", 0.02)
    app = fleet_app()

    @app.job
    def ping(device): ...

    @app.job(partitions=numbered)
    def odd_ones_fail(key):
        calls.append(key)
        if key % 2:
            raise TimeoutError(f"{key}\udc80")
        return key

    @app.job(partitions=numbered, combine="".join)
    def noise(key):
        return os.urandom(125_000).hex()

    return app


def keys(cluster, prefix):
    return [each.key for each in cluster.store.run(lambda memory: memory.read(prefix))]


def everything(jobs):
    return [job | {"partitions": list(jobs.partitions(job["id"]))} for job in jobs.all()]


@pytest.mark.parametrize("backend", ["memory", pytest.param("etcd", marks=pytest.mark.slow)])
def test_a_new_leader_finds_everything_as_it_was(app, calls, backend, request, monkeypatch):
    monkeypatch.setattr(etcd_store, "FOLD_KEYS", 4)

    def start(name):
        if backend == "memory":
            return request.getfixturevalue("cluster").add(app, name).server
        return request.getfixturevalue("serve")(app, node_name=name, **settings).server

    settings = request.getfixturevalue("etcd") if backend == "etcd" else {}
    first = start("first")
    assert len(run(first.jobs, "noise", {"count": 9})["result"]) == 2_250_000
    run(first.jobs, "odd_ones_fail", {"count": 20}, concurrency=1, abort_after=5)
    first.jobs.cancel(first.jobs.submit("ping", ids=range(1100))["id"])
    first.jobs.stop(first.jobs.submit("ping", ids=["lone\udc80"])["id"])
    before = everything(first.jobs)
    assert first.stop()

    jobs = start("second").jobs
    assert everything(jobs) == before
    calls.clear()
    jobs.restart(2)
    assert counts(ended(jobs, 2))["succeeded"] >= 5
    assert not {0, 2, 4, 6, 8} & set(calls)
    assert jobs.submit("ping", ids=["m"])["id"] == 5


def test_a_slow_job_s_keys_are_folded_and_go_when_it_is_pruned(cluster, app, monkeypatch):
    monkeypatch.setattr(store, "KEEP_SECONDS", 0)
    monkeypatch.setattr(etcd_store, "FOLD_KEYS", 10)
    jobs = cluster.add(app).server.jobs
    run(jobs, "odd_ones_fail", {"count": 30}, concurrency=1)
    assert len(keys(cluster, etcd_store.LOGS)) < 20
    jobs.submit("ping", ids=["m"])
    assert len(keys(cluster, etcd_store.LOGS) + keys(cluster, etcd_store.RECORDS)) == 2


def test_a_log_of_many_keys_is_read_to_its_end(cluster, app, monkeypatch):
    monkeypatch.setattr(etcd_store, "VALUE_BYTES", 1)
    monkeypatch.setattr(etcd_store, "FOLD_BYTES", 1)
    first = cluster.add(app).server
    for total in 100, 201:
        first.jobs.submit("ping", ids=range(total))
    assert first.stop()
    assert column(cluster.add(app).server.jobs.all(), "total") == [100, 201]


def test_a_new_leader_reads_large_results_a_few_at_a_time(cluster, app, monkeypatch):
    monkeypatch.setattr(etcd_store, "VALUE_BYTES", 50_000)
    first = cluster.add(app).server
    for count in 20, 6, 6:
        run(first.jobs, "noise", {"count": count}, concurrency=1)
    before = everything(first.jobs)
    assert first.stop()
    read, sizes = Journal.read, []

    def measuring(journal, prefix):
        entries = read(journal, prefix)
        sizes.append(sum(len(each.value) for each in entries))
        return entries

    monkeypatch.setattr(Journal, "read", measuring)
    jobs = cluster.add(app).server.jobs
    assert everything(jobs) == before
    assert max(sizes) < 1_600_000  # Ten partitions' results, or one job's.
    monkeypatch.setattr(store, "KEEP_SECONDS", 0)
    jobs.submit("ping", ids=["m"])
    assert not keys(cluster, etcd_store.RESULTS)


def test_jobs_cannot_fill_etcd(cluster, app, monkeypatch):
    monkeypatch.setattr(etcd_store, "MAX_STORED_BYTES", 200_000)
    jobs = cluster.add(app).server.jobs
    run(jobs, "odd_ones_fail", {"count": 1})
    id = jobs.submit("noise", {"count": 9}, concurrency=1)["id"]
    reaches(jobs, id, succeeded=2, waiting=7)
    with pytest.raises(Unavailable, match="Cancel one"):
        jobs.submit("ping", ids=["m"])
    assert column(jobs.all(), "id") == [id]
    jobs.cancel(id)
    assert run(jobs, "odd_ones_fail", {"count": 1})["state"] == "succeeded"


@pytest.mark.parametrize("fault", ["answer lost", "request lost", "refused once written"])
def test_a_write_in_doubt_repeats_nothing_and_loses_nothing(cluster, app, calls, fault):
    node = cluster.add(app)
    transact, writes = node.link.transact, Counter()

    async def faulty(transactions):
        writes["all"] += any(HEAD_KEY in each.expect for each in transactions)
        if writes["all"] not in (5, 8) or HEAD_KEY not in transactions[0].expect:
            return await transact(transactions)
        if fault != "request lost":
            await transact(transactions)
        raise StoreRefused("full") if fault == "refused once written" else Unreachable("lost")

    node.server.jobs.all()
    node.link.transact = faulty
    job = run(node.server.jobs, "odd_ones_fail", {"count": 4}, concurrency=1)
    assert (counts(job), sorted(calls)) == ({"succeeded": 2, "failed": 2}, [0, 1, 2, 3])
    assert writes["all"] > 8


def test_a_deposed_leader_cannot_write_to_etcd_whatever_it_believes(cluster):
    old = cluster.add(fleet_app())
    journal = Journal(old.node, eventually(lambda: old.node.term))
    journal.write([[Put("jobs/test", b"")]])
    transact = old.link.transact

    async def late(transactions):
        if HEAD_KEY in transactions[0].expect:
            await old.link.revoke(old.node.lease.id)
        return await transact(transactions)

    old.link.transact = late
    with pytest.raises(LeadershipLost):
        journal.write([[Put("jobs/test-late", b"")]])
    assert keys(cluster, "jobs/test") == ["jobs/test"]


def test_a_deposed_leader_cannot_write_to_the_folder_whatever_it_believes(tmp_path):
    with closing(Store(tmp_path, is_leading=lambda: True)) as old:
        assert old.add_draft() == 1
        with pytest.raises(LeadershipLost):
            Store(
                tmp_path, is_leading=lambda: False
            )  # Frozen before it began: it supersedes nobody.
        assert old.add_draft() == 2
        with closing(Store(tmp_path, is_leading=lambda: True)) as new:
            with pytest.raises(LeadershipLost):
                old.add_draft()
            assert new.add_draft() == 3


def test_a_newer_format_in_etcd_is_refused(cluster, app):
    cluster.store.run(
        lambda memory: memory.transact([Transaction({}, [Put(HEAD_KEY, b'{"version": 2}')])])
    )
    with pytest.raises(StartupError, match="jobs have format 2"):
        cluster.add(app)


def test_unended_jobs_in_the_folder_are_not_left_behind_in_silence(cluster, app, tmp_path):
    with Server(app, port=0, data_dir=tmp_path) as server:
        server.jobs.submit("ping", ids=["m"])
    with pytest.raises(StartupError, match=r"jobs that have not ended \(1\)"):
        cluster.add(app, data_dir=tmp_path)
    with Server(app, port=0, data_dir=tmp_path) as server:
        server.jobs.cancel(1)
    assert cluster.add(app, data_dir=tmp_path).server.jobs.all() == []


WORKER_APP = """
import os, time
from bucketwheel.server import Accept, App

app = App()
app.login(lambda connection, frame: Accept(frame.decode()))
app.message(lambda device, frame: None)

@app.job(partitions=lambda count: ((n, {}) for n in range(int(count))), combine=len)
def work(key):
    with open("calls", "a") as calls:
        calls.write(f"{key} {os.getpid()}\\n")
    time.sleep(0.02)

@app.job
def ping(device): pass
"""


@pytest.mark.slow
def test_one_folder_serves_a_single_server_then_workers_through_sighup_and_back(tmp_path):
    (tmp_path / "app.py").write_text(WORKER_APP)
    admin = AdminClient(tmp_path / "bucketwheel-data")

    def calls():
        path = tmp_path / "calls"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def pids():
        return {call[1] for call in calls()}

    with serving("app.py", cwd=tmp_path) as server:
        id = admin.submit_job("work", {"count": "15000"}, concurrency=4)["id"]
        eventually(calls)
        assert server.stop() == 0
    with serving("app.py", "--processes", 2, cwd=tmp_path) as server:
        eventually(lambda: len(pids()) == 3)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: len(pids()) == 5)
        assert admin.submit_job("ping", ids=["m"])["id"] == 2
        assert server.stop() == 0
    with serving("app.py", cwd=tmp_path):
        admin.stop_job(id)
        eventually(lambda: not admin.job(id)["counts"]["running"])
        ran = [call[0] for call in calls()]
        assert len(ran) == len(set(ran))
        assert counts(admin.job(id)) == {"succeeded": len(ran), "waiting": 15000 - len(ran)}
        assert counts(admin.job(2)) == {"waiting": 1}
    with closing(sqlite3.connect(tmp_path / "bucketwheel-data" / "jobs.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
