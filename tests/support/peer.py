"""The device's end of one connection: a bare socket that shares no code with the product."""

import contextlib
import select
import socket
import struct
import threading

from support.waiting import GLANCE, PATIENCE


def lines(frames):
    return b"".join(frame + b"\n" for frame in frames)


def numbered(count, size=0):
    """Distinct frames, padded to size bytes."""
    return [(b"%d" % number).ljust(size, b".") for number in range(count)]


class Peer:
    def __init__(self, port):
        self._socket = socket.socket()
        # Fixed, so that the kernel does not grow it to hide a peer that has stopped reading.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(PATIENCE)
        try:
            self._socket.connect(("127.0.0.1", port))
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
