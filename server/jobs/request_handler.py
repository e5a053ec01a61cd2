"""Answer requests, on the scheduler's thread. Each answer is plain data that fits in one call.

A request returns once its change is stored, or raises a JobError having changed nothing.
"""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec

from bucketwheel.server.jobs import requests
from bucketwheel.server.jobs.active_job import ActiveJob
from bucketwheel.server.jobs.errors import (
    STOPPING,
    DraftLost,
    Unavailable,
    WrongState,
    no_such_job,
)
from bucketwheel.server.jobs.messages import Open
from bucketwheel.server.jobs.model import OPEN, UNSUCCESSFUL, Job, JobState, State
from bucketwheel.server.jobs.requests import Action, Draft, Request
from bucketwheel.server.jobs.scheduler import Scheduler
from bucketwheel.server.logs import log

MAX_UNENDED_JOBS = 1000
REQUESTS_REMEMBERED = 32  # For each job. A request is sent again only within seconds.


class RequestHandler:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._store = scheduler.store
        self._drafts: dict[str, Draft] = {}

    def answer(self, request: Request) -> Any:
        with suppress(Unavailable):  # Looking must work on a full disk.
            self._store.flush()
        match request:
            case Draft():
                self._add_draft(request)
            case requests.Fill(id, first, partitions):
                job = self._draft(id)
                if first == job.total:
                    self._store.make_room()
                    self._store.add_partitions(job.id, first, partitions)
                    job.counts[State.WAITING] += len(partitions)
            case requests.Launch(id, abort_at):
                return self._launch(id, abort_at).describe()
            case requests.Discard(id):
                self._discard(id)
            case requests.Steer(id, number, action):
                job = self._job(number)
                if id not in job.requests:
                    self._steer(job, action, id)
                return job.describe()
            case requests.Listing(after):
                return [job.describe() for job in self._store.jobs(after)]
            case requests.Get(number):
                return self._job(number).describe()
            case requests.Origin(number):
                job = self._job(number)
                return job.ended_at and msgspec.structs.asdict(Open.of(job))
            case requests.Rows(number, first, state):
                return self._store.describe(self._job(number).id, first, state)
        return None

    def _job(self, id: int) -> Job:
        run = self._scheduler.runs.get(id)
        if (job := run.job if run else self._store.job(id)) is None:
            raise no_such_job(id)
        return job

    def _add_draft(self, draft: Draft) -> None:
        if draft.request in self._drafts:
            return
        if len(self._scheduler.runs) >= MAX_UNENDED_JOBS:
            raise WrongState(f"{MAX_UNENDED_JOBS:,} jobs are running or stopped. Cancel some.")
        for each in list(self._drafts.values()):
            if each.site not in self._scheduler.placement.sites:
                self._discard(each.request)
        self._store.prune(time.time())
        self._store.make_room()
        job = replace(draft.job, id=self._store.add_draft(), requests=[draft.request])
        self._drafts[draft.request] = Draft(draft.request, job, draft.site)

    def _draft(self, request: str) -> Job:
        if request not in self._drafts:
            raise DraftLost("The leader changed during the submission.")
        return self._drafts[request].job

    def _discard(self, request: str) -> None:
        if draft := self._drafts.pop(request, None):
            self._store.delete(draft.job.id)

    def _launch(self, request: str, abort_at: int | None) -> Job:
        if request not in self._drafts and (job := self._store.job_of_request(request)):
            return job
        job = self._draft(request)
        self._let_run(job, {}, abort_at=abort_at)
        del self._drafts[request]
        return job

    def _steer(self, job: Job, action: Action, request: str) -> None:
        recent = [*job.requests[1:], request][-REQUESTS_REMEMBERED:]
        noted = job.requests[:1] + recent
        match action:
            case "stop":
                _require(job, OPEN, "stopped")
                self._store.change(job, {}, state=JobState.STOPPED, requests=noted)
            case "resume" if job.state is JobState.RUNNING:
                self._store.change(job, {}, requests=noted)
            case "resume":
                _require(job, OPEN, "resumed")
                self._let_run(job, {}, requests=noted)
            case "cancel":
                _require(job, set(JobState) - {JobState.SUCCEEDED}, "cancelled")
                sweep = {State.WAITING: State.CANCELLED}
                self._store.change(job, sweep, state=JobState.CANCELLED, requests=noted)
            case "restart":
                _require(job, {*OPEN, JobState.FAILED, JobState.ABORTED}, "restarted")
                self._let_run(job, dict.fromkeys(UNSUCCESSFUL, State.WAITING), requests=noted)

    def _let_run(self, job: Job, sweep: Mapping[State, State], **fields: object) -> None:
        """A person has asked for it just now, so its time to expire starts afresh."""
        if all(site.is_closing for site in self._scheduler.placement.sites.values()):
            raise Unavailable(STOPPING)
        fields |= {"expires_at": time.time() + job.options.expires, "ended_at": None, "error": None}
        self._store.change(job, sweep, state=JobState.RUNNING, **fields)
        if (run := self._scheduler.runs.get(job.id)) is None:
            self._scheduler.add_run(ActiveJob(job, self._store, self._scheduler.placement))
        else:
            run.was_down_too_long = False
            if sweep:
                run.scan_again()
        log.info("job %d (%s): %d to run", job.id, job.name, job.counts[State.WAITING])


def _require(job: Job, allowed: Iterable[JobState], done: str) -> None:
    if job.state not in allowed:
        can_restart = job.state in (JobState.FAILED, JobState.ABORTED)
        hint = " `restart` runs again what did not succeed." if can_restart else ""
        raise WrongState(f"Job {job.id} cannot be {done}: its state is {job.state}.{hint}")
