"""The standard library's server: a thread for each connection."""

import socketserver
from contextlib import suppress

from bucketwheel.loadtest.benchmarks import peers

handler = peers.chosen_handler()


class Lines(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):
            for line in self.rfile:
                self.wfile.write(handler(line[:-1]) + b"\n")


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = peers.BACKLOG


with Server((peers.HOST, peers.chosen_port()), Lines) as server:
    if context := peers.tls_context():
        # The handshake then runs on the connection's thread, at its first read.
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    server.serve_forever()
