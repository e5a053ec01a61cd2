"""What the scheduler and a runner tell each other. Each way, they arrive once and in order.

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

from enum import StrEnum, auto
from typing import Any

from msgspec import Struct

from bucketwheel.server.jobs.model import Job, Lives
from bucketwheel.server.jobs.outcomes import Outcome

COMBINE = -1  # In place of a partition's number.


class Obstacle(StrEnum):
    OFFLINE = auto()  # The device. The runner will say when it arrives.
    NOT_HELD = auto()  # The device is here, but is not this node's: not yet, or no longer.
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

    @classmethod
    def of(cls, job: Job) -> "Open":
        return cls(job.id, job.name, job.parameters, job.is_per_device, job.lives, job.total)


class Close(Message):
    job: int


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
