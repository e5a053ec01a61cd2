"""One socket, as an app sees it. Any thread may call its methods, and none blocks."""

import threading
from collections.abc import Callable, Hashable
from enum import StrEnum
from typing import Any, Protocol

from bucketwheel.fastcore.inbound import Inbound
from bucketwheel.fastcore.outbound import Outbound
from bucketwheel.server.net.listeners import format_address
from bucketwheel.server.setting_kinds import Transport
from bucketwheel.server.sinks.failed import FailedFrame


class _AwaitedAnswer(Protocol):
    def hang_up(self) -> None: ...


class CloseReason(StrEnum):
    """Why a connection closed, as the disconnect hook, the log and /metrics give it."""

    EOF = "eof"  # The peer closed.
    RESET = "reset"
    CLOSED = "closed"  # The app did.
    DISCONNECTED = "disconnected"  # An operator did.
    REJECTED = "rejected"
    SUPERSEDED = "superseded"  # A newer login has the same id.
    SHUTDOWN = "shutdown"
    HANDLER_ERROR = "handler-error"  # After an unanswered error, a reply could not be sent.
    DEVICE_BUSY = "device-busy"  # Its device's earlier connections had too much waiting.
    FRAMING_ERROR = "framing-error"
    TLS_ERROR = "tls-error"
    PROXY_ERROR = "proxy-error"  # A proxy sent no PROXY header, or a bad one.
    BUFFER_FULL = "buffer-full"  # It stalled in a large frame while others needed the memory.
    LOGIN_TIMEOUT = "login-timeout"
    FRAME_TIMEOUT = "frame-timeout"
    WRITE_TIMEOUT = "write-timeout"
    IDLE_TIMEOUT = "idle-timeout"
    KEEPALIVE_TIMEOUT = "keepalive-timeout"
    POLL_FAILED = "poll-failed"  # The kernel would not watch one more socket.


class Connection:
    """One socket, or under UDP one sender. Any thread may call its methods, and none blocks."""

    __slots__ = (
        "__weakref__",
        "_app",
        "_handled_login",
        "_inbound",
        "_is_authenticated",
        "_listener",
        "_lost_to",
        "_on_input_end",
        "_outbound",
        "_pending_commands",
        "_sender_key",
        "certificate",
        "id",
        "local",
        "peer",
        "state",
        "transport",
    )

    _inbound: Inbound  # Until it is released.
    _app: Any  # Its Handlers, whose module imports this one.

    def __init__(
        self,
        outbound: Outbound,
        peer: tuple[str, int],
        local: tuple[str, int],
        transport: Transport,
        listener: Any = None,
        sender_key: Hashable = None,
    ) -> None:
        self.peer = peer
        self.local = local
        """The host and port at which it came in."""
        self.transport = transport
        """Is "tcp", "tls" or "udp"."""
        self._listener = listener  # Its BoundListener,
        self._sender_key = sender_key  # and under UDP its key among that listener's senders.
        self._is_authenticated = False  # It has to prove the ids that it names.
        self.certificate: dict[str, Any] | None = None  # The verified one, as getpeercert() has it.
        self.id: str | None = None  # What its login accepted, or identify_connection returned.
        self.state: dict[Any, Any] = {}
        self._outbound = outbound
        # Replaced whole, so that the reader needs no lock.
        self._pending_commands: tuple[_AwaitedAnswer, ...] = ()
        self._on_input_end: Callable[[], None] | None = None
        self._handled_login: bytes | None = None  # If it is secret, and the handler gets it too.
        self._lost_to: str | None = None  # The peer whose login superseded it.

    def send(self, data: bytes) -> None:
        """Send at once, between whole replies. Raises ConnectionError if it cannot be sent."""
        self._outbound.send(data)
        sent_commands.count += 1

    def close(self) -> None:
        """Stop reading, handle what was read, flush and close."""
        self._outbound.stop_reading(CloseReason.CLOSED)

    # For the rest of the server

    def _set_inbound(self, inbound: Inbound) -> None:
        self._inbound = inbound

    def _set_app(self, app: Any) -> None:
        self._app = app

    def _note_authenticated(self) -> None:
        self._is_authenticated = True

    def _release(self) -> None:
        """Nothing will run for it again, so break the reference cycles that keep it alive."""
        self._outbound.connection = None
        del self._inbound

    def _note_superseded_by(self, peer: str) -> None:
        self._lost_to = peer

    def _add_pending_command(self, pending_command: _AwaitedAnswer) -> None:
        self._pending_commands += (pending_command,)

    def _remove_pending_command(self, pending_command: _AwaitedAnswer) -> None:
        self._pending_commands = tuple(
            each for each in self._pending_commands if each is not pending_command
        )

    def _when_input_ends(self, function: Callable[[], None]) -> None:
        """Have the reader call it, unless `can_receive` is false once this has returned."""
        self._on_input_end = function
        self._outbound.expect_answers(1)  # Only then does the reader take the GIL to tell us.

    def _input_ended(self) -> None:
        """On the reader: no answer can come now, though handlers may keep it open for long."""
        for pending_command in self._pending_commands:
            pending_command.hang_up()
        if self._on_input_end is not None:
            self._on_input_end()

    def __str__(self) -> str:
        address = format_address(*self.peer)
        return address if self.id is None else f"{self.id!r} at {address}"

    def __repr__(self) -> str:
        return f"<Connection {self}>"


class StandInConnection(Connection):
    """A closed connection, for a failed frame that is run again."""

    __slots__ = ("error",)

    def __init__(self, outbound: Outbound, frame: FailedFrame, app: Any) -> None:
        super().__init__(outbound, frame.peer, frame.local, frame.transport)
        self._app = app
        self.id = frame.device if app.has_lasting_ids else None
        self.error: str | None = None  # If the frame fails again.

    @property
    def is_finished(self) -> bool:
        """Whether its frame has been handled, and the frame's records are settled."""
        return not self._outbound.pending


class _SentCommands(threading.local):
    """How many commands this thread has sent that may have arrived."""

    count = 0


sent_commands = _SentCommands()
