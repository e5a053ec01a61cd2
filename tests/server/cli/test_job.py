"""bucketwheel job, and the admin routes behind it."""

import json

import pytest

from bucketwheel.clients.admin import AdminClient, Refused
from bucketwheel.server.cli.job import submit
from bucketwheel.server.cli.remote import Target
from bucketwheel.server.jobs.model import BadJob
from support.admin import AWKWARD_IDS, app_of_any_id
from support.jobs import column, counts, ended, numbered
from support.process import run
from support.waiting import eventually

SHOUT = "\x1b[2J[bold]\n"


@pytest.fixture
def harness(serve, tmp_path):
    app = app_of_any_id()

    @app.job(partitions=numbered, combine=sum)
    def total(key):
        return key

    @app.job
    def shout(device):
        if device.id == "bad":
            raise ValueError(SHOUT)
        return SHOUT

    return serve(app, data_dir=tmp_path / "bucketwheel-data")


@pytest.fixture
def job(harness, tmp_path):
    return lambda *args: run("job", *args, cwd=tmp_path)


def test_wait_prints_the_combined_result_alone(job):
    done = job("submit", "total", "count=450", "--wait")
    assert (done.returncode, done.stdout) == (0, "101025\n")
    assert "450/450" in done.stderr
    shown = json.loads(job("show", 1, "--json").stdout)
    assert column(shown.pop("partitions"), "result") == list(range(450))
    assert json.loads(job("list", "--json").stdout) == [shown]


def test_a_file_of_ids_as_people_save_it(job, harness, tmp_path):
    harness.log_in("good")
    harness.log_in("bad")
    (tmp_path / "ids").write_bytes(b"\xef\xbb\xbfgood\r\n\r\n  bad \t\r\ngood")
    done = job("submit", "shout", "--ids", "ids", "--wait", "--json")
    final = json.loads(done.stdout)
    assert (done.returncode, counts(final)) == (1, {"succeeded": 1, "failed": 1})
    assert column(final["partitions"], "key") == ["good", "bad"]
    shown = job("show", 1).stdout
    assert shown.count(r"\x1b[2J[bold]") == 2
    assert "\x1b" not in shown


@pytest.fixture
def submit_ids(harness, tmp_path):
    """In this process, which is quicker than the command."""

    def submit_ids(text, **flags):
        (tmp_path / "ids").write_text(text)
        target = Target(data_dir=str(harness.server.settings.data_dir))
        submit("shout", ids=tmp_path / "ids", target=target, **flags)

    return submit_ids


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,site\nmeter-1,North\n", r"Line 1 .* CSV, with columns split by ','"),
        ("\nmeter-1;North\n", r"Line 2 .* CSV, with columns split by ';'"),
        ("meter-1\tNorth\n", "looks like CSV"),
        ('"meter-1","North"\n', "looks like CSV"),
        ("meter-1\nmeter-2,meter-3\n", "Line 2 .* CSV"),
        ("Device ID\nmeter-1\n", "Line 1 .* header"),
        ('"id"\n"meter-1"\n', "Line 1 .* header"),
    ],
)
def test_a_csv_is_refused_and_starts_nothing(harness, submit_ids, text, cause):
    with pytest.raises(SystemExit, match=cause):
        submit_ids(text)
    assert harness.server.jobs.all() == []


def test_an_id_may_look_like_csv_if_it_is_known_or_quoted(harness, submit_ids):
    for id in "id", "CN=a,O=b":
        assert harness.log_in(id).ask(b"up") == b"up"
    submit_ids('id\nCN=a,O=b\n"c;""d"""\n')
    assert column(harness.server.jobs.partitions(1), "key") == ["id", "CN=a,O=b", 'c;"d"']


def test_the_first_unknown_ids_are_named(harness, submit_ids, capsys):
    assert harness.log_in("m0").ask(b"up") == b"up"
    submit_ids("".join(f"m{n}\n" for n in range(8)))
    assert "7 of the ids: 'm1', 'm2', 'm3', 'm4', 'm5' and 2 more." in capsys.readouterr().err


