"""Play a capture to a server, and compare its replies with those that were captured.

Events are played in the capture's order, with no pauses. Before more is sent, the replies that the
capture has up to that point are awaited. So a device that waited for a reply waits here too.
"""

import socket
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from bucketwheel.clients.capture import CapturedEvent, ConnectionKey

QUIET_SECONDS = 0.25  # After this long, no more of a reply is expected.
READ_BYTES = 1 << 16


@dataclass(frozen=True)
class Difference:
    line: int  # In the capture: of the first reply that was expected, or else of the last event.
    opening: CapturedEvent
    sent: CapturedEvent | None  # The last input before it, masked as in the capture.
    expected: bytes
    received: bytes


class PlayedConnection:
    def __init__(self, opening: CapturedEvent, connected: socket.socket, timeout: float) -> None:
        self._opening = opening
        self._socket = connected
        self._timeout = timeout
        self._is_udp = connected.type == socket.SOCK_DGRAM
        self._expected = bytearray()
        self._received = bytearray()
        self._sent: CapturedEvent | None = None
        self._line = 0
        self._ends_by = 0.0

    def send(self, line: int, event: CapturedEvent, data: bytes) -> None:
        self._sent, self._line = event, line
        self._socket.settimeout(self._timeout)
        with suppress(OSError):  # If the server has closed, its missing replies will show that.
            self._socket.sendall(data)

    def expect(self, line: int, data: bytes) -> None:
        if not self._expected:
            self._line = line
        self._expected += data

    def compare(self) -> Iterator[Difference]:
        """Wait for the replies that are expected."""
        deadline = time.monotonic() + self._timeout
        while len(self._received) < len(self._expected) and self._expected.startswith(
            self._received
        ):
            if not self._read(deadline):
                break
        if self._received.startswith(self._expected):
            del self._received[: len(self._expected)]
            self._expected.clear()
        else:  # Take the rest of the wrong reply too, or every later one would seem wrong.
            self._read_until(time.monotonic() + QUIET_SECONDS)
            yield self._difference()

    def end_input(self) -> None:
        """Only plain TCP can half-close, after which the server's own close ends the wait."""
        can_shut = not (self._is_udp or isinstance(self._socket, ssl.SSLSocket))
        self._ends_by = time.monotonic() + (self._timeout if can_shut else QUIET_SECONDS)
        if can_shut:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def finish(self) -> Iterator[Difference]:
        """After end_input(): any reply now is one that the capture lacks."""
        self._read_until(self._ends_by)
        self.close()
        if self._received:
            yield self._difference()

    def close(self) -> None:
        self._socket.close()

    def _difference(self) -> Difference:
        expected, received = bytes(self._expected), bytes(self._received)
        self._expected.clear()
        self._received.clear()
        return Difference(self._line, self._opening, self._sent, expected, received)

    def _read_until(self, deadline: float) -> None:
        while len(self._received) < len(self._expected) + READ_BYTES and self._read(deadline):
            pass

    def _read(self, deadline: float) -> bool:
        self._socket.settimeout(max(deadline - time.monotonic(), 0))
        try:
            data = self._socket.recv(READ_BYTES)
        except OSError:
            return False
        self._received += data
        return bool(data)


@dataclass
class Player:
    host: str
    port: int
    timeout: float
    tls: ssl.SSLContext | None = None
    connections: int = 0  # Played so far,
    replies: int = 0  # and how many replies the capture has for them.

    def play(self, steps: Iterable[tuple[int, CapturedEvent, bytes]]) -> Iterator[Difference]:
        """A step is a line's number, its event and its bytes. Raises OSError if a connect fails."""
        playing: dict[ConnectionKey, PlayedConnection] = {}
        owing: dict[PlayedConnection, None] = {}  # Those that expect replies.
        try:
            for line, event, data in steps:
                key = event.key
                if event.kind in ("open", "in", "close"):
                    yield from _compare_all(owing)
                if event.kind == "open":
                    if earlier := playing.pop(key, None):
                        earlier.close()
                    playing[key] = PlayedConnection(event, self._connect(event), self.timeout)
                    self.connections += 1
                elif (connection := playing.get(key)) is None:
                    continue
                elif event.kind == "in":
                    connection.send(line, event, data)
                elif event.kind == "out":
                    connection.expect(line, data)
                    owing[connection] = None
                    self.replies += 1
                elif event.kind == "close":
                    connection.end_input()
                    yield from playing.pop(key).finish()
            yield from _compare_all(owing)
            for connection in playing.values():
                connection.end_input()
            for connection in playing.values():
                yield from connection.finish()
        finally:
            for connection in playing.values():
                connection.close()

    def _connect(self, opening: CapturedEvent) -> socket.socket:
        if opening.transport == "udp":
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM)
            family, kind, _, _, address = found[0]
            connected = socket.socket(family, kind)
            connected.connect(address)
            return connected
        connected = socket.create_connection((self.host, self.port), self.timeout)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self.tls.wrap_socket(connected, server_hostname=self.host) if self.tls else connected


def _compare_all(owing: dict[PlayedConnection, None]) -> Iterator[Difference]:
    for connection in owing:
        yield from connection.compare()
    owing.clear()
