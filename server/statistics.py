"""What the server counts."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from bucketwheel.server.log_queue import dropped_log_messages


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """A snapshot. Counts of events run from the server's start."""

    connections: int
    paused_connections: int
    devices: int  # Known, whether online or not.
    offline_devices: int
    threads_alive: int
    tasks: int  # Calls of async hooks that are under way.
    table_depth: int
    buffered_bytes: int
    frames: int  # Given to the message hook.
    errors: int
    discarded_bytes: int  # Read or received, and made no frame that was handled.
    discarded_frames: int  # By device.discard(), or by a drain that was abandoned.
    dropped_replies: int  # Finished after their connection could take no more.
    accept_pauses: int
    deadline_misses: int
    id_conflicts: int  # Takeovers between devices that seem to share an id.
    claims: int  # Of devices, by this node of a cluster.
    handovers: int  # Of devices, to other nodes.
    superseded_frames: int  # Read for a device that another node took when our lease ran out.
    closes: Mapping[str, int]  # By reason.
    dropped_log_messages: int = field(default_factory=dropped_log_messages)  # By the whole process.


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What the health check needs, to tell whether work is getting done."""

    frames_finished: int
    logins_finished: int
    has_queue: bool  # Whether a device or a login waits for a thread.
    threads: int  # This and the next are limits.
    login_slots: int


class Counts:
    """Events off the hot path, counted from any thread. fastcore counts the rest."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._counts[name] += amount

    def snapshot(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()
