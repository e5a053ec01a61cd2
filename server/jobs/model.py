"""A job and its partitions: what is kept, their states, and why a request about one is refused.

    partition:  waiting ──► running ──► succeeded
                 │  ▲          ├──────► failed
                 │  └─ retry ──┤
                 │             └──────► interrupted   the server died, or its node's lease ended
                 ├────────────────────► expired       no device, or no server, in time
                 └────────────────────► cancelled     by cancel or --abort-after

    job:        stopped ◄──► running ──► succeeded, failed, aborted or cancelled

A running partition whose command could not be sent counts as one that was still waiting.
restart makes all but the succeeded partitions of a job wait again, unless the job was cancelled.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any

Key = str | int


class State(StrEnum):
    WAITING = auto()
    RUNNING = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    EXPIRED = auto()
    INTERRUPTED = auto()
    CANCELLED = auto()


UNSUCCESSFUL = (State.FAILED, State.EXPIRED, State.INTERRUPTED, State.CANCELLED)


class JobState(StrEnum):
    DRAFT = auto()  # Its partitions are being written. Nobody sees it, and a crash removes it.
    RUNNING = auto()
    STOPPED = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    ABORTED = auto()
    CANCELLED = auto()


OPEN = (JobState.RUNNING, JobState.STOPPED)
NOW_HEAD_START = 2**62

Lives = dict[str, float]  # When each node started, by its name.


@dataclass(frozen=True)
class JobOptions:
    concurrency: int | None
    rate: float | None  # Starts a second.
    retries: int
    expires: float  # Seconds.
    now: bool = False  # Whether it skips its devices' queues.


@dataclass
class Job:
    """Times are Unix seconds, so that they hold across a restart."""

    name: str
    parameters: dict[str, Any]  # As submitted.
    options: JobOptions
    is_per_device: bool
    submitted_at: float
    id: int = 0
    state: JobState = JobState.DRAFT
    counts: dict[State, int] = field(default_factory=lambda: dict.fromkeys(State, 0))
    abort_at: int | None = None  # Failures.
    expires_at: float = 0
    ended_at: float | None = None  # Set once nothing of it runs or waits.
    result: str = "null"  # JSON.
    error: str | None = None
    lives: Lives = field(default_factory=dict)  # At its submission.
    requests: list[str] = field(default_factory=list)  # Its submission, then the latest changes.
    running_on: dict[int, int] = field(default_factory=dict)  # By number: the lease of its node.
    position: int = 0  # In its devices' queues. A job of format 1 has none, and goes by its id.
    idempotency_key: str | None = None  # A digest, as is the next.
    fingerprint: str | None = None  # Of all that was submitted with that key.
    is_unreported: bool = False  # It has ended, and @app.job_done has yet to return for it.

    @property
    def queue_position(self) -> int | None:
        """The lowest goes first. None if the job holds no place."""
        if not self.is_per_device or self.state is not JobState.RUNNING:
            return None
        return (self.position or self.id) - (NOW_HEAD_START if self.options.now else 0)

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "state": self.state.value,
            "total": self.total,
            "counts": {state.value: count for state, count in self.counts.items()},
            "result": json.loads(self.result),
            "error": self.error,
            "parameters": dict(self.parameters),
            "submitted_at": self.submitted_at,
            "ended_at": self.ended_at,
            "awaited": self.counts[State.WAITING] if self.is_per_device else 0,
            "expires_at": self.expires_at if self.state is JobState.RUNNING else None,
        }


@dataclass(slots=True)
class Partition:
    number: int  # From 0, within its job.
    key: Key = ""
    parameters: bytes = b""
    state: State = State.WAITING
    attempts: int = 0
    result: str | None = None  # JSON.
    error: str | None = None


@dataclass(frozen=True)
class Outcome:
    succeeded: bool
    result: str | None = None  # JSON.
    error: str | None = None
    may_retry: bool = False
    is_unsent: bool = False  # It failed only because its first command could not be sent.


Groups = Mapping[str, str | None]  # Each known device's group, as text, by its id.


class JobError(Exception):
    """A request about a job is refused. The message names the cause, and nothing was changed."""


class BadJob(JobError, ValueError):
    """The submission is at fault."""


class NoSuchJob(JobError, LookupError):
    pass


class WrongState(JobError):
    """The job's state does not allow it."""


class Unavailable(JobError):
    """The server is stopping or cannot write its database, or no leader answers."""


class DraftLost(JobError):
    """The leader changed during a submission, which must begin again."""


class LeadershipLost(Exception):
    """This scheduler must stop using its store. What it was writing may have been stored."""


STOPPING = "The server is stopping."
STATUSES = {BadJob: 400, NoSuchJob: 404, WrongState: 409, DraftLost: 410, Unavailable: 503}


def no_such_job(id: int) -> NoSuchJob:
    return NoSuchJob(f"There is no job {id}. `bucketwheel job list` shows those there are.")
