"""A device's client for trio. Any task may call it; calls take turns. It starts no task.

A call that is cancelled half-way closes the connection, and the next call makes a new one.
Only a cancelled listen() keeps it.
"""

import math
import os
import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Self, Unpack

import trio

from bucketwheel.clients.link import AddressInfo, Link
from bucketwheel.clients.options import Keywords, Options
from bucketwheel.clients.session import Session


class TrioClient:
    """One device. Each method is the async twin of BlockingClient's.

    async with TrioClient("127.0.0.1", 7450, login=Login.hello("meter-1")) as client:
        await client.request(b"21.5")
    """

    def __init__(self, host: str, port: int, **options: Unpack[Keywords]) -> None:
        self._session = Session(Options(host, port, **options), _TrioLink())
        self._lock = trio.Lock()

    async def connect(self) -> bool:
        """Connect and log in now, unless connected. Return whether that was needed."""
        async with self._lock:
            return await self._session.connect()

    async def request(self, frame: bytes, *, resend: int = 0) -> bytes:
        """Send a frame and return its reply. If none comes, send it up to `resend` more times."""
        return (await self.pipeline([frame], resend=resend))[0]

    async def pipeline(self, frames: Iterable[bytes], *, resend: int = 0) -> list[bytes]:
        """Send frames without waiting between them, and return a reply for each, in order."""
        async with self._lock:
            return await self._session.pipeline(frames, resend)

    async def send(self, frame: bytes, *, silent: bool = False) -> None:
        """Send a frame one way, discarding any reply. See BlockingClient.send for `silent`."""
        async with self._lock:
            await self._session.send(frame, silent)

    async def listen(self, seconds: float) -> None:
        """Stay idle for this long, answering commands as they come."""
        async with self._lock:
            await self._session.listen(seconds)

    async def aclose(self) -> None:
        """Disconnect, once the server has read any one-way frames; at once if cancelled."""
        await self._close(quietly=False)

    @property
    def unasked_frames(self) -> int:
        """How many frames answered no request, and were discarded."""
        return self._session.unasked_frames

    async def __aenter__(self) -> Self:
        await self.connect()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._close(quietly=kind is not None)

    async def _close(self, *, quietly: bool) -> None:
        try:
            self._lock.acquire_nowait()  # No checkpoint, so a cancelled task closes its socket too.
        except trio.WouldBlock:
            await self._lock.acquire()
        try:
            await self._session.close(quietly=quietly)
        finally:
            self._lock.release()


class _TrioLink(Link):
    def now(self) -> float:
        return trio.current_time()

    async def sleep(self, seconds: float) -> None:
        await trio.sleep(seconds)

    async def wait(self, seconds: float, *, writing: bool) -> None:
        if not seconds:
            await trio.lowlevel.checkpoint()
            return
        if seconds == math.inf and not writing:  # An idle fleet is spared a scope for each device.
            await trio.lowlevel.wait_readable(self._socket)
            return
        with trio.move_on_after(seconds) as scope:
            if not writing:
                await trio.lowlevel.wait_readable(self._socket)
                return

            async def stop_after(wait: Callable[[socket.socket], Awaitable[None]]) -> None:
                await wait(self._socket)
                scope.cancel()

            async with trio.open_nursery() as nursery:
                nursery.start_soon(stop_after, trio.lowlevel.wait_readable)
                nursery.start_soon(stop_after, trio.lowlevel.wait_writable)

    async def _dial(self, host: str, port: int, timeout: float) -> socket.socket:
        with trio.move_on_after(timeout):
            try:
                stream = await trio.open_tcp_stream(host, port)
            except OSError as error:
                # trio says only that every address failed; the first one's error says why.
                match error.__cause__:
                    case ExceptionGroup(exceptions=[OSError(errno=int(number)), *_]):
                        raise OSError(number, os.strerror(number)) from error
                raise
            return socket.socket(fileno=stream.socket.detach())
        raise TimeoutError

    async def _resolve(self, host: str, port: int) -> Sequence[AddressInfo]:
        return await trio.socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._socket)
        super().close()
