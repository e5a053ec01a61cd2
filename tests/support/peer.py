"""The device's end of one connection: a bare socket that shares no code with the product."""

import contextlib
import select
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor

from support.waiting import GLANCE, PATIENCE


def lines(frames):
    return b"".join(frame + b"\n" for frame in frames)


def numbered(count, size=0):
    """Distinct frames, padded to size bytes."""
    return [(b"%d" % number).ljust(size, b".") for number in range(count)]


# More than the kernel holds for a socket that is not being read.
UPLOAD = numbered(128, size=16 << 10)


@contextlib.contextmanager
def uploading(peer, frames):
    """Send the frames and half-close, on another thread. The block ends when that is done."""
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(lambda: (peer.send_lines(*frames), peer.half_close()))
        yield
        upload.result()


class Peer:
    def __init__(self, port, host="127.0.0.1"):
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        # Fixed, so that the kernel does not grow it to hide a peer that has stopped reading.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(PATIENCE)
        try:
            self._socket.connect((host, port))
        except OSError:
            self._socket.close()
            raise
        self.address = self._socket.getsockname()
        self._received = bytearray()
        self._sender = None

    def send(self, data):
        self._socket.sendall(data)

    def send_lines(self, *frames):
        self.send(lines(frames))

    def send_in_background(self, data):
        """Send more than the server will take for now, after any earlier such data."""
        earlier = self._sender

        def send():
            if earlier:
                earlier.join()
            with contextlib.suppress(OSError):  # The test sees this as missing replies.
                self.send(data)

        self._sender = threading.Thread(target=send, daemon=True)
        self._sender.start()

    def ask(self, frame):
        self.send_lines(frame)
        return self.read_line()

    def read(self, size):
        while len(self._received) < size:
            self._receive_more()
        data = bytes(self._received[:size])
        del self._received[:size]
        return data

    def read_line(self):
        while (end := self._received.find(b"\n")) < 0:
            self._receive_more()
        return self.read(end + 1)[:-1]

    def read_lines(self, count):
        return [self.read_line() for _ in range(count)]

    def read_to_end(self):
        """Everything up to the server's clean close. A reset raises."""
        while self._receive():
            pass
        return self.read(len(self._received))

    def hears_nothing(self):
        """Whether neither data nor a close arrives in the next moment."""
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not self._received and not poll.poll(GLANCE * 1000)

    def half_close(self):
        self._socket.shutdown(socket.SHUT_WR)

    def finish(self):
        """Half-close, and return the rest of what the server sends."""
        self.half_close()
        return self.read_to_end()

    def reset(self):
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()

    def close(self):
        if self._sender and self._sender.is_alive():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._sender.join()
        self._socket.close()

    def _receive(self):
        chunk = self._socket.recv(1 << 18)
        self._received += chunk
        return chunk

    def _receive_more(self):
        assert self._receive(), f"the server closed after {bytes(self._received[-80:])!r}"


class DatagramPeer:
    def __init__(self, port, host="127.0.0.1"):
        self._socket = socket.socket(
            socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM
        )
        self._socket.connect((host, port))
        self.address = self._socket.getsockname()[:2]

    def send(self, datagram):
        self._socket.send(datagram)

    def read(self, timeout=PATIENCE):
        self._socket.settimeout(timeout)
        return self._socket.recv(1 << 16)

    def ask(self, datagram):
        self.send(datagram)
        return self.read()

    def hears_nothing(self):
        try:
            self.read(GLANCE)
        except TimeoutError:
            return True
        return False

    def close(self):
        self._socket.close()


class TlsPeer(Peer):
    """The same over TLS, through memory buffers, since an SSLSocket cannot half-close."""

    def __init__(self, port, context, header=b""):
        super().__init__(port)
        self.got_close_notify = False
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname="localhost")
        self._lock = threading.Lock()  # A background sender shares the TLS state.
        try:
            self._shake_hands(header)
        except OSError:
            self._socket.close()
            raise

    @property
    def server_certificate(self):
        return self._tls.getpeercert()

    def encrypt(self, data):
        with self._lock:
            self._tls.write(data)
            return self._outgoing.read()

    def send(self, data):
        self.send_raw(self.encrypt(data))

    def send_raw(self, data):
        self._socket.sendall(data)

    def half_close(self, notify=True):
        if notify:
            self.send_raw(self._close_notify())
        with contextlib.suppress(OSError):  # close_notify may have made the server close already.
            super().half_close()

    def reset(self):
        self._tls = None
        super().reset()

    def close(self):
        if self._tls and not (self._sender and self._sender.is_alive()):
            with contextlib.suppress(OSError):
                self._socket.setblocking(False)
                self._socket.send(self._close_notify())
        super().close()

    def _close_notify(self):
        with self._lock:
            with contextlib.suppress(ssl.SSLWantReadError):
                self._tls.unwrap()
            return self._outgoing.read()

    def _shake_hands(self, header):
        while True:
            try:
                self._tls.do_handshake()
                return self.send_raw(self._outgoing.read())
            except ssl.SSLWantReadError:
                self.send_raw(header + self._outgoing.read())
                header = b""
            if not (chunk := self._socket.recv(1 << 16)):
                raise ConnectionError("the server closed during the handshake")
            self._incoming.write(chunk)

    def _receive(self):
        before = len(self._received)
        while not self._decrypt() and len(self._received) == before:
            if not (chunk := self._socket.recv(1 << 18)):
                break
            with self._lock:
                self._incoming.write(chunk)
        return len(self._received) > before

    def _decrypt(self):
        """Take in every whole record, and return whether the server has said that it is done."""
        with self._lock, contextlib.suppress(ssl.SSLWantReadError):
            with contextlib.suppress(ssl.SSLZeroReturnError):
                while text := self._tls.read(1 << 14):
                    self._received += text
            self.got_close_notify = True
        return self.got_close_notify
