"""The calling end of a connection between nodes. It carries many calls at once."""

import asyncio
import os
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.rpc.calls import decode
from bucketwheel.server.cluster.rpc.connection import (
    BREAKS,
    AuthenticationError,
    FramedConnection,
    SignedConnection,
)
from bucketwheel.server.cluster.rpc.listener import NodeListener
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold
from bucketwheel.server.net.certificates import client_context

CONNECT_SECONDS = 5.0

Outcome = tuple[int, Any]  # A status, and the answer or the cause of the refusal.


class RpcClient:
    """The calling end of one connection. It carries many calls at once, and never reconnects."""

    def __init__(self, decode: Callable[[bytes], Any] = decode) -> None:
        self.awaited: dict[int, asyncio.Future[Outcome | None]] = {}  # None if it has closed.
        self.answers = 0
        self.why_ended = ""
        self.task: asyncio.Task[None] | None = None
        self._decode = decode
        self._connection: FramedConnection | None = None
        self._settled = asyncio.Event()

    async def run(self, connect: Callable[[], Awaitable[FramedConnection]], url: str) -> None:
        try:
            with closing(await connect()) as connection:
                self._connection = connection
                self._settled.set()
                while True:
                    await self.deliver(await connection.receive())
        except (*BREAKS, ValueError, StartupError) as error:
            self.end(_describe(error, url))

    @contextmanager
    def awaiting(self, number: int) -> Iterator[asyncio.Future[Outcome | None]]:
        self.awaited[number] = asyncio.get_running_loop().create_future()
        try:
            yield self.awaited[number]
        finally:
            del self.awaited[number]

    async def send(self, message: bytes) -> None:
        """If this raises or is cancelled, none of it was written."""
        await self._settled.wait()
        if self._connection is None:
            raise ConnectionError
        await self._connection.send(message)

    async def deliver(self, message: bytes) -> None:
        number, status, body = self._decode(message)
        self.answers += 1
        if (outcome := self.awaited.get(number)) and not outcome.done():
            outcome.set_result((status, body))

    def end(self, why: str) -> None:
        if self.why_ended:
            return
        self.why_ended, self._connection = why, None
        self._settled.set()
        for outcome in self.awaited.values():
            if not outcome.done():
                outcome.set_result(None)
        if self.task and self.task is not asyncio.current_task():
            self.task.cancel()


async def connect_to(member: Member, authority: Path | None, secret: bytes) -> SignedConnection:
    async with asyncio.timeout(CONNECT_SECONDS):
        url = urlsplit(member.url)
        tls = client_context(authority, "--node-tls-ca") if authority else None
        streams = await asyncio.open_connection(url.hostname, url.port, ssl=tls)
        connection = withhold(SignedConnection(*streams))
        try:
            await connection.greet(secret, member.lease)
        except BaseException:
            connection.close()
            raise
    return connection


def mismatch(member: Member, node_listener: NodeListener) -> str | None:
    """Why the member cannot be called from here, if their settings alone show it."""
    if member.is_on_loopback and member.machine != node_listener.machine:
        return (
            f"is on another machine, and listens at {member.url}, which is loopback. "
            "Give it a --node-host that this machine can reach"
        )
    if member.url.startswith("tls:") != bool(node_listener.certificates):
        has = (
            "has no TLS, and this node has"
            if node_listener.certificates
            else "has TLS, unlike this node"
        )
        return f"{has}. Give --node-tls-cert to every node, or to none"
    return None


def _describe(error: Exception, url: str) -> str:
    if isinstance(error, TimeoutError):
        return f"did not answer in time at {url}"
    if isinstance(error, AuthenticationError):
        return f"is not what answers at {url}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that does not pass: {error.verify_message.rstrip('.')}"
    if isinstance(error, EOFError | ConnectionResetError):
        return f"closed the connection at {url}"
    if isinstance(error, ConnectionError) and error.errno:
        return f"cannot be reached at {url}: {os.strerror(error.errno)}"
    return f"cannot be reached at {url}: {getattr(error, 'strerror', None) or error}"
