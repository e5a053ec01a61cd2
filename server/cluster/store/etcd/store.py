"""Leases and transactions as calls to etcd. ../__init__.py says what each promises."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress

from msgspec.structs import replace

from bucketwheel.server.cluster.store import (
    Entry,
    LeaseGone,
    StoreError,
    StoreRefused,
    Transaction,
    Unreachable,
    Update,
    check_limits,
)
from bucketwheel.server.cluster.store.etcd.failover import CallSlots, Failover
from bucketwheel.server.cluster.store.etcd.member import EtcdMember
from bucketwheel.server.cluster.store.etcd.messages import (
    Answer,
    Compacted,
    Events,
    Grant,
    Keys,
    LeaseAnswer,
    LeaseId,
    LoginNeeded,
    Outcomes,
    Range,
    RangePage,
    Watch,
    WatchRange,
)
from bucketwheel.server.logs import log

# etcd limits a page only by its keys, so each is sized by the keys of the one before.
FIRST_PAGE_KEYS = 64
PAGE_KEYS = 10_000
PAGE_BYTES = 2**21
READ_TRIES = 3  # Compaction can take the revision away between two pages.
READS_AT_ONCE = 16
PAUSE_SECONDS = 0.05  # Before a watch starts again. It doubles while that does not help,
MOST_PAUSE_SECONDS = 1.0  # up to this.
BATCHES_AT_ONCE = 32
BATCHES_AT_ONCE_PER_CALL = 4  # So a small transaction is not held up by a large one.


class KeyReader:
    def __init__(self, etcd: Failover, keys: Keys) -> None:
        self._etcd = etcd
        self._keys = keys
        self._turns = CallSlots(READS_AT_ONCE, etcd.timeouts.call)

    async def snapshot(self, prefix: str) -> tuple[int, list[Entry]]:
        """Return a revision, and the keys as they were then."""
        for _ in range(READ_TRIES):
            with suppress(Compacted):
                return await self._pages(self._keys.under(prefix))
        raise Unreachable("etcd compacts its history faster than the keys can be read")

    async def watch(self, prefix: str) -> AsyncGenerator[Update, None]:
        revision = None  # Of the caller's copy.
        pause = PAUSE_SECONDS
        while True:
            try:
                if revision is None:
                    revision, entries = await self.snapshot(prefix)
                    yield Update(revision, [(each.key, each) for each in entries], True)
                    entries.clear()
                elif (await self._etcd.find()).header.revision < revision:
                    log.error("etcd has gone back to an earlier revision, so epochs may repeat")
                    raise Compacted
                async with aclosing(self._changes(prefix, revision)) as updates:
                    async for update in updates:
                        revision, pause = update.revision, PAUSE_SECONDS
                        if update.changes:
                            yield update
            except Compacted:
                revision = None
            except LoginNeeded:
                pass  # A stream cannot log in, but find() does.
            except StoreRefused as error:
                log.error("cannot watch etcd: %s", error)
            except StoreError as error:
                log.debug("a watch was broken off: %s", error)
            await asyncio.sleep(pause)
            pause = min(pause * 2, MOST_PAUSE_SECONDS)

    async def _pages(self, keys: Range) -> tuple[int, list[Entry]]:
        entries: list[Entry] = []
        request = replace(keys, limit=FIRST_PAGE_KEYS)
        while True:
            page = await self._page(request)
            revision = request.revision or page.header.revision
            entries += map(self._keys.entry, page.kvs)
            if not page.more:
                return revision, entries
            size = sum(len(each.key) + len(each.value) for each in page.kvs)
            limit = min(PAGE_BYTES * len(page.kvs) // size + 1, PAGE_KEYS)
            request = Range(page.kvs[-1].key + b"\0", keys.range_end, limit, revision)

    async def _page(self, request: Range) -> RangePage:
        async with self._turns.take():
            return await self._etcd.ask(
                lambda member: member.call("kv/range", request, RangePage),
                is_heavy=request.limit > FIRST_PAGE_KEYS,
            )

    async def _changes(self, prefix: str, revision: int) -> AsyncGenerator[Update, None]:
        """Yield what follows that revision, and with no changes, word that etcd has got further."""
        keys = self._keys.under(prefix)
        # Not from the next revision: etcd 3.4 lets a watch start at the very one that it compacted
        # to, and leaves out that one's deletions.
        request = Watch(WatchRange(keys.key, keys.range_end, revision, progress_notify=True))
        async with aclosing(self._etcd.stream("watch", request, Events)) as answers:
            async for answer in answers:
                if answer.compact_revision:
                    raise Compacted
                if answer.canceled:
                    raise self._etcd.current.fault(answer.cancel_reason)
                changes: list[tuple[str, Entry | None]] = []
                for event in answer.events:
                    if event.kv.mod_revision > revision:
                        entry = self._keys.entry(event.kv)
                        changes.append((entry.key, None if event.type == "DELETE" else entry))
                if changes:  # While it catches up, the header is ahead of the events.
                    revision = answer.events[-1].kv.mod_revision
                elif not answer.events and not answer.created:
                    revision = max(revision, answer.header.revision)
                yield Update(revision, changes)


class Etcd:
    def __init__(self, etcd: Failover, keys: Keys, *, may_end_leases_early: bool) -> None:
        self.may_end_leases_early = may_end_leases_early
        self._etcd = etcd
        self._keys = keys
        self._reader = KeyReader(etcd, keys)
        self._turns = CallSlots(BATCHES_AT_ONCE, etcd.timeouts.call)

    async def grant(self, seconds: int) -> int:
        # Each try gets a lease of its own, and the spare ones run out. If they shared an id, a try
        # that a frozen member passed on late could bring back a lease that had lost its keys.
        request = Grant(seconds)
        return (
            await self._etcd.ask(lambda member: member.call("lease/grant", request, LeaseAnswer))
        ).id

    async def renew(self, lease: int) -> None:
        if (await self._etcd.ask(lambda member: _keep_alive(member, lease))).seconds <= 0:
            raise LeaseGone("the lease has ended")

    async def revoke(self, lease: int) -> None:
        with suppress(LeaseGone):
            await self._etcd.ask(lambda member: member.call("lease/revoke", LeaseId(lease), Answer))

    async def read(self, prefix: str) -> list[Entry]:
        _, entries = await self._reader.snapshot(prefix)
        return entries

    async def transact(self, transactions: Sequence[Transaction]) -> list[int | None]:
        for transaction in transactions:
            check_limits(transaction)
        revisions: list[int | None] = [None] * len(transactions)
        unsent = deque(self._keys.batches(transactions))

        async def send() -> None:
            try:
                while unsent:
                    batch = unsent.popleft()
                    revisions[batch] = await self._transact(transactions[batch])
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

    async def _transact(self, transactions: Sequence[Transaction]) -> list[int | None]:
        async with self._turns.take():
            request = self._keys.transaction(transactions)
            made = await self._etcd.ask_once(
                lambda member: member.call("kv/txn", request, Outcomes)
            )
        revision = made.header.revision
        return [revision if each.response_txn.succeeded else None for each in made.responses]


async def _keep_alive(member: EtcdMember, lease: int) -> LeaseAnswer:
    """A leader answers this alone, even one that has been replaced and does not know it yet.

    So the same member must then read linearizably, in the same term: that shows that no other
    leader had taken over. Asking another member, or ignoring the term, would show nothing.
    """
    while True:
        answer = await member.call_stream("lease/keepalive", LeaseId(lease), LeaseAnswer)
        if (await member.confirm()).header.raft_term == answer.header.raft_term:
            return answer
