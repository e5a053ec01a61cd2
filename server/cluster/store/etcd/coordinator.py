"""Leases and swaps as calls to etcd. coordination.py says what each promises."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from bucketwheel.server.cluster.store.base import Entry, LeaseGone, Swap, Update, check_limits
from bucketwheel.server.cluster.store.etcd.failover import Failover, Turns
from bucketwheel.server.cluster.store.etcd.keys import Keys
from bucketwheel.server.cluster.store.etcd.member import Member
from bucketwheel.server.cluster.store.etcd.messages import (
    Answer,
    Grant,
    Lease,
    LeaseId,
    Outcomes,
)
from bucketwheel.server.cluster.store.etcd.reading import Reader

BATCHES_AT_ONCE = 32
BATCHES_AT_ONCE_PER_CALL = 4  # So a small swap is not held up by a large one.


class Etcd:
    def __init__(self, etcd: Failover, keys: Keys, *, may_end_leases_early: bool) -> None:
        self.may_end_leases_early = may_end_leases_early
        self._etcd = etcd
        self._keys = keys
        self._reader = Reader(etcd, keys)
        self._turns = Turns(BATCHES_AT_ONCE, etcd.patience.call)

    async def grant(self, seconds: int) -> int:
        # Each try gets a lease of its own, and the spare ones run out. If they shared an id, a try
        # that a frozen member passed on late could bring back a lease that had lost its keys.
        request = Grant(seconds)
        return (await self._etcd.ask(lambda member: member.call("lease/grant", request, Lease))).id

    async def renew(self, lease: int) -> None:
        if (await self._etcd.ask(lambda member: _keep_alive(member, lease))).seconds <= 0:
            raise LeaseGone("the lease has ended")

    async def revoke(self, lease: int) -> None:
        with suppress(LeaseGone):
            await self._etcd.ask(lambda member: member.call("lease/revoke", LeaseId(lease), Answer))

    async def read(self, prefix: str) -> list[Entry]:
        _, entries = await self._reader.snapshot(prefix)
        return entries

    async def swap(self, swaps: Sequence[Swap]) -> list[int | None]:
        for swap in swaps:
            check_limits(swap)
        revisions: list[int | None] = [None] * len(swaps)
        unsent = deque(self._keys.batches(swaps))

        async def send() -> None:
            try:
                while unsent:
                    batch = unsent.popleft()
                    revisions[batch] = await self._transact(swaps[batch])
            finally:
                unsent.clear()

        # After a failure nothing more is sent, and what is under way is waited for.
        senders = [send() for _ in range(min(len(unsent), BATCHES_AT_ONCE_PER_CALL))]
        for error in await asyncio.gather(*senders, return_exceptions=True):
            if error is not None:
                raise error
        return revisions

    def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        return self._reader.watch(prefix)

    async def _transact(self, swaps: Sequence[Swap]) -> list[int | None]:
        async with self._turns.take():
            request = self._keys.transaction(swaps)
            made = await self._etcd.ask_once(
                lambda member: member.call("kv/txn", request, Outcomes)
            )
        revision = made.header.revision
        return [revision if each.response_txn.succeeded else None for each in made.responses]


async def _keep_alive(member: Member, lease: int) -> Lease:
    """A leader answers this alone, even one that has been replaced and does not know it yet.

    So the same member must then read linearizably, in the same term: that shows that no other
    leader had taken over. Asking another member, or ignoring the term, would show nothing.
    """
    while True:
        answer = await member.call_stream("lease/keepalive", LeaseId(lease), Lease)
        if (await member.confirm()).header.raft_term == answer.header.raft_term:
            return answer
