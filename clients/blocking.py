"""A device's client for ordinary code, and for gevent once it has patched the process.

Any thread may call it; calls take turns. It starts no thread and never imports trio.
"""

import select
import socket
import threading
import time
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, Self, TypeVar, Unpack, cast

from bucketwheel.clients.link import AddressInfo, Link
from bucketwheel.clients.options import Keywords, Options
from bucketwheel.clients.session import Session

LONGEST_POLL_SECONDS = 86400  # poll() takes no infinity. Whoever waits longer comes back.

T = TypeVar("T")


class BlockingClient:
    """One device. It connects and logs in whenever a call finds it disconnected.

    with BlockingClient("127.0.0.1", 7450, login=Login.hello("meter-1")) as client:
        client.request(b"21.5")
    """

    def __init__(self, host: str, port: int, **options: Unpack[Keywords]) -> None:
        self._session = Session(Options(host, port, **options), _BlockingLink())
        self._lock = threading.Lock()

    def connect(self) -> bool:
        """Connect and log in now, unless connected. Return whether that was needed."""
        with self._lock:
            return _run(self._session.connect())

    def request(self, frame: bytes, *, resend: int = 0) -> bytes:
        """Send a frame and return its reply. If none comes, send it up to `resend` more times."""
        return self.pipeline([frame], resend=resend)[0]

    def pipeline(self, frames: Iterable[bytes], *, resend: int = 0) -> list[bytes]:
        """Send frames without waiting between them, and return a reply for each, in order."""
        with self._lock:
            return _run(self._session.pipeline(frames, resend))

    def send(self, frame: bytes, *, silent: bool = False) -> None:
        """Send a frame one way, discarding any reply.

        The next request takes a new connection, where no such reply can pass for its own, unless
        `silent` promises that the server never answers this frame.
        """
        with self._lock:
            _run(self._session.send(frame, silent))

    def listen(self, seconds: float) -> None:
        """Stay idle for this long, answering commands as they come."""
        with self._lock:
            _run(self._session.listen(seconds))

    def close(self) -> None:
        """Disconnect, once the server has read any one-way frames."""
        with self._lock:
            _run(self._session.close())

    @property
    def unasked_frames(self) -> int:
        """How many frames answered no request, and were discarded."""
        return self._session.unasked_frames

    def __enter__(self) -> Self:
        self.connect()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            _run(self._session.close(quietly=kind is not None))


class _BlockingLink(Link):
    """Blocks where it waits, so its coroutines never suspend and need no event loop."""

    def now(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def wait(self, seconds: float, *, writing: bool) -> None:
        if seconds:
            poll = select.poll()  # Unlike select(), takes descriptors above 1023.
            poll.register(self._socket, select.POLLIN | (select.POLLOUT if writing else 0))
            poll.poll(min(seconds, LONGEST_POLL_SECONDS) * 1000)

    async def _dial(self, host: str, port: int, timeout: float) -> socket.socket:
        return socket.create_connection((host, port), timeout)

    async def _resolve(self, host: str, port: int) -> Sequence[AddressInfo]:
        return socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)


def _run(call: Coroutine[Any, Any, T]) -> T:
    try:
        call.send(None)
    except StopIteration as finished:
        return cast(T, finished.value)
    raise AssertionError("a session awaited something other than its link")
