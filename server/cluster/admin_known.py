"""The known devices of a cluster, from each node's registry and each server's devices.db.

The workers of a supervisor share one file, so one of them is asked for it. A device that has moved
is in several files, and is silent only if it is in all. It all runs on the node's loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import msgspec

from bucketwheel.clients.admin import Json
from bucketwheel.server.admin import devices
from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError, NotDelivered
from bucketwheel.server.cluster.rpc.peers import LEFT, Failures, Peers
from bucketwheel.server.known.records import (
    DeviceQuery,
    DeviceRecord,
    RefusedLogin,
    merged_history,
)
from bucketwheel.server.known.store import PAGE_ROWS
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import on_a_thread
from bucketwheel.server.runtime import Runtime

T = TypeVar("T")

STORED = Call(
    "known.page", tuple[DeviceQuery, str], tuple[list[DeviceRecord], str | None], needs_lease=False
)
LOOK_UP = Call("known.find", list[str], list[DeviceRecord], needs_lease=False)
HISTORY_OF = Call("known.history", str, list[Json], needs_lease=False)
REFUSED = Call("known.refused", type(None), list[RefusedLogin], needs_lease=False)
FORGET = Call("known.forget", str, bool, needs_lease=False)


class KnownHandlers:
    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self._runtime = runtime
        self._known = known = runtime.known
        self._node = peers.node
        peers.answer(STORED, lambda request: self._run(partial(known.page, *request)))
        peers.answer(LOOK_UP, lambda ids: self._run(partial(known.find, ids)))
        peers.answer(HISTORY_OF, lambda id: self._run(partial(self._history_of, id)))
        peers.answer(REFUSED, lambda _: self._run(known.refusals))
        peers.answer(FORGET, lambda id: self._run(partial(self._forget, id)))

    def _run(self, function: Callable[[], T]) -> Awaitable[T]:
        return on_a_thread(function, self._node.calls)

    def _history_of(self, id: str) -> list[Json]:
        engine = self._runtime.engine
        device = engine.registry.find(id) if engine else None
        return [self._known.history(device)] if device else []

    def _forget(self, id: str) -> bool:
        engine = self._runtime.engine
        if was_known := self._known.forget(id, engine.registry if engine else None):
            log.info("admin API: forgot %r", id)
        return was_known


class ClusterDevices:
    """Rows of the devices that are in some registry, and records of the rest, which are smaller."""

    def __init__(self, rows: dict[str, Json]) -> None:
        self.rows = rows
        self.records: dict[str, DeviceRecord] = {}
        self._servers: dict[str, str] = {}  # Where each of the records was last seen.

    def add(self, server: str, records: Iterable[DeviceRecord]) -> None:
        for record in records:
            id = record.id
            if row := self.rows.get(id):
                row |= merged_history(row, record.history())
                continue
            if other := self.records.get(id):
                history = merged_history(record.history(), other.history())
                if other.last_seen > record.last_seen:
                    self.records[id] = msgspec.structs.replace(other, **history)
                    continue
                record = msgspec.structs.replace(record, **history)
            self.records[id], self._servers[id] = record, server

    def __iter__(self) -> Iterator[Json]:
        yield from self.rows.values()
        for id, record in self.records.items():
            yield devices.describe_record(record, self._servers[id])

    def groups(self, apps: set[str] | None) -> dict[str, str | None]:
        """As SchedulerClient.list_devices()."""
        rows, records = self.rows.items(), self.records.items()
        return {id: x["group"] for id, x in rows if apps is None or x.get("app") in apps} | {
            id: x.group for id, x in records if apps is None or x.app is None or x.app in apps
        }

    async def add_stored(
        self, peers: Peers, members: Iterable[Member], query: DeviceQuery
    ) -> Failures:
        async def read(member: Member) -> None:
            after: str | None = ""
            while after is not None:
                records, after = await peers.call(member, STORED, (query, after))
                self.add(member.server, records)

        return await ask_each_server(peers, members, read)

    async def add_named(
        self, peers: Peers, ids: Sequence[str], members: Iterable[Member]
    ) -> Failures:
        async def read(member: Member) -> None:
            for start in range(0, len(ids), PAGE_ROWS):
                some = list(ids[start : start + PAGE_ROWS])
                self.add(member.server, await peers.call(member, LOOK_UP, some))

        return await ask_each_server(peers, members, read)


async def ask_each_server(
    peers: Peers, members: Iterable[Member], ask: Callable[[Member], Awaitable[None]]
) -> Failures:
    """Ask one worker of each, and the next if that fails. So `ask` must be safe to repeat."""
    servers: dict[str, list[Member]] = {}
    for member in members:
        servers.setdefault(member.server, []).append(member)
    failures: dict[Member, CallError] = {}

    async def ask_one_of(workers: list[Member]) -> None:
        errors = {}
        for worker in workers:
            try:
                await ask(worker)
                return
            except CallError as error:
                errors[worker] = error
        failures.update(errors)

    await asyncio.gather(*map(ask_one_of, servers.values()))
    return await peers.of_those_left(failures)


def absent_servers(peers: Peers, asked: Iterable[Member]) -> Failures:
    """Those whose devices.db has left the cluster with them, or was not among those asked."""
    members = {each.server for each in peers.everyone()} & {each.server for each in asked}
    return {
        Member(name=name, server=name): NotDelivered(
            f"node {name} {LEFT}, with the devices that only it knows. Start it again, or if it "
            f"is gone for good, run `bucketwheel forget --node {name}`"
        )
        for name in sorted(peers.node.device_files.rows.keys() - members)
    }


async def refused_logins(peers: Peers) -> tuple[list[Json], Failures]:
    """Each worker writes its own to the shared file as it answers, so the last answer has all."""
    answers, failures = await peers.ask_all(peers.everyone(), REFUSED, None)
    latest: dict[tuple[str, str, str, str | None, str], Json] = {}
    for member, refusals in answers.items():
        for each in refusals:
            key = member.server, each.peer.rpartition(":")[0], each.app, each.id, each.reason
            if key not in latest or each.count > latest[key]["count"]:
                latest[key] = msgspec.structs.asdict(each) | {"node": member.server}
    return devices.oldest_first(latest.values()), failures
