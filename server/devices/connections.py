"""Set up each accepted connection, and clean up after it closes. Both run on the loop's thread.

In between, the reader owns the connection, and reads through the StreamFilter that is made here. It
closes the descriptor and then reports back.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable
from functools import partial
from ipaddress import ip_address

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
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import unmapped
from bucketwheel.server.net.proxy import ProxyError, parse_header
from bucketwheel.server.net.tls import Certificates, TlsStream, describe
from bucketwheel.server.settings import Settings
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


class StreamFilter:
    """What stands between a socket and its framer: a PROXY header, then TLS. Either may be absent.

    Only the reader calls it, so it has no lock. It never raises: it logs the cause and sets
    `failure`, and the reader closes the connection.
    """

    def __init__(
        self,
        connection: Connection,
        on_ready: Callable[[Connection], None],
        *,
        proxied: bool,
        context: ssl.SSLContext | None,
    ) -> None:
        """on_ready is called once the connection's peer and certificate are the real ones."""
        self.encrypts = context is not None
        self.ready = False
        self.ended = False
        self.failure: str | None = None
        self._connection = connection
        self._on_ready = on_ready
        self._header = bytearray() if proxied else None  # None once there is none to wait for.
        self._may_be_health_check = False
        self._context = context
        self._tls: TlsStream | None = None  # Made for the first byte, so a probe costs nothing.
        self._unsent = b""  # Sent before the handshake was done.

    @property
    def withheld(self) -> int:
        """How many bytes have come in that cannot be decrypted until more follow."""
        return len(self._tls.unfinished) if self._tls else 0

    def incoming(self, data: bytes) -> bytes:
        """Return the device's own bytes. Those before a fault still count."""
        texts: list[bytes] = []
        try:
            data = self._strip_header(data)
            if self._context is None:
                texts.append(data)
            elif data:
                self._tls = self._tls or TlsStream(self._context)
                for text in self._tls.decrypt(data):
                    texts.append(text)
                self.ended = self._tls.ended
        except Exception as error:
            self._fail(error)
        plain = b"".join(texts)
        if not self.ready and (plain or self._is_set_up()):
            self.ready = True
            self._connection.certificate = self._tls.certificate if self._tls else None
            self._on_ready(self._connection)
        return plain

    def outgoing(self, data: bytes, last: bool) -> bytes:
        """Return the bytes for the wire. Called only if it encrypts."""
        self._unsent += data
        if self._tls is None:
            return b""
        if self.ready and not self.failure:
            data, self._unsent = self._unsent, b""
            try:
                return self._tls.encrypt(data, last)
            except Exception as error:
                self._fail(error)
        return self._tls.take_output()

    def _strip_header(self, data: bytes) -> bytes:
        if self._header is None:
            return data
        self._header += data
        if (header := parse_header(self._header)) is None:
            return b""
        rest, self._header = bytes(self._header[header.size :]), None
        self._connection.peer = header.peer or self._connection.peer
        self._may_be_health_check = header.is_local
        return rest

    def _is_set_up(self) -> bool:
        if self.failure or self._header is not None:
            return False
        if self.encrypts:
            return self._tls is not None and self._tls.established
        return not self._may_be_health_check  # That is no device, unless it goes on to speak.

    def _fail(self, error: Exception) -> None:
        in_header = self._header is not None
        self.failure = CloseReason.PROXY_ERROR if in_header else CloseReason.TLS_ERROR
        if isinstance(error, ProxyError):
            log.warning("%s: closing (proxy-error): %s", self._connection, error)
        elif isinstance(error, ssl.SSLError):
            log.warning("%s: closing (tls-error): %s", self._connection, describe(error))
        else:
            log.error("%s: closing (%s)", self._connection, self.failure, exc_info=error)


class Filters:
    """Makes each connection's filter, on the loop's thread."""

    def __init__(self, settings: Settings) -> None:
        """Raises StartupError if the TLS files cannot be used."""
        self._proxies = settings.proxy_from or ()
        self._certificates = settings.tls_cert and Certificates(
            settings.tls_cert,
            settings.tls_key,
            settings.tls_client_ca,
            ciphers=settings.tls_ciphers,
        )

    def create(
        self, connection: Connection, on_ready: Callable[[Connection], None]
    ) -> StreamFilter | None:
        """None for a connection that needs none."""
        proxied = any(ip_address(connection.peer[0]) in network for network in self._proxies)
        context = self._certificates.context if self._certificates else None
        if not proxied and context is None:
            return None
        return StreamFilter(connection, on_ready, proxied=proxied, context=context)

    def tick(self) -> None:
        if self._certificates:
            self._certificates.refresh()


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