def test_a_dry_run_shows_what_would_run_and_starts_nothing(job, harness, submit_ids, capsys):
    submit_ids("a\nb\n", dry_run=True)
    assert capsys.readouterr().out == "Nothing was started. shout would run for 2: 'a', 'b'.\n"
    done = job("submit", "total", "count=450", "--dry-run", "--wait", "--json")
    assert json.loads(done.stdout) == {
        "name": "total",
        "total": 450,
        "first_keys": [0, 1, 2, 3, 4],
        "unknown_ids": 0,
        "first_unknown_ids": [],
    }
    with pytest.raises(BadJob, match="made no partitions"):
        harness.server.jobs.submit("total", {"count": 0}, dry_run=True)
    assert harness.server.jobs.all() == []


def test_submit_says_when_offline_devices_expire_and_takes_a_key(job, harness, tmp_path):
    (ids := tmp_path / "ids.txt").write_text("asleep\n")
    submitted = job("submit", "shout", "--ids", ids, "--now", "--idempotency-key=k")
    assert "Devices that are still offline at 2" in submitted.stderr
    again = harness.server.jobs.submit("shout", ids=["asleep"], now=True, idempotency_key="k")
    assert again["id"] == 1


def test_steering(job, harness):
    assert harness.server.jobs.submit("shout", ids=["offline"])["unknown_ids"] == 1
    assert job("stop", 1).stdout == "Job 1 (shout) stopped: 1 waiting. 1 device is still awaited.\n"
    assert AdminClient(harness.server.settings.data_dir).resume_job(1)["state"] == "running"
    assert job("cancel", 1).stdout == "Job 1 (shout) cancelled: 1 cancelled.\n"
    refused = job("restart", 1, "--json")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr == "bucketwheel: Job 1 cannot be restarted: its state is cancelled.\n"


def test_any_id_can_be_a_key(harness):
    admin = AdminClient(harness.server.settings.data_dir)
    id = admin.submit_job("shout", ids=[*AWKWARD_IDS, "nul\0"])["id"]
    harness.log_in("lone%ED%B2%80")
    assert column(admin.partitions(id), "key") == [*AWKWARD_IDS, "nul\0"]
    eventually(lambda: column(admin.partitions(id, "succeeded"), "key") == ["lone\udc80"])


def test_a_listing_can_be_of_the_newest_jobs_alone(harness, monkeypatch):
    monkeypatch.setattr("bucketwheel.server.jobs.store.JOBS_A_PAGE", 2)
    admin = AdminClient(harness.server.settings.data_dir)
    ids = [admin.submit_job("shout", ids=["absent"])["id"] for _ in range(5)]
    for last in 1, 3, 5, 6:
        assert column(admin.jobs(last), "id") == ids[-last:]


def test_a_long_list_of_ids_is_accepted(harness):
    admin = AdminClient(harness.server.settings.data_dir)
    id = admin.submit_job("shout", ids=[f"{n:01000}" for n in range(1500)], expires=0)["id"]
    assert counts(ended(harness.server.jobs, id)) == {"expired": 1500}


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/jobs", [], 400),
        ("POST", "/jobs", {"name": "total", "colour": 1}, 400),
        ("POST", "/jobs", {"name": "total", "parameters": {"count": "\udc80"}}, 400),
        ("GET", "/jobs?last=0", None, 400),
        ("GET", "/jobs/1/partitions?state=odd", None, 400),
        ("GET", f"/jobs/{10**25}", None, 404),
        ("POST", "/jobs/7/stop", None, 404),
    ],
)
def test_a_bad_request_is_refused(harness, method, path, body, status):
    with pytest.raises(Refused) as refusal:
        AdminClient(harness.server.settings.data_dir).request(method, path, body=body)
    assert refusal.value.status == status
