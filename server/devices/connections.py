"""Set up each new connection, and clean up after it closes. Both run on the loop's thread.

In between, the reader owns the connection. It closes the descriptor and then reports back.
"""

import asyncio
import logging
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from weakref import WeakSet

from bucketwheel.fastcore.clock import now
from bucketwheel.fastcore.datagrams import DatagramPort, SenderInbound
from bucketwheel.fastcore.framers.framing import NativeFramer
from bucketwheel.fastcore.hub import Hub
from bucketwheel.fastcore.inbound import Inbound, take_reports
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.fastcore.outbound import Outbound
from bucketwheel.fastcore.reader import Reader
from bucketwheel.fastcore.turn import Handler
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.filters import Filters
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.devices.hooks import HookRunner
from bucketwheel.server.devices.listener import BoundListener
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.devices.tap import Taps
from bucketwheel.server.logs import log
from bucketwheel.server.net import signatures
from bucketwheel.server.net.listeners import unmapped
from bucketwheel.server.statistics import Counts

UNFRAMED = NativeFramer(1 << 16)  # A datagram is a frame, and its reply gets no markers.

# These need no line in the log. An error has had one already.
ORDINARY_CLOSES = {
    CloseReason.EOF,
    CloseReason.RESET,
    CloseReason.CLOSED,
    CloseReason.DISCONNECTED,
    CloseReason.SUPERSEDED,
    CloseReason.SHUTDOWN,
    CloseReason.HANDLER_ERROR,
    CloseReason.DEVICE_BUSY,
    CloseReason.FRAMING_ERROR,
    CloseReason.TLS_ERROR,
    CloseReason.PROXY_ERROR,
}
# How a connection may end whose device speaks another protocol.
MISUNDERSTANDINGS = {CloseReason.REJECTED, CloseReason.LOGIN_TIMEOUT, CloseReason.HANDLER_ERROR}


