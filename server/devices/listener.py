"""A port and the app that serves it: as a user asks for it, and as a running server has it."""

import socket
from collections.abc import Hashable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, get_args

from bucketwheel.fastcore.datagrams import SenderInbound
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.errors import SettingError, StartupError
from bucketwheel.server.net import signatures
from bucketwheel.server.net.listeners import Endpoint, Port, format_address, kernel_drops, unmapped
from bucketwheel.server.setting_kinds import Transport
from bucketwheel.server.settings import DECLARATIONS


@dataclass(frozen=True)
class Listener:
    """Serve `app` on a port. Give Server a list of these.

    `host` is the server's by default. `app` may also be what protocols.auto() returns: apps by the
    names of their protocols, of which each peer gets the one that its first bytes show.
    """

    app: Handlers | Mapping[str, Handlers]
    port: int
    _: KW_ONLY
    host: str | None = None
    transport: Transport = "tcp"

    def __post_init__(self) -> None:
        object.__setattr__(self, "port", DECLARATIONS["port"].parse(self.port, "A listener's port"))
        if self.host is not None:
            host = DECLARATIONS["host"].parse(self.host, "A listener's host")
            object.__setattr__(self, "host", host)
        if self.transport not in get_args(Transport):
            raise SettingError(
                f'A listener\'s transport must be "tcp", "udp" or "tls", not {self.transport!r}.'
            )
        if not self.apps or not all(isinstance(each, Handlers) for each in self.apps):
            raise SettingError(f"A listener needs an App, not {self.app!r:.80}.")

    @property
    def apps(self) -> list[Handlers]:
        return list(self.app.values()) if isinstance(self.app, Mapping) else [self.app]

    @property
    def is_shared(self) -> bool:
        """Whether a peer's first bytes choose its app."""
        return isinstance(self.app, Mapping)

    @property
    def name(self) -> str:
        return "auto" if self.is_shared else self.apps[0].name

    def endpoint(self, default_host: str) -> Endpoint:
        return Endpoint(self.host or default_host, self.port, self.transport)

    def check(self) -> None:
        """Raises StartupError if its apps, as they are now, could not be served on it."""
        if isinstance(self.app, Mapping):
            for name, app in self.app.items():
                if name not in signatures.NAMES or not app.has_lasting_ids:
                    raise StartupError(
                        f"A port cannot be shared by the app for {name!r}. That takes a built-in "
                        "protocol's name, and an app that names its devices."
                    )
        elif self.transport == "udp" and (obstacle := self.app.obstacle_to_datagrams):
            raise StartupError(f"{self.name} cannot be served over UDP: {obstacle}.")

    def app_for(self, first_bytes: bytes) -> Handlers | None:
        """None if it has several apps, and those bytes are of none, so far."""
        if not isinstance(self.app, Mapping):
            return self.app
        seen = signatures.recognise(first_bytes)
        app = self.app.get(seen.name) if seen else None
        return None if app and self.transport == "udp" and app.obstacle_to_datagrams else app


class BoundListener:
    """Only the loop's thread changes it."""

    def __init__(self, listener: Listener, port: Port) -> None:
        self.listener = listener
        self.transport = listener.transport
        self.sockets: list[socket.socket] = port.sockets  # One for each address of the host.
        self.is_inherited = port.is_inherited
        self.host, self.port = port.address
        self.hosts = [unmapped(each.getsockname()[0]) for each in self.sockets]
        self.connections = self.accepted = 0  # Open now, and in all. A UDP sender counts as one.
        self.datagrams = self.dropped_datagrams = 0
        self.senders: dict[Hashable, SenderInbound] = {}

    def __str__(self) -> str:
        return str(Endpoint(self.host, self.port, self.transport))

    @property
    def kernel_drops(self) -> int:
        return sum(map(kernel_drops, self.sockets))

    def figures(self) -> dict[str, Any]:
        figures = {
            "app": self.listener.name,
            "address": format_address(self.host, self.port),
            "transport": self.transport,
            "connections": self.connections,
            "accepted": self.accepted,
        }
        if self.transport != "udp":
            return figures
        names = "datagrams", "dropped_datagrams", "kernel_drops"
        return figures | {name: getattr(self, name) for name in names}
