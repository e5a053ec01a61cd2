"""Accept connections for as long as there is room for them. Runs on the loop's thread.

Without room, or without descriptors, it stops watching the listeners. New connections then wait in
the OS queue, and those already open are served as before. With a seat in a rota, it
takes only its share of a listener that other processes have too.
"""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext

from bucketwheel.fastcore.accepting import accept_batch
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.connections import Connections
from bucketwheel.server.logs import log
from bucketwheel.server.statistics import Counts
from bucketwheel.server.supervisor.accept_balancer import Seat
from bucketwheel.server.supervisor.pending_logins import Newcomers

RETRY_SECONDS = 0.1
TURN_SECONDS = 0.001  # Between looks at the rota, while a connection waits for another process.
AT_LIMIT = "at the limit of connections: see --max-connections and --threads"


class Acceptor:
    def __init__(
        self,
        listeners: list[socket.socket],
        connections: Connections,
        counts: Counts,
        *,
        room: Callable[[], int],
        admit: Callable[[Connection], bool],
        prepare: Callable[[int], None] | None,
        seat: Seat | None,
        newcomers: Newcomers | None,
    ) -> None:
        self.waiting: deque[Connection] = deque()  # Accepted, and not yet admitted.
        self._loop = asyncio.get_running_loop()
        self._listeners = listeners
        self._connections = connections
        self._counts = counts
        self._room = room
        self._admit = admit
        self._prepare = prepare
        self._seat = seat
        self._newcomers = newcomers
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
            if self._seat is not None:
                self._seat.sit()
            for listener in self._listeners:
                self._watch(listener)

    def stop(self, most: int) -> None:
        """Take up to `most` from each OS queue, whose senders may think it delivered, and stop."""
        self._stop_watching()
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            left = most
            while left > 0 and (accepted := self._accept(listener, left)):
                left -= accepted
            listener.close()
        self._admit_waiting()

    def _watch(self, listener: socket.socket) -> None:
        if self._watching:
            self._loop.add_reader(listener.fileno(), self._on_readable, listener)

    def _on_readable(self, listener: socket.socket) -> None:
        if not (room := self._room()):
            self._pause(AT_LIMIT)
            return
        if self._seat is None:
            self._accept(listener, room)
        elif allowance := self._seat.allowance():
            if accepted := self._accept(listener, min(room, allowance)):
                self._seat.took(accepted)
        else:
            self._loop.remove_reader(listener.fileno())
            self._loop.call_later(TURN_SECONDS, self._watch, listener)
            return
        self._admit_waiting()

    def _accept(self, listener: socket.socket, most: int) -> int:
        turnstile = self._newcomers.seat.turnstile if self._newcomers else None
        with self._newcomers.arriving() if self._newcomers else nullcontext():
            try:
                accepted = accept_batch(listener.fileno(), most, turnstile)
            except OSError as error:
                self._pause(str(error.strerror).lower())
                return 0
            for fd, peer, accepted_at in accepted:
                self._set_up(fd, peer, accepted_at)
        return len(accepted)

    def _set_up(self, fd: int, peer: tuple[str, int], accepted_at: int) -> None:
        try:
            if self._prepare is not None:
                self._prepare(fd)
            connection = self._connections.create(fd, peer)
        except Exception:
            os.close(fd)
            log.exception("cannot set up a connection from %s", peer[0])
            return
        self.waiting.append(connection)
        if self._newcomers is not None:
            self._newcomers.add(connection, accepted_at)

    def _admit_waiting(self) -> bool:
        while self.waiting:
            if not self._admit(self.waiting[0]):
                self._pause("no thread for another connection")
                return False
            self._connections.start(self.waiting.popleft())
        return True

    def _pause(self, cause: str) -> None:
        if self._watching:
            self._counts.add("accept_pauses")
            log.warning("not accepting (%s); new connections wait in the OS queue", cause)
        self._stop_watching()
        if self._retry is not None:
            self._retry.cancel()
        self._retry = self._loop.call_later(RETRY_SECONDS, self.resume)

    def _stop_watching(self) -> None:
        self._watching = False
        if self._seat is not None:
            self._seat.step_aside()
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
