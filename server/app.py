"""What a user writes: a framing, and functions for what happens on it.

An App only records them, and refuses at once any that could not work. What a decorator returns
can be called as its function is, so a test can call it directly.
"""

import inspect
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from itertools import chain, count
from typing import Any, Literal, TypeVar, overload

from bucketwheel.fastcore import Framer, Lines
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.handlers import Accept, Handlers, Reject, Secret, Stage, name_of
from bucketwheel.server.errors import StartupError
from bucketwheel.server.jobs.placement import Dispatch
from bucketwheel.server.jobs.polling import SHORTEST_PERIOD_SECONDS, Poll
from bucketwheel.server.jobs.templates import Combine, JobDone, Split, Template
from bucketwheel.server.locks import Lock, Locks
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.settings import Settings
from bucketwheel.server.sinks.sink import DEFAULT_BATCH, Sink

Bytes = bytes | bytearray | memoryview

# One for each hook, so that a type checker tests the function and keeps its own signature.
F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")
Answer = Bytes | None
Answers = Sequence[Answer] | None
Decision = Accept | Reject | None
MessageHook = TypeVar("MessageHook", bound=Callable[[Device, bytes], Answer | Awaitable[Answer]])
BatchHook = TypeVar(
    "BatchHook", bound=Callable[[Device, list[bytes]], Answers | Awaitable[Answers]]
)
LoginHook = TypeVar(
    "LoginHook", bound=Callable[[Connection, bytes], Decision | Awaitable[Decision]]
)
IdentifyHook = TypeVar("IdentifyHook", bound=Callable[[Connection, bytes], str | int | None])
NamingHook = TypeVar("NamingHook", bound=Callable[[Connection], str | int | None])
ConnectHook = TypeVar("ConnectHook", bound=Callable[[Connection], Answer | Awaitable[Answer]])
OnlineHook = TypeVar("OnlineHook", bound=Callable[[Device], object])
DisconnectHook = TypeVar("DisconnectHook", bound=Callable[[Device, CloseReason], object])
# The error is Any, so that a hook may annotate it as Exception or as BaseException.
ErrorHook = TypeVar(
    "ErrorHook", bound=Callable[[Connection, bytes, Any], Answer | Awaitable[Answer]]
)
DispatchHook = TypeVar("DispatchHook", bound=Dispatch)
PollHook = TypeVar("PollHook", bound=Callable[[Device], object])
HealthHook = TypeVar("HealthHook", bound=Callable[[], bool | Awaitable[bool]])
SetupHook = TypeVar("SetupHook", bound=Callable[[Settings, list[str]], object])
LifespanHook = TypeVar("LifespanHook", bound=Callable[[], Iterator[object] | AsyncIterator[object]])

MAY_BE_ASYNC = "connect", "login", "message", "error", "online", "disconnect", "lifespan", "health"
ONE_HANDLER = "An app has one @app.message hook or one app.pipeline(...), and no more."


