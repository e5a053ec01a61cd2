"""The client's side of TLS, for the load generator. No I/O: bytes go in, and bytes come out."""

import ssl
from contextlib import suppress


class TlsClient:
    def __init__(self, context: ssl.SSLContext) -> None:
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, server_hostname="localhost")
        self._unsent = bytearray()
        self._handshaking = True
        self.feed(b"")

    def write(self, plain: bytes) -> None:
        self._unsent += plain

    def outgoing(self) -> bytes:
        if self._unsent and not self._handshaking:
            self._tls.write(self._unsent)
            self._unsent.clear()
        return self._out.read()

    def feed(self, records: bytes) -> bytes:
        """Return what the records complete, or raise ssl.SSLError."""
        self._in.write(records)
        parts = []
        with suppress(ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            if self._handshaking:
                self._tls.do_handshake()
                self._handshaking = False
            while self._in.pending and (part := self._tls.read(1 << 14)):  # A record's most.
                parts.append(part)
        return b"".join(parts)
