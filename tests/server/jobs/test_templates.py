"""Parameters, partitions, results, and what is refused before anything starts."""

from dataclasses import dataclass

import pytest

from bucketwheel.server import App, StartupError
from bucketwheel.server.jobs import service
from bucketwheel.server.jobs.model import BadJob, NoSuchJob
from support.jobs import column, counts, fleet_app, numbered, run


@pytest.fixture
def harness(serve):
    app = fleet_app()

    @app.job
    def typed(device, n: int, x: float = 1.5, on: bool = False, raw: bytes = b"", note="-"):
        return repr((n, x, on, raw, note))

    def ranges(records: int, size: int = 10):
        if records < 0:
            yield from ((n, {"first": 0, "last": 0}) for n in range(1500))
            raise KeyError("no such month")
        for first in range(0, records, size):
            yield f"from-{first}", {"first": first, "last": min(first + size, records)}

    @app.job(partitions=ranges, combine=sum)
    def total(first: int, last: int, scale: int = 1):
        return scale * sum(range(first, last))

    harness = serve(app)
    for name in "meter-1", "meter-2", "tracker-1":
        harness.log_in(name)
    harness.expect(devices=3)
    harness.server.device("meter-2").group = harness.server.device("tracker-1").group = 7
    return harness


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ({"n": "3"}, (3, 1.5, False, b"", "-")),
        (
            {"n": "-3", "x": "2", "on": "True", "raw": "né", "note": "7"},
            (-3, 2.0, True, "né".encode(), "7"),
        ),
        ({"n": 3, "on": "false"}, (3, 1.5, False, b"", "-")),
    ],
)
def test_parameters_take_their_declared_types(harness, given, seen):
    job = run(harness.server.jobs, "typed", given, devices="meter-1")
    assert column(job["partitions"], "result") == [repr(seen)]


@pytest.mark.parametrize(
    ("choice", "keys"),
    [
        ({"devices": "meter-*"}, ["meter-1", "meter-2"]),
        ({"group": "7"}, ["meter-2", "tracker-1"]),
        ({"devices": "meter-*", "group": "7"}, ["meter-2"]),
        ({"ids": ["tracker-1", "meter-1", "tracker-1"]}, ["tracker-1", "meter-1"]),
    ],
)
def test_devices_are_chosen(harness, choice, keys):
    job = run(harness.server.jobs, "typed", {"n": 1}, **choice)
    assert column(job["partitions"], "key") == keys


def test_a_template_brings_its_own_partitions_and_combines_them(harness):
    job = run(harness.server.jobs, "total", {"records": "4505", "scale": "2"})
    assert (job["state"], job["total"], job["result"]) == ("succeeded", 451, 4505 * 4504)


@pytest.mark.parametrize(
    ("name", "given", "options", "cause"),
    [
        ("typd", {}, {}, "no job named 'typd'. Did you mean typed?"),
        ("typed", {}, {"devices": "*"}, "needs n="),
        ("typed", {"n": "1.5"}, {"devices": "*"}, "n must be a whole number, not '1.5'"),
        ("typed", {"n": "1", "x": "nan"}, {"devices": "*"}, "x must be a finite number"),
        ("typed", {"n": "1", "on": "maybe"}, {"devices": "*"}, "on must be true or false"),
        ("typed", {"n": "1", "nite": "x"}, {"devices": "*"}, "Did you mean note?"),
        ("typed", {"n": "1"}, {}, "Choose devices"),
        ("typed", {"n": "1"}, {"devices": "pump-*"}, "No device matches 'pump-*'"),
        ("typed", {"n": "1"}, {"group": "None"}, "No device is in the group 'None'"),
        ("typed", {"n": "1"}, {"ids": []}, "matches no device"),
        ("typed", {"n": "1"}, {"ids": ["a"], "devices": "*"}, "--ids alone"),
        ("typed", {"n": "1"}, {"devices": "*", "rate": "0"}, "--rate"),
        ("typed", {"n": "1"}, {"devices": "*", "concurrency": 0}, "--concurrency"),
        ("typed", {"n": "1"}, {"devices": "*", "abort_after": "101%"}, "--abort-after"),
        ("typed", {"n": "1"}, {"devices": "*", "expires": "soon"}, "--expires"),
        ("total", {"records": "5"}, {"devices": "*"}, "takes no choice of devices"),
        ("total", {"records": "0"}, {}, "made no partitions"),
        ("total", {"records": "-1"}, {}, "raised KeyError('no such month')"),
        ("total", {"records": "5", "first": "1"}, {}, "first cannot be given"),
        ("total", {"records": "5", "scale": "big"}, {}, "scale must be a whole number"),
        ("total", {"records": str(10**12)}, {}, "may have 2,000 partitions"),
    ],
)
def test_a_bad_submission_leaves_no_job(harness, monkeypatch, name, given, options, cause):
    monkeypatch.setattr(service, "MAX_PARTITIONS", 2000)
    with pytest.raises(BadJob) as refusal:
        harness.server.jobs.submit(name, given, **options)
    assert cause in str(refusal.value)
    assert harness.server.jobs.all() == []


@dataclass
class Reading:
    raw: bytes


@pytest.mark.parametrize("combine", [None, list])
def test_no_result_or_exception_wedges_a_job(serve, combine):
    cycle = []
    cycle.append(cycle)
    kept = [b"ok\xff", Reading(b"x"), "lone\udc80", (1, {2})]
    not_kept = [object(), float("nan"), "x" * 2**20, cycle, {(1, 2): 3}]
    app = fleet_app()

    @app.job(partitions=numbered, combine=combine)
    def odd(key):
        if key == 9:
            raise SystemExit("bye")
        return (kept + not_kept)[key]

    job = run(serve(app).server.jobs, "odd", {"count": 10})
    partitions = job["partitions"]
    assert column(partitions[:4], "result") == ["ok\\xff", {"raw": "x"}, "lone\udc80", [1, [2]]]
    for each in partitions[4:9]:
        assert each["state"] == "failed"
        assert each["error"].startswith("result not kept: ")
    assert (partitions[9]["state"], partitions[9]["error"]) == ("failed", "SystemExit: bye")
    assert (job["state"], job["result"]) == ("failed", None)


def test_a_failed_combine_fails_the_job_and_keeps_the_partitions(serve):
    app = fleet_app()

    @app.job(partitions=numbered, combine=lambda results: results[-1] / results[0])
    def ratio(key):
        return key

    job = run(serve(app).server.jobs, "ratio", {"count": 2})
    assert (job["state"], counts(job)) == ("failed", {"succeeded": 2})
    assert "ZeroDivisionError" in job["error"]


def test_a_template_that_cannot_work_is_refused():
    async def waits(device): ...
    def no_device(): ...
    def unnamed(device, *values): ...
    def fine(device): ...

    app = App()
    assert app.job(fine) is fine
    causes = {waits: "async", no_device: "device first", unnamed: "by name", fine: "two jobs"}
    for function, cause in causes.items():
        with pytest.raises(StartupError, match=cause):
            app.job(function)


def test_an_app_without_jobs_makes_no_database(serve, tmp_path):
    jobs = serve(fleet_app(), data_dir=tmp_path).server.jobs
    assert jobs.all() == []
    with pytest.raises(NoSuchJob):
        jobs.get(1)
    assert not list(tmp_path.glob("jobs*"))


def test_without_a_data_folder_nothing_is_written(monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    run(request.getfixturevalue("harness").server.jobs, "total", {"records": 5})
    assert not list(tmp_path.iterdir())