class App(Handlers):
    """A framer and the hooks that run on its frames. Each decorator registers one hook."""

    def __init__(
        self,
        framing: Framer | None = None,
        *,
        ordered: bool = True,
        replies: Literal["in-order", "as-ready"] = "in-order",
        resends: bool = True,
    ) -> None:
        """`framing` cuts the bytes into frames, and is Lines() by default.

        ordered=False lets one device's frames overlap. replies="as-ready" sends each reply as it is
        finished. resends=False says that devices never send an unanswered frame again.
        """
        if replies not in ("in-order", "as-ready"):
            raise StartupError(f'replies must be "in-order" or "as-ready", not {replies!r}.')
        framing = Lines() if framing is None else _checked_framer(framing)
        super().__init__(framing=framing, ordered=ordered, replies=replies, resends=resends)
        self.name = sys._getframe(1).f_globals.get("__name__", self.name)  # Its module's.
        self.job_dispatch: Dispatch | None = None
        self.on_job_done: JobDone | None = None
        self.jobs: dict[str, Template] = {}
        self.polls: list[Poll] = []
        self.locks = Locks()
        self.readings = Sink[Reading](None, "readings")
        """The built-in sink, which stores each Reading."""

    @overload
    def message(self, function: MessageHook, /) -> MessageHook: ...
    @overload
    def message(self, /, *, batch: None = None) -> Callable[[MessageHook], MessageHook]: ...
    @overload
    def message(self, /, *, batch: int) -> Callable[[BatchHook], BatchHook]: ...
    def message(self, function: Any = None, /, *, batch: int | None = None) -> Any:
        """(device, frame) -> reply or None. With batch=N, (device, frames) -> a reply for each."""
        _check_count("batch", batch)

        def register(function: F) -> F:
            if self.stages:
                raise StartupError(ONE_HANDLER)
            self._register("message", function, "device", "frames" if batch else "frame")
            self.batch = batch
            return function

        return register if function is None else register(function)

    def pipeline(self, *stages: Stage | Callable[[Device, Any], object]) -> None:
        """Instead of a message hook: each stage is (device, item) -> the next item.

        None drops the item, Reply(data) drops and acknowledges it, and the last stage gives the
        reply.
        """
        if not stages:
            raise StartupError("A pipeline needs at least one stage.")
        if self.stages or self.hooks.message:
            raise StartupError(ONE_HANDLER)
        checked = tuple(each if isinstance(each, Stage) else Stage(each) for each in stages)
        for stage in checked:
            _check_count("batch", stage.batch)
            _check_count("buffer", stage.buffer)
            _check_function(stage.function, "a stage", "device", "items" if stage.batch else "item")
        self.stages = checked

    @overload
    def sink(
        self,
        function: Callable[[list[R]], object],
        /,
        *,
        batch: int = ...,
        timeout: float | None = None,
    ) -> Sink[R]: ...
    @overload
    def sink(
        self, /, *, batch: int = ..., timeout: float | None = None
    ) -> Callable[[Callable[[list[R]], object]], Sink[R]]: ...
    def sink(
        self, function: Any = None, /, *, batch: int = DEFAULT_BATCH, timeout: float | None = None
    ) -> Any:
        """(records). Gets what hooks have put, from all devices, up to `batch` in one call.

        A reply leaves once this has returned with its frame's records. If it raises, it is called
        again. With `timeout`, a frame that has waited so many seconds fails instead.
        """
        _check_count("batch", batch or 0)
        if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < math.inf):
            raise StartupError(f"timeout must be seconds above 0, or None, not {timeout!r:.80}.")

        def register(function: Callable[[list[R]], object]) -> Sink[R]:
            _check_function(function, "a sink", "records", may_be_async=True)
            name = getattr(function, "__name__", type(function).__name__)
            taken = {self.readings.name, "failed", *(each.name for each in self.sinks)}
            names = chain([name], (f"{name}-{number}" for number in count(2)))
            name = next(each for each in names if each not in taken)  # A metric's label is unique.
            self.sinks.append(Sink(function, name, batch=batch, timeout=timeout))
            return self.sinks[-1]

        return register if function is None else register(function)

    @overload
    def login(self, function: LoginHook, /) -> LoginHook: ...
    @overload
    def login(
        self, /, *, framing: Framer | None = None, secret: Secret = False
    ) -> Callable[[LoginHook], LoginHook]: ...
    def login(
        self, function: Any = None, /, *, framing: Framer | None = None, secret: Secret = False
    ) -> Any:
        """(connection, frame) -> Accept, Reject, or None to wait for another frame.

        With secret=True, no log shows what a connection sent before it was accepted. A
        function of a frame does that too, and also hides each later frame for which it is true.
        """

        def register(function: F) -> F:
            self._register("login", function, "connection", "frame")
            self.login_framing = None if framing is None else _checked_framer(framing)
            self.login_is_secret = secret
            return function

        return register if function is None else register(function)

    def identify(self, function: IdentifyHook, /) -> IdentifyHook:
        """(connection, frame) -> the id of the frame's device. It must not block."""
        return self._register("identify", function, "connection", "frame")

    def identify_datagram(self, function: IdentifyHook, /) -> IdentifyHook:
        """Takes the place of `identify` under UDP, for a protocol that logs in over TCP."""
        return self._register("identify_datagram", function, "connection", "frame")

    def identify_connection(self, function: NamingHook, /) -> NamingHook:
        """(connection) -> the id of the device of all its frames. It must not block."""
        return self._register("identify_connection", function, "connection")

    def connect(self, function: ConnectHook, /) -> ConnectHook:
        """(connection) -> bytes to say first, or None. Runs before any frame."""
        return self._register("connect", function, "connection")

    def online(self, function: OnlineHook, /) -> OnlineHook:
        """(device). Its first turn after a login, or after `identify` first names it.

        It runs in order with the disconnect hook, so whichever ran last is true.
        """
        return self._register("online", function, "device")

    def disconnect(self, function: DisconnectHook, /) -> DisconnectHook:
        """(device, reason). Runs after the device's last frame, unless it has logged in again."""
        return self._register("disconnect", function, "device", "reason")

    def error(self, function: ErrorHook, /) -> ErrorHook:
        """(connection, frame, error) -> the reply, or None to send nothing more on it, ever."""
        return self._register("error", function, "connection", "frame", "error")

    @overload
    def job(self, function: F, /) -> F: ...
    @overload
    def job(
        self,
        /,
        *,
        idempotent: bool = False,
        partitions: Split | None = None,
        combine: Combine | None = None,
    ) -> Callable[[F], F]: ...
    def job(
        self,
        function: Any = None,
        /,
        *,
        idempotent: bool = False,
        partitions: Split | None = None,
        combine: Combine | None = None,
    ) -> Any:
        """(device, typed parameters...) -> one partition's result.

        With partitions=(typed parameters...) -> (key, {parameters}) pairs, it takes those and no
        device. combine is (results) -> the job's result. idempotent says that a repeat is harmless.
        """
        if combine is not None:
            _check_function(combine, "a job's combine=", "results")
        if partitions is not None and (not callable(partitions) or _is_async(partitions)):
            raise StartupError("partitions= must be a plain function, or a generator function.")

        def register(function: F) -> F:
            _check_plain(function, "a job")
            if not hasattr(function, "__name__"):
                raise StartupError(f"{function!r} is a job, so it needs a name. Use `def`.")
            if function.__name__ in self.jobs:
                raise StartupError(f"The app has two jobs named {function.__name__}. Rename one.")
            self.jobs[function.__name__] = Template(
                function, idempotent=idempotent, partitions=partitions, combine=combine
            )
            return function

        return register if function is None else register(function)

    def dispatch(self, function: DispatchHook, /) -> DispatchHook:
        """(job name, key, places) -> one of places, or None for the usual. It must not block."""
        _check_hook("dispatch", self.job_dispatch, function, "name", "key", "places")
        self.job_dispatch = function
        return function

    def job_done(self, function: F, /) -> F:
        """(job), as a dict. Called at least once for each job that ends, through a crash too."""
        _check_hook("job_done", self.on_job_done, function, "job")
        self.on_job_done = function
        return function

    def every(self, seconds: float) -> Callable[[PollHook], PollHook]:
        """(device). Runs once a period for each connected device, on the jobs' threads."""
        if type(seconds) not in (int, float) or not SHORTEST_PERIOD_SECONDS <= seconds < math.inf:
            raise StartupError(
                f"A period is seconds from {SHORTEST_PERIOD_SECONDS}, as in @app.every(60), "
                f"not {seconds!r:.80}."
            )

        def register(function: PollHook) -> PollHook:
            _check_function(function, "an @app.every function", "device")
            self.polls.append(Poll(name_of(function), function, seconds))
            return function

        return register

    def setup(self, function: SetupHook, /) -> SetupHook:
        """(settings, hosts it is bound to). Runs first of all, and may raise StartupError."""
        return self._register("setup", function, "settings", "hosts")

    def lifespan(self, function: LifespanHook, /) -> LifespanHook:
        """A generator: open resources, yield, and close them after the drain."""
        return self._register("lifespan", function)

    def health(self, function: HealthHook, /) -> HealthHook:
        """() -> whether the app is ready. Runs once a second, and /readyz shows its answer."""
        return self._register("health", function)

    def lock(self, name: str, *, timeout: float | None = 30) -> Lock:
        """`with app.lock("name") as token:` lets in one thread of the whole cluster at a time.

        An `async def` hook uses `async with`.
        Entering raises TimeoutError, and leaving LockLost. The token rises with each holder.
        """
        return Lock(self.locks, name, 1, timeout)

    def semaphore(self, name: str, permits: int, *, timeout: float | None = 30) -> Lock:
        """A lock that lets in this many."""
        return Lock(self.locks, name, permits, timeout)

    def _register(self, hook: str, function: F, *parameters: str) -> F:
        _check_hook(hook, getattr(self.hooks, hook), function, *parameters)
        setattr(self.hooks, hook, function)
        return function


