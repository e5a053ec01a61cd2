"""The workers' leases. Each is revoked when its process has exited, so its devices move at once."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from bucketwheel.server.cluster.grace import give_up_lease
from bucketwheel.server.cluster.lease import NameTaken
from bucketwheel.server.cluster.members import decode_member
from bucketwheel.server.cluster.store.base import Connect, StoreError
from bucketwheel.server.cluster.store.memory import Memory
from bucketwheel.server.cluster.watch_cache import LIVE
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.setting_kinds import LONGEST_SECONDS
from bucketwheel.server.supervisor.child import shut_input
from bucketwheel.server.supervisor.store import serve

REVOKE_SECONDS = 2.0
LOOK_SECONDS = 0.2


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
