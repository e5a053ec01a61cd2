"""Accept connections for as long as there is room for them. Runs on the loop's thread.

Without room, or without descriptors, it stops watching the listeners. New connections then wait in
the OS queue, and those already open are served as before. A TLS listener also waits while
the queue of handshakes is full. An AcceptPolicy may limit it to its share of a listener that other
processes have too.
"""

import asyncio
import os
import socket
import sys
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from bucketwheel.fastcore.accepting import AcceptLock, accept_batch
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.connections import Connections
from bucketwheel.server.devices.listener import BoundListener
from bucketwheel.server.logs import log
from bucketwheel.server.statistics import Counts

RETRY_SECONDS = 0.1
# Between checks of the allowance, while another process should accept.
RECHECK_SECONDS = 0.001
HANDSHAKES_SECONDS = 0.02  # A full queue of handshakes takes longer than this to empty.
AT_LIMIT = "at the limit of connections: see --max-connections and --threads"


class AcceptPolicy:
    """When to accept, and how many. This one takes all that there is room for."""

    def must_empty_queue(self, listener: BoundListener) -> bool:
        """Whether the OS queue ends when this server closes the port."""
        return not listener.is_inherited

    def may_receive(self, listener: BoundListener) -> bool:
        """Whether to read its datagrams. Once it is false, it stays so."""
        return True

    def resumed(self) -> None:
        """The acceptor watches the port again."""

    def paused(self) -> None:
        """The acceptor has no room, or has stopped."""

    def allowance(self) -> int:
        """How many it may accept now. Asked only while a connection waits."""
        return sys.maxsize

    def used_allowance(self, count: int) -> None:
        """It has accepted so many."""

    def accepting(self) -> AbstractContextManager[AcceptLock | None]:
        """Entered around each batch. Yields the lock that orders accepts between processes."""
        return nullcontext()

    def accepted(self, connection: Connection, accepted_at: int) -> None:
        """Called inside accepting(), for each connection."""


class Acceptor:
    def __init__(
        self,
        listeners: list[BoundListener],
        connections: Connections,
        counts: Counts,
        *,
        room: Callable[[], int],
        handshake_room: Callable[[], int],
        admit: Callable[[Connection], bool],
        prepare_inherited: Callable[[int], None],
        policy: AcceptPolicy,
    ) -> None:
        """prepare_inherited is given each descriptor that is accepted on an inherited port."""
        self.waiting: deque[Connection] = deque()  # Accepted, and not yet admitted.
        self._loop = asyncio.get_running_loop()
        self._listeners = {each: listener for listener in listeners for each in listener.sockets}
        self._connections = connections
        self._counts = counts
        self._room = room
        self._handshake_room = handshake_room
        self._admit = admit
        self._prepare_inherited = prepare_inherited
        self._policy = policy
        self._watching = False
        self._retry: asyncio.TimerHandle | None = None

    @property
    def is_paused(self) -> bool:
        return not self._watching

    def resume(self) -> None:
        """There may be room. Harmless if there is not."""
        if not self._admit_waiting() or self._watching or not self._listeners:
            return
        if not self._room():
            self._pause(AT_LIMIT)
        else:
            self._watching = True
            self._policy.resumed()
            for listener in self._listeners:
                self._watch(listener)

    def stop(self, backlog: int) -> None:
        """If the OS queue ends with us, take what is in it: its senders think it delivered."""
        self._stop_watching()
        for listener, bound in list(self._listeners.items()):
            left = backlog + 1 if self._policy.must_empty_queue(bound) else 0
            while left > 0 and (accepted := self._accept(listener, left)):
                left -= accepted
            del self._listeners[listener]
            listener.close()
        self._admit_waiting()

    def _watch(self, listener: socket.socket) -> None:
        if self._watching:
            self._loop.add_reader(listener.fileno(), self._on_readable, listener)

    def _on_readable(self, listener: socket.socket) -> None:
        if not (room := self._room()):
            self._pause(AT_LIMIT)
            return
        if self._listeners[listener].transport == "tls":
            room = min(room, self._handshake_room())
        if not room:
            self._note_pause("too many TLS handshakes are waiting")
            self._watch_later(listener, HANDSHAKES_SECONDS)
        elif not (allowance := self._policy.allowance()):
            self._watch_later(listener, RECHECK_SECONDS)
        else:
            if accepted := self._accept(listener, min(room, allowance)):
                self._policy.used_allowance(accepted)
            self._admit_waiting()

    def _watch_later(self, listener: socket.socket, seconds: float) -> None:
        self._loop.remove_reader(listener.fileno())
        self._loop.call_later(seconds, self._watch, listener)

    def _accept(self, listener: socket.socket, most: int) -> int:
        with self._policy.accepting() as accept_lock:
            try:
                accepted = accept_batch(listener.fileno(), most, accept_lock)
            except OSError as error:
                self._pause(str(error.strerror).lower())
                return 0
            for each in accepted:
                self._set_up(self._listeners[listener], *each)
        return len(accepted)

    def _set_up(
        self, listener: BoundListener, fd: int, peer: tuple[str, int], host: str, accepted_at: int
    ) -> None:
        try:
            if listener.is_inherited:
                self._prepare_inherited(fd)
            connection = self._connections.create(listener, fd, peer, host)
        except Exception:
            os.close(fd)
            log.exception("cannot set up a connection from %s", peer[0])
            return
        self.waiting.append(connection)
        self._policy.accepted(connection, accepted_at)

    def _admit_waiting(self) -> bool:
        while self.waiting:
            if not self._admit(self.waiting[0]):
                self._pause("no thread for another connection")
                return False
            self._connections.start(self.waiting.popleft())
        return True

    def _pause(self, cause: str) -> None:
        if self._watching:
            self._note_pause(cause)
        self._stop_watching()
        if self._retry is not None:
            self._retry.cancel()
        self._retry = self._loop.call_later(RETRY_SECONDS, self.resume)

    def _note_pause(self, cause: str) -> None:
        self._counts.add("accept_pauses")
        log.warning("not accepting (%s); new connections wait in the OS queue", cause)

    def _stop_watching(self) -> None:
        self._watching = False
        self._policy.paused()
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
