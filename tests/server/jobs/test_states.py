"""Every change of state of a partition and of a job, in a running server."""

import threading
import time

import pytest

from bucketwheel.server.jobs import active_job as run_module
from bucketwheel.server.jobs.model import Unavailable, WrongState
from support.jobs import column, counts, ended, fleet_app, numbered, reaches, run
from support.waiting import PATIENCE, eventually, stays


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(run_module, "RETRY_PAUSE_SECONDS", 0)


@pytest.fixture
def calls():
    return []


@pytest.fixture
def app(gate, calls):
    app = fleet_app()

    @app.job
    def ping(device):
        return device.ask(b"PING", timeout=PATIENCE)

    @app.job(partitions=numbered)
    def held(key):
        calls.append(key)
        gate.wait()

    @app.job(partitions=numbered, combine=sum)
    def odd_ones_fail_once(key):
        calls.append(key)
        if key % 2 and calls.count(key) == 1:
            raise ValueError(key)
        return key

    return app


def test_a_partition_waits_for_its_device_runs_and_succeeds(serve, app):
    harness = serve(app)
    jobs = harness.server.jobs
    id = jobs.submit("ping", ids=["m"])["id"]
    assert stays(lambda: counts(jobs.get(id)) == {"waiting": 1})
    peer = harness.log_in("m")
    assert peer.read_line() == b"PING"
    assert counts(jobs.get(id)) == {"running": 1}
    peer.send_lines(b"PONG")
    assert ended(jobs, id)["state"] == "succeeded"
    assert list(jobs.partitions(id)) == [
        {"key": "m", "state": "succeeded", "result": "PONG", "error": None}
    ]


def test_offline_devices_hold_no_thread_and_block_nobody(serve, app):
    harness = serve(app, job_threads=1)
    peer = harness.log_in("last")
    id = harness.server.jobs.submit("ping", ids=[*range(3000), "last"])["id"]
    assert peer.read_line() == b"PING"
    peer.send_lines(b"PONG")
    reaches(harness.server.jobs, id, waiting=3000, succeeded=1)


def test_only_restart_revives_an_expired_partition(serve, app):
    harness = serve(app)
    jobs = harness.server.jobs
    job = run(jobs, "ping", ids=["m"], expires="10ms")
    assert (job["state"], counts(job)) == ("failed", {"expired": 1})
    peer = harness.log_in("m")
    with pytest.raises(WrongState, match="restart"):
        jobs.resume(job["id"])
    assert peer.hears_nothing()
    jobs.restart(job["id"])
    assert peer.read_line() == b"PING"


def test_a_device_that_leaves_before_its_turn_is_waited_for(serve, app):
    harness = serve(app)
    first, second = harness.log_in("a"), harness.log_in("b")
    id = harness.server.jobs.submit("ping", ids=["a", "b"], concurrency=1)["id"]
    assert first.read_line() == b"PING"
    second.close()
    harness.expect(offline_devices=1)
    first.send_lines(b"PONG")
    reaches(harness.server.jobs, id, succeeded=1, waiting=1)
    assert harness.log_in("b").read_line() == b"PING"


def test_a_command_that_was_never_sent_stays_waiting(serve, app, gate):
    @app.job
    def second(device):
        gate.wait()
        return device.ask(b"SECOND", timeout=PATIENCE)

    harness = serve(app)
    jobs, peer = harness.server.jobs, harness.log_in("m")
    first = jobs.submit("ping", ids=["m"])["id"]
    assert peer.read_line() == b"PING"
    id = jobs.submit("second", ids=["m"], now=True)["id"]
    gate.expect()
    gate.open()
    peer.close()
    assert counts(ended(jobs, first)) == {"failed": 1}
    reaches(jobs, id, waiting=1)
    peer = harness.log_in("m")
    assert peer.read_line() == b"SECOND"
    peer.send_lines(b"done")
    assert ended(jobs, id)["state"] == "succeeded"
    assert list(jobs.partitions(id)) == [
        {"key": "m", "state": "succeeded", "result": "done", "error": None}
    ]


def test_a_command_behind_a_long_ask_waits_until_it_is_sent_or_expires(serve, app, calls):
    @app.job
    def impatient(device):
        calls.append(device.id)
        return device.ask(b"SECOND", timeout=0.01)

    harness = serve(app)
    jobs, peer = harness.server.jobs, harness.log_in("m")
    jobs.submit("ping", ids=["m"])
    assert peer.read_line() == b"PING"
    assert counts(run(jobs, "impatient", ids=["m"], expires="30ms", now=True)) == {"expired": 1}
    calls.clear()
    id = jobs.submit("impatient", ids=["m"], now=True)["id"]
    eventually(lambda: len(calls) > 1)
    peer.send_lines(b"PONG")
    assert peer.read_line() == b"SECOND"
    assert counts(ended(jobs, id)) == {"failed": 1}  # It was sent this time, and not answered.


