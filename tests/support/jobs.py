"""Watching a job. `jobs` is a server's `jobs`."""

from support.apps import app_with_login, echo
from support.waiting import eventually


def fleet_app():
    """An echo app with logins, and no jobs yet."""
    app = app_with_login()
    echo(app)
    return app


def numbered(count: int):
    """A partitions= function whose keys are 0, 1, 2 and so on."""
    return ((number, {}) for number in range(count))


def counts(job):
    return {state: count for state, count in job["counts"].items() if count}


def ended(jobs, id):
    eventually(lambda: jobs.get(id)["ended_at"])
    return jobs.get(id)


def reaches(jobs, id, **wanted):
    eventually(lambda: counts(jobs.get(id)) == wanted)


def run(jobs, name, parameters=None, **options):
    """Submit a job, and return it with its partitions once it has ended."""
    id = jobs.submit(name, parameters, **options)["id"]
    return ended(jobs, id) | {"partitions": list(jobs.partitions(id))}


def column(partitions, field):
    return [each[field] for each in partitions]
