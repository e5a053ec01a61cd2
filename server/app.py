"""What a user writes: a framing, and plain blocking functions for what happens on it.

An App only records them, and refuses at once any that could not work. Each decorator returns its
function unchanged, so a test can call it directly.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar, overload

from bucketwheel.fastcore import Framer, Lines
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import Device, checked_id
from bucketwheel.server.errors import StartupError
from bucketwheel.server.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Accept:
    """A login's yes. With handle=True the login frame also goes to the message hook."""

    id: str
    reply: bytes | None = None
    _: KW_ONLY
    handle: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", checked_id(self.id))


@dataclass(frozen=True)
class Reject:
    """A login's no: the reply is sent, and the connection closed."""

    reply: bytes | None = None


@dataclass
class Hooks:
    message: Callable[[Device, Any], object] | None = None
    login: Callable[[Connection, bytes], Accept | Reject | None] | None = None
    identify: Callable[[Connection, bytes], str] | None = None
    connect: Callable[[Connection], bytes | None] | None = None
    disconnect: Callable[[Device, CloseReason], object] | None = None
    error: Callable[[Connection, bytes, BaseException], bytes | None] | None = None
    setup: Callable[[Settings, list[str]], object] | None = None
    lifespan: Callable[[], Iterator[object]] | None = None


class App:
    def __init__(
        self,
        framing: Framer | None = None,
        *,
        ordered: bool = True,
        replies: Literal["in-order", "as-ready"] = "in-order",
    ) -> None:
        if replies not in ("in-order", "as-ready"):
            raise StartupError(f'replies must be "in-order" or "as-ready", not {replies!r}.')
        self.framing = Lines() if framing is None else _checked_framer(framing)
        self.ordered = ordered
        self.replies = replies
        self.hooks = Hooks()
        self.batch: int | None = None
        self.login_framing: Framer | None = None
        self.login_is_secret = False

    @overload
    def message(self, function: F, /) -> F: ...
    @overload
    def message(self, /, *, batch: int | None = None) -> Callable[[F], F]: ...
    def message(self, function: Any = None, /, *, batch: int | None = None) -> Any:
        """(device, frame) -> reply or None. With batch=N, (device, frames) -> a reply for each."""
        if batch is not None and (type(batch) is not int or batch < 1):
            raise StartupError(f"batch must be a whole number from 1, not {batch!r}.")

        def register(function: F) -> F:
            self._register("message", function, "device", "frames" if batch else "frame")
            self.batch = batch
            return function

        return register if function is None else register(function)

    @overload
    def login(self, function: F, /) -> F: ...
    @overload
    def login(
        self, /, *, framing: Framer | None = None, secret: bool = False
    ) -> Callable[[F], F]: ...
    def login(
        self, function: Any = None, /, *, framing: Framer | None = None, secret: bool = False
    ) -> Any:
        """(connection, frame) -> Accept, Reject, or None to wait for another frame.

        With secret=True, no log shows what a connection sent before it was accepted.
        """

        def register(function: F) -> F:
            self._register("login", function, "connection", "frame")
            self.login_framing = None if framing is None else _checked_framer(framing)
            self.login_is_secret = secret
            return function

        return register if function is None else register(function)

    def identify(self, function: F, /) -> F:
        """(connection, frame) -> the id of the frame's device. It must not block."""
        return self._register("identify", function, "connection", "frame")

    def connect(self, function: F, /) -> F:
        """(connection) -> bytes to say first, or None. Runs before any frame."""
        return self._register("connect", function, "connection")

    def disconnect(self, function: F, /) -> F:
        """(device, reason). Runs after the device's last frame, unless it has logged in again."""
        return self._register("disconnect", function, "device", "reason")

    def error(self, function: F, /) -> F:
        """(connection, frame, error) -> the reply, or None to send nothing more on it, ever."""
        return self._register("error", function, "connection", "frame", "error")

    def setup(self, function: F, /) -> F:
        """(settings, hosts it is bound to). Runs first of all, and may raise StartupError."""
        return self._register("setup", function, "settings", "hosts")

    def lifespan(self, function: F, /) -> F:
        """A generator: open resources, yield, and close them after the drain."""
        return self._register("lifespan", function)

    def _register(self, hook: str, function: F, *parameters: str) -> F:
        name = getattr(function, "__name__", repr(function))
        if not callable(function):
            raise StartupError(f"@app.{hook} takes a function, not {name}.")
        if getattr(self.hooks, hook) is not None:
            raise StartupError(f"{name} is a second @app.{hook} hook, and an app has only one.")
        if _is_async(function) or _is_async(type(function).__call__):
            raise StartupError(
                f"{name} is `async def`. Make it a plain `def`: hooks run on threads and may block."
            )
        if inspect.isgeneratorfunction(function) != (hook == "lifespan"):
            rule = "must `yield` once" if hook == "lifespan" else "must `return`, not `yield`"
            raise StartupError(f"{name} is an @app.{hook} hook, so it {rule}.")
        try:
            inspect.signature(function, follow_wrapped=False).bind(*parameters)
        except TypeError:
            raise StartupError(
                f"{name} is an @app.{hook} hook, so it must take ({', '.join(parameters)})."
            ) from None
        except ValueError:
            pass  # Written in C, with no signature to check.
        setattr(self.hooks, hook, function)
        return function


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _checked_framer(framing: object) -> Framer:
    if not isinstance(framing, Framer):
        raise StartupError(f"framing must be a framer, such as Lines(), not {framing!r}.")
    return framing
