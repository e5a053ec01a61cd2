"""When a job is aborted, given up or done. Only the scheduler's thread calls."""

import time

from bucketwheel.server.jobs.records import OPEN, JobState, State
from bucketwheel.server.jobs.run import Run
from bucketwheel.server.jobs.store import Store
from bucketwheel.server.logs import log

EXPIRE = {State.WAITING: State.EXPIRED}


def settle(run: Run, store: Store) -> bool:
    """Take whichever of those steps is due. True if the job has ended."""
    job = run.job
    if obstacle := run.obstacle:
        log.error("job %d (%s) cannot go on: %s", job.id, job.name, obstacle)
        run.bury(may_repeat=False)
        state = JobState.FAILED if job.state in OPEN else job.state
        store.change(job, EXPIRE, state=state, error=obstacle, ended_at=time.time())
        return True
    if run.traits is not None:
        run.bury(may_repeat=run.traits.idempotent)
        if run.was_down_too_long and job.counts[State.WAITING]:
            store.change(job, EXPIRE, error="The server was down past --expires.")
            run.survey()
        run.was_down_too_long = False
    has_failed_enough = job.abort_at is not None and job.counts[State.FAILED] >= job.abort_at
    if job.state in OPEN and job.counts[State.WAITING] and has_failed_enough:
        error = f"--abort-after: {job.counts[State.FAILED]:,} failed"
        store.change(job, {State.WAITING: State.CANCELLED}, state=JobState.ABORTED, error=error)
    if (ending := _ending(run)) is None:
        return False
    store.change(job, {}, ended_at=time.time(), **ending)
    log.info("job %d (%s): %s", job.id, job.name, job.state)
    return True


def _ending(run: Run) -> dict[str, object] | None:
    job = run.job
    if job.counts[State.WAITING] or job.counts[State.RUNNING]:
        return None
    if job.state not in OPEN:
        return {}
    if job.counts[State.SUCCEEDED] < job.total:
        return {"state": JobState.FAILED}
    if outcome := run.combined:
        state = JobState.SUCCEEDED if outcome.succeeded else JobState.FAILED
        return {"state": state, "result": outcome.result or "null", "error": outcome.error}
    return {"state": JobState.SUCCEEDED} if run.traits and not run.traits.combines else None
