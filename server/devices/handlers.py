"""What the core needs to know of an app: its framing, its hooks and what they return."""

import re
from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from bucketwheel.fastcore import Framer
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import (
    Device,
    checked_deadline,
    checked_group,
    checked_id,
    checked_priority,
)
from bucketwheel.server.errors import StartupError
from bucketwheel.server.setting_kinds import Transport
from bucketwheel.server.settings import Settings
from bucketwheel.server.sinks.sink import Sink

Secret = bool | Callable[[bytes], bool]


@dataclass(frozen=True)
class Accept:
    """A login hook returns this to log the connection in as `id`.

    With handle=True the login frame also goes to the message hook.
    """

    id: str | int  # A number stands for its digits.
    reply: bytes | None = None
    _: KW_ONLY
    handle: bool = False
    # For strategies. Each that is not None is set on the device.
    group: Hashable | None = None
    priority: float | None = None
    deadline: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", checked_id(self.id))
        checked_group(self.group)
        if self.priority is not None:
            checked_priority(self.priority)
        checked_deadline(self.deadline)


@dataclass(frozen=True)
class Reject:
    """A login hook returns this to send `reply` and close the connection.

    `bucketwheel devices --refused` shows the `reason`, and the `id` that the peer claimed.
    """

    reply: bytes | None = None
    _: KW_ONLY
    reason: str = "the login hook rejected it"
    id: str | int | None = None


@dataclass(frozen=True)
class Stage:
    """A step of a pipeline, with options. At most `buffer` items of a device wait before it."""

    function: Callable[[Device, Any], object]
    batch: int | None = None
    _: KW_ONLY
    buffer: int | None = None
    name: str | None = None


@dataclass
class Hooks:
    message: Callable[[Device, Any], object] | None = None
    login: Callable[[Connection, bytes], object] | None = None
    identify: Callable[[Connection, bytes], str | int | None] | None = None
    identify_datagram: Callable[[Connection, bytes], str | int | None] | None = None
    identify_connection: Callable[[Connection], str | int | None] | None = None
    connect: Callable[[Connection], object] | None = None
    online: Callable[[Device], object] | None = None
    disconnect: Callable[[Device, CloseReason], object] | None = None
    error: Callable[[Connection, bytes, BaseException], object] | None = None
    setup: Callable[[Settings, list[str]], object] | None = None
    lifespan: Callable[[], Any] | None = None
    health: Callable[[], object] | None = None


@dataclass(kw_only=True, eq=False, repr=False)
class Handlers:
    """The part of an App that the engine runs."""

    framing: Framer
    ordered: bool
    replies: Literal["in-order", "as-ready"]
    resends: bool
    name: str = "app"  # As `device.app` and failed frames show it.
    authenticates: bool = True
    """Whether its login hook, if it has one, asks a device to prove its id."""
    takes_datagrams: bool = True
    ignored_settings: tuple[str, ...] = ()  # Of those that only a setup hook could act on.
    sinks: list[Sink[Any]] = field(default_factory=list)
    hooks: Hooks = field(default_factory=Hooks)
    batch: int | None = None
    stages: tuple[Stage, ...] = ()
    login_framing: Framer | None = None
    login_is_secret: Secret = False
    public_start: re.Pattern[bytes] | None = None  # The part of a secret login that a tap shows.

    @property
    def has_lasting_ids(self) -> bool:
        """Whether a device can outlive its connection."""
        return bool(self.hooks.login or self.identifier("tcp") or self.identifier("udp"))

    def identifier(self, transport: Transport) -> Callable[..., str | int | None] | None:
        """The hook that names the devices of a connection."""
        hooks = self.hooks
        for_datagrams = hooks.identify_datagram if transport == "udp" else None
        return for_datagrams or hooks.identify or hooks.identify_connection

    @property
    def obstacle_to_datagrams(self) -> str | None:
        if not self.takes_datagrams:
            return "its protocol needs a connection"
        if self.hooks.login and not self.identifier("udp"):
            return "no login runs there, so give it an @app.identify_datagram hook"
        return None

    def check(self) -> None:
        """Raises StartupError if its hooks could not work together."""
        hooks = self.hooks
        if not (hooks.message or self.stages):
            raise StartupError("The app has no handler. Decorate a function with @app.message.")
        if hooks.identify_connection and (hooks.login or hooks.identify):
            raise StartupError(
                "@app.identify_connection names the device of every frame, so the app cannot have "
                "@app.login or @app.identify too."
            )
        if hooks.identify_datagram and not (hooks.login or self.identifier("tcp")):
            raise StartupError(
                "@app.identify_datagram is for an app that names its devices in another way over "
                "TCP. Use @app.identify."
            )


def name_of(function: object) -> str:
    return getattr(function, "__name__", repr(function))
