"""Calls between processes: their declarations, failures and connections, and the calling end."""

import asyncio
import hmac
import itertools
import json
import os
import secrets
import ssl
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import msgspec

from bucketwheel.server.cluster.records import Member
from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.forks import withhold
from bucketwheel.server.net.tls import client_context

MAX_MESSAGE_BYTES = 16 * 2**20

Request = TypeVar("Request")
Answer = TypeVar("Answer")
GREETING = b"bucketwheel-node/1\n"
NONCE_BYTES = 32
SIGNATURE_BYTES = 32
LENGTH_BYTES = 4
CONNECT_SECONDS = 5.0


@dataclass(frozen=True)
class Call(Generic[Request, Answer]):
    """Both ends share one of these. Its types are any that msgspec converts."""

    name: str
    request: type[Request]
    answer: type[Answer]
    needs_lease: bool = True  # Then a node in doubt of its lease does not take it.


class CallError(Exception):
    """The message names the cause."""


class NotDelivered(CallError):
    """The call has not run, and never will. So it is safe to make again, there or elsewhere."""


class NoAnswer(CallError):
    """The call may have run, or may yet."""


class CallRefused(CallError, RequestError):
    """The function that answers raised RequestError, with this message and status."""


def encode(*parts: object) -> bytes:
    """With the standard library, since msgspec's JSON cannot hold an id's lone surrogate."""
    message = json.dumps(msgspec.to_builtins(parts), separators=(",", ":")).encode()
    if len(message) > MAX_MESSAGE_BYTES:
        raise ValueError(f"a message may take {MAX_MESSAGE_BYTES:,} bytes, not {len(message):,}")
    return message


def decode(message: bytes) -> Any:
    return json.loads(message)


BREAKS = (OSError, EOFError)  # All that a connection raises, AuthenticationError included.


class AuthenticationError(ConnectionError):
    """The other end is not who it should be."""


class FramedConnection:
    """Messages on a stream, each after its length. Unsigned, for a socket pair."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._turn = asyncio.Lock()

    async def send(self, message: bytes) -> None:
        """Wait for room, then write it whole. If this raises or is cancelled, none was written."""
        async with self._turn:
            await self._writer.drain()
            if self._writer.is_closing():
                raise ConnectionResetError("the connection has closed")
            self._writer.write(len(message).to_bytes(LENGTH_BYTES) + self._signed(message))

    async def receive(self) -> bytes:
        return await self._reader.readexactly(await self._receive_length())

    def fileno(self) -> int:
        """-1 once it is closing."""
        if self._writer.is_closing():
            return -1
        return int(self._writer.get_extra_info("socket").fileno())

    def close(self) -> None:
        self._writer.transport.abort()

    def _signed(self, message: bytes) -> bytes:
        return message

    async def _receive_length(self) -> int:
        return int.from_bytes(await self._reader.readexactly(LENGTH_BYTES))


class SignedConnection(FramedConnection):
    """Between two nodes.

        caller: GREETING, its nonce  ->
                                     <-  callee: its nonce, its proof
        caller: its proof            ->
        then, each way: length, signature, message

    Each direction's key comes from the cluster's secret, both nonces and the lease of the node
    that is called. So the secret never travels, and no other process on that port can answer, not
    even the same node after a restart. A signature covers the message's place in the stream, so
    none can be replayed, dropped or reordered. Only TLS hides what is said.
    """

    _sending: Iterator[bytes]  # A key for each message.
    _receiving: Iterator[bytes]

    async def greet(self, secret: bytes, lease: int) -> None:
        ours = secrets.token_bytes(NONCE_BYTES)
        self._writer.write(GREETING + ours)
        nonces = ours + await self._reader.readexactly(NONCE_BYTES)
        self._sending = _keys(secret, b"caller", lease, nonces)
        self._receiving = _keys(secret, b"door", lease, nonces)
        await self.receive(most=0)
        await self.send(b"")

    async def admit(self, secret: bytes, lease: int) -> None:
        if await self._reader.readexactly(len(GREETING)) != GREETING:
            raise AuthenticationError("it does not speak as a node does")
        ours = secrets.token_bytes(NONCE_BYTES)
        nonces = await self._reader.readexactly(NONCE_BYTES) + ours
        self._sending = _keys(secret, b"door", lease, nonces)
        self._receiving = _keys(secret, b"caller", lease, nonces)
        self._writer.write(ours)
        await self.send(b"")
        await self.receive(most=0)

    async def receive(self, most: int = MAX_MESSAGE_BYTES) -> bytes:
        if (length := await self._receive_length()) <= most:
            signature = await self._reader.readexactly(SIGNATURE_BYTES)
            message = await self._reader.readexactly(length)
            expected = hmac.digest(next(self._receiving), message, "sha256")
            if hmac.compare_digest(signature, expected):
                return message
        raise AuthenticationError("the other end failed to prove who it is")

    def _signed(self, message: bytes) -> bytes:
        return hmac.digest(next(self._sending), message, "sha256") + message


def _keys(secret: bytes, speaker: bytes, lease: int, nonces: bytes) -> Iterator[bytes]:
    key = hmac.digest(secret, b"%s %d %s" % (speaker, lease, nonces), "sha256")
    return (key + place.to_bytes(8) for place in itertools.count())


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
