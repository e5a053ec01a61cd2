"""The one thread that owns the store and every job's state. Other threads post it functions.

It works in rounds: run what was posted, decide, commit once, and only then let job threads go. So
"running" is on disk before a function starts, and many partitions share each commit. While the
store cannot be written nothing starts, and outcomes wait in memory.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from bucketwheel.server.jobs.errors import Unavailable
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.jobs.records import OPEN, JobState, State
from bucketwheel.server.jobs.run import Offer, Run
from bucketwheel.server.jobs.running import Results, run_combine, run_partition
from bucketwheel.server.jobs.store import Store
from bucketwheel.server.logs import log

TICK_SECONDS = 0.02  # While a job runs: for its rate, retries and expiry.
FAULT_PAUSE_SECONDS = 0.5
JOIN_SECONDS = 5.0
STOPPING = "The server is stopping."

T = TypeVar("T")
Claim = tuple[Run, Offer, int, SimpleQueue[bool]]  # A thread's place, and where it awaits a yes.


class Scheduler:
    def __init__(self, store: Store, pool: Pool, is_stopping: Callable[[], bool]) -> None:
        self._store = store
        self._pool = pool
        self._is_stopping = is_stopping
        self._thread = threading.Thread(target=self._serve, name="bucketwheel-jobs", daemon=True)
        self._posted: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._posting = threading.Lock()  # So that nothing is posted behind the closing None.
        self._is_open = False
        # Only the scheduler's thread changes these.
        self.runs: dict[int, Run] = {}
        self._claims: list[Claim] = []
        self._arrived: set[str] = set()

    def start(self) -> None:
        self._is_open = True
        self._thread.start()

    def close(self) -> None:
        """Write what has been posted. What still runs is left for the next start to find."""
        with self._posting:
            if not self._is_open:
                return
            self._is_open = False
            self._posted.put(None)
        self._thread.join(JOIN_SECONDS)

    def call(self, function: Callable[[], T]) -> T:
        """Block until the scheduler's thread has run function()."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        if not self._post(run):
            raise Unavailable(STOPPING)
        return outcome.result()

    def device_arrived(self, id: str) -> None:
        if self.runs:
            self._post(lambda: self._arrived.add(id))

    def _post(self, function: Callable[[], object]) -> bool:
        with self._posting:
            if self._is_open:
                self._posted.put(function)
            return self._is_open

    # On a job thread

    def _work(self, run: Run, offer: Offer) -> None:
        answer: SimpleQueue[bool] = SimpleQueue()
        claim = run, offer, self._pool.here, answer
        if self._post(lambda: self._claims.append(claim)) and answer.get():
            outcome = run_partition(run.template, run.shared, offer.partition, offer.device)
            self._post(partial(run.end, offer, outcome))

    def _combine(self, run: Run, total: int) -> None:
        describe = partial(self._store.describe, run.job.id)
        results = Results(total, lambda first: self.call(partial(describe, first)))
        outcome = run_combine(run.template, results)
        self._post(lambda: setattr(run, "combined", outcome))

    # On the scheduler's thread

    def _serve(self) -> None:
        pause: float | None = 0
        is_open = True
        while is_open:
            is_open = self._run_posted(pause)
            try:
                pause = self._round()
            except Exception as error:
                trace = None if isinstance(error, Unavailable) else error
                log.error("jobs are paused: %s", error, exc_info=trace)
                pause = FAULT_PAUSE_SECONDS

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

    def _round(self) -> float | None:
        """Returns how long the next round can wait, if nothing is posted."""
        claims, self._claims = self._claims, []
        begun: list[Claim] = []
        try:
            for run in list(self.runs.values()):
                self._settle(run)
            while claims and not self._is_stopping():
                run, offer, place, answer = claim = claims.pop(0)
                if run.begin(offer, place):
                    begun.append(claim)
                else:
                    answer.put(False)
            self._store.flush()
            while begun:
                begun.pop(0)[-1].put(True)
        finally:
            for run, offer, _, answer in claims + begun:
                run.withdraw(offer)
                answer.put(False)
        if self._is_stopping():
            return None
        has_more = [self._advance(run) for run in self.runs.values()]
        self._arrived.clear()
        if any(has_more):
            return 0
        is_idle = all(run.job.state is JobState.STOPPED for run in self.runs.values())
        return None if is_idle else TICK_SECONDS

    def _advance(self, run: Run) -> bool:
        """Whether it has more to do at once."""
        offers, has_more = run.offer(len(self._pool.places))
        for offer in offers:
            if not self._pool.submit(run, partial(self._work, run, offer), offer.place):
                run.withdraw(offer)
        if self._arrived:
            run.devices_arrived(self._arrived)
        return run.expire() or has_more or bool(self._arrived)

    def _settle(self, run: Run) -> None:
        """Abort the job, combine its results or end it, if the time has come."""
        job = run.job
        has_failed_enough = job.abort_at is not None and job.counts[State.FAILED] >= job.abort_at
        if job.state in OPEN and job.counts[State.WAITING] and has_failed_enough:
            error = f"--abort-after: {job.counts[State.FAILED]:,} failed"
            sweep = {State.WAITING: State.CANCELLED}
            self._store.change(job, sweep, state=JobState.ABORTED, error=error)
        if job.counts[State.WAITING] or job.counts[State.RUNNING]:
            return
        if job.state not in OPEN:
            self._end(run, job.state)
        elif job.counts[State.SUCCEEDED] < job.total:
            self._end(run, JobState.FAILED)
        elif run.template.combine is None:
            self._end(run, JobState.SUCCEEDED)
        elif outcome := run.combined:
            state = JobState.SUCCEEDED if outcome.succeeded else JobState.FAILED
            self._end(run, state, result=outcome.result or "null", error=outcome.error)
        elif not run.is_combining:
            self._store.flush()
            run.is_combining = self._pool.submit(run, partial(self._combine, run, job.total))

    def _end(self, run: Run, state: JobState, **fields: object) -> None:
        self._store.change(run.job, {}, state=state, ended_at=time.time(), **fields)
        del self.runs[run.job.id]
        log.info("job %d (%s): %s", run.job.id, run.job.name, state)
