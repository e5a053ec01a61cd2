"""One connection between two nodes, on which every message is signed. The node's loop uses it.

    caller: GREETING, its nonce  ->
                                 <-  callee: its nonce, its proof
    caller: its proof            ->
    then, each way: length, signature, message

Each direction's key comes from the cluster's secret, both nonces and the lease of the node that is
called. So the secret never travels, and no other process on that port can answer, not even the same
node after a restart. A signature covers the message's place in the stream, so none can be replayed,
dropped or reordered. Only TLS hides what is said.
"""

import asyncio
import hmac
import itertools
import secrets
from collections.abc import Iterator

from bucketwheel.server.cluster.rpc.calls import MAX_MESSAGE_BYTES

GREETING = b"bucketwheel-node/1\n"
NONCE_BYTES = 32
SIGNATURE_BYTES = 32
LENGTH_BYTES = 4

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
