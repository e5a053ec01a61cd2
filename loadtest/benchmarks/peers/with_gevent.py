"""A greenlet for each connection. Patching makes the blocking handler's wait cooperative."""
# ruff: noqa: E402

from gevent import monkey

monkey.patch_all()

import socket
from contextlib import suppress
from typing import Any

from gevent.server import StreamServer

from bucketwheel.loadtest.benchmarks import peers

handler = peers.chosen_handler()


def converse(connection: socket.socket, address: object) -> None:
    with suppress(OSError), connection.makefile("rb") as lines:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for line in lines:
            connection.sendall(handler(line[:-1]) + b"\n")


context = peers.tls_context()
tls: dict[str, Any] = {"ssl_context": context} if context else {}
server = StreamServer((peers.HOST, peers.chosen_port()), converse, backlog=peers.BACKLOG, **tls)
server.serve_forever()
