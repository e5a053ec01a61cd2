"""A client's socket. The clients differ only in how they wait, which subclasses supply."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

READ_BYTES = 1 << 16

AddressInfo = tuple[socket.AddressFamily, socket.SocketKind, int, str, Any]


class Link(ABC):
    """Owns at most one non-blocking socket at a time. Only the async methods wait."""

    _socket: socket.socket
    _udp: bool

    @abstractmethod
    def now(self) -> float:
        """Monotonic seconds."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def wait(self, seconds: float, *, writing: bool) -> None:
        """Return once the socket is readable, or writable if `writing`, or the time is up."""

    @abstractmethod
    async def _dial(self, host: str, port: int, timeout: float) -> socket.socket:
        """Return a connected socket, or raise OSError."""

    @abstractmethod
    async def _resolve(self, host: str, port: int) -> Sequence[AddressInfo]:
        """getaddrinfo, for UDP."""

    async def open(self, host: str, port: int, timeout: float, *, udp: bool = False) -> None:
        self._udp = udp
        if udp:
            self._socket = _datagram_socket(await self._resolve(host, port))
        else:
            self._socket = await self._dial(host, port, timeout)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._socket.setblocking(False)

    def send(self, data: bytearray) -> int:
        """Return how many bytes the kernel took."""
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0

    def receive(self) -> bytes | None:
        """Return what has arrived: None for nothing yet, b"" for the end."""
        try:
            chunk = self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return None
        return None if self._udp and not chunk else chunk  # An empty datagram ends nothing.

    def half_close(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()


def _datagram_socket(addresses: Sequence[AddressInfo]) -> socket.socket:
    """With no handshake to show which address works, prefer IPv4, as a server does by default."""
    family, kind, _, _, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
    opened = socket.socket(family, kind)
    try:
        opened.connect(address)
    except OSError:
        opened.close()
        raise
    return opened
