"""How a server reaches the scheduler of its jobs, and runs the partitions that it is given.

This class serves an app with no jobs, and loads no scheduler. LocalSchedulerClient has one in this
process, and ClusterSchedulerClient uses the leader's.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from bucketwheel.server.devices.registry import DeviceObserver, Registry
from bucketwheel.server.errors import RequestError
from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.job_done import JobDoneCaller
from bucketwheel.server.jobs.model import Groups, Lives, Unavailable
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.jobs.templates import TemplateCatalogue
from bucketwheel.server.known.records import DeviceQuery
from bucketwheel.server.runtime import Runtime


class SchedulerClient(DeviceObserver):
    _registry: Registry  # Set by start().

    def __init__(self, runtime: Runtime, catalogue: TemplateCatalogue, pool: Pool) -> None:
        self._runtime = runtime
        self._catalogue = catalogue
        self._pool = pool
        self._job_done = JobDoneCaller(catalogue.job_done, self.request, self.site)

    # For the server, in this order

    def opened(self, folder: Path | None) -> AbstractContextManager[None]:
        """Raises StartupError if the folder's jobs cannot be resumed."""
        return nullcontext()

    def start(self, registry: Registry) -> None:
        self._registry = registry

    def drain(self) -> None:
        """Start no more partitions here."""

    @property
    def has_unstored_outcomes(self) -> bool:
        """Whether to put off close()."""
        return False

    def close(self) -> None:
        """Store the outcomes of the partitions that have ended."""

    # For Jobs

    def request(self, request: messages.Request) -> Any:
        """Block until the scheduler has answered. Raises a JobError."""
        return messages.answer_without_jobs(request)

    def site(self) -> int:
        """The id by which the scheduler knows this server."""
        return 0

    def lives(self) -> Lives:
        """When each running server started. A device with no login exists only in that run."""
        return {}

    def list_devices(self, apps: set[str] | None, match: str | None) -> Groups:
        """The known devices of the apps with these names, or with None all. Raises Unavailable.

        It may leave out those that are not the id or glob `match`, so as not to read them all.
        A device that only readings show may have no app, and then counts as any app's.
        """
        known, in_memory = self._runtime.known, self._registry.devices()
        known.refresh()
        try:
            groups = {
                record.id: record.group
                for record in known.records(DeviceQuery(match))
                if apps is None or record.app is None or record.app in apps
            }
        except RequestError as error:
            raise Unavailable(str(error)) from None
        for device in in_memory:
            if apps is None or device.app in apps:
                groups[device.id] = None if device.group is None else str(device.group)
            else:
                groups.pop(device.id, None)
        return groups

    def unknown_among(self, ids: Sequence[str]) -> list[str]:
        """Raises Unavailable."""
        try:
            return self._runtime.known.missing([x for x in ids if not self._registry.find(x)])
        except RequestError as error:
            raise Unavailable(str(error)) from None

    def _start_job_done(self) -> None:
        if self._catalogue.has_job_done:
            self._job_done.start()

    def _rows(self, id: int, first: int) -> list[list[Any]]:
        return list(self.request(messages.Rows(id, first)))
