"""A server's jobs, as `server.jobs` and the admin API offer them.

Any thread may call but the loop's. Each call blocks until its change is on disk, or raises a
JobError having changed nothing.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from bucketwheel.server.app import App
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import StartupError, did_you_mean
from bucketwheel.server.jobs.errors import BadJob, JobError, NoSuchJob, Unavailable, WrongState
from bucketwheel.server.jobs.places import Places
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.jobs.records import OPEN, UNSUCCESSFUL, Job, JobState, State
from bucketwheel.server.jobs.run import Run
from bucketwheel.server.jobs.scheduler import STOPPING, Scheduler
from bucketwheel.server.jobs.store import Store
from bucketwheel.server.jobs.submission import choose_devices, failures_to_abort, parse_options
from bucketwheel.server.jobs.templates import MAX_PARAMETER_BYTES, Key, Template
from bucketwheel.server.logs import log

MAX_PARTITIONS = 1_000_000
MAX_UNENDED_JOBS = 1000
PARTITIONS_A_COMMIT = 1000
LARGEST_ID = 2**63 - 1

T = TypeVar("T")
Json = dict[str, Any]


class Jobs:
    _store: Store  # These are set by opened(), if the app has jobs,
    _scheduler: Scheduler
    _registry: Registry  # and this by start().

    def __init__(self, app: App, pool: Pool, is_stopping: Callable[[], bool]) -> None:
        self._app = app
        self._pool = pool
        self._is_stopping = is_stopping
        self._templates = dict(app.jobs)
        self._places = Places(pool.places, app.hooks.dispatch)
        self._opened_at = time.time()

    @contextmanager
    def opened(self, folder: Path | None) -> Iterator[None]:
        """Open the store, and put right what the last server left. Raises StartupError."""
        if not self._templates:
            yield
            return
        self._store = Store(folder)
        self._scheduler = Scheduler(self._store, self._pool, self._is_stopping)
        with closing(self._store), closing(self._scheduler):
            try:
                self._store.delete_drafts()
                for job in self._store.unended_jobs():
                    self._recover(job)
                self._store.prune(time.time())
            except Unavailable as error:
                raise StartupError(str(error)) from None
            yield

    def start(self, registry: Registry) -> None:
        self._registry = registry
        if self._templates:
            registry.on_arrival = self._scheduler.device_arrived
            self._scheduler.start()

    def close(self) -> None:
        if self._templates:
            self._scheduler.close()

    def submit(
        self,
        name: str,
        parameters: Mapping[str, object] | None = None,
        *,
        devices: str | None = None,
        group: str | None = None,
        ids: Iterable[str | int] | None = None,
        concurrency: int | str | None = None,
        rate: float | str | None = None,
        retries: int | str | None = None,
        abort_after: int | str | None = None,
        expires: float | str | None = None,
    ) -> Json:
        """Parameters are text or JSON values. The keywords are the command's flags."""
        template = self._template(name)
        given = _storable(parameters or {})
        template.arguments(given)
        options = parse_options(concurrency, rate, retries, expires)
        failures_to_abort(abort_after, 1)  # Refused now, rather than after the split.
        partitions: Iterator[tuple[Key, bytes]]
        unknown = 0
        if template.is_per_device:
            chosen = choose_devices(self._registry.devices(), devices, group, ids)
            partitions = ((id, b"") for id in chosen)
            unknown = sum(self._registry.find(id) is None for id in chosen)
        elif (devices, group, ids) == (None, None, None):
            partitions = template.split(given)
        else:
            raise BadJob(f"{name} makes its own partitions, so it takes no choice of devices.")

        job = Job(name, given, options, template.is_per_device, submitted_at=time.time())
        job.id = self._scheduler.call(self._add_draft)
        try:
            self._fill(job, partitions)
            job.abort_at = failures_to_abort(abort_after, job.total)
            return self._scheduler.call(partial(self._let_run, job, {})) | {"unknown_ids": unknown}
        except BaseException:
            with suppress(Unavailable):  # The next start removes it.
                self._scheduler.call(partial(self._store.delete, job.id))
            raise

    def all(self) -> list[Json]:
        """Oldest first."""
        jobs = self._scheduler.call(self._store.jobs) if self._templates else []
        return [job.describe() for job in jobs]

    def get(self, id: int) -> Json:
        return self._with_job(id, Job.describe)

    def page(self, id: int, first: int = 0, state: State | None = None) -> Json:
        """Some partitions, and the `next` value for `first`, or None after the last page."""
        rows = self._with_job(id, lambda _: self._store.describe(id, first, state))
        partitions = [
            {"key": key, "state": state, "result": json.loads(result or "null"), "error": error}
            for _, key, state, result, error in rows
        ]
        return {"partitions": partitions, "next": rows[-1][0] + 1 if rows else None}

    def partitions(self, id: int) -> Iterator[Json]:
        first = 0
        while first is not None:
            page = self.page(id, first)
            yield from page["partitions"]
            first = page["next"]

    def stop(self, id: int) -> Json:
        """Start nothing more, until resume()."""

        def stop(job: Job) -> Json:
            _require(job, OPEN, "stopped")
            self._store.change(job, {}, state=JobState.STOPPED)
            return job.describe()

        return self._with_job(id, stop)

    def resume(self, id: int) -> Json:
        def resume(job: Job) -> Json:
            _require(job, OPEN, "resumed")
            return job.describe() if job.state is JobState.RUNNING else self._let_run(job, {})

        return self._with_job(id, resume)

    def cancel(self, id: int) -> Json:
        """Start nothing more, ever. What is running ends by itself."""

        def cancel(job: Job) -> Json:
            _require(job, set(JobState) - {JobState.SUCCEEDED}, "cancelled")
            self._store.change(job, {State.WAITING: State.CANCELLED}, state=JobState.CANCELLED)
            return job.describe()

        return self._with_job(id, cancel)

    def restart(self, id: int) -> Json:
        """Run again what did not succeed."""

        def restart(job: Job) -> Json:
            _require(job, {*OPEN, JobState.FAILED, JobState.ABORTED}, "restarted")
            return self._let_run(job, dict.fromkeys(UNSUCCESSFUL, State.WAITING))

        return self._with_job(id, restart)

    def _template(self, name: str) -> Template:
        if name not in self._templates:
            raise BadJob(
                f"The app has no job named {name!r}.{did_you_mean(name, self._templates)} "
                f"It has: {', '.join(self._templates) or 'none; add one with @app.job'}."
            )
        return self._templates[name]

    def _fill(self, job: Job, partitions: Iterator[tuple[Key, bytes]]) -> None:
        """On the caller's thread, so that a slow partitions= holds up no other job."""
        while some := list(islice(partitions, PARTITIONS_A_COMMIT)):
            if job.total + len(some) > MAX_PARTITIONS:
                raise BadJob(f"A job may have {MAX_PARTITIONS:,} partitions, and this has more.")
            self._scheduler.call(partial(self._store.add_partitions, job.id, job.total, some))
            job.counts[State.WAITING] += len(some)
        if not job.total:
            raise BadJob(f"{job.name} made no partitions from these parameters.")

    def _with_job(self, id: int, function: Callable[[Job], T]) -> T:
        unknown = NoSuchJob(f"There is no job {id}. `bucketwheel job list` shows those there are.")
        if not (self._templates and 0 < id <= LARGEST_ID):
            raise unknown

        def call() -> T:
            with suppress(Unavailable):  # Looking must work on a full disk.
                self._store.flush()
            run = self._scheduler.runs.get(id)
            if (job := run.job if run else self._store.job(id)) is None:
                raise unknown
            return function(job)

        return self._scheduler.call(call)

    # On the scheduler's thread, or before it starts

    def _add_draft(self) -> int:
        if len(self._scheduler.runs) >= MAX_UNENDED_JOBS:
            raise WrongState(f"{MAX_UNENDED_JOBS:,} jobs are running or stopped. Cancel some.")
        self._store.prune(time.time())
        return self._store.add_draft()

    def _let_run(self, job: Job, sweep: Mapping[State, State]) -> Json:
        """A person has asked for it just now, so its time to expire starts afresh."""
        if self._is_stopping():
            raise Unavailable(STOPPING)
        run = self._scheduler.runs.get(job.id) or self._new_run(job)
        expires_at = time.time() + job.options.expires
        self._store.change(
            job, sweep, state=JobState.RUNNING, expires_at=expires_at, ended_at=None, error=None
        )
        if sweep:
            run.scan_again()
        self._scheduler.runs[job.id] = run
        log.info("job %d (%s): %d to run", job.id, job.name, job.counts[State.WAITING])
        return job.describe()

    def _new_run(self, job: Job) -> Run:
        """Raises a JobError if the job was made for an app that this one no longer is."""
        template = self._template(job.name)
        if template.is_per_device != job.is_per_device:
            raise WrongState(f"{job.name} has gained or lost partitions=. Submit it afresh.")
        has_ids = self._app.hooks.login or self._app.hooks.identify
        if job.is_per_device and not has_ids and job.submitted_at < self._opened_at:
            raise WrongState("Its devices were connections to an earlier server. Submit it afresh.")
        return Run(job, template, self._store, self._places, lambda id: self._registry.find(id))

    def _recover(self, job: Job) -> None:
        interrupt = {State.RUNNING: State.INTERRUPTED}
        expire = {State.WAITING: State.EXPIRED}
        try:
            run = self._new_run(job)
        except JobError as error:
            log.error("job %d (%s) cannot go on: %s", job.id, job.name, error)
            state = JobState.FAILED if job.state in OPEN else job.state
            fields = {"state": state, "error": str(error), "ended_at": time.time()}
            self._store.change(job, interrupt | expire, **fields)
            return
        may_repeat = run.template.idempotent and job.state in OPEN
        self._store.change(job, {State.RUNNING: State.WAITING} if may_repeat else interrupt)
        is_late = job.state is JobState.RUNNING and time.time() >= job.expires_at
        if is_late and job.counts[State.WAITING]:
            self._store.change(job, expire, error="The server was down past --expires.")
        self._scheduler.runs[job.id] = run


def _require(job: Job, allowed: Iterable[JobState], done: str) -> None:
    if job.state not in allowed:
        can_restart = job.state in (JobState.FAILED, JobState.ABORTED)
        hint = " `restart` runs again what did not succeed." if can_restart else ""
        raise WrongState(f"Job {job.id} cannot be {done}: its state is {job.state}.{hint}")


def _storable(parameters: Mapping[str, object]) -> Json:
    """As they will be after a restart."""
    try:
        text = json.dumps(dict(parameters), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise BadJob(f"Parameters must be text or JSON values: {error}.") from None
    if len(text) > MAX_PARAMETER_BYTES:
        raise BadJob(f"Parameters may take {MAX_PARAMETER_BYTES:,} bytes, not {len(text):,}.")
    return dict(json.loads(text))
