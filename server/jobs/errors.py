"""Why a request about a job is refused. Each message names the cause, and nothing was changed."""


class JobError(Exception):
    pass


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
