"""The one thread that owns the store and every job's state. Other threads post it functions.

It works in rounds: run what was posted, decide, commit once, and only then let job threads go. So
"running" is stored before a function starts, and many partitions share each commit. While the
store cannot be written nothing starts, and outcomes wait in memory.

A single server has one for as long as it runs. In a cluster, each leader makes its own.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import msgspec

from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.active_job import ActiveJob, Attempt, settle
from bucketwheel.server.jobs.messages import Action, Draft, Forget, Obstacle, Open, Report, Request
from bucketwheel.server.jobs.model import (
    OPEN,
    STOPPING,
    UNSUCCESSFUL,
    DraftLost,
    Job,
    JobState,
    LeadershipLost,
    Outcome,
    State,
    Unavailable,
    WrongState,
    no_such_job,
)
from bucketwheel.server.jobs.placement import Placement, Site
from bucketwheel.server.jobs.store import Store
from bucketwheel.server.logs import log

TICK_SECONDS = 0.02  # While a job runs: for its rate, retries and expiry.
FAULT_PAUSE_SECONDS = 0.5
JOIN_SECONDS = 5.0

T = TypeVar("T")
MAX_UNENDED_JOBS = 1000
REQUESTS_REMEMBERED = 32  # For each job. A request is sent again only within seconds.


class Scheduler:
    def __init__(self, store: Store, placement: Placement, up_since: float) -> None:
        """Resume the unended jobs in the store. Raises Unavailable."""
        self.store = store
        self.placement = placement
        self._posted: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._posting = threading.Lock()  # Guards these two, so none is posted behind the None.
        self._is_open = True
        self._unanswered: set[Future[Any]] = set()
        # Only the scheduler's thread changes the rest.
        self.runs: dict[int, ActiveJob] = {}
        self._attempts: dict[tuple[int, int], Attempt] = {}  # By site and token.
        self._tokens = itertools.count(1)
        self._claims: list[tuple[Site, int, int]] = []  # With a token and a thread.
        self._to_forget: defaultdict[Site, list[int]] = defaultdict(list)  # After the next flush.
        self._arrived: set[str] = set()
        store.delete_drafts()
        for job in store.unended_jobs():
            run = self.runs[job.id] = ActiveJob(job, store, placement)
            run.was_down_too_long = job.state is JobState.RUNNING and up_since >= job.expires_at
        store.prune(time.time())

    def serve(self) -> None:
        """Run rounds on the calling thread until close(). Raises LeadershipLost."""
        try:
            pause: float | None = 0
            while self._run_posted(pause):
                pause = self._try_round()
            self._try_round()
        finally:
            self.close()
            for outcome in list(self._unanswered):
                outcome.set_exception(LeadershipLost("the scheduler has stopped"))

    def catch_up(self) -> None:
        """Before serve(): deal with all that is posted, and with what follows from it."""
        while not self._posted.empty():
            self._run_posted(0)
        self._try_round()

    def close(self) -> None:
        """Have it write what has been posted, and end. What still runs is left for the next."""
        with self._posting:
            if self._is_open:
                self._is_open = False
                self._posted.put(None)

    def post(self, function: Callable[[], object]) -> bool:
        with self._posting:
            if self._is_open:
                self._posted.put(function)
            return self._is_open

    def ask(self, function: Callable[[], T]) -> Future[T]:
        """Run function() on the scheduler's thread.

        Fails with LeadershipLost if that stops first.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(function())
            except LeadershipLost:
                raise
            except Exception as error:
                outcome.set_exception(error)
            with self._posting:
                self._unanswered.remove(outcome)

        with self._posting:
            if self._is_open:
                self._unanswered.add(outcome)
                self._posted.put(run)
            else:
                outcome.set_exception(LeadershipLost("the scheduler has stopped"))
        return outcome

    def call(self, function: Callable[[], T]) -> T:
        return self.ask(function).result()

    def hear(self, site: Site, report: Report) -> None:
        self.post(partial(self._hear, site, report))

    def devices_arrived(self, ids: Iterable[str]) -> None:
        if self.runs:
            self.post(partial(self._arrived.update, list(ids)))

    # On the scheduler's thread

    def add_run(self, run: ActiveJob) -> None:
        self.runs[run.job.id] = run
        for site in self.placement.sites.values():
            site.send(Open.of(run.job))

    def add_site(self, site: Site) -> None:
        self.placement.sites[site.id] = site
        for run in self.runs.values():
            site.send(Open.of(run.job))
            run.replan()

    def update_site(self, site: Site, **fields: bool) -> None:
        was_open = site.is_open
        vars(site).update(fields)
        if site.is_silent or not site.is_open:
            for attempt in self._attempts_at(site):
                if not attempt.has_begun:
                    self._end(site, attempt.token, None)
        if site.is_open != was_open:
            for run in self.runs.values():
                run.replan()

    def remove_site(self, site: Site) -> None:
        """The site's lease has ended. The next round recovers the partitions that ran there."""
        self.update_site(site, is_closing=True)
        del self.placement.sites[site.id]
        for attempt in self._attempts_at(site):
            del self._attempts[site.id, attempt.token]
        for run in self.runs.values():
            run.refusals.pop(site.id, None)
            run.replan()

    def _attempts_at(self, site: Site) -> list[Attempt]:
        return [each for each in self._attempts.values() if each.site == site.id]

    def _hear(self, site: Site, report: Report) -> None:
        if self.placement.sites.get(site.id) is not site:
            return
        match report:
            case messages.Claim():
                self._claims.append((site, report.token, report.thread))
            case messages.Ended():
                self._end(site, report.token, report.how)
            case messages.Arrived(device):
                self._arrived.add(device)
            case messages.Fit(job, answer) if run := self.runs.get(job):
                run.note_fit(site.id, answer)
            case messages.Hello():
                self._greet(site, report)
            case messages.Closing():
                self.update_site(site, is_closing=True)

    def _greet(self, site: Site, hello: messages.Hello) -> None:
        site.has_greeted = True
        for digest, home in hello.homes:
            if digest not in self.placement.homes:
                self.placement.homes.settle(digest, site.place(home))
        for token, job, number, thread in hello.held:
            if (run := self.runs.get(job)) and (attempt := run.adopt(site.id, number)):
                attempt.token, attempt.thread = token, thread
                self._attempts[site.id, token] = attempt
            else:
                # Its outcome is stored, or it was recovered as an orphan.
                site.send(Forget([token]))
        for run in self.runs.values():
            for attempt in list(run.attempts.values()):
                if attempt.site == site.id and not attempt.token:
                    # The last leader's commit had an unknown result, so it never started this
                    # partition. Queue it again.
                    run.withdraw(attempt)

    def _end(self, site: Site, token: int, how: Outcome | Obstacle | None) -> None:
        """`how` is None where it is the scheduler that turns a claim down."""
        if (attempt := self._attempts.pop((site.id, token), None)) is None:
            return
        site.load -= 1
        if attempt.has_begun and how is not None:
            self._to_forget[site].append(token)
        else:
            site.send(Forget([token]))
        if isinstance(how, Outcome):
            attempt.run.end(attempt, how)
        else:
            attempt.run.withdraw(attempt, how)
        if how is Obstacle.NOT_NOW:
            site.rest()

    def _run_posted(self, pause: float | None) -> bool:
        posted = []
        with suppress(Empty):
            posted.append(self._posted.get(timeout=pause))
        posted += [self._posted.get() for _ in range(self._posted.qsize())]
        for function in posted:
            if function is None:
                return False
            function()
        return True

    def _try_round(self) -> float | None:
        """Returns how long the next round can wait, if nothing is posted."""
        try:
            self._commit()
            return self._advance()
        except LeadershipLost:
            raise
        except Exception as error:
            trace = None if isinstance(error, Unavailable) else error
            log.error("jobs are paused: %s", error, exc_info=trace)
            return FAULT_PAUSE_SECONDS

    def _commit(self) -> None:
        claims, self._claims = self._claims, []
        begun: defaultdict[Site, list[int]] = defaultdict(list)
        try:
            for run in list(self.runs.values()):
                if settle(run, self.store):
                    del self.runs[run.job.id]
                    for site in self.placement.sites.values():
                        site.send(messages.Close(run.job.id))
            for site, token, thread in claims:
                attempt = self._attempts.get((site.id, token))
                if attempt and attempt.run.begin(attempt, thread):
                    begun[site].append(token)
                else:
                    self._end(site, token, None)
            self.store.flush()
        except Exception:
            for site, token, _ in claims:
                self._end(site, token, None)
            raise
        for site, tokens in begun.items():
            site.send(messages.Go(tokens))
        for site, tokens in self._to_forget.items():
            site.send(Forget(tokens))
        self._to_forget.clear()

    def _advance(self) -> float | None:
        has_more = bool(self._arrived)
        if self._arrived:
            for run in self.runs.values():
                run.devices_arrived(self._arrived)
            self._arrived.clear()
        for run in self.runs.values():
            if combining := run.offer_to_combine():
                self._offer(combining)
        if self.runs:
            self.store.make_room()
        for run in self.runs.values():
            attempts, is_short = run.offer()
            has_more |= run.expire() or is_short
            for attempt in attempts:
                self._offer(attempt)
        if has_more:
            return 0
        return None if all(run.is_idle for run in self.runs.values()) else TICK_SECONDS

    def _offer(self, attempt: Attempt) -> None:
        site, partition = self.placement.sites[attempt.site], attempt.partition
        attempt.token = site.last_token = next(self._tokens)
        self._attempts[site.id, attempt.token] = attempt
        site.send(
            messages.Offer(
                attempt.token,
                attempt.run.job.id,
                partition.number,
                partition.key,
                partition.parameters,
                attempt.thread,
                attempt.home,
            )
        )


class RequestHandler:
    """Answers requests, on the scheduler's thread, with plain data that fits in one call.

    A request returns once its change is stored, or raises a JobError having changed nothing.
    """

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
            case messages.Fill(id, first, partitions):
                job = self._draft(id)
                if first == job.total:
                    self._store.make_room()
                    self._store.add_partitions(job.id, first, partitions)
                    job.counts[State.WAITING] += len(partitions)
            case messages.Launch(id, abort_at):
                return self._launch(id, abort_at).describe()
            case messages.Discard(id):
                self._discard(id)
            case messages.Steer(id, number, action):
                job = self._job(number)
                if id not in job.requests:
                    self._steer(job, action, id)
                return job.describe()
            case messages.Listing(after):
                return [job.describe() for job in self._store.jobs(after)]
            case messages.Get(number):
                return self._job(number).describe()
            case messages.Origin(number):
                job = self._job(number)
                return job.ended_at and msgspec.structs.asdict(Open.of(job))
            case messages.Rows(number, first, state):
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
