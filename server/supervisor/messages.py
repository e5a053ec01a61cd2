"""What a supervisor and a worker tell each other, over a socket that only the two of them have.

    supervisor:  a WorkerConfig, pickled, then Orders of one byte each
    worker:      Reports, as one JSON object on each line

Settings go this way, and not as arguments, which any user of the machine can read.
"""

from enum import Enum
from typing import Any

from msgspec import Struct

VERSION = 3  # After an upgrade, a new worker can meet an old supervisor.
HEARTBEATS = 8  # In the time of one lease.


class WorkerConfig(Struct, frozen=True, kw_only=True):
    name: str
    server: str
    app: str | None
    settings: dict[str, Any]
    unread_ports: list[int]  # UDP ports whose one socket another worker reads.
    is_first: bool  # Then the supervisor shows why it cannot start, so that it is shown once.
    place: int
    slot: int
    balancer: int  # From here on, descriptors.
    store: int | None  # None with etcd.
    folder_lock: int
    listeners: list[int]
    admin_listeners: list[tuple[int, dict[str, str] | None, str | None]]  # With tokens and URL.
    health_sockets: list[int]


class Order(bytes, Enum):
    RETIRE = b"r"  # Leave new connections to the others, then drain.
    STOP = b"s"
    ABANDON = b"a"


class Ready(Struct, tag=True):
    paradigm_name: str
    threads: int
    most_threads: int


class Failed(Struct, tag=True):
    cause: str


class Heartbeat(Struct, tag=True):
    lease: int


class Terminated(Struct, tag=True):
    """It has had a SIGTERM, which may have been for it alone or for the whole group."""


Report = Ready | Failed | Heartbeat | Terminated
