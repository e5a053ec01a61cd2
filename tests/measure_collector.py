"""Measure the collector's durable lines a second, on loopback. pytest does not run this.

.venv/bin/python tests/measure_collector.py [PARADIGM ...]
"""

import resource
import selectors
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from bucketwheel.server.collector import DATABASE_FILE
from bucketwheel.server.collector.writer import Writer
from support.collector import logged_in, stored
from support.process import serving
from support.waiting import PATIENCE

LINE = b"temperature=21.5 humidity=40 battery=3.71\n"
OK = b"OK\n"
SECONDS = 1.5
ROUNDS = 3


def commit_milliseconds():
    times = []
    with tempfile.TemporaryDirectory(dir=".") as folder:
        writer = Writer(Path(folder, DATABASE_FILE))
        with writer.running():
            for _ in range(500):
                start = time.perf_counter()
                writer.append("m", [LINE])
                times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def lines_a_second(paradigm, devices, window):
    """Each device keeps `window` lines unanswered."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="."))).absolute()
        server = stack.enter_context(serving("--paradigm", paradigm, "--data-dir", ".", cwd=folder))
        selector = stack.enter_context(selectors.DefaultSelector())
        peers = [stack.enter_context(logged_in(server.port, n))[0] for n in range(devices)]
        start = time.perf_counter()
        for peer in peers:
            selector.register(peer, selectors.EVENT_READ)
            peer.sendall(LINE * window)
        acknowledged = 0
        while (elapsed := time.perf_counter() - start) < SECONDS:
            for key, _ in selector.select(PATIENCE):
                replies = key.fileobj.recv(1 << 16)
                assert replies and not replies.translate(None, OK), replies
                acknowledged += replies.count(b"\n")
                key.fileobj.sendall(LINE * replies.count(b"\n"))
        assert len(stored(folder)) >= acknowledged
    return acknowledged / elapsed


most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
print(f"One commit takes {commit_milliseconds():.2f} ms")
for paradigm in sys.argv[1:] or ["thread-pool"]:
    waiting, streaming = (
        statistics.median(lines_a_second(paradigm, *load) for _ in range(ROUNDS))
        for load in [(1000, 1), (1, 4000)]
    )
    print(f"{paradigm}: 1,000 that wait {waiting:,.0f}; one that does not {streaming:,.0f}")
