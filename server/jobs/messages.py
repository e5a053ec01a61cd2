"""Messages to and from the scheduler. A runner's arrive once and in order, each way.

    scheduler                                 runner
                             ◄──  Hello       what it still holds from an earlier scheduler
    Open a job               ──►
                             ◄──  Fit         whether its app can run that
    Offer a partition        ──►
                             ◄──  Claim       a thread has taken it, and waits
    Go, once it is stored    ──►              only now is the function called
                             ◄──  Ended       with its outcome, or why it did not start
    Forget, once stored      ──►

A runner holds a claimed partition until Forget, so no outcome is lost with a leader. Forget may
come at any point, and then stands for "no". A token names one offer to one runner.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum, auto
from typing import Any, Literal, TypeVar

from msgspec import Struct

from bucketwheel.server.jobs.model import Job, Lives, Outcome, State, no_such_job

COMBINE = -1  # In place of a partition's number.
T = TypeVar("T")


class Obstacle(StrEnum):
    OFFLINE = auto()  # The device. The runner will say when it arrives.
    NOT_HELD = auto()  # The device is here, but is not this node's, or is still catching up.
    NOT_NOW = auto()  # The runner is in doubt of its lease, stopping, out of threads, or timed out.
    UNFIT = auto()


class Traits(Struct, frozen=True, array_like=True):
    idempotent: bool
    combines: bool


class Message(Struct, array_like=True, tag=True):
    pass


class Open(Message):
    job: int
    name: str
    parameters: dict[str, Any]
    is_per_device: bool
    lives: Lives
    total: int
    submitted_at: float = 0

    @classmethod
    def of(cls, job: Job) -> "Open":
        fields = job.name, job.parameters, job.is_per_device, job.lives, job.total
        return cls(job.id, *fields, job.submitted_at)


class Close(Message):
    """The job has ended, or has nothing to do until it is opened again."""

    job: int
    has_ended: bool = True
    was_last: bool = False  # Every job has ended, so no device is awaited.


class Offer(Message):
    token: int
    job: int
    number: int
    key: Any
    parameters: bytes
    thread: int | None
    home: int | None  # The key's digest, if it is to stay with the thread that takes it.


class Go(Message):
    tokens: list[int]


class Forget(Message):
    tokens: list[int]


class Hello(Message):
    held: list[tuple[int, int, int, int | None]]  # A token, a job, a number and a thread.
    homes: list[tuple[int, int]]  # A key's digest, and its thread.


class Fit(Message):
    job: int
    answer: Traits | str  # Or why not.


class Claim(Message):
    token: int
    thread: int


class Ended(Message):
    token: int
    how: Outcome | Obstacle


class Arrived(Message):
    device: str


class Closing(Message):
    """The runner will start nothing more."""


Order = Open | Close | Offer | Go | Forget
Report = Hello | Fit | Claim | Ended | Arrived | Closing


Action = Literal["stop", "resume", "cancel", "restart"]


class _Request(Struct, array_like=True, tag=True):
    """What a server may ask of the scheduler. Each is safe to repeat.

    One that changes a job has an id, which is stored with the change. So if its answer is lost it
    can be sent again, even to the next leader, and is not applied twice.
    """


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
    last: int | None = None  # Leave out all but so many of the newest.


class Get(_Request):
    job: int


class Origin(_Request):
    """What an ended job was made from, as the fields of Open. None for one that has not ended."""

    job: int


class Rows(_Request):
    job: int
    first: int
    state: State | None = None


class Recall(_Request):
    """The job that was submitted with this idempotency key, or None."""

    key: str
    fingerprint: str


class Totals(_Request):
    """How many jobs and partitions are unfinished, by state."""


class Borrow(_Request):
    """An ended job for this site to call job_done with, or None. It gives up any that it had."""

    site: int


class Reported(_Request):
    job: int
    ended_at: float  # A job that is restarted ends again.
    has_returned: bool  # Or the hook raised.


Submitting = Draft | Fill | Launch | Discard | Recall
Request = Submitting | Steer | Listing | Get | Origin | Rows | Totals | Borrow | Reported


def answer_without_jobs(request: Request) -> list[Any] | None:
    """For an app that has none, and so no store."""
    if isinstance(request, Steer | Get | Origin | Rows):
        raise no_such_job(request.job)
    return [] if isinstance(request, Listing) else None


def batches(things: Iterable[T], size: Callable[[T], int], most: int) -> Iterator[list[T]]:
    """In order. One that is larger than `most` gets a list to itself."""
    batch: list[T] = []
    total = 0
    for thing in things:
        taken = size(thing)
        if batch and total + taken > most:
            yield batch
            batch, total = [], 0
        batch.append(thing)
        total += taken
    if batch:
        yield batch
