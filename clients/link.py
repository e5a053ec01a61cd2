"""A client's socket. The clients differ only in how they wait, which subclasses supply."""

import socket
from abc import ABC, abstractmethod

READ_BYTES = 1 << 16


class Link(ABC):
    """Owns at most one non-blocking socket at a time. Only the async methods wait."""

    _socket: socket.socket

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

    async def open(self, host: str, port: int, timeout: float) -> None:
        self._socket = await self._dial(host, port, timeout)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

    def send(self, data: bytearray) -> int:
        """Return how many bytes the kernel took."""
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0

    def receive(self) -> bytes | None:
        """Return what has arrived: None for nothing yet, b"" for the end."""
        try:
            return self._socket.recv(READ_BYTES)
        except BlockingIOError:
            return None

    def half_close(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()
