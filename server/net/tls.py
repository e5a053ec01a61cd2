"""The server's side of one TLS connection, over memory buffers. No I/O, and one thread at a time.

Each direction closes by itself, so a device can send close_notify and still get its replies.
"""

import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# A record's most. A memory buffer never shrinks, so it is given no more than this at once.
RECORD_BYTES = 1 << 14
HEADER_BYTES = 5  # A record starts with its type, version (2) and length (2).


class TlsStream:
    def __init__(self, context: ssl.SSLContext) -> None:
        self.established = False
        self.ended = False  # The peer has sent close_notify.
        self.unfinished = bytearray()  # A copy of the record that has only partly arrived.
        self._from_peer, self._to_peer = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._from_peer, self._to_peer, server_side=True)

    @property
    def certificate(self) -> dict[str, Any] | None:
        return self._tls.getpeercert()

    def decrypt(self, data: bytes) -> Iterator[bytes]:
        """Yield the text of each record that data completes, then raise SSLError at a bad one."""
        for start in range(0, len(data), RECORD_BYTES):
            if self.ended:
                return
            piece = data[start : start + RECORD_BYTES]
            self._from_peer.write(piece)
            try:
                if not self.established:
                    self._tls.do_handshake()
                    self.established = True
                    piece = piece[len(piece) - self._from_peer.pending :]
                self._follow_records(piece)
                # Not "until it raises": each call gives up the GIL, which can be slow to get back.
                while self._from_peer.pending and not self.ended:
                    text = self._tls.read(RECORD_BYTES)
                    self.ended = not text
                    yield text
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self.ended = True

    def encrypt(self, text: bytes, last: bool) -> bytes:
        """Return the records for text, and after the last text, close_notify."""
        records = []
        for start in range(0, len(text), RECORD_BYTES):
            self._tls.write(text[start : start + RECORD_BYTES])
            records.append(self._to_peer.read())
        if last:
            with suppress(ssl.SSLWantReadError):  # It would like to wait for the peer's.
                self._tls.unwrap()
        return b"".join([*records, self.take_output()])

    def take_output(self) -> bytes:
        """What TLS itself has to say: its part of the handshake, or an alert."""
        return self._to_peer.read()

    def _follow_records(self, data: bytes) -> None:
        """OpenSSL does not say whether it holds part of a record, which may hold whole frames."""
        self.unfinished += data
        while len(self.unfinished) >= (size := HEADER_BYTES + int.from_bytes(self.unfinished[3:5])):
            del self.unfinished[:size]


def describe(error: ssl.SSLError) -> str:
    """OpenSSL's reason in plain words."""
    reason = (getattr(error, "reason", None) or "").lower().replace("_", " ")
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{reason}: {error.verify_message}"
    if reason in ("wrong version number", "http request"):
        return f"{reason} (it does not seem to speak TLS)"
    return reason or str(error)
