"""The calling end of a connection between nodes. It carries many calls at once."""

import asyncio
import os
import ssl
from urllib.parse import urlsplit

from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.rpc.calls import decode
from bucketwheel.server.cluster.rpc.connection import BREAKS, AuthenticationError, SignedConnection
from bucketwheel.server.cluster.rpc.listener import NodeListener
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold
from bucketwheel.server.net.certificates import client_context

CONNECT_SECONDS = 5.0

Outcome = tuple[int, object]


class RpcClient:
    """Calls to one node under one lease, on the node's loop. It never reconnects."""

    def __init__(self) -> None:
        self.awaited: dict[int, asyncio.Future[Outcome | None]] = {}  # None if it has closed.
        self.answers = 0
        self.why_ended = ""
        self.task: asyncio.Task[None] | None = None
        self._connection: SignedConnection | None = None
        self._settled = asyncio.Event()

    async def run(self, member: Member, node_listener: NodeListener, secret: bytes) -> None:
        connection = None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                host, port = (url := urlsplit(member.url)).hostname, url.port
                tls = (
                    client_context(node_listener.authority, "--node-tls-ca")
                    if node_listener.authority
                    else None
                )
                connection = withhold(
                    SignedConnection(*await asyncio.open_connection(host, port, ssl=tls))
                )
                await connection.greet(secret, member.lease)
            self._connection = connection
            self._settled.set()
            while True:
                await self.deliver(await connection.receive())
        except (*BREAKS, ValueError, StartupError) as error:
            self.end(_describe(error, member.url))
        finally:
            if connection:
                connection.close()

    async def send(self, message: bytes) -> None:
        """If this raises or is cancelled, none of it was written."""
        await self._settled.wait()
        if self._connection is None:
            raise ConnectionError
        await self._connection.send(message)

    async def deliver(self, message: bytes) -> None:
        number, status, body = decode(message)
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