@pytest.mark.parametrize(
    ("first", "state"),
    [
        (lambda device, server: None, "waiting"),
        (lambda device, server: device.send(b"GO"), "failed"),
        (lambda device, server: device.connection.send(b"GO"), "failed"),
        (lambda device, server: server.device("gone").send(b"GO"), "failed"),
    ],
)
def test_a_partition_waits_again_only_for_its_own_device_and_if_it_sent_nothing(
    serve, app, calls, first, state
):
    @app.job
    def interrupted(device):
        calls.append(device.id)
        first(device, harness.server)
        device.close()
        eventually(lambda: not device.online)
        device.send(b"LAST")

    harness = serve(app)
    harness.log_in("gone").close()
    harness.expect(offline_devices=1)
    harness.log_in("m")
    id = harness.server.jobs.submit("interrupted", ids=["m"])["id"]
    eventually(lambda: calls)
    reaches(harness.server.jobs, id, **{state: 1})


def test_a_result_that_cannot_be_kept_fails_and_is_not_retried(serve, app, calls):
    @app.job(partitions=numbered, idempotent=True)
    def huge(key):
        calls.append(key)
        return "x" * 2**20

    job = run(serve(app).server.jobs, "huge", {"count": 1}, retries=2)
    assert (job["state"], counts(job), calls) == ("failed", {"failed": 1}, [0])


def test_partitions_for_devices_reuse_idle_threads(serve, app):
    @app.job
    def where(device):
        return threading.current_thread().name

    harness = serve(app)
    ids = [f"m{number}" for number in range(20)]
    for id in ids:
        harness.log_in(id)
    job = run(harness.server.jobs, "where", ids=ids, concurrency=1)
    assert len(set(column(job["partitions"], "result"))) < 10


def test_restart_runs_only_what_failed(serve, app, calls):
    jobs = serve(app).server.jobs
    job = run(jobs, "odd_ones_fail_once", {"count": 4})
    assert column(job["partitions"], "error") == [None, "ValueError: 1", None, "ValueError: 3"]
    assert (job["state"], job["result"]) == ("failed", None)
    jobs.restart(job["id"])
    assert ended(jobs, job["id"])["result"] == 6
    assert sorted(calls) == [0, 1, 1, 2, 3, 3]
    for action in jobs.restart, jobs.cancel, jobs.stop, jobs.resume:
        with pytest.raises(WrongState, match="succeeded"):
            action(job["id"])


def test_stop_starts_nothing_more_until_resume(serve, app, gate, calls):
    jobs = serve(app).server.jobs
    id = jobs.submit("held", {"count": 5}, concurrency=2)["id"]
    gate.expect(2)
    assert jobs.stop(id)["state"] == "stopped"
    gate.open()
    reaches(jobs, id, succeeded=2, waiting=3)
    assert stays(lambda: len(calls) == 2)
    jobs.resume(id)
    assert ended(jobs, id)["state"] == "succeeded"
    assert sorted(calls) == [0, 1, 2, 3, 4]


def test_cancel_is_final_even_for_what_is_queued_for_a_thread(serve, app, gate, calls):
    jobs = serve(app, job_threads=1).server.jobs
    first = jobs.submit("held", {"count": 3})["id"]
    gate.expect()
    second = jobs.submit("held", {"count": 3})["id"]
    assert counts(jobs.cancel(first)) == {"running": 1, "cancelled": 2}
    jobs.cancel(second)
    gate.open()
    assert counts(ended(jobs, first)) == {"succeeded": 1, "cancelled": 2}
    assert ended(jobs, second)["state"] == "cancelled"
    for action in jobs.restart, jobs.resume:
        with pytest.raises(WrongState, match="cancelled"):
            action(first)
    assert stays(lambda: calls == [0])


@pytest.mark.parametrize("abort_after", ["10%", 2])
def test_too_many_failures_abort_the_rest(serve, app, abort_after):
    jobs = serve(app).server.jobs
    job = run(jobs, "odd_ones_fail_once", {"count": 20}, concurrency=1, abort_after=abort_after)
    assert (job["state"], counts(job)) == (
        "aborted",
        {"succeeded": 2, "failed": 2, "cancelled": 16},
    )
    jobs.restart(job["id"])
    assert counts(ended(jobs, job["id"])) == {"succeeded": 6, "failed": 2, "cancelled": 12}


