"""The jobs of a single server: its scheduler and its one runner call each other directly."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import StartupError
from bucketwheel.server.jobs import messages
from bucketwheel.server.jobs.messages import Request
from bucketwheel.server.jobs.model import STOPPING, LeadershipLost, Lives, Unavailable
from bucketwheel.server.jobs.placement import Placement, Site
from bucketwheel.server.jobs.runner import JobRunner, RunnerContext
from bucketwheel.server.jobs.scheduler import JOIN_SECONDS, RequestHandler, Scheduler
from bucketwheel.server.jobs.scheduler_client import SchedulerClient
from bucketwheel.server.jobs.store import Store


class LocalSchedulerClient(SchedulerClient):
    _store: Store  # These are set by opened(),
    _scheduler: Scheduler
    _request_handler: RequestHandler
    _opened_at: float
    _runner: JobRunner  # and these by start().
    _thread: threading.Thread | None = None

    @contextmanager
    def opened(self, folder: Path | None) -> Iterator[None]:
        self._opened_at = time.time()
        self._store = Store(folder)
        with closing(self._store), closing(self):
            placement = Placement(self._locate, self._catalogue.dispatch)
            try:
                self._scheduler = Scheduler(
                    self._store,
                    placement,
                    self._opened_at,
                    has_job_done=self._catalogue.has_job_done,
                )
            except Unavailable as error:
                raise StartupError(str(error)) from None
            self._request_handler = RequestHandler(self._scheduler)
            yield

    def start(self, registry: Registry) -> None:
        super().start(registry)
        scheduler = self._scheduler
        context = RunnerContext(
            self.lives(),
            lambda: not self._runtime.is_stopping,
            registry.find,
            self._rows,
            on_job_end=self._job_done.wake,
        )
        self._runner = JobRunner(self._catalogue, self._pool, context)
        site = Site(self.site(), "", len(self._pool.places), self._runner.carry_out_order)
        self._runner.attach(partial(scheduler.hear, site))
        scheduler.add_site(site)
        scheduler.catch_up()  # Recover from the last run before the first request can look.
        self._thread = NamedThread("job-scheduler", scheduler.serve)
        self._thread.start()
        self._start_job_done()

    def device_arrived(self, id: str) -> None:
        self._runner.device_arrived(id)
        self._scheduler.devices_arrived([id])

    def device_forgotten(self, device: Device) -> None:
        self._runner.device_forgotten(device.id)

    def drain(self) -> None:
        self._job_done.close()
        self._runner.close()

    @property
    def has_unstored_outcomes(self) -> bool:
        return self._job_done.is_busy

    def close(self) -> None:
        self._job_done.close()
        if (thread := self._thread) is not None:
            self._thread = None
            self._scheduler.close()
            thread.join(JOIN_SECONDS)
            self._runner.detach()

    def request(self, request: Request) -> Any:
        match request:
            case messages.Launch() | messages.Steer(action="resume" | "restart"):
                if self._runtime.is_stopping:
                    raise Unavailable(STOPPING)
        try:
            if self._thread is not None:
                return self._scheduler.call(partial(self._request_handler.answer, request))
        except LeadershipLost:
            pass
        raise Unavailable(STOPPING)

    def lives(self) -> Lives:
        return {"": self._opened_at}

    def _locate(self, id: str) -> int | None:
        device = self._registry.find(id)
        return self.site() if device is not None and device.online else None
