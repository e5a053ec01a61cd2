"""One device, as an app sees it. Any thread may call its methods; only ask and call block."""

import inspect
import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.fastcore.turn import current_turn
from bucketwheel.server.app_loop import is_on_app_loop
from bucketwheel.server.devices import commands
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.errors import NotSent
from bucketwheel.server.logs import excerpt, log
from bucketwheel.server.statistics import Counts

MAX_ID_LENGTH = 1024

T = TypeVar("T")


class Device:
    """One device, which may outlive its connections. Any thread may call its methods."""

    __slots__ = (
        "__weakref__",
        "_answers",
        "_connections",
        "_counts",
        "_deadline",
        "_group",
        "_is_authenticated",
        "_is_held",
        "_is_wanted_elsewhere",
        "_latest",
        "_login_close_reason",
        "_login_connection",
        "_mailbox",
        "_post_call",
        "_priority",
        "_senders",
        "_stream",
        "_was_named_again",
        "epoch",
        "id",
        "state",
    )

    def __init__(
        self,
        id: str,
        mailbox: Mailbox,
        connection: Connection,
        counts: Counts,
        post_call: "Callable[[Device, Callable[[], Any]], Future[Any]]",
        epoch: int,
    ) -> None:
        self._post_call = post_call
        self.id = id
        self.epoch = epoch  # A fencing token: it rises each time that a node claims the device.
        self._is_held = bool(epoch)  # In a cluster, its claims set these two.
        self._is_wanted_elsewhere = False
        self.state: dict[Any, Any] = {}  # A cache: it goes when the device is forgotten.
        self._group: Hashable | None = None
        self._priority: float = 0
        self._deadline: float | None = None
        self._mailbox = mailbox
        self._counts = counts
        self._answers = 0  # To commands. `frames` leaves out those that skip the handler.
        # The registry's lock guards changes to these.
        self._connections: dict[Connection, None] = {}  # The open ones, oldest first.
        self._login_connection: Connection | None = None  # Of its newest login, while open.
        self._login_close_reason: CloseReason | None = None
        self._latest = connection
        self._stream: Connection | None = None  # The latest that is open and not under UDP.
        self._senders: tuple[Connection, ...] = ()  # Its latest few under UDP, oldest first.
        self._is_authenticated = False  # A connection has proved this id.
        self._was_named_again = False  # By identify, since _use_second_chance().

    @property
    def connection(self) -> Connection:
        """In a hook, the connection that carried the frame. Elsewhere, the device's latest."""
        turn = current_turn()
        if turn is not None and turn.device is self and turn.connection:
            carrier: Connection = turn.connection
            return carrier
        return self._current

    @property
    def app(self) -> str:
        """The name of the app that serves `connection`, such as "teltonika"."""
        name: str = self.connection._app.name
        return name

    @property
    def _current(self) -> Connection:
        """Where commands go: by UDP only if it has no other connection."""
        return self._login_connection or self._stream or self._latest

    @property
    def _shares_sockets(self) -> bool:
        """Whether it is named with no login, so that it may have sockets on several nodes."""
        connection = self._current
        return connection._app.identifier(connection.transport) is not None

    @property
    def group(self) -> Hashable | None:
        """Devices with the same group have one share between them, under the fair strategy."""
        return self._group

    @group.setter
    def group(self, group: Hashable | None) -> None:
        self._group = checked_group(group)

    @property
    def frames(self) -> int:
        """How many have been handled since it became known."""
        return self._mailbox.frames

    @property
    def waiting(self) -> int:
        """How many frames wait in its mailbox."""
        return self._mailbox.waiting

    @property
    def priority(self) -> float:
        """Higher goes first, under the priority strategy."""
        return self._priority

    @priority.setter
    def priority(self, priority: float) -> None:
        self._priority = checked_priority(priority)

    @property
    def deadline(self) -> float | None:
        """Seconds from a frame's arrival to its reply. Later ones are counted as misses."""
        return self._deadline

    @deadline.setter
    def deadline(self, seconds: float | None) -> None:
        self._deadline = checked_deadline(seconds)
        self._mailbox.set_deadline(seconds)

    def send(self, data: bytes) -> None:
        """Send at once, between whole replies. Raises ConnectionError if the device is offline."""
        try:
            if not self._connections:  # Its last socket may still be open for other devices.
                raise ConnectionError("it is offline")
            (self._login_connection or self.connection).send(data)
        except ConnectionError as error:
            raise NotSent(f"cannot send to {self.id!r}: {error}", self.id) from None

    def ask(
        self,
        data: bytes,
        *,
        match: commands.Match | None = None,
        timeout: float = 10,
        handle: bool = False,
    ) -> bytes:
        """Send, and return the first frame read after that for which match(frame) is true.

        Unless handle=True, that frame skips the handler and gets no reply. match runs on the thread
        that reads every socket, so it must not block. Raises TimeoutError or ConnectionError.
        """
        if current_turn() is not None:
            raise RuntimeError(
                "device.ask() in a hook would wait for frames that wait for the hook. "
                "Use device.send() here, or ask from an @app.job or @app.every function."
            )
        _refuse_on_app_loop("ask")
        if not 0 < timeout < threading.TIMEOUT_MAX:
            raise ValueError(f"timeout must be more than 0 seconds, not {timeout!r}")
        if not (match is None or callable(match)):
            raise TypeError(f"match must be a function that takes a frame, not {match!r:.80}")
        return commands.ask(self, data, match, timeout, not handle)

    def call(self, function: Callable[[], T] | Callable[["Device"], T]) -> T:
        """Run function(device), or function() if it takes nothing, as one of this device's turns.

        So it may use `state`. Returns what it returns, and raises what it raises.
        """
        arguments: tuple[Device, ...] = ()
        try:
            inspect.signature(function).bind()
        except TypeError:
            arguments = (self,)
        except ValueError:
            pass  # Written in C, with no signature, as device.state.copy is.
        bound = partial(function, *arguments)
        if (turn := current_turn()) is None:
            _refuse_on_app_loop("call")
            with commands.counted_here(partial(self._while_held, bound)) as counted:
                result: T = self._post_call(self, counted).result()
            return result
        if turn.device is not self:
            raise RuntimeError("device.call() in another device's hook could wait for ever.")
        return bound()

    def _while_held(self, function: Callable[[], T]) -> T:
        if not self._is_held:
            raise NotSent(f"{self.id!r} has moved to another node, and its state is gone", self.id)
        return function()

    @property
    def is_held(self) -> bool:
        """Whether this node, and no other, may handle it now. Always so outside a cluster."""
        return self._is_held and not self._mailbox.is_halted

    @property
    def online(self) -> bool:
        """Whether send() can reach it."""
        return (connection := self._current) in self._connections and connection._outbound.can_send

    def close(self) -> None:
        """Stop reading from `connection`, handle what was read, flush and close it."""
        self.connection.close()

    def discard(self, frame: bytes, reason: str) -> None:
        """Count and log a frame that the app throws away."""
        self._counts.add("discarded_frames")
        self._counts.add("discarded_bytes", len(frame))
        log.warning("device %r: discarded %s: %s", self.id, excerpt(frame), reason)

    # For the registry, which holds its lock unless it says otherwise

    def _attach(self, connection: Connection) -> None:
        self._connections[connection] = None
        if self._trusts(connection):
            self._latest = connection
            if connection.transport != "udp":
                self._stream = connection

    def _trusts(self, connection: Connection) -> bool:
        return connection._is_authenticated >= self._is_authenticated

    def _note_authenticated(self) -> None:
        """From now on, commands go only to a connection that has proved the id."""
        self._is_authenticated = True
        if self._login_connection and not self._trusts(self._login_connection):
            self._login_connection = None
        if self._stream and not self._trusts(self._stream):
            self._stream = None

    def _add_sender(self, connection: Connection, most: int) -> Connection | None:
        """Returns the oldest, if it now has too many."""
        senders = [*self._senders, connection]
        oldest = senders.pop(0) if len(senders) > most else None
        self._senders = tuple(senders)
        return oldest

    def _detach(self, connection: Connection, reason: CloseReason) -> None:
        del self._connections[connection]
        commands.hang_up(self, connection)
        if self._login_connection is connection:
            self._login_connection, self._login_close_reason = None, reason
        if connection in self._senders:
            self._senders = tuple(each for each in self._senders if each is not connection)
        if self._stream is connection:
            trusted = filter(self._trusts, reversed(self._connections))
            self._stream = next((each for each in trusted if each.transport != "udp"), None)
        if self._latest is connection:
            self._latest = next(filter(self._trusts, reversed(self._connections)), connection)

    def _log_in(self, connection: Connection) -> None:
        self._login_connection, self._login_close_reason = connection, None

    def _name_again(self, connection: Connection) -> Mailbox:
        """identify has named it, and not for the first time. This needs no lock."""
        self._latest, self._was_named_again = connection, True
        if connection.transport != "udp":
            self._stream = connection
        return self._mailbox

    def _use_second_chance(self) -> bool:
        """Whether identify has named it since this was last asked."""
        was_named, self._was_named_again = self._was_named_again, False
        return was_named

    # For a cluster

    def _set_held(self, is_held: bool) -> None:
        self._is_held = is_held

    def _set_wanted_elsewhere(self, is_wanted: bool) -> None:
        self._is_wanted_elsewhere = is_wanted

    def __repr__(self) -> str:
        return f"<Device {self.id!r}>"


