"""How long an established device waits while thousands of TLS handshakes arrive at once.

The newcomers run in a process of their own, so that their work does not delay the device's timing.
"""

import multiprocessing
import selectors
import socket
import ssl
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from bucketwheel.loadtest.benchmarks.results import Round
from bucketwheel.loadtest.tls import TlsClient

LINE = b"hello\n"
PAUSE_SECONDS = 0.005  # Between the established device's lines.
PATIENCE_SECONDS = 30


def measure_storm(port: int, newcomers: int) -> Round:
    """The rate is of finished handshakes, and `p99` is the device's worst reply."""
    with (
        socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS) as plain,
        _context().wrap_socket(plain) as device,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        storm = pool.submit(_connect_all, port, newcomers)
        waits, wrong = {}, 0  # By when each began.
        while not storm.done():
            start = time.monotonic()
            device.sendall(LINE)
            wrong += device.recv(100) != LINE
            waits[start] = time.monotonic() - start
            time.sleep(PAUSE_SECONDS)
    began, ended, answered = storm.result()
    worst = max(wait for start, wait in waits.items() if began <= start + wait and start <= ended)
    errors = {"wrong": wrong, "unanswered": newcomers - answered}
    return Round(
        rate=round(answered / (ended - began)),
        p99=round(worst, 7),
        errors={kind: count for kind, count in errors.items() if count},
    )


def _connect_all(port: int, count: int) -> tuple[float, float, int]:
    """Returns when the first connected and the last was answered, and how many got their echo."""
    context = _context()
    clients = [TlsClient(context) for _ in range(count)]  # Each makes its hello now.
    answered, start = 0, time.monotonic()
    with ExitStack() as sockets, selectors.DefaultSelector() as selector:
        for client in clients:
            each = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.write(LINE)
            each.sendall(client.outgoing())
            selector.register(each, selectors.EVENT_READ, (each, client))
        while selector.get_map() and (ready := selector.select(PATIENCE_SECONDS)):
            for key, _ in ready:
                each, client = key.data
                records = each.recv(1 << 16)
                if (reply := client.feed(records)) or not records:
                    answered += reply == LINE
                    selector.unregister(each)
                else:
                    each.sendall(client.outgoing())
        return start, time.monotonic(), answered


def _context() -> ssl.SSLContext:
    """It checks no certificate, so that the newcomers cost less than the server does."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
