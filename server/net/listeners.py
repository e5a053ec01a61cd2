"""Listening sockets: binding them, their options, and the addresses that they show."""

import errno
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from typing import NamedTuple

from bucketwheel.clients.descriptors import descriptor_limit
from bucketwheel.server.errors import PortTaken, StartupError
from bucketwheel.server.setting_kinds import Transport
from bucketwheel.server.settings import Settings

LONGEST_MILLISECONDS = 2**31 - 1
UDP_QUEUE_BYTES = 8 << 20
SO_MEMINFO = 55
MEMINFO = struct.Struct("32xI")  # Of its nine counters, the drops are the last.

ADVICE = {
    errno.EADDRINUSE: "Stop the program that has the port, or choose another with {port}.",
    errno.EACCES: "Ports below 1024 need privileges; choose another with {port}.",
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


class Endpoint(NamedTuple):
    host: str
    port: int
    transport: Transport = "tcp"

    @property
    def kind(self) -> socket.SocketKind:
        return socket.SOCK_DGRAM if self.transport == "udp" else socket.SOCK_STREAM

    def __str__(self) -> str:
        suffix = "" if self.transport == "tcp" else f"/{self.transport}"
        return format_address(self.host, self.port) + suffix


class Port(NamedTuple):
    """An endpoint's sockets, which do not block."""

    sockets: list[socket.socket]
    is_inherited: bool  # It was open before this server, and goes on after it.

    @property
    def address(self) -> tuple[str, int]:
        host, port, *_ = self.sockets[0].getsockname()
        return host, port


@contextmanager
def listen(
    settings: Settings,
    given: Sequence[socket.socket] = (),
    endpoints: Sequence[Endpoint] | None = None,
    *,
    udp_copies: int = 1,
) -> Iterator[list[Port]]:
    """For each endpoint, copies of the given sockets that are on its port, or else new ones.

    With no endpoints there is one, which has all the given sockets or else --host and --port. The
    kernel sends each sender's datagrams to one of the `udp_copies` of a new socket.
    """
    for each in given:
        _check(each, settings.backlog, may_be_udp=endpoints is not None)
    if endpoints is None:
        endpoints, inherited = [Endpoint(settings.host, settings.port)], [list(given)]
    else:
        places = [(each.host, each.port, each.kind) for each in endpoints]
        for endpoint, place in zip(endpoints, places, strict=True):
            if endpoint.port and places.count(place) > 1:
                raise StartupError(
                    f"Two listeners ask for {endpoint}. Give each its own port, or share one among "
                    "the built-in protocols with --listen auto=PORT."
                )
        inherited = _matched(given, endpoints)
    with ExitStack() as opened:
        ports = []
        for endpoint, its_own in zip(endpoints, inherited, strict=True):
            found: Iterator[socket.socket] = (each.dup() for each in its_own)
            if not its_own:
                found = _bind(endpoint, settings, udp_copies)
            ports.append(Port([opened.enter_context(each) for each in found], bool(its_own)))
            for listener in ports[-1].sockets:
                listener.setblocking(False)
                if endpoint.transport != "udp":
                    set_keepalive(listener, settings)
        yield ports


def _check(given: socket.socket, backlog: int, *, may_be_udp: bool) -> None:
    if given.family not in (socket.AF_INET, socket.AF_INET6) or not (
        may_be_udp if given.type == socket.SOCK_DGRAM else _listens(given, backlog)
    ):
        raise StartupError(
            f"The given socket {given.getsockname()!r} is no listening TCP socket. "
            "In a .socket unit, give ListenStream= a port, and leave Accept= off. "
            "ListenDatagram= needs --listen APP=PORT/udp."
        )


def _matched(
    given: Sequence[socket.socket], endpoints: Sequence[Endpoint]
) -> list[list[socket.socket]]:
    """By port and kind, and by host only where those leave a choice."""
    matched: list[list[socket.socket]] = [[] for _ in endpoints]
    for each in given:
        host, port = each.getsockname()[:2]
        fits = [n for n, it in enumerate(endpoints) if (it.port, it.kind) == (port, each.type)]
        if len(fits) > 1:
            fits = [n for n in fits if host in _addresses_of(endpoints[n].host)]
        if not fits:
            shown = Endpoint(host, port, "udp" if each.type == socket.SOCK_DGRAM else "tcp")
            raise StartupError(
                f"The given socket {shown} belongs to no listener. Add --listen APP={shown}."
            )
        matched[fits[0]].append(each)
    return matched


def _addresses_of(host: str) -> set[object]:
    with suppress(OSError, UnicodeError):
        return {address[0] for *_, address in socket.getaddrinfo(host, None)}
    return set()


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


def _bind(endpoint: Endpoint, settings: Settings, udp_copies: int) -> Iterator[socket.socket]:
    try:
        if endpoint.transport == "udp":
            yield from _bind_udp(endpoint.host, endpoint.port, udp_copies)
        else:
            yield from bind_all(endpoint.host, endpoint.port, settings.backlog)
    except BindError as error:
        advice = ADVICE.get(error.number, "Give {host} an address of this machine.").format(
            port="--listen" if settings.listen else "--port",
            host="--listen" if endpoint.host != settings.host else "--host",
        )
        udp = "/udp" if endpoint.transport == "udp" else ""
        raise (PortTaken if error.number == errno.EADDRINUSE else StartupError)(
            f"Cannot listen on {error.address}{udp}: {error.cause}. {advice}"
        ) from None


def _bind_udp(host: str, port: int, copies: int) -> Iterator[socket.socket]:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
        for family, _, _, _, (address, _, *scope) in dict.fromkeys(found):
            if copies > 1:  # Alone at first, or it would join another server's copies.
                with _udp_socket(family, (address, port, *scope), is_shared=False) as alone:
                    port = alone.getsockname()[1]
            for _ in range(copies):
                bound = _udp_socket(family, (address, port, *scope), is_shared=copies > 1)
                port = bound.getsockname()[1]
                yield bound
    except (OSError, UnicodeError) as error:
        raise BindError(host, port, error) from None


def _udp_socket(family: int, address: tuple[object, ...], *, is_shared: bool) -> socket.socket:
    with ExitStack() as on_error:
        made = on_error.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        if family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, is_shared)
        with suppress(OSError):  # Linux gives as much as it allows, and macOS refuses more.
            made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, UDP_QUEUE_BYTES)
        made.bind(address)
        on_error.pop_all()
    return made


def kernel_drops(udp: socket.socket) -> int:
    """How many datagrams found its queue full. Only Linux says."""
    with suppress(OSError, struct.error):
        if sys.platform == "linux":
            return int(
                MEMINFO.unpack(udp.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, MEMINFO.size))[0]
            )
    return 0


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