@pytest.mark.parametrize(
    ("sends", "idempotent", "tries"),
    [("nothing", False, 3), ("itself", False, 1), ("in a turn", False, 1), ("itself", True, 3)],
)
def test_a_command_is_sent_again_only_if_idempotent(serve, app, calls, sends, idempotent, tries):
    @app.job(idempotent=idempotent)
    def fails(device):
        calls.append(device.id)
        if sends == "itself":
            device.send(b"GO")
        elif sends == "in a turn":
            device.call(lambda: device.send(b"GO"))
        raise TimeoutError

    harness = serve(app)
    harness.log_in("m")
    assert counts(run(harness.server.jobs, "fails", ids=["m"], retries=2)) == {"failed": 1}
    assert len(calls) == tries


def test_a_retry_that_succeeds_clears_the_error(serve, app):
    job = run(serve(app).server.jobs, "odd_ones_fail_once", {"count": 2}, retries=1)
    assert (job["result"], column(job["partitions"], "error")) == (1, [None, None])


def test_rate_spaces_the_starts(serve, app, gate):
    gate.open()
    jobs = serve(app).server.jobs
    began = time.monotonic()
    run(jobs, "held", {"count": 11}, rate=50)
    assert time.monotonic() - began >= 0.2


def test_a_stopping_server_lets_running_partitions_hear_their_answers(serve, app, tmp_path):
    harness = serve(app, data_dir=tmp_path)
    first, second = harness.log_in("a"), harness.log_in("b")
    id = harness.server.jobs.submit("ping", ids=["a", "b"], concurrency=1)["id"]
    assert first.read_line() == b"PING"
    harness.request_stop()
    with pytest.raises(Unavailable):
        harness.server.jobs.submit("ping", ids=["a"])
    first.send_lines(b"PONG")
    assert second.read_to_end() == b""
    first.close()
    second.close()
    assert harness.wait()
    job = serve(app, data_dir=tmp_path).server.jobs.get(id)
    assert counts(job) == {"succeeded": 1, "waiting": 1}


def test_a_partition_that_outlasts_the_drain_is_interrupted(serve, app, gate, tmp_path):
    harness = serve(app, data_dir=tmp_path, drain_timeout=0.05)
    id = harness.server.jobs.submit("held", {"count": 1})["id"]
    gate.expect()
    harness.request_stop()
    assert not harness.wait()
    assert counts(serve(app, data_dir=tmp_path).server.jobs.get(id)) == {"interrupted": 1}


def test_a_key_keeps_its_thread_and_a_slow_one_holds_up_no_other(serve, app, gate):
    threads = {}

    def keys():
        return [("slow", {})] * 500 + [(number % 5, {}) for number in range(100)]

    @app.job(partitions=keys)
    def warm(key):
        threads.setdefault(key, set()).add(threading.get_ident())
        if key == "slow":
            gate.wait()

    jobs = serve(app, job_threads=4).server.jobs
    id = jobs.submit("warm")["id"]
    reaches(jobs, id, succeeded=100, running=1, waiting=499)
    gate.open()
    ended(jobs, id)
    run(jobs, "warm")
    assert [len(each) for each in threads.values()] == [1] * 6


def test_the_dispatch_hook_chooses_the_place(serve, app):
    @app.job(partitions=numbered)
    def where(key):
        return threading.current_thread().name

    app.dispatch(lambda name, key, places: [places[-1], places[1], places[-1], 99][key])
    job = run(serve(app, job_threads=3).server.jobs, "where", {"count": 4})
    names = ["bucketwheel-job-2", "bucketwheel-job-1", "bucketwheel-job-2", None]
    assert column(job["partitions"], "result") == names
    assert "not 99" in job["partitions"][3]["error"]


def test_a_long_job_shares_the_threads_with_a_later_one(serve, app, calls):
    @app.job(partitions=numbered)
    def long(key):
        calls.append("long")
        time.sleep(0.001)

    jobs = serve(app, job_threads=2).server.jobs
    id = jobs.submit("long", {"count": 20_000})["id"]
    eventually(lambda: calls)
    assert run(jobs, "odd_ones_fail_once", {"count": 1})["state"] == "succeeded"
    assert jobs.get(id)["state"] == "running"
