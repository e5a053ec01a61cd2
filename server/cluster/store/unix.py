"""A KeyValueStore served over Unix sockets, as the supervisor serves its own to its workers.

    4 bytes of length, then MessagePack:  [number, request]  ->  [number, answer, error]

Calls overlap, and a watch is a call that is answered again and again. A lease outlives the socket
that asked for it, since a closed socket does not prove that a process has stopped its handlers.
So serve() returns the leases, and the supervisor revokes them once the process has exited.
"""

import asyncio
import itertools
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, TypeVar

import msgspec

from bucketwheel.server.cluster.store.base import (
    Entry,
    KeyValueStore,
    LeaseGone,
    Refused,
    Transaction,
    Unreachable,
    Update,
    check_limits,
)

ANSWER_SECONDS = 30.0
GONE = "the supervisor does not answer"

T = TypeVar("T")


class _StoreRequest(msgspec.Struct, array_like=True):
    number: int
    verb: str
    argument: int | str | list[Transaction]


class _Answer(msgspec.Struct, array_like=True):
    number: int
    value: msgspec.Raw
    lease_is_gone: bool = False
    refusal: str | None = None


async def serve(store: KeyValueStore, peer: socket.socket) -> set[int]:
    """Answer one peer until it closes. Returns the leases that it was granted and still has."""
    reader, writer = await asyncio.open_unix_connection(sock=peer)
    leases: set[int] = set()
    watches: dict[int, asyncio.Task[None]] = {}

    async def watch(number: int, prefix: str) -> None:
        with suppress(ConnectionError):
            async with aclosing(store.watch(prefix)) as updates:
                async for update in updates:
                    await _send(writer, (number, update))

    async def answer(request: _StoreRequest) -> object:
        match request.verb, request.argument:
            case "grant", int(seconds):
                leases.add(lease := await store.grant(seconds))
                return lease
            case "renew", int(lease):
                await store.renew(lease)
            case "revoke", int(lease):
                leases.discard(lease)
                await store.revoke(lease)
            case "read", str(prefix):
                return await store.read(prefix)
            case "transact", list(transactions):
                return await store.transact(transactions)
        return None

    try:
        async for request in _received(reader, _StoreRequest):
            if request.verb == "watch":
                prefix = str(request.argument)
                watches[request.number] = asyncio.create_task(watch(request.number, prefix))
            elif request.verb == "unwatch":
                watches.pop(request.number).cancel()
            else:
                # With no wait for the peer to read, which it may not until we have read its next.
                try:
                    _write(writer, (request.number, await answer(request)))
                except LeaseGone:
                    _write(writer, (request.number, None, True))
                except Refused as error:
                    _write(writer, (request.number, None, False, str(error)))
    finally:
        for task in watches.values():
            task.cancel()
        writer.close()
    return leases


class Remote:
    """The worker's end."""

    may_end_leases_early = False

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Queue[_Answer | None]] = {}

    async def grant(self, seconds: int) -> int:
        return await self._call("grant", seconds, int)

    async def renew(self, lease: int) -> None:
        await self._call("renew", lease, type(None))

    async def revoke(self, lease: int) -> None:
        await self._call("revoke", lease, type(None))

    async def read(self, prefix: str) -> list[Entry]:
        return await self._call("read", prefix, list[Entry])

    async def transact(self, transactions: Sequence[Transaction]) -> list[int | None]:
        for transaction in transactions:
            check_limits(transaction)
        return await self._call("transact", list(transactions), list[int | None])

    async def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        number = next(self._numbers)
        answers = self._waiting[number] = asyncio.Queue()
        _write(self._writer, (number, "watch", prefix))
        try:
            while True:
                if answer := await answers.get():
                    yield msgspec.msgpack.decode(answer.value, type=Update)
        finally:
            del self._waiting[number]
            _write(self._writer, (number, "unwatch", 0))

    async def listen(self, reader: asyncio.StreamReader) -> None:
        async for answer in _received(reader, _Answer):
            if answers := self._waiting.get(answer.number):
                answers.put_nowait(answer)
        self._writer.close()
        for answers in self._waiting.values():
            answers.put_nowait(None)

    async def _call(self, verb: str, argument: object, kind: type[T]) -> T:
        if self._writer.is_closing():
            raise Unreachable(GONE)
        number = next(self._numbers)
        answers = self._waiting[number] = asyncio.Queue()
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await _send(self._writer, (number, verb, argument))
                answer = await answers.get()
        except (TimeoutError, ConnectionError):
            answer = None
        finally:
            del self._waiting[number]
        if answer is None:
            raise Unreachable(GONE)
        if answer.lease_is_gone:
            raise LeaseGone("the lease has ended")
        if answer.refusal is not None:
            raise Refused(answer.refusal)
        return msgspec.msgpack.decode(answer.value, type=kind)


@asynccontextmanager
async def connect(peer: socket.socket) -> AsyncIterator[Remote]:
    """Takes over a socket whose other end is with serve()."""
    reader, writer = await asyncio.open_unix_connection(sock=peer)
    remote = Remote(writer)
    listening = asyncio.create_task(remote.listen(reader))
    try:
        yield remote
    finally:
        listening.cancel()
        writer.close()


def _write(writer: asyncio.StreamWriter, message: Any) -> None:
    if not writer.is_closing():
        body = msgspec.msgpack.encode(message)
        writer.write(len(body).to_bytes(4) + body)


async def _send(writer: asyncio.StreamWriter, message: Any) -> None:
    _write(writer, message)
    await writer.drain()


async def _received(reader: asyncio.StreamReader, kind: type[T]) -> AsyncIterator[T]:
    decoder = msgspec.msgpack.Decoder(kind)
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            size = int.from_bytes(await reader.readexactly(4))
            yield decoder.decode(await reader.readexactly(size))
