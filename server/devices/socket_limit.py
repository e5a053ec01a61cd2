"""Keep a device that reconnects behind a stuck handler from using up the server's sockets.

Each of its connections has to wait until its frames are handled. Past MAX_SOCKETS the oldest is
read into memory and its socket is closed. Its frames still run, in order, but get no reply. Those
connections are bounded too: past that bound a login is refused, before anything behind it is read.

Any thread may call this, and nothing blocks.
"""

import threading
from dataclasses import dataclass

from bucketwheel.fastcore.hub import Hub
from bucketwheel.server.devices.connection import CloseReason, Connection

MAX_SOCKETS = 8
# For one device's connections that have lost their sockets.
MAX_BACKLOG_CONNECTIONS = 10_000
MAX_BACKLOG_BYTES = 64 << 20
STUCK_SECONDS = 2.0  # Under identify. Until then, a peer may have half-closed to await its reply.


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
    size: int = 0
    is_closed: bool = False  # Its socket.


class SocketLimit:
    def __init__(self, hub: Hub) -> None:
        self.sockets_closed = 0  # Of connections that are still open.
        self._hub = hub
        self._lock = threading.Lock()  # Guards the count above, and all that follows.
        self._ids: dict[Connection, str] = {}
        self._sockets: dict[str, list[Connection]] = {}  # By id, but for the evicted.
        self._crowded: set[str] = set()  # Ids from identify that have too many.
        self._evicted: dict[Connection, _Eviction] = {}
        self._backlogs: dict[str, _Backlog] = {}

    def admit(self, id: str, connection: Connection) -> bool:
        """Count an accepted login. False if the device has too much waiting already."""
        with self._lock:
            if len(self._sockets.get(id, ())) >= MAX_SOCKETS and not self._has_room(id):
                return False
            if self._count(id, connection) > MAX_SOCKETS:
                self._evict(id, min(self._sockets[id], key=lambda each: each._inbound.login_number))
            return True

    def add_identified(self, id: str, connection: Connection) -> None:
        """Count a connection with no login, under the first device that it names."""
        with self._lock:
            is_counted = connection in self._ids or connection in self._evicted
            if not is_counted and self._count(id, connection) > MAX_SOCKETS:
                self._crowded.add(id)

    def trim_identified(self) -> None:
        """Many live sockets may feed one device, so evict only those that their peers closed."""
        with self._lock:
            self._crowded = {
                id for id in self._crowded if len(self._sockets.get(id, ())) > MAX_SOCKETS
            }
            for id in self._crowded:
                for connection in self._sockets[id][:-MAX_SOCKETS]:
                    outbound = connection._outbound
                    is_abandoned = (
                        outbound.longest_wait > STUCK_SECONDS and outbound.peer_has_closed
                    )
                    if is_abandoned and self._has_room(id):
                        self._evict(id, connection)

    def note_read_ahead(self, connection: Connection) -> bool:
        """Count what an evicted connection holds. Returns whether its socket has just closed."""
        with self._lock:
            if (eviction := self._evicted.get(connection)) is None or eviction.is_closed:
                return False
            size = connection._outbound.buffered
            self._backlogs[eviction.id].size += size - eviction.size
            eviction.size, eviction.is_closed = size, not connection._outbound.has_socket
            self.sockets_closed += eviction.is_closed
            return eviction.is_closed

    def remove(self, connection: Connection) -> None:
        with self._lock:
            self._uncount(connection)
            if eviction := self._evicted.pop(connection, None):
                self.sockets_closed -= eviction.is_closed
                backlog = self._backlogs[eviction.id]
                backlog.connections -= 1
                backlog.size -= eviction.size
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
        connection._outbound.close_socket_early(CloseReason.SUPERSEDED)

    def _count(self, id: str, connection: Connection) -> int:
        """Returns how many sockets the device has now."""
        sockets = self._sockets.setdefault(id, [])
        sockets.append(connection)
        self._ids[connection] = id
        return len(sockets)

    def _uncount(self, connection: Connection) -> None:
        if (id := self._ids.pop(connection, None)) is not None:
            self._sockets[id].remove(connection)
            if not self._sockets[id]:
                del self._sockets[id]
