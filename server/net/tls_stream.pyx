"""The server's side of one TLS connection, over memory buffers. No I/O, and one thread at a time.

Each direction closes by itself, so a device can send close_notify and still get its replies.
"""

import ssl

cimport cython

cdef enum:
    # A record's most. A memory buffer never shrinks, so it is given no more than this at once.
    RECORD_BYTES = 1 << 14
    HEADER_BYTES = 5  # A record starts with its type, version (2) and length (2).


@cython.final
@cython.binding(False)  # Which makes its methods quicker to call.
cdef class TlsStream:
    cdef readonly bint established
    cdef readonly bint ended  # The peer has sent close_notify.
    cdef readonly Py_ssize_t unfinished  # Bytes of the record that has only partly arrived.
    cdef Py_ssize_t record_length  # Of that record, as far as its header has arrived.
    cdef object tls, from_peer, to_peer

    def __init__(self, context):
        self.from_peer, self.to_peer = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self.from_peer, self.to_peer, server_side=True)

    @property
    def certificate(self):
        return self.tls.getpeercert()

    def decrypt(self, bytes data not None, list texts not None):
        """Append the text of each record that data completes, and raise SSLError at a bad one."""
        cdef Py_ssize_t start = 0
        while start < len(data) and not self.ended:
            try:
                self.decrypt_piece(piece_of(data, start), texts)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self.ended = True
            start += RECORD_BYTES

    def encrypt(self, bytes text not None, bint last):
        """Return the records for text, and after the last text, close_notify."""
        cdef list records = []
        cdef Py_ssize_t start = 0
        while start < len(text):
            if start:
                records.append(self.to_peer.read())
            self.tls.write(piece_of(text, start))
            start += RECORD_BYTES
        if last:
            try:
                self.tls.unwrap()
            except ssl.SSLWantReadError:  # It would like to wait for the peer's.
                pass
        records.append(self.to_peer.read())
        return b"".join(records)

    def take_output(self):
        """What TLS itself has to say: its part of the handshake, or an alert."""
        return self.to_peer.read()

    cdef int decrypt_piece(self, bytes piece, list texts) except -1:
        cdef Py_ssize_t most = min(self.unfinished + len(piece), RECORD_BYTES)
        self.from_peer.write(piece)
        if not self.established:
            self.tls.do_handshake()
            self.established = True
            piece = piece[len(piece) - self.from_peer.pending:]
        self.follow_records(piece, len(piece))
        # Not "until it raises": each call gives up the GIL, which can be slow to get back.
        while not self.ended and self.from_peer.pending:
            text = self.tls.read(most)
            self.ended = not text
            texts.append(text)
        return 0

    cdef void follow_records(self, const unsigned char* data, Py_ssize_t size) noexcept:
        """OpenSSL does not say whether it holds part of a record, which may hold whole frames."""
        cdef Py_ssize_t step, at = 0
        while at < size:
            step = 1
            if self.unfinished >= HEADER_BYTES:
                step = min(HEADER_BYTES + self.record_length - self.unfinished, size - at)
            elif self.unfinished >= HEADER_BYTES - 2:
                self.record_length = self.record_length << 8 | data[at]
            at += step
            self.unfinished += step
            if self.unfinished == HEADER_BYTES + self.record_length:
                self.unfinished = self.record_length = 0


cdef inline bytes piece_of(bytes data, Py_ssize_t start):
    return data if len(data) <= RECORD_BYTES else data[start:start + RECORD_BYTES]
