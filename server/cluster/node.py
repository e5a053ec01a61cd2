"""This server as a member of a cluster: its lease, its watch cache, and who leads.

A node has a thread and an event loop of its own, so that it is there for the app's lifespan, and no
storm of connections delays a renewal. Any thread may read its properties.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, TypeVar

import msgspec
import uvloop

from bucketwheel.paradigms.os_threads import NamedThread
from bucketwheel.server.cluster.lease import RETRY_SECONDS, Grace, Lease, LeaseObserver
from bucketwheel.server.cluster.records import NOBODY, Member, State, decode_member, decode_record
from bucketwheel.server.cluster.store import (
    Connect,
    Delete,
    KeyValueStore,
    Put,
    StoreError,
    Transaction,
    Unreachable,
)
from bucketwheel.server.cluster.watch_cache import CachedFolder, WatchCache
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import LoopCalls

LEADER = "leader"
LEAVE_SECONDS = 1.0
CATCH_UP_SECONDS = 0.01

T = TypeVar("T")


class Node(LeaseObserver):
    store: KeyValueStore  # For the node's loop alone.

    def __init__(
        self,
        me: Member,
        connect: Connect,
        *,
        counts_from_one: bool = False,
        on_crash: Callable[[], None] = lambda: None,
    ) -> None:
        """`counts_from_one` says that the store's revisions start again if it is wiped."""
        self.name = me.name
        self.calls = LoopCalls()
        self.cache = WatchCache(on_update=lambda: self.grace.review())
        self.nodes = self.cache.table("nodes", decode_member)
        self.leader_keys = self.cache.table(
            "offices", lambda each: (int(each.value), each.modified)
        )
        self.devices = self.cache.table("devices", decode_record)
        self.locks = self.cache.table("locks", lambda entry: entry)
        # The servers that have a devices.db. These keys have no lease, so they outlast a member.
        self.device_files = self.cache.table("device-files", lambda entry: entry)
        self.has_device_file = False  # Set before it joins.
        self.grace = Grace(self.cache, self.nodes, self.leader_keys, self.locks, self.delete_row)
        self.members: Mapping[int, Member] = {}  # By lease. Replaced whole, never changed.
        self.has_work_running = False  # Then it leaves its lease to run out.
        self._on_crash = on_crash
        self.nodes.listeners.append(lambda _: self._list_members())
        for table in self.leader_keys, self.grace.leases, self.device_files:
            table.listeners.append(lambda _: self._has_news.set())
        self.lease = Lease(
            me, self.cache, self.nodes, self._follow_afresh, counts_from_one=counts_from_one
        )
        self.lease.observers.append(self)
        self._connect = connect
        self._has_news = asyncio.Event()
        self._leaving = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def has_valid_lease(self) -> bool:
        return self.lease.is_valid

    @property
    def leader(self) -> Member | None:
        lease, _ = self.leader_keys.rows.get(LEADER, (0, 0))
        return self.members.get(lease)

    @property
    def term(self) -> int | None:
        """While this node leads, and its lease is valid: the revision of the leader's key.

        A transaction that expects the leader's key at that revision fails once another leads.
        """
        lease, revision = self.leader_keys.rows.get(LEADER, (0, 0))
        is_ours = lease == self.lease.id and not self.grace.holds_leadership
        return revision if is_ours and self.lease.is_valid else None

    def may_be_working(self, lease: int) -> bool:
        """Whether a node may still act under that lease, so what it holds may not be taken."""
        return lease in self.members or lease in self.grace.ended

    def is_sibling(self, member: Member | None) -> bool:
        """Whether that is this node, or a worker under the same supervisor."""
        return member is not None and member.server == self.lease.me.server

    def holder_of(self, id: str) -> Member | None:
        """The node that last claimed the device, or that named it, if it is still a member."""
        if tickets := self.devices.rows.get(id, NOBODY).tickets:
            return self.members.get(tickets[-1].lease)
        return self.nodes.rows.get(id.partition("@")[2]) if id.startswith("connection-") else None

    async def catch_up_on(self, id: str) -> None:
        """On the node's loop: return once holder_of(id) is no older than this call."""
        while True:
            as_seen = {self.devices.key(id): self.devices.rows.get(id, NOBODY).modified}
            if await self.store.transact([Transaction(as_seen, [])]) != [None]:
                return
            await asyncio.sleep(CATCH_UP_SECONDS)

    def announce(self, state: State) -> None:
        """Publish this node's state. Only a running node may become leader, or stay leader."""
        self.lease.me = msgspec.structs.replace(self.lease.me, state=state)
        self.calls.call(self._has_news.set)

    def lease_replaced(self) -> None:
        """Check our keys again: the watch cache showed the new lease before we adopted it."""
        self._has_news.set()

    def run(self, function: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Block until function() has run on the node's loop."""
        return self.calls.run(function, Unreachable("the server has stopped"))

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """On the node's loop: run it until the node leaves. If it raises, the server stops."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def delete_row(
        self, table: CachedFolder[Any], row: str, delay: float = 0
    ) -> asyncio.Task[None]:
        """On the node's loop: after the delay in seconds, keep trying until its key is gone."""

        async def delete() -> None:
            await asyncio.sleep(delay)
            while row in table.rows:
                with suppress(StoreError):
                    await self.store.transact([Transaction({}, [Delete(table.key(row))])])
                    return
                await asyncio.sleep(RETRY_SECONDS)

        return self.spawn(delete())

    @contextmanager
    def joined(self, give_up: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Be a member during the block. Raises StartupError."""
        joined: Future[None] = Future()

        def run() -> None:
            try:
                uvloop.run(self._live(joined, give_up))
            except StoreError as error:
                joined.set_exception(StartupError(f"Cannot join the cluster: {error}."))
            except BaseException as error:
                if joined.done():
                    raise
                joined.set_exception(error)

        thread = NamedThread("node", run)
        thread.start()
        try:
            joined.result()
            yield
        finally:
            self.calls.call(self._leaving.set)
            thread.join()

    async def _live(self, joined: Future[None], give_up: Callable[[], bool]) -> None:
        async with AsyncExitStack() as held:
            self.store = await self._reach(held, give_up)
            held.enter_context(self.calls.serving())
            held.push_async_callback(self._leave)
            self._following = self.spawn(self.cache.follow(self.store))
            await self.lease.begin(self.store, give_up)
            self.spawn(self.lease.keep())
            self.spawn(self._keep_records())
            joined.set_result(None)
            await self._leaving.wait()

    async def _reach(self, held: AsyncExitStack, give_up: Callable[[], bool]) -> KeyValueStore:
        deadline = time.monotonic() + self.lease.me.lease_seconds
        while True:
            try:
                return await held.enter_async_context(self._connect())
            except Unreachable as error:
                if give_up() or time.monotonic() > deadline:
                    raise
                log.warning("waiting to join the cluster: %s", error)
            await asyncio.sleep(1)

    def _follow_afresh(self) -> None:
        """Restart the watch after the store was wiped, which a watch cannot always detect."""
        self._following.cancel()
        self.cache.restart()
        self._following = self.spawn(self.cache.follow(self.store))

    async def _leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if not self.has_work_running:
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(LEAVE_SECONDS):
                    await self.lease.end()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("the node has failed, so the server stops", exc_info=error)
            self._on_crash()

    def _list_members(self) -> None:
        self.members = {each.lease: each for each in self.nodes.rows.values()}
        self._has_news.set()

    async def _keep_records(self) -> None:
        while True:
            self._has_news.clear()
            if not (transactions := self._corrections()):
                await self._has_news.wait()
                continue
            with suppress(StoreError):
                await self.store.transact(transactions)
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_SECONDS):
                    await self._has_news.wait()

    def _corrections(self) -> list[Transaction]:
        """What is needed for the store to show our state, and for the cluster to have a leader."""
        if (listed := self.members.get(self.lease.id)) is None:
            return []
        transactions = []
        state = self.lease.me.state
        if listed.state != state:
            record = self.lease.record()
            transactions.append(Transaction({record.key: listed.revision}, [record]))
        if self.has_device_file and listed.server not in self.device_files.rows:
            key = self.device_files.key(listed.server)
            transactions.append(Transaction({key: 0}, [Put(key, b"")]))
        key = self.leader_keys.key(LEADER)
        lease, revision = self.leader_keys.rows.get(LEADER, (0, 0))
        if state == "running" and not lease and not self.grace.holds_leadership:
            transactions.append(
                Transaction({key: 0}, [Put(key, b"%d" % listed.lease, listed.lease)])
            )
        elif state != "running" and lease == listed.lease:
            transactions.append(Transaction({key: revision}, [Delete(key)]))
        return transactions
