"""Where a node listens for other nodes, and how it answers them, on the node's loop.

A call that has begun runs to its end, even if the caller gives up.

    [number, name, request]  ->  [number, OK, answer], or [number, status, why not]
"""

import asyncio
import errno
import os
import secrets
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from bucketwheel.server.cluster.lease import LeaseObserver
from bucketwheel.server.cluster.node import Node
from bucketwheel.server.cluster.records import Member, Role
from bucketwheel.server.cluster.rpc.calls import (
    BREAKS,
    AuthenticationError,
    Call,
    SignedConnection,
    decode,
    encode,
)
from bucketwheel.server.cluster.store import Put, StoreError, Transaction
from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import (
    BindError,
    bind_all,
    format_address,
    is_loopback,
    set_keepalive,
)
from bucketwheel.server.net.tls import Certificates, client_context
from bucketwheel.server.settings import Settings

LOOPBACK = "127.0.0.1"
BACKLOG = 1024
LAST_PORT = 65535
KEY = "secret"
SECRET_BYTES = 32
RETRY_SECONDS = 0.5
OK = 200
NOT_TAKEN = 0

MAX_CALLS = 16_384  # Under way at once. More are not taken.
MAX_UNPROVEN = 256  # Connections yet to prove themselves. One more closes the oldest.
PROOF_SECONDS = 10.0
REFRESH_SECONDS = 1.0


@dataclass(frozen=True)
class NodeListener:
    listener: socket.socket
    url: str  # tcp://HOST:PORT or tls://HOST:PORT
    machine: str
    is_on_loopback: bool
    certificates: Certificates | None
    authority: Path | None


@contextmanager
def open_node_listener(settings: Settings) -> Iterator[NodeListener]:
    """Raises StartupError."""
    ports = 2 * settings.processes if settings.processes else 1  # Each may meet its replacement.
    certificates = _certificates(settings)
    host, port, advertised = settings.node_host, settings.node_port, settings.node_advertise
    if not settings.etcd:  # All the nodes are workers of one supervisor.
        host, port, advertised = LOOPBACK, 0, None
    with _listen(host, port, ports) as listener:
        set_keepalive(listener, settings)  # To notice a machine that has vanished.
        bound, port = listener.getsockname()[:2]
        if _is_wildcard(advertised or bound):
            raise StartupError(
                f"Other nodes cannot call {advertised or host}. "
                "Give --node-advertise the address at which they reach this machine."
            )
        is_on_loopback = is_loopback(advertised or bound)
        if is_loopback(bound) and not is_on_loopback:
            log.warning(
                "%s is advertised, but only loopback is listened on: see --node-host", advertised
            )
        scheme = "tls" if certificates else "tcp"
        url = f"{scheme}://{format_address(advertised or host, port)}"
        yield NodeListener(
            listener, url, this_machine(), is_on_loopback, certificates, settings.node_tls_ca
        )


def introduction(
    role: Role, node_listener: NodeListener, address: str, settings: Settings
) -> Member:
    """What this node tells the others. Devices reach it at `address`."""
    return Member(
        name=role.name,
        server=role.server,
        slot=role.slot,
        address=address,
        url=node_listener.url,
        machine=node_listener.machine,
        is_on_loopback=node_listener.is_on_loopback,
        pid=os.getpid(),
        started_at=time.time(),
        lease_seconds=settings.lease,
        job_threads=settings.job_threads,
    )


