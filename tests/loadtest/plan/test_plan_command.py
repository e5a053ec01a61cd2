import json
import sys

import pytest
from pytest import approx

from bucketwheel.__main__ import main
from bucketwheel.loadtest.plan import observing
from bucketwheel.loadtest.plan.model import NoAnswer
from support.apps import echo_app
from support.process import run
from support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:Cyclopts application invoked without tokens")

RATES = "--arrival-rate 30 --service-time 20ms"


@pytest.fixture
def plan(monkeypatch, capsys, tmp_path):
    """plan(flags) returns the exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for name in "BUCKETWHEEL_DATA_DIR", "BUCKETWHEEL_ADMIN_TOKEN":
        monkeypatch.delenv(name, raising=False)

    def plan(flags):
        monkeypatch.setattr(sys, "argv", ["bucketwheel", "plan", *flags.split()])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return plan


def test_json_is_all_of_stdout(tmp_path):
    flags = "--arrival-rate 3 --service-time 500ms --capacity 5 --target-drop 9%"
    done = run("plan", *flags.split(), "--json", cwd=tmp_path)
    answer = json.loads(done.stdout)
    assert (done.returncode, done.stderr, answer["model"]) == (0, "", "M/M/2/5")
    assert answer["mean_wait"] == approx(0.230857, abs=1e-6)


@pytest.mark.parametrize("time", ["20ms", "0.02", ".02s", "2e-2", "20MS", "20000us"])
def test_the_table_for_each_way_to_write_a_time(plan, time):
    status, out, _ = plan(f"--arrival-rate 30 --service-time {time}")
    assert status == 0
    assert "Mean time         50 ms\n" in out


def test_it_says_when_more_threads_cannot_help(plan):
    assert "than 4 cannot help" in plan(f"{RATES} --cpu-share 25% --threads 8 --json")[1]
    assert "cannot help" not in plan(f"{RATES} --cpu-share 25% --threads 3 --json")[1]


@pytest.mark.parametrize("gil", ["", "--threads 64 --cpu-share 1"])
def test_overload_is_explained(plan, gil):
    status, out, err = plan(f"--arrival-rate 50 --service-time 20ms --json {gil}")
    assert (status, out) == (1, "")
    assert "overloaded" in err
    assert ("GIL" if gil else "at least 2 threads") in err


@pytest.mark.parametrize(
    ("flag", "values"),
    {
        "arrival-rate": "0 -1 nan inf 1e999 fast 3ms 1,5",
        "service-time": "0 -20ms nan inf 1e-999 20kg ms",
        "threads": "0 -1 1.5 1e7 many",
        "capacity": "0 -1 2.5 1e13 inf",
        "cpu-share": "-0.1 1.1 101% nan",
        "target-p99": "-1 nan 1e999 soon",
        "target-drop": "0 1 -1 5 100% nan",
    }.items(),
)
def test_a_meaningless_value_is_named(plan, flag, values):
    for value in values.split():
        flags = {"arrival-rate": 30, "service-time": 0.02, flag: value}
        status, out, err = plan(" ".join(f"--{name}={text}" for name, text in flags.items()))
        assert (status, out) == (2, ""), value
        assert "must be" in err
        assert flag.split("-")[-1] in err


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--arrival-rate 3", 2, "--service-time"),
        (f"{RATES} --threads 4 --capacity 3", 2, "counts those in service"),
        (f"{RATES} --threads 4 --target-p99 1", 2, "either"),
        (f"{RATES} --data-dir here", 2, "need --from-server"),
        ("--from-server --watch 0", 2, "--watch must be"),
        ("--from-server", 1, "No server is running"),
        ("--from-server --admin http://127.0.0.1:1 --token-file none", 1, "admin token"),
    ],
)
def test_flags_that_do_not_fit(plan, flags, status, cause):
    ended, out, err = plan(flags)
    assert (ended, out) == (status, "")
    assert cause in err


@pytest.mark.parametrize("by_port", [False, True])
def test_from_a_real_server(plan, serve, tmp_path, monkeypatch, by_port):
    server = serve(echo_app(), data_dir=tmp_path / "data", admin_port=0, threads=7)
    flags = "--from-server --json --data-dir data --capacity 50"
    flags += f" --admin {server.server.admin_url}" * by_port
    assert "no frame yet" in plan(f"{flags} --watch 1ms")[2]

    def observe_under_load(admin, seconds):
        before, peer = admin.status(), server.connect()
        for _ in range(20):
            peer.ask(b"x")
        eventually(lambda: admin.status()["handler_calls"] == before["handler_calls"] + 20)
        return observing.between(before, admin.status())

    with monkeypatch.context() as patch:
        patch.setattr("bucketwheel.loadtest.plan.command.observe", observe_under_load)
        answer = json.loads(plan(flags)[1])
    assert answer["threads"] == 7
    assert "handled 20 frames" in answer["notes"][0]

    answer = json.loads(plan(f"{flags} --watch 1ms --arrival-rate 5 --threads 2")[1])
    assert (answer["arrival_rate"], answer["threads"], answer["cpu_share"]) == (5, 2, 0)
    assert "since it started" in answer["notes"][0]


def status(*counters, **others):
    usual = {"pid": 1, "threads": 64, "table_depth": 0, "paused_connections": 0}
    return dict(zip(observing.COUNTERS, counters, strict=True)) | usual | others


def test_rates_are_those_of_the_watch_and_not_of_the_idle_time_before():
    seen = observing.between(status(1000, 10, 1, 5), status(1004, 410, 9, 7))
    assert (seen.arrival_rate, seen.service_time, seen.cpu_share) == (100, 0.02, 0.25)
    assert len(seen.notes) == 1


def test_a_backlog_and_a_restart_are_noticed():
    behind = status(1, 0, 0, 0, table_depth=9), status(2, 500, 1, 2, paused_connections=1)
    assert "falling behind" in observing.between(*behind).notes[-1]
    with pytest.raises(NoAnswer, match="restarted"):
        observing.between(status(1, 0, 0, 0), status(2, 500, 1, 1, pid=2))