class Connections:
    def __init__(
        self,
        handlers: Mapping[Handlers, Handler],
        hub: Hub,
        reader: Reader,
        registry: Registry,
        hooks: HookRunner,
        filters: Filters,
        on_crash: Callable[[], None],
    ) -> None:
        self.closes = Counts()
        self.taps = Taps(hub, list(handlers), registry.connections)
        # How many connections a drain has cut short, of those that never resend.
        self.lost_input = 0
        self._on_crash = on_crash
        self._handlers = handlers
        self._hub = hub
        self._reader = reader
        self._registry = registry
        self._hooks = hooks
        self._filters = filters
        self._hinted: WeakSet[Connection] = WeakSet()
        self._catching_up = asyncio.Lock()
        self._caught_up = asyncio.Event()
        self._caught_up_to = 0.0

    def create(
        self, listener: BoundListener, fd: int, peer: tuple[str, int], local_host: str
    ) -> Connection:
        """If this raises, the descriptor is still the caller's. Otherwise start() must follow."""
        connection = self._new(listener, fd, (unmapped(peer[0]), peer[1]), local_host, None)
        stream_filter = self._filters.create(connection, listener.listener, self._on_ready)
        connection._set_inbound(Inbound(connection._outbound, Mailbox(self._hub), stream_filter))
        self._serve(connection, listener.listener.apps[0])  # On a shared port, for the time being.
        return connection

    def create_sender(
        self,
        listener: BoundListener,
        app: Handlers,
        port: DatagramPort,
        route: bytes,
        key: Hashable,
        peer: tuple[str, int],
        local_host: str,
    ) -> tuple[Connection, SenderInbound]:
        connection = self._new(listener, -1, peer, local_host, key)
        sender = SenderInbound(connection._outbound, Mailbox(self._hub), port, route)
        connection._set_inbound(sender)
        self._serve(connection, app)
        return connection, sender

    def start(self, connection: Connection) -> None:
        inbound = connection._inbound
        listener: BoundListener = connection._listener
        listener.accepted += 1
        listener.connections += 1
        self._registry.add(connection, is_own_device=not connection._app.has_lasting_ids)
        if self.taps.is_on:
            self.taps.note_opened(connection)
        if not inbound.has_filter:  # Otherwise the filter does this, once it knows the peer.
            self._on_ready(connection, connection._app)
        self._reader.add(inbound)

    def _new(
        self, listener: BoundListener, fd: int, peer: tuple[str, int], host: str, key: Hashable
    ) -> Connection:
        outbound, local = Outbound(self._hub, fd), _local(host or listener.host, listener.port)
        connection = Connection(outbound, peer, local, listener.transport, listener, key)
        outbound.connection = connection
        return connection

    def _serve(self, connection: Connection, app: Handlers) -> None:
        is_stream, identifier = connection.transport != "udp", app.identifier(connection.transport)
        connection._set_app(app)
        connection._inbound.serve(
            self._handlers[app],
            (app.login_framing or app.framing) if is_stream else UNFRAMED,
            uses_login=is_stream and app.hooks.login is not None,
            resends=app.resends,
            replies_in_order=is_stream and app.replies == "in-order",
            identify=identifier and partial(self._hooks.identify, connection),
            identifies_once=identifier is app.hooks.identify_connection,
            # A known protocol's port names a stranger at once. Any other waits for trouble.
            reports_first_bytes=app.name in signatures.NAMES,
            has_secrets=bool(app.login_is_secret),
        )

    def _on_ready(self, connection: Connection, app: Handlers) -> None:
        """On the reader, if the connection has a filter."""
        if connection._listener.listener.is_shared:
            self._serve(connection, app)
            log.info("%s: speaks %s", connection, app.name)
        self._hooks.connect(connection)

    async def catch_up(self) -> None:
        """Return once the reader has been to every connection that has input now."""
        asked_at = now()
        async with self._catching_up:
            if self._caught_up_to <= asked_at:  # Or else it was done for another caller meanwhile.
                self._caught_up_to = now()
                self._caught_up.clear()
                self._reader.catch_up()
                await self._caught_up.wait()

    def take_reports(self) -> None:
        for inbound, skipped, closed in take_reports(self._hub):
            connection: Connection = inbound.outbound.connection
            try:
                if skipped:
                    log.warning("%s: skipped %d bytes that are in no frame", connection, skipped)
                if skipped or connection._app.name in signatures.NAMES:
                    self._hint(connection)
                if closed:
                    self._on_closed(connection, inbound)
                else:
                    self._registry.note_read_ahead(connection)
            except Exception:  # Reports are not repeated, so go on with the others.
                self._on_crash()
                log.exception("%s: could not be closed, so the server is stopping", connection)
        if self._reader.has_caught_up:  # Checked after the reports, or a wake-up could be lost.
            self._caught_up.set()

    def _hint(self, connection: Connection) -> None:
        """Say, once, if it seems to speak another protocol than its app."""
        hint = signatures.hint(connection._inbound.first_bytes, connection._app.name)
        if hint and connection not in self._hinted:
            self._hinted.add(connection)
            log.warning("%s: %s", connection, hint)

    def _on_closed(self, connection: Connection, inbound: Inbound) -> None:
        reason = CloseReason(inbound.outbound.reason)
        listener: BoundListener = connection._listener
        listener.connections -= 1
        if listener.senders.get(connection._sender_key) is inbound:
            del listener.senders[connection._sender_key]
        if inbound.had_fault or reason in MISUNDERSTANDINGS:
            self._hint(connection)
        self.closes.add(reason.value)
        if self.taps.is_on:
            self.taps.note_closed(connection, reason)
        self.lost_input += inbound.lost_input
        # The reason goes into the template, so that each has its own share of the log.
        if inbound.thrown_away:
            template = f"%s: closed ({reason}), discarding %d bytes of input"
            log.warning(template, connection, inbound.thrown_away)
        else:
            is_ordinary = reason in ORDINARY_CLOSES or not inbound.received
            is_ordinary |= connection.transport == "udp"  # Every sender ends by a time-out.
            level = logging.DEBUG if is_ordinary else logging.WARNING
            log.log(level, f"%s: closed ({reason})", connection)
        was_greeted = connection._app.hooks.connect is not None and inbound.finished_handshake
        self._registry.remove(connection, reason, was_silent=not (inbound.received or was_greeted))


@lru_cache(1024)
def _local(host: str, port: int) -> tuple[str, int]:
    """Cached, so that connections share the tuple."""
    return unmapped(host), port
