"""A scripted server on loopback, for the faults that the real one does not make."""

import socket
import threading
from contextlib import contextmanager, suppress


class MockServer:
    """Runs script(peer) on a thread for each connection, and closes it afterwards."""

    def __init__(self, script, tls=None):
        self._script = script
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._acceptor = threading.Thread(target=self._accept)
        self._threads = []
        self._stopping = False
        self.port = self._listener.getsockname()[1]
        self.peers = []

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._stopping = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self._listener.close()
        for peer in self.peers:
            with suppress(OSError):
                peer.socket.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()

    @property
    def lines(self):
        """The lines read so far, as a list for each connection."""
        return [peer.lines for peer in self.peers]

    def _accept(self):
        while True:
            sock, _ = self._listener.accept()
            if self._stopping:
                sock.close()
                return
            if self._tls:
                sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
            self.peers.append(MockPeer(sock, len(self.peers)))
            self._threads.append(threading.Thread(target=self._serve, args=[self.peers[-1]]))
            self._threads[-1].start()

    def _serve(self, peer):
        with suppress(OSError), peer.socket, peer.file:
            self._script(peer)
        peer.closed.set()


class MockPeer:
    """The server's end of the connection with this number. Iterating reads its lines."""

    def __init__(self, sock, number):
        self.socket = sock
        self.number = number
        self.file = sock.makefile("rb")
        self.lines = []
        self.closed = threading.Event()

    def __iter__(self):
        for line in self.file:
            self.lines.append(line.removesuffix(b"\n"))
            yield self.lines[-1]

    def read(self):
        return next(iter(self), None)

    def write(self, line):
        self.socket.sendall(line + b"\n")


def answering(answer):
    """A script that accepts any HELLO and replies answer(line) to the rest; None is silence."""

    def script(peer):
        for line in peer:
            reply = b"OK" if line.startswith(b"HELLO ") else answer(line)
            if reply is not None:
                peer.write(reply)

    return script


@contextmanager
def refusing_port():
    """A port that nobody listens on, and that nobody else can take meanwhile."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]
