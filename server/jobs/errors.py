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
    """The server is stopping, or cannot write its database."""
