"""Choose the parts that plug into a server: its jobs, its admin API, and who owns its devices.

This class wires a lone server. cluster_wiring.py and the supervisor's worker override what differs.
Server calls the methods in the order in which they stand here.
"""

import socket
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from typing import TYPE_CHECKING, Literal

from bucketwheel.server import storage
from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.admin.listeners import AdminListener, open_admin_listeners, open_health_port
from bucketwheel.server.devices.announcer import OtherNodes
from bucketwheel.server.devices.event_log import EventSource
from bucketwheel.server.jobs.pool import Pool
from bucketwheel.server.jobs.scheduler_client import SchedulerClient
from bucketwheel.server.jobs.service import Jobs
from bucketwheel.server.jobs.templates import TemplateCatalogue
from bucketwheel.server.known.service import IsElsewhere
from bucketwheel.server.ownership import Ownership
from bucketwheel.server.runtime import Runtime

if TYPE_CHECKING:
    from bucketwheel.server.admin.backend import AdminBackend
    from bucketwheel.server.admin.tap_source import TapSource
    from bucketwheel.server.cluster.node import Node


class Wiring:
    is_supervised = False
    node: "Node | None" = None

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def open_folder(self, resources: ExitStack) -> Sequence[AdminListener]:
        """Lock the data folder, if there is one. Returns the admin API's listeners."""
        settings = self._runtime.settings
        if (folder := settings.data_dir) is None:
            return []
        resources.enter_context(storage.claim(folder))
        return resources.enter_context(
            open_admin_listeners(folder, settings.admin_host, settings.admin_port)
        )

    def open_health_port(self, resources: ExitStack) -> Sequence[socket.socket]:
        return resources.enter_context(open_health_port(self._runtime.settings))

    def scheduler_client(self, catalogue: TemplateCatalogue, pool: Pool) -> SchedulerClient:
        if not catalogue.templates:
            return SchedulerClient(self._runtime, catalogue, pool)
        # Only now, so that an app with no jobs starts no slower.
        from bucketwheel.server.jobs.local import LocalSchedulerClient

        return LocalSchedulerClient(self._runtime, catalogue, pool)

    def join_cluster(self, resources: ExitStack) -> None:
        """Called once the port is bound, and before the app's lifespan begins."""

    def is_elsewhere(self) -> IsElsewhere | None:
        """None where no other server can have a device."""
        return None

    def prepare_start(self) -> None:
        """The last chance to change the settings before the engine is built."""

    def ownership(self) -> Ownership:
        return Ownership()

    def accept_policy(self) -> AcceptPolicy:
        return AcceptPolicy()

    def other_nodes(self) -> OtherNodes:
        return OtherNodes()

    def admin_api(
        self, admin_listeners: Sequence[AdminListener], jobs: Jobs
    ) -> AbstractAsyncContextManager[None]:
        if not admin_listeners:
            return nullcontext()
        # Only now, since aiohttp is slow to import.
        from bucketwheel.server.admin.capabilities import CapabilityRoutes
        from bucketwheel.server.admin.events import EventRoutes
        from bucketwheel.server.admin.failed import FailedRoutes
        from bucketwheel.server.admin.http import serving
        from bucketwheel.server.admin.job_routes import JobRoutes
        from bucketwheel.server.admin.known import KnownRoutes
        from bucketwheel.server.admin.readings import ReadingRoutes
        from bucketwheel.server.admin.routes import Routes
        from bucketwheel.server.admin.tap import TapRoutes
        from bucketwheel.server.admin.trace import TraceRoutes

        backend = self._admin_backend()
        table = Routes(backend).table() + JobRoutes(jobs, self._runtime.loop_calls).table()
        table += EventRoutes(self._runtime, self._event_source()).table()
        table += CapabilityRoutes(self._runtime).table()
        table += ReadingRoutes(backend, self._runtime.loop_calls).table()
        table += KnownRoutes(backend).table()
        table += TapRoutes(self._tap_source()).table()
        table += TraceRoutes(backend).table()
        table += FailedRoutes(self._runtime, backend).table()
        return serving(admin_listeners, table, backend.is_relieved)

    def health_api(self, sockets: Sequence[socket.socket]) -> AbstractAsyncContextManager[None]:
        if not sockets:
            return nullcontext()
        from bucketwheel.server.admin.health_routes import HealthRoutes
        from bucketwheel.server.admin.http import serving

        backend = self._admin_backend()
        listeners = [AdminListener(each) for each in sockets]  # With no token.
        return serving(listeners, HealthRoutes(backend).table(), backend.is_relieved)

    def announce(self, state: Literal["running", "draining"]) -> None:
        """Tell the other nodes, if there are any."""

    def send(self, id: str, data: bytes) -> None:
        """From any thread. Raises ConnectionError."""
        if (device := self._runtime.running_engine.registry.find(id)) is None:
            raise ConnectionError(f"cannot send to {id!r}: it is offline, and not known here")
        device.send(data)

    @property
    def has_commands_to_finish(self) -> bool:
        """Whether the drain should wait for a device's answer to an operator's command."""
        return False

    def note_abandoned_work(self) -> None:
        """Handlers may still be running, although the server is about to close."""

    def _event_source(self) -> EventSource:
        return EventSource(self._runtime.events)

    def _tap_source(self) -> "TapSource":
        from bucketwheel.server.admin.tap_source import TapSource

        return TapSource(self._runtime)

    def _admin_backend(self) -> "AdminBackend":
        from bucketwheel.server.admin.backend import AdminBackend

        return AdminBackend(self._runtime)
