"""Twisted's LineReceiver. A handler that is known to block is sent to a thread."""
# mypy: allow-untyped-calls

from pathlib import Path
from typing import Any

from twisted.internet import protocol, ssl, threads
from twisted.internet import reactor as default_reactor
from twisted.protocols.basic import LineReceiver

from bucketwheel.loadtest.benchmarks import handlers, peers

handler = peers.chosen_handler()
reactor: Any = default_reactor  # The module replaces itself with the reactor when imported.


class Lines(LineReceiver):
    delimiter = b"\n"
    transport: Any

    def connectionMade(self) -> None:
        self.transport.setTcpNoDelay(True)

    def lineReceived(self, line: bytes) -> None:
        if handler is handlers.block:
            # In order only because that load keeps one line in flight on each connection.
            threads.deferToThread(handler, line).addCallback(self.sendLine)
        else:
            self.sendLine(handler(line))


factory = protocol.Factory.forProtocol(Lines)
if pem := peers.chosen_pem():
    options = ssl.PrivateCertificate.loadPEM(Path(pem).read_bytes()).options()
    reactor.listenSSL(peers.chosen_port(), factory, options, peers.BACKLOG, peers.HOST)
else:
    reactor.listenTCP(peers.chosen_port(), factory, peers.BACKLOG, peers.HOST)
reactor.suggestThreadPoolSize(peers.THREADS)
reactor.run()
