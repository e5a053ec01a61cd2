"""The store that a supervisor serves to its workers, over socket pairs, and their leases.

    MessagePack:  [number, verb, argument]  ->  [number, status, answer or cause]

A lease outlives the socket that asked for it, since a closed socket does not prove that a process
has stopped its handlers. It is revoked once the process has exited, so its devices move at once.
"""

import asyncio
import itertools
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar

import msgspec
from msgspec import msgpack

from bucketwheel.server.cluster.lease import NameTaken, give_up_lease
from bucketwheel.server.cluster.records import decode_member
from bucketwheel.server.cluster.rpc.calls import BREAKS, FramedConnection, RpcClient
from bucketwheel.server.cluster.rpc.server import OK
from bucketwheel.server.cluster.store import (
    Connect,
    Entry,
    KeyValueStore,
    LeaseGone,
    StoreError,
    StoreRefused,
    Transaction,
    Unreachable,
    Update,
    check_limits,
)
from bucketwheel.server.cluster.store.memory import Memory
from bucketwheel.server.cluster.watch_cache import LIVE
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.setting_kinds import LONGEST_SECONDS
from bucketwheel.server.supervisor.child import shut_input

REVOKE_SECONDS = 2.0
LOOK_SECONDS = 0.2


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
        except (LeaseGone, StoreRefused) as error:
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
            raise (LeaseGone if status == LEASE_GONE else StoreRefused)(msgpack.decode(body))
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


class LastingMemory(Memory):
    """No lease runs out. The supervisor kills a silent worker instead, and sees that it is dead.

    So a frozen worker's handler never overlaps another's, and a supervisor that was itself stopped
    for a while finds every lease as it was.
    """

    async def grant(self, seconds: int) -> int:
        return await super().grant(LONGEST_SECONDS)

    @asynccontextmanager
    async def serving(self, ours: socket.socket) -> AsyncIterator[None]:
        """Serve one worker during the block, which lasts as long as its process."""
        answering = asyncio.create_task(serve(self, ours))
        yield
        shut_input(ours)
        for lease in await answering:
            await self.revoke(lease)


async def revoke_in_etcd(connect: Connect, lease: int, name: str) -> None:
    try:
        async with asyncio.timeout(REVOKE_SECONDS), connect() as etcd:
            await give_up_lease(etcd, lease)
    except (StoreError, TimeoutError) as error:
        log.warning(
            "the lease of worker %s is left to run out: %s", name, str(error) or "no answer"
        )


async def wait_for_name(connect: Connect, server: str) -> None:
    """Wait for the leases of this server's last run to end.

    Raises StartupError if a live server has the name.

    The workers' own names would not show that, since each has a number added.
    """
    began, has_warned = time.monotonic(), False
    with suppress(StoreError):  # The workers wait for etcd, and say what is wrong.
        async with connect() as etcd:
            while rivals := [
                member
                for member in map(decode_member, await etcd.read(f"{LIVE}nodes/{server}"))
                if member.server == server
            ]:
                cause = NameTaken(server)
                if time.monotonic() - began > max(each.lease_seconds for each in rivals) * 1.5 + 1:
                    raise StartupError(f"Cannot join the cluster: {cause}.")
                if not has_warned:
                    log.warning("waiting to join the cluster: %s", cause)
                    has_warned = True
                await asyncio.sleep(LOOK_SECONDS)
