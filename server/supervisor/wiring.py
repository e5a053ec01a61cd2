"""The wiring of a worker: a node that shares its port and its admin listeners with its siblings."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.admin.backend import AdminBackend
from bucketwheel.server.admin.listeners import AdminListener
from bucketwheel.server.cluster.members import Role
from bucketwheel.server.cluster_wiring import ClusterWiring
from bucketwheel.server.ownership import Ownership
from bucketwheel.server.runtime import Runtime
from bucketwheel.server.supervisor.accept_balancer import WorkerSlot
from bucketwheel.server.supervisor.accept_policy import BalancedAccepting, PendingLogins
from bucketwheel.server.supervisor.admin import WorkerBackend
from bucketwheel.server.supervisor.login_order import OrderedOwnership
from bucketwheel.server.supervisor.shared_settings import SharedSettings


class WorkerWiring(ClusterWiring):
    is_supervised = True
    _shared_settings: SharedSettings  # Set by join_cluster().

    def __init__(
        self,
        runtime: Runtime,
        role: Role,
        admin_listeners: Sequence[AdminListener],
        slot: WorkerSlot | None,
    ) -> None:
        """The supervisor has locked the folder and opened `admin_listeners`.

        With no slot in the accept balancer, the worker accepts every connection that it can.
        """
        super().__init__(runtime, role)
        self._admin_listeners = admin_listeners
        self._slot = slot
        self._pending_logins = PendingLogins(slot) if slot and runtime.app.hooks.login else None

    def open_folder(self, resources: ExitStack) -> Sequence[AdminListener]:
        return self._admin_listeners

    def prepare_start(self) -> None:
        self._shared_settings.adopt_at_start()

    def ownership(self) -> Ownership:
        if self._pending_logins is None:
            return super().ownership()
        return OrderedOwnership(self.peers, self._runtime, self._pending_logins)

    def accept_policy(self, *, is_port_inherited: bool) -> AcceptPolicy:
        if self._slot is None:
            return super().accept_policy(is_port_inherited=is_port_inherited)
        return BalancedAccepting(self._slot, self._pending_logins)

    @property
    def has_commands_to_finish(self) -> bool:
        """An operator who waits on `send` has no reason to expect that a worker is replaced."""
        return bool(self._slot and self._slot.is_retired and self._handlers.open_commands)

    def _register_handlers(self) -> None:
        super()._register_handlers()
        # Each run of a supervisor makes a new admin socket, so its inode tells one from the next.
        sockets = [
            os.fstat(admin_listener.listener.fileno()).st_ino
            for admin_listener in self._admin_listeners[:1]
        ]
        supervisor = f"{self.peers.me.machine} {os.getppid()} {sockets}"
        self._shared_settings = SharedSettings(self._runtime, self.peers, supervisor)

    def _admin_backend(self) -> AdminBackend:
        return WorkerBackend(self._runtime, self.peers, self._handlers, self._shared_settings)
