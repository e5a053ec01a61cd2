"""The leader's writes to etcd: in order, fenced, and known to have happened. Calls block.

Every transaction expects the leader's key at this term, and the head as we last wrote it, and
rewrites the head. So a write whose answer was lost can be sent again, and none can land once a
later leader has opened the journal. Any failure raises LeadershipLost, and the journal must then be
opened afresh.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import msgspec

from bucketwheel.server.cluster.lease import RETRY_SECONDS
from bucketwheel.server.cluster.node import LEADER, Node
from bucketwheel.server.cluster.store import (
    MAX_TRANSACTION_BYTES,
    MAX_TRANSACTION_KEYS,
    Delete,
    Entry,
    Put,
    StoreError,
    Transaction,
    Unreachable,
    size_of,
)
from bucketwheel.server.errors import StartupError
from bucketwheel.server.jobs.model import LeadershipLost

HEAD_KEY = "jobs/head"
FORMAT_VERSION = 1  # Of every key under jobs/.
ROOM_BYTES = MAX_TRANSACTION_BYTES - 1024  # The rest is for the fence and the head.

Step = list[Put | Delete]  # Made all at once.


class Head(msgspec.Struct, frozen=True):
    version: int = FORMAT_VERSION
    last_job: int = 0
    term: int = 0
    writes: int = 0  # With the term, it tells whose write this was.


async def read_head(node: Node) -> tuple[Head, int]:
    """With its revision, which is 0 if there is none. Raises StartupError for a newer format."""
    for entry in await node.store.read(HEAD_KEY):
        head = msgspec.json.decode(entry.value, type=Head)
        if head.version > FORMAT_VERSION:
            raise StartupError(
                f"The cluster's jobs have format {head.version}, and this Bucketwheel knows "
                f"formats up to {FORMAT_VERSION}. Upgrade it, or choose another --etcd-prefix."
            )
        return head, entry.modified
    return Head(), 0


class Journal:
    def __init__(self, node: Node, term: int) -> None:
        self._node = node
        self._term = term
        self._head, self._revision = node.run(partial(read_head, node))
        self.last_job = self._head.last_job  # Stored with the next write.

    @property
    def exists(self) -> bool:
        return self._revision > 0

    def read(self, prefix: str) -> list[Entry]:
        try:
            return self._node.run(lambda: self._node.store.read(prefix))
        except StoreError as error:
            raise LeadershipLost(f"cannot read the jobs: {error}") from None

    def write(self, steps: Iterable[Step]) -> None:
        """In as few transactions as hold them. A failure may leave the first few made."""
        for changes in _packed(steps):
            try:
                self._node.run(partial(self._transact, changes))
            except (StoreError, TimeoutError) as error:
                cause = str(error) or "no answer came"
                raise LeadershipLost(f"cannot store the jobs: {cause}") from None

    async def _transact(self, changes: Step) -> None:
        head = Head(FORMAT_VERSION, self.last_job, self._term, self._head.writes + 1)
        transaction = Transaction(
            {self._node.leader_keys.key(LEADER): self._term, HEAD_KEY: self._revision},
            [*changes, Put(HEAD_KEY, msgspec.json.encode(head))],
        )
        is_repeat = False
        async with asyncio.timeout(self._node.lease.me.lease_seconds * 2):
            while self._node.term == self._term:
                with suppress(Unreachable):
                    (revision,) = await self._node.store.transact([transaction])
                    if revision is None and is_repeat:
                        found, modified = await read_head(self._node)
                        revision = modified if found == head else None
                    if revision is None:
                        break
                    self._head, self._revision = head, revision
                    return
                is_repeat = True
                await asyncio.sleep(RETRY_SECONDS)
        raise LeadershipLost("this node no longer leads")


def _packed(steps: Iterable[Step]) -> Iterator[Step]:
    changes: list[Step] = []
    keys: set[str] = set()
    size = 0
    for step in steps:
        own_keys, own_size = {change.key for change in step}, size_of(Transaction({}, step))
        is_too_much = len(keys) + len(step) >= MAX_TRANSACTION_KEYS or size + own_size > ROOM_BYTES
        if changes and (is_too_much or keys & own_keys):
            yield [change for each in changes for change in each]
            changes, keys, size = [], set(), 0
        changes.append(step)
        keys |= own_keys
        size += own_size
    if changes:
        yield [change for each in changes for change in each]
