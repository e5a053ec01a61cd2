"""Keep a device that reconnects behind a stuck handler from using up the server's sockets.

Each of its connections has to wait until its frames are handled. Past MAX_SOCKETS the oldest is
read into memory and its socket is closed. Its frames still run, in order, but get no reply. Those
connections are bounded too: past that bound a login is refused, before anything behind it is read.

Any thread may call this, and nothing blocks.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from bucketwheel.fastcore.hub import Hub
from bucketwheel.server.devices.connection import CloseReason, Connection

MAX_SOCKETS = 8
# For one device's connections that have lost their sockets.
MAX_BACKLOG_CONNECTIONS = 10_000
MAX_BACKLOG_BYTES = 64 << 20


@dataclass(slots=True)
class _Backlog:
    connections: int = 0
    size: int = 0

    @property
    def is_full(self) -> bool:
        return self.connections >= MAX_BACKLOG_CONNECTIONS or self.size >= MAX_BACKLOG_BYTES


@dataclass(slots=True)
class _Eviction:
    id: str
    size: int | None = None  # Known once the socket has closed.


class SocketLimit:
    def __init__(self, hub: Hub) -> None:
        self.sockets_closed = 0  # Of connections that are still open.
        self._hub = hub
        self._lock = threading.Lock()  # Guards the count above, and all that follows.
        self._login_ids: dict[Connection, str] = {}
        self._sockets: dict[str, list[Connection]] = {}  # By login id, but for the evicted.
        self._evicted: dict[Connection, _Eviction] = {}
        self._backlogs: dict[str, _Backlog] = {}

    def admit(self, id: str, connection: Connection) -> bool:
        """Count an accepted login. False if the device has too much waiting already."""
        with self._lock:
            sockets = self._sockets.setdefault(id, [])
            if len(sockets) >= MAX_SOCKETS and not self._has_room(id):
                return False
            sockets.append(connection)
            self._login_ids[connection] = id
            if len(sockets) > MAX_SOCKETS:
                self._evict(id, min(sockets, key=lambda each: each._intake.login_number))
            return True

    def trim(self, id: str, connections: Sequence[Connection]) -> None:
        """For a stuck device that identify names. Its connections come oldest first.

        Many live sockets may feed it, so only those that their peers have closed are evicted.
        """
        with self._lock:
            sockets = [each for each in connections if each not in self._evicted]
            for connection in sockets[:-MAX_SOCKETS]:
                if connection._channel.peer_has_closed and self._has_room(id):
                    self._evict(id, connection)

    def note_early_close(self, connection: Connection) -> bool:
        """Returns whether this is an evicted connection whose socket has just closed."""
        with self._lock:
            eviction = self._evicted.get(connection)
            if eviction is None or eviction.size is not None or connection._channel.has_socket:
                return False
            eviction.size = connection._channel.buffered
            self._backlogs[eviction.id].size += eviction.size
            self.sockets_closed += 1
            return True

    def remove(self, connection: Connection) -> None:
        with self._lock:
            self._uncount(connection)
            if eviction := self._evicted.pop(connection, None):
                self.sockets_closed -= eviction.size is not None
                backlog = self._backlogs[eviction.id]
                backlog.connections -= 1
                backlog.size -= eviction.size or 0
                if not backlog.connections:
                    del self._backlogs[eviction.id]

    # With the lock held

    def _has_room(self, id: str) -> bool:
        backlog = self._backlogs.get(id)
        return not (self._hub.is_over_budget or (backlog is not None and backlog.is_full))

    def _evict(self, id: str, connection: Connection) -> None:
        self._uncount(connection)
        self._evicted[connection] = _Eviction(id)
        self._backlogs.setdefault(id, _Backlog()).connections += 1
        connection._channel.close_socket_early(CloseReason.SUPERSEDED)

    def _uncount(self, connection: Connection) -> None:
        if (id := self._login_ids.pop(connection, None)) is not None:
            self._sockets[id].remove(connection)
            if not self._sockets[id]:
                del self._sockets[id]
