"""Replies and connections a second, over TCP and TLS, alone and beside a computing handler.

Run `python tests/measure_tls.py`. Each of 100 devices has one echo request in flight, on loopback.
"""

import tempfile
import time
from contextlib import closing
from pathlib import Path

from support.certificates import client_context, write_server_files
from support.peer import Peer, TlsPeer
from support.process import serving

DEVICES = 100
SECONDS = 1.5
APP = f"""
import time
from bucketwheel.server import App

app = App()

@app.message
def message(device, frame):
    if frame == b"compute":
        end = time.monotonic() + {SECONDS} + 0.5
        while time.monotonic() < end:
            pass
    return frame
"""


def a_second(step):
    """Repeat step, which returns how many things it did."""
    start, done = time.monotonic(), 0
    while time.monotonic() - start < SECONDS:
        done += step()
    return done / (time.monotonic() - start)


def measure(folder, name, flags, connect):
    def replies():
        for peer in peers:
            peer.send_lines(b"reading")
        return sum(peer.read_line() == b"reading" for peer in peers)

    def connections():
        with closing(connect(server.port)) as peer:
            return peer.ask(b"reading") == b"reading"

    with serving("echo.py", *flags, cwd=folder) as server:
        busy, *peers = (connect(server.port) for _ in range(DEVICES + 1))
        for step in replies, connections:
            alone = a_second(step)
            busy.send_lines(b"compute")
            beside = a_second(step)
            print(f"{name} {step.__name__}: {alone:,.0f} alone, {beside:,.0f} beside computing")
            busy.read_line()
        for peer in busy, *peers:
            peer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "echo.py").write_text(APP)
        files = write_server_files(Path(folder))
        measure(folder, "TCP", [], Peer)
        flags = ["--tls-cert", files["tls_cert"], "--tls-key", files["tls_key"]]
        measure(folder, "TLS", flags, lambda port: TlsPeer(port, client_context()))
