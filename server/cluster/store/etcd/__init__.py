"""A KeyValueStore on etcd 3.4 or later, through its JSON gateway. This module connects to it.

Importing it imports aiohttp, which is slow, so only a node with --etcd does.
"""

import asyncio
import re
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from bucketwheel.server.cluster.store import (
    KeyValueStore,
    StoreError,
    StoreRefused,
    Unreachable,
)
from bucketwheel.server.cluster.store.etcd.failover import EtcdTimeouts, Failover
from bucketwheel.server.cluster.store.etcd.member import (
    Access,
    Credentials,
    EtcdMember,
    new_session,
)
from bucketwheel.server.cluster.store.etcd.messages import (
    Answer,
    Compare,
    Keys,
    NotEtcd,
    Operation,
    PutKey,
    TxnRequest,
)
from bucketwheel.server.cluster.store.etcd.store import Etcd
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.net.tls import describe
from bucketwheel.server.settings import Settings

DIAGNOSIS_SECONDS = 1.0  # For each step.


@asynccontextmanager
async def connect(settings: Settings) -> AsyncIterator[KeyValueStore]:
    """Raises StartupError for a fault that someone must mend, or Unreachable if nothing answers."""
    urls, keys = settings.etcd or (), Keys(settings.etcd_prefix)
    async with new_session() as calls, new_session() as checks:
        try:
            access = Access(Credentials(settings), keys.root)
            members = [EtcdMember(url, calls, access) for url in urls]
            twins = [EtcdMember(url, checks, access) for url in urls]
            etcd = Failover(members, twins, EtcdTimeouts.for_lease(settings.lease))
            await _check_access(etcd, keys, access.credentials)
            has_lease_faults, *_ = await asyncio.gather(
                any_has_lease_faults(members, etcd.timeouts.member),
                *(_check_member(each, etcd.timeouts.member) for each in members),
            )
        except StoreRefused as error:
            raise StartupError(str(error)) from None
        if settings.etcd_user and not access.token:
            log.warning("etcd has authentication off, so --etcd-user is not used until it is on")
        checking = asyncio.create_task(etcd.keep_checking())
        try:
            yield Etcd(etcd, keys, may_end_leases_early=bool(has_lease_faults))
        finally:
            checking.cancel()
            await asyncio.wait([checking])


async def _check_access(etcd: Failover, keys: Keys, credentials: Credentials) -> None:
    """Read, and ask for a write that can never happen: etcd checks the right to it all the same."""
    read = replace(keys.under(""), limit=1)
    write = TxnRequest([Compare(keys.root, -1)], [Operation(PutKey(keys.root))])
    try:
        async with asyncio.timeout(etcd.timeouts.member):
            await etcd.find()
    except (TimeoutError, Unreachable):
        context = credentials.context()
        looks = [asyncio.to_thread(_tls_fault, member.url, context) for member in etcd.members]
        if fault := next(filter(None, await asyncio.gather(*looks)), None):
            raise StoreRefused(fault) from None
    await etcd.ask(lambda member: member.call("kv/range", read, Answer))
    await etcd.ask(lambda member: member.call("kv/txn", write, Answer))


async def _check_member(member: EtcdMember, seconds: float) -> None:
    """Warn now of an unusable member. Only a member of another etcd stops the start."""
    try:
        async with asyncio.timeout(seconds):
            await member.confirm()
    except NotEtcd:
        raise
    except (TimeoutError, StoreError) as error:
        cause = str(error) or f"{member.url} did not answer"
        log.warning("a member of etcd cannot be used for now: %s", cause)


def _tls_fault(url: str, context: ssl.SSLContext) -> str | None:
    """Why this member hangs up, if TLS is the cause. Blocks.

    etcd hangs up without a word on the wrong scheme, and uvloop loses the alert that it sends for
    a client's certificate.
    """
    parts = urlsplit(url)

    def client_for() -> socket.socket:
        return socket.create_connection((parts.hostname, parts.port or 0), DIAGNOSIS_SECONDS)

    with suppress(OSError), client_for() as plain:
        plain.sendall(b"GET /version HTTP/1.0\r\n\r\n")
        if plain.recv(64).startswith((b"HTTP/1.0 200", b"HTTP/1.1 200")):
            if parts.scheme == "http":
                return None
            return f"etcd at {url} does not speak TLS. Begin the URLs in --etcd with http://."
    speaks_tls = f"etcd at {url} speaks TLS. Begin the URLs in --etcd with https://."
    try:
        with (
            client_for() as plain,
            context.wrap_socket(plain, server_hostname=parts.hostname) as secure,
        ):
            if parts.scheme == "http":
                return speaks_tls
            secure.recv(1)
    except ssl.SSLError as error:
        if "CERTIFICATE" in (error.reason or "") or "ALERT" in (error.reason or ""):
            if parts.scheme == "http":
                return speaks_tls
            return (
                f"TLS with etcd at {url} failed: {describe(error)}. Check --etcd-ca, and give "
                "--etcd-cert and --etcd-key from an authority in etcd's --trusted-ca-file."
            )
    except OSError:
        pass
    return None


FIRST_FIXED = {(3, 4): 38, (3, 5): 23, (3, 6): 5}  # For each series, by etcd's changelogs.


def has_lease_faults(release: str) -> bool:
    """True also for one that is not known."""
    if not (numbers := re.match(r"(\d+)\.(\d+)\.(\d+)", release)):
        return True
    major, minor, patch = map(int, numbers.groups())
    if (major, minor) in FIRST_FIXED:
        return patch < FIRST_FIXED[major, minor]
    return (major, minor) < min(FIRST_FIXED)


async def any_has_lease_faults(members: Sequence[EtcdMember], seconds: float) -> bool:
    """Any member may come to lead, so one that does not answer in time counts as having them."""

    async def release_of(member: EtcdMember) -> str:
        try:
            async with asyncio.timeout(seconds):
                return await member.release()
        except (TimeoutError, StoreError):
            return ""

    return any(map(has_lease_faults, await asyncio.gather(*map(release_of, members))))
