"""Serve a KeyValueStore to a worker."""

import asyncio
import itertools
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar

import msgspec
from msgspec import msgpack

from bucketwheel.server.cluster.rpc.client import RpcClient
from bucketwheel.server.cluster.rpc.connection import BREAKS, FramedConnection
from bucketwheel.server.cluster.rpc.server import OK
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
LEASE_GONE, REFUSED = 410, 403

T = TypeVar("T")
Argument = int | str | list[Transaction]


async def serve(store: KeyValueStore, peer: socket.socket) -> set[int]:
    """Answer one worker until it closes. Returns the leases that it was granted and still has."""
    connection = FramedConnection(*await asyncio.open_unix_connection(sock=peer))
    leases: set[int] = set()
    watches: dict[int, AsyncGenerator[Update, None]] = {}
    answering: set[asyncio.Task[None]] = set()

    async def perform(number: int, verb: str, argument: Argument) -> object:
        match verb, argument:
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
            case "watch", str(prefix):
                watches[number] = store.watch(prefix)
                return number
            case "next", int(watch):
                return await anext(watches[watch])
            case "unwatch", int(watch):
                del watches[watch]
        return None

    async def answer(number: int, verb: str, argument: Argument) -> None:
        try:
            outcome = OK, await perform(number, verb, argument)
        except (LeaseGone, Refused) as error:
            outcome = LEASE_GONE if isinstance(error, LeaseGone) else REFUSED, str(error)
        with suppress(*BREAKS):
            await connection.send(msgpack.encode((number, *outcome)))

    try:
        with suppress(*BREAKS), closing(connection):
            while True:
                request = msgpack.decode(await connection.receive(), type=tuple[int, str, Argument])
                answering.add(task := asyncio.create_task(answer(*request)))
                task.add_done_callback(answering.discard)
    finally:
        for task in answering:
            task.cancel()
    return leases


class Remote:
    """The worker's end."""

    may_end_leases_early = False

    def __init__(self, client: RpcClient) -> None:
        self._client = client
        self._numbers = itertools.count()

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
        with suppress(Unreachable):
            watch = await self._call("watch", prefix, int, timeout=None)
            try:
                while True:
                    yield await self._call("next", watch, Update, timeout=None)
            finally:
                with suppress(*BREAKS):  # Its answer is not awaited, since a frozen end gives none.
                    await self._client.send(msgpack.encode((-1, "unwatch", watch)))
        await (
            asyncio.Event().wait()
        )  # A watch raises nothing. This worker ends with its supervisor.

    async def _call(
        self, verb: str, argument: Argument, kind: type[T], timeout: float | None = ANSWER_SECONDS
    ) -> T:
        number, outcome = next(self._numbers), None
        with suppress(*BREAKS), self._client.awaiting(number) as answered:
            async with asyncio.timeout(timeout):
                await self._client.send(msgpack.encode((number, verb, argument)))
                outcome = await answered
        if outcome is None:
            raise Unreachable("the supervisor does not answer")
        status, body = outcome
        if status != OK:
            raise (LeaseGone if status == LEASE_GONE else Refused)(msgpack.decode(body))
        return msgpack.decode(body, type=kind)


@asynccontextmanager
async def connect(peer: socket.socket) -> AsyncIterator[Remote]:
    """Takes over a socket whose other end is with serve()."""

    async def opened() -> FramedConnection:
        return FramedConnection(*await asyncio.open_unix_connection(sock=peer))

    client = RpcClient(msgpack.Decoder(tuple[int, int, msgspec.Raw]).decode)
    client.task = asyncio.create_task(client.run(opened, "its socket"))
    try:
        yield Remote(client)
    finally:
        client.end("is closed")