def _check_hook(hook: str, earlier: object, function: object, *parameters: str) -> None:
    if earlier is not None:
        raise StartupError(
            f"{name_of(function)} is a second @app.{hook} hook, and an app has only one."
        )
    _check_function(
        function,
        f"an @app.{hook} hook",
        *parameters,
        yields=hook == "lifespan",
        may_be_async=hook in MAY_BE_ASYNC,
    )


def _check_plain(
    function: object, role: str, *, yields: bool = False, may_be_async: bool = False
) -> None:
    name = name_of(function)
    if not callable(function):
        raise StartupError(f"{name} is {role}, so it must be a function.")
    if not may_be_async and (_is_async(function) or _is_async(type(function).__call__)):
        raise StartupError(f"{name} is {role}, so it cannot be `async def`. Make it a plain `def`.")
    if (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)) != yields:
        rule = "must `yield` once" if yields else "must `return`, not `yield`"
        raise StartupError(f"{name} is {role}, so it {rule}.")


def _check_function(function: Any, role: str, *parameters: str, **allowed: bool) -> None:
    _check_plain(function, role, **allowed)
    name = name_of(function)
    try:
        inspect.signature(function, follow_wrapped=False).bind(*parameters)
    except TypeError:
        raise StartupError(
            f"{name} is {role}, so it must take ({', '.join(parameters)})."
        ) from None
    except ValueError:
        pass  # Written in C, with no signature to check.


def _check_count(option: str, number: object) -> None:
    if number is not None and (type(number) is not int or number < 1):
        raise StartupError(f"{option} must be a whole number from 1, not {number!r}.")


def _is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def _checked_framer(framing: object) -> Framer:
    if not isinstance(framing, Framer):
        raise StartupError(f"framing must be a framer, such as Lines(), not {framing!r}.")
    return framing
