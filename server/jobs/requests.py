"""What a server may ask of the scheduler, here or on the leader. Each is safe to repeat.

One that changes a job has an id, which is stored with the change. So if its answer is lost it can
be sent again, even to the next leader, and is not applied twice.
"""

from typing import Any, Literal

from msgspec import Struct

from bucketwheel.server.jobs.errors import no_such_job
from bucketwheel.server.jobs.model import Job, State

Action = Literal["stop", "resume", "cancel", "restart"]


class _Request(Struct, array_like=True, tag=True):
    pass


class Draft(_Request):
    """A submission is a Draft, any number of Fills, and a Launch or a Discard, all with one id."""

    request: str
    job: Job
    site: int  # Of the submitter, whose drafts go when it does.


class Fill(_Request):
    request: str
    first: int
    partitions: list[tuple[Any, bytes]]


class Launch(_Request):
    request: str
    abort_at: int | None


class Discard(_Request):
    request: str


class Steer(_Request):
    request: str
    job: int
    action: Action


class Listing(_Request):
    after: int


class Get(_Request):
    job: int


class Origin(_Request):
    """What an ended job was made from, as the fields of Open. None for one that has not ended."""

    job: int


class Rows(_Request):
    job: int
    first: int
    state: State | None = None


Request = Draft | Fill | Launch | Discard | Steer | Listing | Get | Origin | Rows


def answer_without_jobs(request: Request) -> list[Any]:
    """For an app that has none, and so no store."""
    if isinstance(request, Steer | Get | Origin | Rows):
        raise no_such_job(request.job)
    return []
