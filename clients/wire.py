"""One connection's bytes: frames in and out, through TLS if asked. No I/O and no clock.

TLS runs over memory buffers, so that both clients move only plain bytes on a non-blocking socket,
and can half-close.
"""

import ssl
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from bucketwheel.clients.errors import quote
from bucketwheel.clients.options import Options
from bucketwheel.fastcore import Framer, FrameStream, FramingError, Raw
from bucketwheel.fastcore.framers.framing import NativeFramer

MAX_DATAGRAM_BYTES = 65_507


class Wire:
    """The caller sends what `next_write` gives it, and feeds in what it receives."""

    def __init__(self, options: Options) -> None:
        self.frames = FrameStream(options.first_framing)
        self.outgoing = bytearray()
        self._datagram_sizes: deque[int] | None = deque() if options.udp else None
        self.ended = False  # The server will send no more.
        self.handshaking = options.tls is not None
        self._ended_cleanly = False
        self._tls: ssl.SSLObject | None = None
        if options.tls is not None:
            self._tls_in, self._tls_out = ssl.MemoryBIO(), ssl.MemoryBIO()
            name = options.server_hostname or options.host
            self._tls = options.tls.wrap_bio(self._tls_in, self._tls_out, server_hostname=name)
            self._decrypt(self._tls)

    def write(self, frame: bytes) -> None:
        data = self.frames.encode(frame)
        if self._datagram_sizes is not None:
            if not 0 < len(data) <= MAX_DATAGRAM_BYTES:
                raise ValueError(
                    f"a datagram must have 1 to {MAX_DATAGRAM_BYTES:,} bytes, not {len(data):,}"
                )
            self._datagram_sizes.append(len(data))
        if self._tls is None:
            self.outgoing += data
        else:
            self._tls.write(data)
            self.outgoing += self._tls_out.read()

    def next_write(self) -> bytearray:
        """All that is outgoing, or under UDP its first datagram."""
        return self.outgoing[: self._datagram_sizes[0]] if self._datagram_sizes else self.outgoing

    def mark_sent(self, count: int) -> None:
        del self.outgoing[:count]
        if count and self._datagram_sizes:
            self._datagram_sizes.popleft()

    def write_end(self) -> None:
        """Queue whatever must precede a half-close."""
        if self._tls is not None:
            with suppress(ssl.SSLWantReadError):
                self._tls.unwrap()
            self.outgoing += self._tls_out.read()

    def feed(self, chunk: bytes) -> None:
        """Take bytes from the socket; b"" is its end."""
        if not chunk:
            self.ended = True
            self._ended_cleanly |= self._tls is None  # Only TLS's own closing is authentic.
        elif self._tls is None:
            self.frames.feed(chunk)
        else:
            self._tls_in.write(chunk)
            self._decrypt(self._tls)

    def read(self) -> bytes | None:
        """The next whole frame, if there is one."""
        return self.frames.next_frame(self._ended_cleanly)

    def _decrypt(self, tls: ssl.SSLObject) -> None:
        with suppress(ssl.SSLWantReadError):
            if self.handshaking:
                tls.do_handshake()
                self.handshaking = False
            with suppress(ssl.SSLZeroReturnError):
                while data := tls.read(1 << 14):  # A TLS record's most.
                    self.frames.feed(data)
            self.ended = self._ended_cleanly = True
        self.outgoing += self._tls_out.read()


def check_frames(frames: Iterable[bytes], framer: Framer) -> None:
    """Refuse a frame that would arrive as two, since its second reply would pass for the next's.

    Only a built-in framer that adds markers can tell: others may describe the replies alone.
    """
    probe = FrameStream(framer)
    kind = type(framer)
    built_in = kind.split is NativeFramer.split and kind.encode is NativeFramer.encode
    adds_markers = built_in and framer.encode(b"") != b""
    for frame in frames:
        if not isinstance(frame, bytes):
            raise TypeError(f"a frame must be bytes, not {type(frame).__name__}")
        if adds_markers and not isinstance(frame, Raw):
            probe.feed(probe.encode(frame))
            try:
                whole = probe.next_frame() == frame
            except FramingError as error:
                raise ValueError(f"cannot send {quote(frame)}: {error}") from None
            if not whole:
                raise ValueError(
                    f"cannot send {quote(frame)}: it holds a marker that {kind.__name__} adds "
                    "itself, such as a line ending; leave that out"
                )
