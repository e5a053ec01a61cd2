"""The Jobs screen: a form for a new one, and the list of the latest."""

import json

from bucketwheel.clients.admin import AdminClient, Json
from bucketwheel.clients.console.job_form import JobForm
from bucketwheel.clients.console.layout import screen
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.polling import Poll
from bucketwheel.clients.console.widgets import Note, Table, card
from bucketwheel.clients.text import local_time

LISTED_JOBS = 100


class JobsScreen:
    def __init__(self, monitor: Monitor) -> None:
        with screen(monitor, "/jobs"):
            with card("New job"):
                form = JobForm(monitor)
                Poll(monitor, AdminClient.job_templates, form.show, seconds=10)
            with card("Latest jobs"):
                Poll(monitor, lambda admin: admin.jobs(LISTED_JOBS + 1), self._show, seconds=1)
                self._table = Table(
                    ["Job", "State", "Progress", "Parameters", "Submitted"],
                    prose={"Progress", "Parameters"},
                    wide_only={"Parameters", "Submitted"},
                )
                self._more = Note()

    def _show(self, jobs: list[Json]) -> None:
        self._table.show(map(_row, reversed(jobs[-LISTED_JOBS:])), "No job has been submitted.")
        has_more = len(jobs) > LISTED_JOBS
        self._more.say("`bucketwheel job list` has the older ones." if has_more else None)


def progress(job: Json) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in job["counts"].items() if count)


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parameters_of(job: Json) -> str:
    return ", ".join(f"{name}={as_text(x)}" for name, x in job["parameters"].items()) or "-"


def _row(job: Json) -> tuple[str, ...]:
    name, submitted = f"{job['id']}: {job['name']}", local_time(job["submitted_at"])
    return name, job["state"], progress(job), parameters_of(job), submitted, f"/jobs/{job['id']:d}"
