"""Which releases of etcd can end a lease early, or renew one that has ended."""

import asyncio
import re
from collections.abc import Sequence

from bucketwheel.server.cluster.store.base import CoordinationError
from bucketwheel.server.cluster.store.etcd.member import Member

FIRST_FIXED = {(3, 4): 38, (3, 5): 23, (3, 6): 5}  # For each series, by etcd's changelogs.


def has_lease_faults(release: str) -> bool:
    """True also for one that is not known."""
    if not (numbers := re.match(r"(\d+)\.(\d+)\.(\d+)", release)):
        return True
    major, minor, patch = map(int, numbers.groups())
    if (major, minor) in FIRST_FIXED:
        return patch < FIRST_FIXED[major, minor]
    return (major, minor) < min(FIRST_FIXED)


async def any_has_lease_faults(members: Sequence[Member], seconds: float) -> bool:
    """Any member may come to lead, so one that does not answer in time counts as having them."""

    async def release_of(member: Member) -> str:
        try:
            async with asyncio.timeout(seconds):
                return await member.release()
        except (TimeoutError, CoordinationError):
            return ""

    return any(map(has_lease_faults, await asyncio.gather(*map(release_of, members))))
