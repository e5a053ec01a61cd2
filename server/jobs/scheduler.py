"""The one thread that owns the store and every job's state. Other threads post it functions.

It works in rounds: run what was posted, decide, commit once, and only then let job threads go. So
"running" is stored before a function starts, and many partitions share each commit. While the
store cannot be written nothing starts, and outcomes wait in memory.

Only jobs with work to do are in memory, as ActiveJobs. The rest are dormant: they are in the store
alone, and cost a round nothing. One is woken by its turn at a device that is online, by --expires
or by a request.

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
from bucketwheel.server.jobs.device_queues import DeviceQueues
from bucketwheel.server.jobs.messages import Action, Draft, Forget, Obstacle, Open, Report, Request
from bucketwheel.server.jobs.model import (
    OPEN,
    STOPPING,
    UNSUCCESSFUL,
    DraftLost,
    Job,
    JobState,
    Key,
    LeadershipLost,
    Outcome,
    State,
    Unavailable,
    WrongState,
    no_such_job,
)
from bucketwheel.server.jobs.placement import Placement, Site
from bucketwheel.server.jobs.store import QueueHead, Store
from bucketwheel.server.logs import log

TICK_SECONDS = 0.02  # While a job runs: for its rate, retries and expiry.
FAULT_PAUSE_SECONDS = 0.5
JOIN_SECONDS = 5.0

T = TypeVar("T")
MAX_ACTIVE_JOBS = 1000  # Any more that have work to do wait for one of these to end or rest.
WOKEN_A_ROUND = 20  # For --expires, so that many at once hold up no other job.
REVIEWED_AT_START = 200
REVIEWED_A_TICK = 5
LONGEST_PAUSE_SECONDS = 1.0  # While a job can expire, since the clock may be set.
LONGEST_RETRY_SECONDS = 300.0  # Of job_done.
REQUESTS_REMEMBERED = 32  # For each job. A request is sent again only within seconds.


class Scheduler:
    def __init__(
        self, store: Store, placement: Placement, up_since: float, *, has_job_done: bool = False
    ) -> None:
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
        self.queues = DeviceQueues(store)
        self._up_since = up_since
        self._has_job_done = has_job_done
        self._expired_to = 0.0, 0  # The time and id of the last job that was woken to expire.
        self._reviewed_to: int | None = 0  # None once every stored job has been.
        self._review_at = 0.0
        store.delete_drafts()
        self._has_unended = bool(store.unended(0, 1))  # Any thread may read this one.
        self._deferred = dict.fromkeys(store.needing_no_device())  # To wake once there is room.
        for id in store.under_way():  # Whatever the limit, since they hold their devices.
            self.wake(id, must=True)
        self._review(REVIEWED_AT_START)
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
        if self._has_unended:
            self.post(partial(self._note_arrivals, list(ids)))

    # On the scheduler's thread

    def wake(self, id: int, *, must: bool = False) -> None:
        """Have the job look at all its waiting partitions: now, or once there is room."""
        self._has_unended = True
        if run := self.runs.get(id):
            run.scan_again()
        elif must or len(self.runs) < MAX_ACTIVE_JOBS:
            self._load(id)
        else:
            self._deferred[id] = None
            return
        self._deferred.pop(id, None)

    def take_back_offers(self, run: ActiveJob) -> None:
        for attempt in [each for each in run.attempts.values() if not each.has_begun]:
            self._end(self.placement.sites[attempt.site], attempt.token, None)

    def _load(self, id: int) -> ActiveJob | None:
        if (job := self.store.job(id)) is None or job.ended_at is not None:
            return None
        run = self.runs[id] = ActiveJob(job, self.store, self.placement, self.queues)
        run.was_down_too_long = job.state is JobState.RUNNING and self._up_since >= job.expires_at
        for site in self.placement.sites.values():
            site.send(Open.of(job))
        return run

    def _unload(self, job: Job) -> None:
        self.take_back_offers(self.runs.pop(job.id))  # A cancelled job may still have some.
        self.store.set_aside(job.id)
        if has_ended := job.ended_at is not None:
            self._has_unended = bool(self.runs or self.store.unended(0, 1))
        elif job.state is JobState.RUNNING and time.time() < job.expires_at:
            self._expired_to = min(self._expired_to, (job.expires_at, 0))  # The clock may go back.
        for site in self.placement.sites.values():
            site.send(messages.Close(job.id, has_ended, not self._has_unended))

    def _review(self, most: int) -> None:
        """Wake a few more of the stored jobs, so that any whose template has gone can fail."""
        if self._reviewed_to is None or time.monotonic() < self._review_at:
            return
        ids = self.store.unended(self._reviewed_to, most)
        for id in ids:
            if id not in self.runs:
                self.wake(id)
        self._reviewed_to = ids[-1] if len(ids) == most else None
        self._review_at = time.monotonic() + TICK_SECONDS

    def _wake_late_jobs(self) -> float | None:
        """Returns the seconds until the next job is late."""
        now = time.time()
        for id in self.queues.take_lapsed(now):
            self.wake(id)
        for _ in range(WOKEN_A_ROUND):
            if not (found := self.store.expiries(self._expired_to, 1)):
                return None
            ((expires_at, id),) = found
            if expires_at > now:
                return min(expires_at - now, LONGEST_PAUSE_SECONDS)
            if id not in self.runs and len(self.runs) >= MAX_ACTIVE_JOBS:
                return TICK_SECONDS
            self.wake(id)
            self._expired_to = expires_at, id
        return 0

    def _note_arrivals(self, ids: Iterable[str]) -> None:
        for id in ids:
            self.queues.note_arrival(id)
            for job in self.queues.holders(id):
                self.runs[job.id].note_arrival(id)

    def _give_turn(self, key: Key, head: QueueHead) -> None:
        if run := self.runs.get(head.job):
            run.take_turn(head.number, key)
        elif self.placement.locate(str(key)) is None:
            self.queues.note_offline(key, is_claimed=False)
        elif len(self.runs) >= MAX_ACTIVE_JOBS:
            self.wake(head.job)
        elif run := self._load(head.job):
            run.skip_scan()
            if self._expired_to < (run.job.expires_at, head.job) <= (time.time(), 0):
                run.miss_turn(head.number)  # Many jobs are expiring, and this one is yet to.
            else:
                run.take_turn(head.number, key)

    def _replan(self) -> None:
        self.queues.look_at_all()
        for run in self.runs.values():
            run.replan()

    def add_site(self, site: Site) -> None:
        self.placement.sites[site.id] = site
        for run in self.runs.values():
            site.send(Open.of(run.job))
        self._replan()

    def update_site(self, site: Site, **fields: bool) -> None:
        was_open = site.is_open
        vars(site).update(fields)
        if site.is_silent or not site.is_open:
            for attempt in self._attempts_at(site):
                if not attempt.has_begun:
                    self._end(site, attempt.token, None)
        if site.is_open != was_open:
            self._reviewed_to = 0  # It may have been the last with some job's template.
            self._replan()

    def remove_site(self, site: Site) -> None:
        """The site's lease has ended. The next round recovers the partitions that ran there."""
        self.update_site(site, is_closing=True)
        del self.placement.sites[site.id]
        for attempt in self._attempts_at(site):
            del self._attempts[site.id, attempt.token]
        for run in self.runs.values():
            run.refusals.pop(site.id, None)
        self._replan()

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
                self._note_arrivals([device])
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
                if settle(run, self.store, is_reported=self._has_job_done):
                    self._unload(run.job)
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
        for run in [each for each in self.runs.values() if each.is_dormant]:
            self._unload(run.job)

    def _advance(self) -> float | None:
        until_late = self._wake_late_jobs() if self._has_unended else None
        for key, head in self.queues.each_changed():
            self._give_turn(key, head)
        room = max(MAX_ACTIVE_JOBS - len(self.runs), 0)
        for id in list(itertools.islice(self._deferred, room)):
            self.wake(id)
        self._review(REVIEWED_A_TICK)
        has_more = until_late == 0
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
        if has_more or self.queues.has_changes:
            return 0
        is_idle = all(run.is_idle for run in self.runs.values()) and not self._deferred
        return until_late if is_idle and self._reviewed_to is None else TICK_SECONDS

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
        self._borrowed: dict[int, int] = {}  # By site: the job that it is calling job_done with.
        self._retries: dict[int, tuple[float, float]] = {}  # By job: when, and after what pause.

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
            case messages.Listing(after, last):
                return [job.describe() for job in self._store.jobs(after, last)]
            case messages.Get(number):
                return self._job(number).describe()
            case messages.Origin(number):
                job = self._job(number)
                return job.ended_at and msgspec.structs.asdict(Open.of(job))
            case messages.Rows(number, first, state):
                return self._rows(self._job(number), first, state)
            case messages.Recall(key, fingerprint):
                earlier = self._recall(key, fingerprint)
                return earlier and earlier.describe()
            case messages.Totals():
                return self._store.totals()
            case messages.Borrow(site):
                return self._lend(site)
            case messages.Reported():
                self._note_reported(request)
        return None

    def _rows(self, job: Job, first: int, state: State | None) -> list[list[Any]]:
        """Each row ends with the job that it waits behind, if any."""
        rows = self._store.describe(job.id, first, state)
        waiting = {row[1] for row in rows if row[2] == State.WAITING}
        ahead = self._scheduler.queues.ahead_of(job, waiting)
        return [[*row, ahead[row[1]]] if row[1] in ahead else row for row in rows]

    def _recall(self, key: str, fingerprint: str | None) -> Job | None:
        job = self._store.job_of_key(key)
        if job and job.fingerprint != fingerprint:
            raise WrongState(
                f"That idempotency key was used for job {job.id}, which was submitted with "
                "another name, parameters, devices or options. Give each submission its own key."
            )
        return job

    def _lend(self, site: int) -> dict[str, Any] | None:
        sites, now = self._scheduler.placement.sites, time.monotonic()
        if site not in sites:  # It is still starting. Its loan would be taken for a dead site's.
            return None
        self._borrowed = {at: id for at, id in self._borrowed.items() if at in sites and at != site}
        pausing = [id for id, (due_at, _) in self._retries.items() if due_at > now]
        if (job := self._store.unreported(but=[*self._borrowed.values(), *pausing])) is None:
            return None
        self._borrowed[site] = job.id
        return job.describe()

    def _note_reported(self, report: messages.Reported) -> None:
        _, pause = self._retries.pop(report.job, (0, 0.5))
        if not report.has_returned:
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)
            self._retries[report.job] = time.monotonic() + pause, pause
        elif (job := self._job(report.job)).ended_at == report.ended_at:
            self._store.change(job, {}, is_unreported=False)

    def _job(self, id: int) -> Job:
        run = self._scheduler.runs.get(id)
        if (job := run.job if run else self._store.job(id)) is None:
            raise no_such_job(id)
        return job

    def _add_draft(self, draft: Draft) -> None:
        if draft.request in self._drafts:
            return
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
        if job.idempotency_key and (twin := self._recall(job.idempotency_key, job.fingerprint)):
            self._discard(request)  # The two were submitted at once.
            return twin
        self._let_run(job, {}, abort_at=abort_at)
        del self._drafts[request]
        return job

    def _steer(self, job: Job, action: Action, request: str) -> None:
        recent = [*job.requests[1:], request][-REQUESTS_REMEMBERED:]
        noted = job.requests[:1] + recent
        position = job.queue_position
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
                if job.ended_at is None:
                    self._scheduler.wake(job.id, must=True)
            case "restart":
                _require(job, {*OPEN, JobState.FAILED, JobState.ABORTED}, "restarted")
                self._let_run(job, dict.fromkeys(UNSUCCESSFUL, State.WAITING), requests=noted)
        if position not in (None, job.queue_position):
            self._scheduler.queues.look_behind(job)

    def _let_run(self, job: Job, sweep: Mapping[State, State], **fields: object) -> None:
        """A person has asked for it just now, so it joins the back, with its whole --expires."""
        if all(site.is_closing for site in self._scheduler.placement.sites.values()):
            raise Unavailable(STOPPING)
        fields |= {"expires_at": time.time() + job.options.expires, "ended_at": None, "error": None}
        fields |= {"position": self._store.next_position(), "is_unreported": False}
        self._store.change(job, sweep, state=JobState.RUNNING, **fields)
        if run := self._scheduler.runs.get(job.id):
            run.was_down_too_long = False
            self._scheduler.take_back_offers(run)
        self._scheduler.wake(job.id)
        log.info("job %d (%s): %d to run", job.id, job.name, job.counts[State.WAITING])


def _require(job: Job, allowed: Iterable[JobState], done: str) -> None:
    if job.state not in allowed:
        can_restart = job.state in (JobState.FAILED, JobState.ABORTED)
        hint = " `restart` runs again what did not succeed." if can_restart else ""
        raise WrongState(f"Job {job.id} cannot be {done}: its state is {job.state}.{hint}")