def _refuse_on_app_loop(method: str) -> None:
    if is_on_app_loop():
        raise RuntimeError(
            f"device.{method}() would block the app's loop. In a task that no hook waits for, use "
            f"asyncio.to_thread(device.{method}, ...)."
        )


def checked_id(id: object) -> str:
    """An id is text, so that a command line can name it. A number stands for its digits."""
    if isinstance(id, int) and not isinstance(id, bool):
        id = str(id)
    if not isinstance(id, str):
        advice = ": decode it" if isinstance(id, bytes | bytearray) else ""
        raise TypeError(f"a device id must be a str, not {type(id).__name__}{advice}")
    if not 0 < len(id) <= MAX_ID_LENGTH:
        raise ValueError(f"a device id must have 1 to {MAX_ID_LENGTH} characters, not {len(id)}")
    return id


def checked_group(group: Hashable | None) -> Hashable | None:
    try:
        hash(group)
    except TypeError:
        raise ValueError(f"a group must be hashable, such as a str, not {group!r:.80}") from None
    return group


def checked_priority(priority: float) -> float:
    if not isinstance(priority, int | float) or not math.isfinite(priority):
        raise ValueError(f"a priority must be a number, not {priority!r}")
    return priority


def checked_deadline(seconds: float | None) -> float | None:
    if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
        raise ValueError(f"a deadline must be 0 or more seconds, or None, not {seconds!r}")
    return seconds
