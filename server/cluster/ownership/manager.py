"""Advance this node's claims on every device, and write them to the store in batches.

Other threads only post to it. A device's claims are advanced when its record, the membership or its
local state changes. The next batch collects while one is being written.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from bucketwheel.fastcore.clock import now
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.server.cluster.lease import LeaseObserver
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.ownership.claims import Context, DeviceClaims, is_authenticated
from bucketwheel.server.cluster.ownership.gate import FrameGate
from bucketwheel.server.cluster.records import NOBODY
from bucketwheel.server.cluster.store import Delete, StoreError, Transaction
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.login import Login
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import Inbox
from bucketwheel.server.ownership import EngineParts, Ownership
from bucketwheel.server.runtime import Runtime

ADVANCED_AT_ONCE = 500  # Between these, the loop gets to renew the lease.
WRITTEN_AT_ONCE = 1000
RETRY_SECONDS = 0.25
KEEP_SECONDS = 3600.0  # A device's record outlives its last claim's lease by this.
SWEEP_SECONDS = 300.0
SWEPT_AT_ONCE = 2000


class ClusterOwnership(Ownership, LeaseObserver):
    _gate: FrameGate  # These two are set by start().
    _context: Context

    def __init__(self, node: Node, runtime: Runtime) -> None:
        self.node_name = node.name
        self._node = node
        self._runtime = runtime
        self._posted: Inbox[tuple[str, Callable[[], None] | None]] = Inbox(node.calls)
        # The rest is for the node's loop. The dicts of None are sets that keep their order.
        self._claims_by_id: dict[str, DeviceClaims] = {}
        self._due: dict[str, None] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._unwritten: dict[str, None] = {}
        self._in_flight: set[str] = set()  # Written, and not yet in the watch cache.
        self._has_due, self._has_unwritten = self._posted.has_news, asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self, parts: EngineParts) -> None:
        self._gate = FrameGate(parts, self._runtime.loop_calls, self._want)
        self._context = Context(self._node, self._gate, self._post)
        self._node.run(self._start)

    def stop(self) -> None:
        self._node.run(self._stop)

    def is_authenticated(self, id: str) -> bool:
        return is_authenticated(self._node.devices.rows.get(id, NOBODY), self._node)

    def admit(self, login: Login) -> None:
        arrived_at = login.arrived_at
        self._post(login.id, lambda: self._device_claims(login.id).add_login(login, arrived_at))

    def check_frame(
        self, mailbox: Mailbox, connection: Connection, arrived_at: float, is_call: bool
    ) -> bool | Exception:
        return self._gate.check_frame(mailbox, connection, arrived_at, is_call)

    def device_forgotten(self, device: Device) -> None:
        def forget() -> None:
            self._gate.forget(device)
            self._device_claims(device.id).forget(device)

        if device._current._app.has_lasting_ids:  # Other devices are never claimed.
            self._post(device.id, forget)

    def _want(self, device: Device, arrived_at: float) -> None:
        self._post(device.id, lambda: self._device_claims(device.id).want(device, arrived_at))

    def _post(self, id: str, function: Callable[[], None] | None) -> None:
        self._posted.put((id, function))

    # On the node's loop

    async def _start(self) -> None:
        node = self._node
        self._context.leases.add(node.lease.id)
        self._gate.halt_at(node.lease.valid_until)
        node.lease.observers.append(self)
        node.devices.listeners.append(self._records_changed)
        for table in node.nodes, node.grace.leases:
            table.listeners.append(self._members_changed)
        self._tasks = [node.spawn(each) for each in self._background_work()]

    def _background_work(self) -> list[Coroutine[Any, Any, None]]:
        return [self._advance(), self._write(), sweep(self._node)]

    async def _stop(self) -> None:
        if self._tasks:  # Or else the server failed before start().
            self._node.lease.observers.remove(self)
        for task in self._tasks:
            task.cancel()

    def lease_replaced(self) -> None:
        """Mark every claim as unconfirmed now, before the new lease lets handlers run again."""
        self._context.leases.add(self._node.lease.id)
        self._context.rejoined_at = now()
        self._in_flight.clear()
        for id in list(self._claims_by_id):
            self._advance_one(id)

    def lease_renewed(self) -> None:
        self._gate.halt_at(self._node.lease.valid_until)
        self._has_due.set()
        self._has_unwritten.set()

    def _records_changed(self, ids: Iterable[str]) -> None:
        self._in_flight.difference_update(ids)
        self._mark(id for id in ids if id in self._claims_by_id or self._adopt(id))

    def _adopt(self, id: str) -> bool:
        """Clean up after a timed-out write that landed late. Its ticket would block other nodes."""
        tickets = self._node.devices.rows.get(id, NOBODY).tickets
        if is_ours := any(ticket.lease == self._node.lease.id for ticket in tickets):
            self._device_claims(id)
        return is_ours

    def _members_changed(self, _: object) -> None:
        self._mark(
            id for id, device_claims in self._claims_by_id.items() if device_claims.is_waiting
        )

    def _mark(self, ids: Iterable[str]) -> None:
        self._due.update(dict.fromkeys(ids))
        self._has_due.set()

    def _device_claims(self, id: str) -> DeviceClaims:
        if id not in self._claims_by_id:
            self._claims_by_id[id] = DeviceClaims(id, self._context)
        return self._claims_by_id[id]

    async def _advance(self) -> None:
        while True:
            await self._has_due.wait()
            for id, function in self._posted.take_all():
                if function is not None:
                    function()
                self._due[id] = None
            while self._due and self._node.lease.is_valid:
                for id in _take(self._due, ADVANCED_AT_ONCE):
                    self._advance_one(id)
                await asyncio.sleep(0)

    def _advance_one(self, id: str) -> None:
        if (device_claims := self._claims_by_id.get(id)) is None:
            return
        if timer := self._timers.pop(id, None):
            timer.cancel()
        if (pause := device_claims.advance()) is not None:
            self._timers[id] = asyncio.get_running_loop().call_later(pause, self._mark, [id])
        self._unwritten[id] = None
        self._has_unwritten.set()

    async def _write(self) -> None:
        while True:
            await self._has_unwritten.wait()
            self._has_unwritten.clear()
            while self._unwritten and self._node.lease.is_valid:
                ids = _take(self._unwritten, WRITTEN_AT_ONCE)
                if transactions := {
                    id: transaction for id in ids if (transaction := self._transaction_for(id))
                }:
                    await self._send(transactions)
                await asyncio.sleep(0)

    def _transaction_for(self, id: str) -> Transaction | None:
        # A device that is due has not seen its latest record. It is queued here again once it has.
        if id in self._in_flight or id in self._due or id not in self._claims_by_id:
            return None
        transaction = self._claims_by_id[id].write()
        if transaction is None and self._claims_by_id[id].is_empty:
            del self._claims_by_id[id]
        return transaction

    async def _send(self, transactions: dict[str, Transaction]) -> None:
        self._in_flight.update(transactions)
        try:
            revisions = await self._node.store.transact(list(transactions.values()))
        except StoreError as error:
            log.warning("claims are waiting: %s", error)
            revisions = [None] * len(transactions)
        # The watch cache usually shows why a write failed, which retries it. The timer covers the
        # rest.
        if failed := [
            id for id, revision in zip(transactions, revisions, strict=True) if not revision
        ]:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._records_changed, failed)


def _take(ids: dict[str, None], most: int) -> list[str]:
    taken = list(islice(ids, most))
    for id in taken:
        del ids[id]
    return taken


async def sweep(node: Node) -> None:
    """On the leader, delete the records of devices that no node has claimed for long."""
    ended: dict[int, float] = {}  # When each lease was first seen to be gone.
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        known, ended = ended, {}
        ids = list(node.devices.rows)
        for start in range(0, len(ids), SWEPT_AT_ONCE):
            transactions = []
            for id in ids[start : start + SWEPT_AT_ONCE]:
                record = node.devices.rows.get(id)
                if record and not any(node.may_be_working(each.lease) for each in record.tickets):
                    lease = record.tickets[-1].lease
                    if now() - ended.setdefault(lease, known.get(lease, now())) > KEEP_SECONDS:
                        key = node.devices.key(id)
                        transactions.append(Transaction({key: record.modified}, [Delete(key)]))
            if transactions and node.term:
                with suppress(StoreError):
                    await node.store.transact(transactions)
            await asyncio.sleep(0)
