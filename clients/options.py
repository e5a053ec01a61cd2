"""How a device reaches its server. Each class is immutable and checks itself when it is made."""

import math
import random
import ssl
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Self, TypedDict

from bucketwheel.clients.commands import COLLECTOR_COMMAND, Commands
from bucketwheel.fastcore import Framer, Lines


@dataclass(frozen=True)
class Login:
    """The frame that starts every connection, and the reply that accepts it.

    `reply` is the exact frame, a function that judges the frame, or None if the server does not
    answer logins. `framing` frames both, where they differ from the rest of the connection.
    """

    frame: bytes = field(repr=False)  # It may hold a token.
    _: KW_ONLY
    reply: bytes | Callable[[bytes], bool] | None = b"OK"
    framing: Framer | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.frame, bytes) or isinstance(self.reply, str):
            raise TypeError("a login's frame and reply must be bytes: write b'...' or .encode()")

    @classmethod
    def hello(cls, device_id: str, token: str | None = None) -> Self:
        """The collector's login."""
        return cls((f"HELLO {device_id} {token}" if token else f"HELLO {device_id}").encode())

    def accepts(self, reply: bytes) -> bool:
        return self.reply(reply) if callable(self.reply) else reply == self.reply


@dataclass(frozen=True, kw_only=True)
class Backoff:
    """How often one call tries to connect (None: for ever), and the seconds between tries."""

    attempts: int | None = 8
    first: float = 0.1
    longest: float = 10.0

    def __post_init__(self) -> None:
        if self.attempts is not None and (not isinstance(self.attempts, int) or self.attempts < 1):
            raise ValueError(f"attempts must be a whole number from 1, not {self.attempts!r}")
        if not (0 <= self.first < math.inf and 0 <= self.longest < math.inf):
            raise ValueError(
                f"first and longest must be seconds from 0, not {self.first} and {self.longest}"
            )

    def delay(self, failures: int) -> float:
        """A random time up to a ceiling that doubles, so that a fleet does not return at once."""
        doublings = min(failures - 1, 64)  # Beyond any ceiling, and short of a float's overflow.
        return random.uniform(0, min(self.first * 2**doublings, self.longest))


@dataclass(frozen=True)
class Options:
    """A client's arguments. docs/clients.md describes them."""

    host: str
    port: int
    _: KW_ONLY
    login: Login | None = None
    commands: Commands | None = None
    greeting: bool = False
    framing: Framer = field(default_factory=Lines)
    timeout: float = 10.0
    backoff: Backoff = field(default_factory=Backoff)
    tls: ssl.SSLContext | None = None
    server_hostname: str | None = None
    udp: bool = False

    def __post_init__(self) -> None:
        if not _is_host(self.host):
            raise ValueError(f"host must be a name or an address alone, not {self.host!r}")
        if not isinstance(self.port, int) or not 1 <= self.port <= 65535:
            raise ValueError(f"port must be a whole number from 1 to 65535, not {self.port!r}")
        if not 0 < self.timeout <= 86400:
            raise ValueError(f"timeout must be above 0 and at most 86400 s, not {self.timeout!r}")
        if not isinstance(self.login, Login | None):
            raise TypeError("login must be a Login, such as Login.hello('meter-1')")
        if not isinstance(self.commands, Commands | None):
            raise TypeError("commands must be a Commands, such as Commands.collector(print)")
        if not isinstance(self.framing, Framer):
            raise TypeError(f"framing must be a framer, such as Lines(), not {self.framing!r}")
        if not isinstance(self.tls, ssl.SSLContext | None):
            raise TypeError("tls must be an ssl.SSLContext, such as ssl.create_default_context()")
        if self.server_hostname is not None and self.tls is None:
            raise ValueError("server_hostname needs tls, or nothing would be encrypted")
        if self.udp and self.tls is not None:
            raise ValueError("tls needs TCP, so it cannot be used with udp")

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def first_framing(self) -> Framer:
        """The framer of the greeting and the login."""
        return self.login.framing if self.login and self.login.framing else self.framing

    def is_command(self, frame: bytes) -> bool:
        """Even a device that obeys none must not take the collector's commands for replies."""
        if self.commands:
            return bool(self.commands.match(frame))
        said_hello = self.login and self.login.frame.startswith(b"HELLO ")
        return bool(said_hello and COLLECTOR_COMMAND.match(frame))


class Keywords(TypedDict, total=False):
    """The keywords of Options, for type checkers."""

    login: Login | None
    commands: Commands | None
    greeting: bool
    framing: Framer
    timeout: float
    backoff: Backoff
    tls: ssl.SSLContext | None
    server_hostname: str | None
    udp: bool


def _is_host(host: str) -> bool:
    try:
        host.encode("idna")
    except UnicodeError:
        return False
    # One colon is a port's; an IPv6 address has more.
    return bool(host) and host.isprintable() and "/" not in host and host.count(":") != 1
