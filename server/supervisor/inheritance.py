"""What a worker's Server is given, beside its sockets, in place of what it would open itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from bucketwheel.server.admin.listeners import Door
from bucketwheel.server.supervisor.accept_balancer import Seat


@dataclass(frozen=True)
class Inheritance:
    """The data folder is locked already. Every worker serves the same doors, and removes none."""

    doors: Sequence[Door]
    seat: Seat
