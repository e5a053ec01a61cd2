"""Listening sockets: binding them, their options, and the addresses that they show."""

import errno
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address

from bucketwheel.clients.descriptors import descriptor_limit
from bucketwheel.server.errors import PortTaken, StartupError
from bucketwheel.server.settings import Settings

LONGEST_MILLISECONDS = 2**31 - 1

ADVICE = {
    errno.EADDRINUSE: "Stop the program that has the port, or choose another with --port.",
    errno.EACCES: "Ports below 1024 need privileges; choose another with --port.",
}


def is_loopback(host: str) -> bool:
    try:
        return ip_address(unmapped(host)).is_loopback
    except ValueError:  # A name, which this machine may resolve otherwise than the others do.
        return host.lower() == "localhost"


def default_max_connections() -> int:
    """As many as the descriptor limit allows, less a share for the app's files and our own."""
    limit = descriptor_limit()
    return limit - min(64 + limit // 20, limit // 2)


@contextmanager
def listen(
    settings: Settings, given: Sequence[socket.socket] = ()
) -> Iterator[list[socket.socket]]:
    """Non-blocking listeners: copies of the given ones, or else new ones for the host and port."""
    with ExitStack() as opened:
        found = (_copy(each, settings.backlog) for each in given) if given else _bind(settings)
        listeners = [opened.enter_context(each) for each in found]
        for listener in listeners:
            listener.setblocking(False)
            set_keepalive(listener, settings)
        yield listeners


def _copy(given: socket.socket, backlog: int) -> socket.socket:
    if given.family not in (socket.AF_INET, socket.AF_INET6) or not _listens(given, backlog):
        raise StartupError(
            f"The given socket {given.getsockname()!r} is no listening TCP socket. "
            "In a .socket unit, give ListenStream= a port, and leave Accept= off."
        )
    return given.dup()


def _listens(given: socket.socket, backlog: int) -> bool:
    with suppress(OSError):
        return bool(given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    # macOS cannot read that option. There, listen() sets the backlog of a listener, and fails on a
    # socket that is connected or is not TCP.
    with suppress(OSError):
        if given.getsockname()[1]:  # With no port, listen() would pick one.
            given.listen(backlog)
            return True
    return False


def _bind(settings: Settings) -> Iterator[socket.socket]:
    try:
        yield from bind_all(settings.host, settings.port, settings.backlog)
    except BindError as error:
        advice = ADVICE.get(error.number, "Give --host an address of this machine.")
        raise (PortTaken if error.number == errno.EADDRINUSE else StartupError)(
            f"Cannot listen on {error.address}: {error.cause}. {advice}"
        ) from None


class BindError(Exception):
    def __init__(self, host: str, port: int, error: OSError | UnicodeError) -> None:
        self.address = format_address(host, port)
        self.number: int = getattr(error, "errno", None) or 0
        self.cause = str(getattr(error, "strerror", error)).partition(" (while")[0]


def bind_all(host: str, port: int, backlog: int | None = None) -> Iterator[socket.socket]:
    """Yield a listener for each address of the host, all on the same port. Raises BindError."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        for family, _, _, _, (address, _, *scope) in dict.fromkeys(found):
            listener = socket.create_server(
                (address, port, *scope),
                family=family,
                backlog=backlog,
                dualstack_ipv6=family == socket.AF_INET6,
            )
            port = listener.getsockname()[1]
            yield listener
    except (OSError, UnicodeError) as error:
        raise BindError(host, port, error) from None


def unmapped(host: str) -> str:
    """An IPv6 socket shows the IPv4 address 192.0.2.7 as ::ffff:192.0.2.7."""
    return host.removeprefix("::ffff:") if "." in host else host


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def set_keepalive(listener: socket.socket, settings: Settings) -> None:
    idle, interval = settings.keepalive_idle, settings.keepalive_interval
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, idle > 0)
    if not idle:
        return
    options = {
        "TCP_KEEPIDLE": idle,
        "TCP_KEEPALIVE": idle,  # The same, on macOS.
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": settings.keepalive_probes,
    }
    # No probe is sent while a reply is unacknowledged, so a peer that vanishes then would be kept
    # for a quarter of an hour. This option also ends a peer that is there and does not read, so it
    # must not undercut the write time-out.
    seconds = idle + interval * settings.keepalive_probes
    if 0 < settings.write_timeout <= seconds:
        options["TCP_USER_TIMEOUT"] = min(seconds * 1000, LONGEST_MILLISECONDS)
    for name, value in options.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def set_own_keepalive(fd: int, settings: Settings) -> None:
    """For a connection that may have been queued before its listener had the options."""
    accepted = socket.socket(fileno=fd)
    try:
        set_keepalive(accepted, settings)
    finally:
        accepted.detach()
