import math
import threading
from collections import Counter
from typing import NamedTuple

import pytest

from bucketwheel.server import App, StartupError
from bucketwheel.server.jobs.polling import Timetable
from support.apps import app_with_login, echo
from support.waiting import eventually


class Device(NamedTuple):
    id: str


def timetable_of(period, count):
    timetable = Timetable(period)
    for number in range(count):
        timetable.add(Device(f"meter-{number}"))
    return timetable


@pytest.mark.parametrize(("period", "slots"), [(0.25, 1), (2.5, 3), (60, 60)])
def test_a_device_keeps_its_moment_when_it_comes_back(period, slots):
    def moments(first):
        return [due for slot in range(first, first + slots) for due, _ in timetable.plan(slot)]

    timetable = timetable_of(period, 1)
    [before] = moments(7)
    timetable.discard(Device("meter-0"))
    assert not moments(7)
    for _ in range(2):
        timetable.add(Device("meter-0"))
    assert moments(7 + slots) == [pytest.approx(before + period)]


def test_each_device_is_due_once_a_period_and_the_fleet_is_spread_over_it():
    timetable = timetable_of(10, 1000)
    seconds = [timetable.plan(1234 + second) for second in range(20)]
    assert all(65 < len(runs) < 135 and runs == sorted(runs) for runs in seconds)
    ids = [device.id for runs in seconds for _, device in runs]
    assert ids[:1000] == ids[1000:]
    assert len(set(ids)) == 1000


def test_a_stuck_run_is_not_overlapped_and_holds_up_nothing_else(serve, gate):
    app, runs = app_with_login(), Counter()
    echo(app)

    @app.every(0.005)
    def poll(device):
        runs[device.id] += 1
        if device.id == "stuck":
            gate.wait()

    server = serve(app)
    stuck = server.log_in("stuck")
    gate.expect()
    server.log_in("other")
    eventually(lambda: runs["other"] > 5)
    assert (runs["stuck"], stuck.ask(b"telemetry")) == (1, b"telemetry")
    gate.open()
    eventually(lambda: runs["stuck"] > 1)


def test_polling_one_device_reuses_an_idle_thread(serve):
    app, threads = app_with_login(), []
    echo(app)
    app.every(0.002)(lambda device: threads.append(threading.get_ident()))
    serve(app).log_in("d")
    eventually(lambda: len(threads) >= 30)
    assert len(set(threads)) < 10  # A run can fall due just before the last one's thread is idle.


def test_polling_outlives_a_failure_and_pauses_while_a_device_is_offline(serve, caplog):
    app, runs = app_with_login(), Counter()
    echo(app)

    @app.every(0.005)
    def poll(device):
        runs[device.id] += 1
        raise ValueError("a bug")

    server = serve(app, job_threads=1)
    peer = server.log_in("d")
    server.log_in("clock")
    eventually(lambda: runs["d"] > 1)
    assert "poll: failed for 'd'" in caplog.text
    peer.finish()
    server.expect(connections=1)

    def after_some_periods():
        ticks = runs["clock"]
        eventually(lambda: runs["clock"] > ticks + 2)
        return runs["d"]

    before = after_some_periods()
    assert after_some_periods() == before
    server.log_in("d")
    eventually(lambda: runs["d"] > before)


@pytest.mark.parametrize("seconds", [0, -1, math.nan, math.inf, "5", True, print])
def test_a_meaningless_period_is_refused(seconds):
    with pytest.raises(StartupError, match=r"@app\.every\(60\)"):
        App().every(seconds)


def test_a_function_that_takes_no_device_is_refused():
    with pytest.raises(StartupError, match=r"must take \(device\)"):
        App().every(1)(lambda: None)
