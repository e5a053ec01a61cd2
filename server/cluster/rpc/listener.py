"""Where a node listens for other nodes, and the URL that tells them so."""

import errno
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bucketwheel.server.cluster.members import Member, Role
from bucketwheel.server.errors import StartupError
from bucketwheel.server.logs import log
from bucketwheel.server.net.certificates import Certificates, client_context
from bucketwheel.server.net.listeners import (
    BindError,
    bind_all,
    format_address,
    is_loopback,
    set_keepalive,
)
from bucketwheel.server.settings import Settings

LOOPBACK = "127.0.0.1"
BACKLOG = 1024
LAST_PORT = 65535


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
