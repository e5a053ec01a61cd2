"""Set up each accepted connection, and clean up after it closes. Both run on the loop's thread.

In between, the reader owns the connection. It closes the descriptor and then reports back here.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from bucketwheel.fastcore.clock import now
from bucketwheel.fastcore.hub import Hub
from bucketwheel.fastcore.inbound import Inbound, take_reports
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.fastcore.outbound import Outbound
from bucketwheel.fastcore.reader import Reader
from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.devices.hooks import HookRunner
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.devices.stream_filters import Filters
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import unmapped
from bucketwheel.server.statistics import Counts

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


class Connections:
    def __init__(
        self,
        app: Handlers,
        hub: Hub,
        reader: Reader,
        registry: Registry,
        hooks: HookRunner,
        filters: Filters,
        on_crash: Callable[[], None],
    ) -> None:
        self.closes = Counts()
        # How many connections a drain has cut short, of those that never resend.
        self.lost_input = 0
        self._on_crash = on_crash
        self._app = app
        self._hub = hub
        self._reader = reader
        self._registry = registry
        self._hooks = hooks
        self._filters = filters
        self._catching_up = asyncio.Lock()
        self._caught_up = asyncio.Event()
        self._caught_up_to = 0.0

    def create(self, fd: int, peer: tuple[str, int]) -> Connection:
        """If this raises, the descriptor is still the caller's. Otherwise start() must follow."""
        hooks = self._app.hooks
        outbound = Outbound(self._hub, fd)
        connection = outbound.connection = Connection(outbound, (unmapped(peer[0]), peer[1]))
        inbound = Inbound(
            outbound,
            Mailbox(self._hub),
            self._app.login_framing or self._app.framing,
            uses_login=hooks.login is not None,
            resends=self._app.resends,
            identify=hooks.identify and partial(self._hooks.identify, connection),
            stream_filter=self._filters.create(connection, on_ready=self._hooks.connect),
        )
        connection._set_inbound(inbound)
        return connection

    def start(self, connection: Connection) -> None:
        inbound = connection._inbound
        self._registry.add(connection, is_own_device=not self._app.has_lasting_ids)
        if not inbound.has_filter:  # Otherwise the filter does this, once it knows the peer.
            self._hooks.connect(connection)
        self._reader.add(inbound)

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
                if closed:
                    self._on_closed(connection, inbound)
                else:
                    self._registry.note_read_ahead(connection)
            except Exception:  # Reports are not repeated, so go on with the others.
                self._on_crash()
                log.exception("%s: could not be closed, so the server is stopping", connection)
        if self._reader.has_caught_up:  # Checked after the reports, or a wake-up could be lost.
            self._caught_up.set()

    def _on_closed(self, connection: Connection, inbound: Inbound) -> None:
        reason = CloseReason(inbound.outbound.reason)
        self.closes.add(reason.value)
        self.lost_input += inbound.lost_input
        # The reason goes into the template, so that each has its own share of the log.
        if inbound.thrown_away:
            template = f"%s: closed ({reason}), discarding %d bytes of input"
            log.warning(template, connection, inbound.thrown_away)
        else:
            is_ordinary = reason in ORDINARY_CLOSES or not inbound.received
            level = logging.DEBUG if is_ordinary else logging.WARNING
            log.log(level, f"%s: closed ({reason})", connection)
        was_greeted = self._app.hooks.connect is not None and inbound.finished_handshake
        self._registry.remove(connection, reason, was_silent=not (inbound.received or was_greeted))
