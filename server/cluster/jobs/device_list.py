"""Which devices the whole cluster knows, for --devices and --group."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bucketwheel.server.cluster.members import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import Peers
from bucketwheel.server.jobs.batches import batches
from bucketwheel.server.jobs.errors import Unavailable
from bucketwheel.server.jobs.submission import Groups
from bucketwheel.server.loop_calls import on_a_thread

PAGE_CHARACTERS = 2**20  # One may take 12 bytes in a call.
PAGE_SECONDS = 10.0
RETRY_SECONDS = 0.1

Row = tuple[str, str | None]  # An id and its group.


class IdPage(NamedTuple):
    rows: list[Row]
    has_more: bool


KNOWN = Call("jobs.known", str, IdPage, needs_lease=False)  # After this id.


class DeviceLister:
    def __init__(self, peers: Peers, local: Callable[[], Groups]) -> None:
        self._peers = peers
        self._node = peers.node
        self._local = local
        peers.answer(KNOWN, self._answer)

    def take(self, max_wait: float) -> Groups:
        """Blocks. Raises Unavailable rather than leave out the devices of a node that is silent."""
        deadline = time.monotonic() + max_wait
        groups: dict[str, str | None] = {}
        for member in self._node.members.values():
            after, has_more = "", member.state != "starting"
            while has_more:
                rows, has_more = self._page(member, after, deadline)
                for after, group in rows:
                    # Where it has been at several nodes, the latest knows best.
                    if after not in groups or self._is_holder(member, after):
                        groups[after] = group
        return groups

    def _is_holder(self, member: Member, id: str) -> bool:
        holder = self._node.holder_of(id)
        return holder is not None and holder.lease == member.lease

    def _page(self, member: Member, after: str, deadline: float) -> IdPage:
        while member.lease in self._node.members:
            try:
                return self._node.run(lambda: self._peers.call(member, KNOWN, after, PAGE_SECONDS))
            except CallError as error:
                if time.monotonic() > deadline:
                    raise Unavailable(f"Cannot list the devices to choose from: {error}.") from None
            time.sleep(RETRY_SECONDS)
        return IdPage([], False)

    async def _answer(self, after: str) -> IdPage:
        """On a thread, since sorting a large fleet would hold up the lease's renewal."""
        return await on_a_thread(partial(self._local_page, after), self._node.calls)

    def _local_page(self, after: str) -> IdPage:
        rows = sorted(row for row in self._local().items() if row[0] > after)
        page = next(batches(rows, _characters, PAGE_CHARACTERS), [])
        return IdPage(page, len(page) < len(rows))


def _characters(row: Row) -> int:
    id, group = row
    return len(id) + len(group or "") + 1
