"""A server running in the test's own process, with the peers that the test connects to it."""

import socket
import threading
import time

from bucketwheel.server import Server
from support.certificates import client_context
from support.peer import DatagramPeer, Peer, TlsPeer
from support.waiting import GLANCE, PATIENCE

PARADIGMS = ["thread-pool", "thread-per-connection", "thread-per-object", "thread-per-request"]


def server_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("bucketwheel")}


class Harness:
    def __init__(self, app, **settings):
        self.server = Server(app, **{"port": 0, "drain_timeout": PATIENCE, **settings})
        self.server.start()
        self._port = self.server.port
        self._served = app
        self._peers = []
        self._stopped = False

    def connect(self):
        """Over TLS, if the server has a certificate."""
        return self.connect_tls() if self.server.settings.tls_cert else self.connect_plain()

    def connect_to(self, listener, host="127.0.0.1"):
        """To the listener with this number, by its transport."""
        transport, port = self._served[listener].transport, self.server.ports[listener]
        if transport == "tls":
            return self.connect_tls(port=port)
        peer = (DatagramPeer if transport == "udp" else Peer)(port, host)
        self._peers.append(peer)
        return peer

    def connect_plain(self, host="127.0.0.1"):
        peer = Peer(self._port, host)
        self._peers.append(peer)
        return peer  # Not _peers[-1]: tests connect from several threads at once.

    def connect_tls(self, context=None, header=b"", port=None):
        peer = TlsPeer(port or self._port, context or client_context(), header)
        self._peers.append(peer)
        return peer  # Not _peers[-1]: tests connect from several threads at once.

    def log_in(self, name):
        """Connect to an app made by support.apps.app_with_login."""
        peer = self.connect()
        assert peer.ask(name.encode()) == b"OK"
        return peer

    def refuses_connections(self):
        """The kernel drops a SYN that meets the listener's close, and resends it only after 1 s."""
        try:
            socket.create_connection(("127.0.0.1", self._port), GLANCE).close()
        except OSError as error:
            return isinstance(error, ConnectionError)
        return False

    def statistics(self):
        return self.server.statistics()

    def expect(self, **wanted):
        """Wait until the statistics have these values."""
        deadline = time.monotonic() + PATIENCE
        while True:
            statistics = self.statistics()
            seen = {name: getattr(statistics, name) for name in wanted}
            if seen == wanted:
                return
            assert time.monotonic() < deadline, f"wanted {wanted}, but have {statistics}"
            time.sleep(0.001)

    def request_stop(self):
        self.server.request_stop()

    def wait(self):
        """Wait for the server to stop, and return whether it drained."""
        self._stopped = True
        return self.server.wait()

    def close(self):
        """Close the peers, then stop the server, which must have nothing left that it cannot do."""
        for peer in self._peers:
            peer.close()
        if not self._stopped:
            if not self.server.is_stopping:  # A second request would abandon the drain.
                self.request_stop()
            assert self.wait(), f"the server did not drain: {self.statistics()}"
