"""What a server costs while its connections are open and silent: memory, threads and processor."""

import socket
from contextlib import ExitStack

import psutil

from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.loadtest.benchmarks.contenders import Contender
from bucketwheel.loadtest.benchmarks.results import Footprint
from bucketwheel.loadtest.benchmarks.rounds import (
    TURN_SECONDS,
    Pace,
    cpu_share,
    goes_quiet,
    started,
)

CONNECTIONS = 2000
IDLE_SECONDS = 1.0
LINE = b"temperature=21.5\n"


def measure_footprint(contender: Contender, pace: Pace) -> Footprint:
    allow_connections(CONNECTIONS + 1000)
    with ExitStack() as sockets, started(contender.command("echo")) as server:

        def connect() -> None:
            address = ("127.0.0.1", server.port)
            device = sockets.enter_context(socket.create_connection(address, TURN_SECONDS))
            device.sendall(LINE)
            with device.makefile("rb") as replies:
                if (reply := replies.readline()) != LINE:
                    raise RuntimeError(f"{contender.label} answered {LINE!r} with {reply!r}")

        connect()  # What is set up on first use belongs to the server, not to a connection.
        goes_quiet(server)
        empty = server.memory()
        for _ in range(CONNECTIONS):
            connect()
        goes_quiet(server)
        return Footprint(
            empty_bytes=empty,
            idle_cpu_share=round(cpu_share(server, IDLE_SECONDS * pace.scale), 6),
            bytes_per_connection=round((server.memory() - empty) / CONNECTIONS),
            threads=psutil.Process(server.process.pid).num_threads(),
        )