def this_machine() -> str:
    """The same for processes that share a loopback interface, which two containers do not."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def _certificates(settings: Settings) -> Certificates | None:
    chain, authority = settings.node_tls_cert, settings.node_tls_ca
    if not (chain or authority or settings.node_tls_key):
        return None
    if not (chain and authority):
        raise StartupError("TLS between nodes needs both --node-tls-cert and --node-tls-ca.")
    client_context(authority, "--node-tls-ca")  # So that a bad file stops the start.
    return Certificates(chain, settings.node_tls_key, None, flags="--node-tls")


def _listen(host: str, port: int, ports: int) -> socket.socket:
    """On the first that is free of so many ports."""
    try:
        return next(bind_all(host, port, BACKLOG))
    except BindError as error:
        if error.number == errno.EADDRINUSE and ports > 1 and port < LAST_PORT:
            return _listen(host, port + 1, ports - 1)
        raise StartupError(
            f"Cannot listen on {error.address} for other nodes: {error.cause}. "
            "Check --node-port and --node-host."
        ) from None


def _is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


class Secret(LeaseObserver):
    """The key that signs calls. The first node writes it to the store, and the rest read it."""

    def __init__(self, node: Node) -> None:
        self.value = secrets.token_hex(SECRET_BYTES).encode()
        self._node = node
        self._may_differ = asyncio.Event()

    async def agree(self) -> None:
        """Raises StoreError."""
        store = self._node.store
        while not (found := [each for each in await store.read(KEY) if each.key == KEY]):
            await store.transact([Transaction({KEY: 0}, [Put(KEY, self.value)])])
        self.value = found[0].value

    async def keep(self) -> None:
        """Agree again with each new lease, since the store may be a new one too."""
        self._node.lease.observers.append(self)
        while True:
            await self._may_differ.wait()
            self._may_differ.clear()
            try:
                await self.agree()
            except StoreError:
                self._may_differ.set()
                await asyncio.sleep(RETRY_SECONDS)

    def lease_replaced(self) -> None:
        self._may_differ.set()


Function = Callable[[Any], Awaitable[Any]]


class RpcServer:
    def __init__(self, node: Node, node_listener: NodeListener, secret: Secret) -> None:
        self.functions: dict[str, tuple[Call[Any, Any], Function]] = {}
        self._node = node
        self._node_listener = node_listener
        self._secret = secret
        self._unproven: dict[SignedConnection, None] = {}  # Oldest first.
        self._under_way = 0

    async def serve(self) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            peer = writer.get_extra_info("peername")
            self._node.spawn(self._converse(SignedConnection(reader, writer), peer))

        tls = self._tls()
        server = await asyncio.start_server(
            accept,
            sock=self._node_listener.listener.dup(),  # The loop closes the copy.
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=PROOF_SECONDS if tls else None,
        )
        try:
            while self._node_listener.certificates:
                await asyncio.sleep(REFRESH_SECONDS)
                self._node_listener.certificates.refresh()
            await asyncio.Event().wait()
        finally:
            server.close()

    def begin(self, message: bytes, lease: int, reply: Callable[[bytes], Awaitable[None]]) -> None:
        """Answer a call that was meant for the holder of this lease."""

        async def answer() -> None:
            self._under_way += 1
            try:
                with suppress(*BREAKS):
                    await reply(await self._outcome(lease, *decode(message)))
            finally:
                self._under_way -= 1

        self._node.spawn(answer())

    def _tls(self) -> ssl.SSLContext | None:
        if (certificates := self._node_listener.certificates) is None:
            return None
        first = certificates.context
        first.sni_callback = lambda tls, *_: setattr(tls, "context", certificates.context)
        return first

    async def _converse(self, connection: SignedConnection, peer: object) -> None:
        lease = self._node.lease.id
        try:
            await self._admit(connection, lease)
            while True:
                self.begin(await connection.receive(), lease, connection.send)
                while self._under_way > 2 * MAX_CALLS:  # Not even the refusals are being read.
                    await asyncio.sleep(REFRESH_SECONDS)
        except AuthenticationError as error:
            log.warning("refused %s at the port for nodes: %s", peer, error)
        except BREAKS:
            pass
        finally:
            connection.close()

    async def _admit(self, connection: SignedConnection, lease: int) -> None:
        if len(self._unproven) >= MAX_UNPROVEN:
            oldest = next(iter(self._unproven))
            del self._unproven[oldest]
            oldest.close()
        self._unproven[connection] = None
        try:
            async with asyncio.timeout(PROOF_SECONDS):
                await connection.admit(self._secret.value, lease)
        finally:
            self._unproven.pop(connection, None)

    async def _outcome(self, lease: int, number: int, name: str, request: object) -> bytes:
        if obstacle := self._obstacle(lease, name):
            return encode(number, NOT_TAKEN, obstacle)
        call, function = self.functions[name]
        try:
            return encode(number, OK, await function(msgspec.convert(request, call.request)))
        except RequestError as error:
            return encode(number, error.status, str(error))
        except (Exception, SystemExit) as error:  # Loading a module:Class runs a user's code.
            log.exception("the call %s failed", name)
            why = f"Node {self._node.name} failed with {error!r:.500}. Its log has the traceback."
            return encode(number, 500, why)

    def _obstacle(self, lease: int, name: str) -> str | None:
        if lease != self._node.lease.id:
            return "has lost the lease that the call was meant for"
        if name not in self.functions:
            return f"does not answer {name}: it is starting, or runs another version"
        if self.functions[name][0].needs_lease and not self._node.lease.is_valid:
            return "is in doubt of its lease"
        return "has too many calls under way" if self._under_way > MAX_CALLS else None
