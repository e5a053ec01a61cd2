"""Measure the collector's durable lines a second, on loopback and the current folder's disk.

python -m bucketwheel.loadtest.benchmarks.collector [PARADIGM ...]
"""

import selectors
import socket
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.loadtest.launch import launch
from bucketwheel.server.collector import DATABASE_FILE
from bucketwheel.server.collector.database import ReadingsReader
from bucketwheel.server.collector.writer import Writer

LINE = b"temperature=21.5 humidity=40 battery=3.71\n"
OK = b"OK\n"
SECONDS = 1.5
ROUNDS = 3
PATIENCE_SECONDS = 10


def commit_milliseconds() -> float:
    times = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        writer = Writer(Path(folder, DATABASE_FILE))
        with writer.running():
            for _ in range(500):
                start = time.perf_counter()
                writer.append("m", [LINE])
                times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def lines_a_second(paradigm: str, devices: int, window: int) -> float:
    """Each device keeps `window` lines unanswered."""
    allow_connections(devices + 1000)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="."))).absolute()
        flags = ["--paradigm", paradigm, "--data-dir", str(folder), "--port", "{port}"]
        server = stack.enter_context(launch([sys.executable, "-m", "bucketwheel", "serve", *flags]))
        selector = stack.enter_context(selectors.DefaultSelector())
        peers = [stack.enter_context(_log_in(server.port, number)) for number in range(devices)]
        start = time.perf_counter()
        for peer in peers:
            selector.register(peer, selectors.EVENT_READ, peer)
            peer.sendall(LINE * window)
        acknowledged = 0
        while (elapsed := time.perf_counter() - start) < SECONDS:
            for key, _ in selector.select(PATIENCE_SECONDS):
                count = _read_acknowledgements(key.data)
                acknowledged += count
                key.data.sendall(LINE * count)
        with closing(ReadingsReader(folder / DATABASE_FILE)) as reader:
            if (stored := sum(1 for _ in reader.unread())) < acknowledged:
                raise RuntimeError(f"{acknowledged:,} lines were acknowledged, {stored:,} stored")
    return acknowledged / elapsed


def _log_in(port: int, number: int) -> socket.socket:
    peer = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    peer.sendall(b"HELLO meter-%d\n" % number)
    _read_acknowledgements(peer)
    return peer


def _read_acknowledgements(peer: socket.socket) -> int:
    replies = peer.recv(1 << 16)
    if not replies or replies.translate(None, OK):
        raise RuntimeError(f"the collector answered {replies[:100]!r}")
    return replies.count(b"\n")


def main() -> None:
    print(f"One commit takes {commit_milliseconds():.2f} ms")
    for paradigm in sys.argv[1:] or ["thread-pool"]:
        waiting, streaming = (
            statistics.median(lines_a_second(paradigm, *load) for _ in range(ROUNDS))
            for load in [(1000, 1), (1, 4000)]
        )
        print(f"{paradigm}: 1,000 that wait {waiting:,.0f}; one that does not {streaming:,.0f}")


if __name__ == "__main__":
    main()
