"""The end of a line that calls. It carries many calls at once, on the node's loop."""

import asyncio
import os
import ssl
from urllib.parse import urlsplit

from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.rpc.calls import decode
from bucketwheel.server.cluster.rpc.connection import BREAKS, Line, Stranger
from bucketwheel.server.cluster.rpc.listener import NodeDoor
from bucketwheel.server.errors import StartupError
from bucketwheel.server.forks import withhold
from bucketwheel.server.net.certificates import client_context

DIAL_SECONDS = 5.0

Outcome = tuple[int, object]


class Dialled:
    """Calls to one life of one node. Once it has ended, it stays so."""

    def __init__(self) -> None:
        self.awaited: dict[int, asyncio.Future[Outcome | None]] = {}  # None: the line has ended.
        self.answers = 0
        self.why_ended = ""
        self.task: asyncio.Task[None] | None = None
        self._line: Line | None = None
        self._settled = asyncio.Event()

    async def run(self, member: Member, door: NodeDoor, secret: bytes) -> None:
        line = None
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                host, port = (url := urlsplit(member.url)).hostname, url.port
                tls = client_context(door.authority, "--node-tls-ca") if door.authority else None
                line = withhold(Line(*await asyncio.open_connection(host, port, ssl=tls)))
                await line.greet(secret, member.lease)
            self._line = line
            self._settled.set()
            while True:
                await self.deliver(await line.receive())
        except (*BREAKS, ValueError, StartupError) as error:
            self.end(_describe(error, member.url))
        finally:
            if line:
                line.close()

    async def send(self, message: bytes) -> None:
        """If this raises or is cancelled, none of it was written."""
        await self._settled.wait()
        if self._line is None:
            raise ConnectionError
        await self._line.send(message)

    async def deliver(self, message: bytes) -> None:
        number, status, body = decode(message)
        self.answers += 1
        if (outcome := self.awaited.get(number)) and not outcome.done():
            outcome.set_result((status, body))

    def end(self, why: str) -> None:
        if self.why_ended:
            return
        self.why_ended, self._line = why, None
        self._settled.set()
        for outcome in self.awaited.values():
            if not outcome.done():
                outcome.set_result(None)
        if self.task and self.task is not asyncio.current_task():
            self.task.cancel()


def mismatch(member: Member, door: NodeDoor) -> str | None:
    """Why the member cannot be called from here, if their settings alone show it."""
    if member.is_on_loopback and member.machine != door.machine:
        return (
            f"is on another machine, and listens at {member.url}, which is loopback. "
            "Give it a --node-host that this machine can reach"
        )
    if member.url.startswith("tls:") != bool(door.certificates):
        has = "has no TLS, and this node has" if door.certificates else "has TLS, unlike this node"
        return f"{has}. Give --node-tls-cert to every node, or to none"
    return None


def _describe(error: Exception, url: str) -> str:
    if isinstance(error, TimeoutError):
        return f"did not answer in time at {url}"
    if isinstance(error, Stranger):
        return f"is not what answers at {url}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"has a certificate that does not pass: {error.verify_message.rstrip('.')}"
    if isinstance(error, EOFError | ConnectionResetError):
        return f"closed the connection at {url}"
    if isinstance(error, ConnectionError) and error.errno:
        return f"cannot be reached at {url}: {os.strerror(error.errno)}"
    return f"cannot be reached at {url}: {getattr(error, 'strerror', None) or error}"
