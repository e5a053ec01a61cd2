"""Draw docs/images/trace-*.svg, from a real trace of the same traffic under each paradigm.

Run it from the top of the repository: .venv/bin/python docs/trace_pictures.py
"""

import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bucketwheel.clients.admin import AdminClient, Json
from bucketwheel.clients.lanes import draw_lanes
from bucketwheel.server import Accept, App, Device, Server

IMAGES = Path(__file__).parent / "images"
SECONDS = 0.4
# The pool has fewer threads than there are devices, so that some of them wait.
THREADS = {
    "thread-pool": 2,
    "thread-per-connection": None,
    "thread-per-object": None,
    "thread-per-request": None,
}
# When each frame is sent, and how long its handler takes, in milliseconds. None is a reconnect.
TRAFFIC: dict[str, list[tuple[int, int | None]]] = {
    "meter-a": [(20, 55), (135, 45), (215, None), (275, 60)],
    "meter-b": [(30, 70), (115, 50), (260, 45)],
    "meter-c": [(45, 45), (170, 60)],
    "meter-d": [(60, 50), (290, 55)],
}

app = App()
app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))


@app.message
def work(device: Device, frame: bytes) -> bytes:
    time.sleep(int(frame) / 1000)
    return b"OK"


def ask(peer: socket.socket, text: object) -> None:
    peer.sendall(f"{text}\n".encode())
    peer.recv(100)


def log_in(port: int, name: str) -> socket.socket:
    peer = socket.create_connection(("127.0.0.1", port), timeout=5)
    ask(peer, name)
    return peer


def play(port: int, name: str, peer: socket.socket, start: float) -> socket.socket:
    for at, takes in TRAFFIC[name]:
        time.sleep(max(start + at / 1000 - time.monotonic(), 0))
        if takes is None:
            peer.close()
            peer = log_in(port, name)
        else:
            ask(peer, takes)
    return peer


def record(paradigm: str) -> Json:
    threads = THREADS[paradigm]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(app, port=0, data_dir=folder, paradigm=paradigm, threads=threads) as server,
        ThreadPoolExecutor(len(TRAFFIC)) as pool,
    ):
        peers = {name: log_in(server.port, name) for name in TRAFFIC}
        start = time.monotonic()
        devices = [pool.submit(play, server.port, *each, start) for each in peers.items()]
        trace = AdminClient(folder).trace(seconds=SECONDS)
        for device in devices:
            device.result().close()
    return trace


if __name__ == "__main__":
    for paradigm in THREADS:
        opening, rest = draw_lanes(record(paradigm), width=760).split("\n", 1)
        # As a file it has no page to take its colours from.
        opening = opening.replace("<svg ", '<svg color="#1f2933" ')
        background = '<rect width="100%" height="100%" rx="6" fill="#fff"/>'
        (IMAGES / f"trace-{paradigm}.svg").write_text(f"{opening}\n{background}\n{rest}\n")
