"""Who may handle a device: the interface through which a cluster plugs into the engine.

This class is the answer of a lone server, which owns every device that connects to it.
"""

from dataclasses import dataclass

from bucketwheel.fastcore.hub import Hub
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.fastcore.turn import Runner
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.connections import Connections
from bucketwheel.server.devices.login import Login
from bucketwheel.server.devices.registry import DeviceObserver, Registry
from bucketwheel.server.statistics import Counts


@dataclass(frozen=True)
class EngineParts:
    hub: Hub
    runner: Runner
    registry: Registry
    connections: Connections
    counts: Counts


class Ownership(DeviceObserver):
    node_name: str | None = None  # If set, no frame of a device runs until check_frame() allows it.

    def start(self, parts: EngineParts) -> None:
        """Called before the first connection is accepted."""

    def stop(self) -> None:
        """Called after the drain."""

    def is_authenticated(self, id: str) -> bool:
        """Whether a device has proved this id to another node. From any thread; must not block."""
        return False

    def admit(self, login: Login) -> None:
        """Take over a login that the hook has accepted. Called on a worker; must not block."""
        login.complete()

    def check_frame(
        self, mailbox: Mailbox, connection: Connection, arrived_at: float, is_call: bool
    ) -> bool | Exception:
        """Called before each frame of a guarded mailbox, and of any while the hub is halted.

        Returns True to run the frame, an exception to fail it with, or False if it has parked the
        mailbox.
        """
        return True
