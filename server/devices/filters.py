"""What stands between a socket and its framer: a PROXY header, TLS, and the choice of an app."""

import ssl
from collections.abc import Callable
from functools import partial
from ipaddress import ip_address

from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.devices.listener import Listener
from bucketwheel.server.logs import log
from bucketwheel.server.net import signatures
from bucketwheel.server.net.handshakes import Handshakes
from bucketwheel.server.net.proxy import ProxyError, parse_header
from bucketwheel.server.net.tls import Certificates, describe
from bucketwheel.server.net.tls_stream import TlsStream
from bucketwheel.server.settings import Settings

SHOWN_BYTES = 8  # Of an unknown protocol. Few, since a login may hold a password.

OnReady = Callable[[Connection, Handlers], None]


class StreamFilter:
    """Strips a PROXY header, decrypts, and waits until the bytes show the app. Each may be absent.

    Only the reader calls it, so it has no lock. It never raises: it logs the cause and sets
    `failure`, and the reader closes the connection.

    While it `is_busy`, a handshake thread has the TLS stream, and the connection is held. The
    reader then calls incoming() with no bytes, for the result.
    """

    def __init__(
        self,
        connection: Connection,
        listener: Listener,
        on_ready: OnReady,
        *,
        proxied: bool,
        context: ssl.SSLContext | None,
        handshakes: Handshakes,
    ) -> None:
        """on_ready is called once the connection's peer, certificate and app are the real ones."""
        self.encrypts = context is not None
        self.ready = False
        self.ended = False
        self.is_busy = False
        self.withheld = 0  # Bytes that have come in, and cannot be passed on until more follow.
        self.failure: str | None = None
        self._connection = connection
        self._listener = listener
        self._on_ready = on_ready
        self._undecided = b""  # The device's first bytes, while they show no app.
        self._header = bytearray() if proxied else None  # None once there is none to wait for.
        self._may_be_health_check = False
        self._context = context
        self._tls: TlsStream | None = None  # Made for the first byte, so a probe costs nothing.
        self._handshakes = handshakes
        self._decrypted: list[bytes] = []  # Not yet passed on.
        self._error: tuple[Exception, bytes] | None = None  # And the bytes that caused it.
        self._unsent = b""  # Sent before the handshake was done.

    @property
    def undecided(self) -> bytes:
        return self._undecided

    def incoming(self, data: bytes) -> bytes:
        """Return the device's own bytes. Those before a fault still count."""
        if not (self.ready and self._tls):
            plain = self._set_up(data)
            self.withheld = len(self._undecided) + (self._tls.unfinished if self._tls else 0)
            return plain
        texts: list[bytes] = []
        try:
            self._tls.decrypt(data, texts)
        except Exception as error:
            self._fail(error)
        self.ended, self.withheld = self._tls.ended, self._tls.unfinished
        return b"".join(texts)

    def outgoing(self, data: bytes, last: bool) -> bytes:
        """Return the bytes for the wire. Called only if it encrypts."""
        self._unsent += data
        if self.is_busy or self._tls is None:
            return b""
        if self.ready and not self.failure:
            data, self._unsent = self._unsent, b""
            try:
                return self._tls.encrypt(data, last)
            except Exception as error:
                self._fail(error)
        return self._tls.take_output()

    def _set_up(self, data: bytes) -> bytes:
        self.is_busy = False
        try:
            data = self._strip_header(data)
        except Exception as error:
            self._error, data = (error, data), b""
        if self._context is None:
            self._decrypted.append(data)
        elif self._tls is not None and self._tls.established:
            self._decrypt(data)
        elif data:
            self.is_busy = True
            self._connection._outbound.begin_handshake_step()
            self._handshakes.submit(partial(self._run_handshake_step, data))
            return b""
        if self._error:
            (cause, data), self._error = self._error, None
            self._fail(cause)
            if not self.ready and (seen := signatures.recognise(data)) and seen.name:
                log.warning("%s: this looks like %s", self._connection, seen.title)
        plain = b"".join([self._undecided, *self._decrypted])
        self._decrypted.clear()
        self.ended = self._tls is not None and self._tls.ended
        if self.ready or not (plain or self._is_set_up()):
            return plain
        if (app := self._listener.app_for(plain)) is None:
            self._wait_for_more(plain)
            return b""
        self.ready, self._undecided = True, b""
        self._connection.certificate = self._tls.certificate if self._tls else None
        self._on_ready(self._connection, app)
        return plain

    def _run_handshake_step(self, data: bytes) -> None:
        self._decrypt(data)
        self._connection._outbound.end_handshake_step()

    def _decrypt(self, data: bytes) -> None:
        assert self._context
        try:
            self._tls = self._tls or TlsStream(self._context)
            self._tls.decrypt(data, self._decrypted)
        except Exception as error:
            self._error = error, data

    def _wait_for_more(self, first_bytes: bytes) -> None:
        self._undecided = first_bytes
        seen = signatures.recognise(first_bytes)
        if (seen or len(first_bytes) >= signatures.LONGEST_SIGNATURE) and not self.failure:
            self.failure = CloseReason.FRAMING_ERROR
            cause = f"no known protocol starts with {first_bytes[:SHOWN_BYTES].hex(' ')}"
            if seen:
                cause = f"this looks like {seen.title}, which the port does not serve"
            log.warning("%s: closing (framing-error): %s", self._connection, cause)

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
        self.handshakes = Handshakes()
        self._proxies = settings.proxy_from or ()
        self._certificates = settings.tls_cert and Certificates(
            settings.tls_cert,
            settings.tls_key,
            settings.tls_client_ca,
            ciphers=settings.tls_ciphers,
        )

    def is_proxy(self, host: str) -> bool:
        return any(ip_address(host) in network for network in self._proxies)

    def create(
        self, connection: Connection, listener: Listener, on_ready: OnReady
    ) -> StreamFilter | None:
        """None for a connection that needs none."""
        proxied, context = self.is_proxy(connection.peer[0]), None
        if listener.transport == "tls":
            assert self._certificates
            context = self._certificates.context
        if not proxied and context is None and not listener.is_shared:
            return None
        return StreamFilter(
            connection,
            listener,
            on_ready,
            proxied=proxied,
            context=context,
            handshakes=self.handshakes,
        )

    def tick(self) -> None:
        if self._certificates:
            self._certificates.refresh()
