"""Call @app.job_done for each job that ends, at least once, on a thread of its own.

The commit that ends a job also marks it as unreported. A server borrows such a job from the
scheduler, calls the hook, and only then has the mark removed. So a crash can repeat a call, and
cannot lose one.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.model import JobError
from bucketwheel.server.logs import log

POLL_SECONDS = 1.0  # For a call that is due again, or that a dead node had borrowed.


class JobDoneCaller:
    def __init__(
        self,
        hook: Callable[[dict[str, Any]], object],
        request: Callable[[messages.Request], Any],
        site: Callable[[], int],
    ) -> None:
        self._hook = hook
        self._request = request
        self._site = site
        self._woken = threading.Event()
        self._is_closed = False
        self.is_busy = False  # A stop waits for this.

    def start(self) -> None:
        NamedThread("job-done", self._serve).start()

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def _serve(self) -> None:
        while not self._is_closed:
            self._woken.clear()
            with suppress(JobError):  # The job stays unreported.
                while self._call_next():
                    pass
            if not self._is_closed:
                self._woken.wait(POLL_SECONDS)

    def _call_next(self) -> bool:
        if (job := self._request(messages.Borrow(self._site()))) is None:
            return False
        self.is_busy = True  # Before the check, so that a stop either sees it or is seen.
        try:
            if self._is_closed:
                return False
            id, ended_at = job["id"], job["ended_at"]
            self._request(messages.Reported(id, ended_at, self._call(job)))
            return True
        finally:
            self.is_busy = False

    def _call(self, job: dict[str, Any]) -> bool:
        id = job["id"]
        try:
            self._hook(job)
        except BaseException:
            log.exception("job %d: job_done failed, and will be called again", id)
            return False
        return True
