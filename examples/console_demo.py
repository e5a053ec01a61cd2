"""A server, simulated trackers and meters, and the console, until Ctrl-C. `make demo` runs this.

This file is also the meters' app. Its data and log go to a temporary folder, and arguments go to
`bucketwheel console`.
"""

import logging
import math
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

from bucketwheel.clients import BlockingClient, ClientError, Commands, Login
from bucketwheel.server import Accept, App, Connection, Device, Listener, Reading, Reject, Server
from bucketwheel.server.protocols import teltonika

METERS, TRACKERS = 40, 20
REPORT_SECONDS = 0.5

app = App()
app.name = "meters"


@app.login
def hello(connection: Connection, frame: bytes) -> Accept | Reject:
    id = frame.decode(errors="replace").removeprefix("HELLO ")
    return Accept(id, reply=b"OK") if id.startswith("meter-") else Reject(reply=b"ERR no meter")


@app.message
def report(device: Device, frame: bytes) -> bytes | None:
    if frame.startswith(b"ACK"):  # An answer that no command waited for.
        return None
    for pair in frame.decode().split():
        float(pair.partition("=")[2])  # A garbled line raises, and is kept as a failed frame.
    time.sleep(random.uniform(0.005, 0.04))  # As a call to another service would.
    app.readings.put(Reading(device.id, frame, kind="line"))
    return b"OK"


@app.job
def set_tariff(device: Device, tariff: Literal["day", "night"], cents: int = 30) -> str:
    """Tell each meter its tariff, and wait for it to confirm."""
    command = f"TARIFF {tariff} {cents}".encode()
    return device.ask(command, match=lambda frame: frame.startswith(b"ACK")).decode()


def meter(port: int, id: str) -> BlockingClient:
    """It answers any command with ACK and the command."""
    commands = Commands(lambda frame: frame != b"OK", lambda frame: b"ACK " + frame)
    return BlockingClient("127.0.0.1", port, login=Login.hello(id), commands=commands)


def keep_reporting(port: int, number: int, stopping: threading.Event) -> None:
    energy = random.uniform(1000, 9000)
    with suppress(ClientError), meter(port, f"meter-{number:02}") as client:
        while not stopping.is_set():
            power = 2 + math.sin(time.time() / 15 + number) + random.gauss(0, 0.08)
            energy += power * REPORT_SECONDS / 3600
            line = f"kw={power:.2f} volts={random.gauss(230, 1):.1f} kwh={energy:.4f}"
            client.request(line.encode())
            client.listen(random.uniform(0, 2 * REPORT_SECONDS))


def misbehave(port: int) -> None:
    """Two garbled lines, and a login that is refused."""
    for id, line in ("meter-98", b"kw=1.9 volts=2#0.4"), ("meter-99", b"kw=\xff\xfe"):
        with suppress(ClientError), meter(port, id) as client:
            client.send(line, silent=True)
    with suppress(ClientError), meter(port, "toaster"):
        pass


@contextmanager
def running(*arguments: str, is_quiet: bool = False) -> Iterator[subprocess.Popen[bytes]]:
    # In a session of its own, so that Ctrl-C reaches only this process, which ends each in turn.
    command = [sys.executable, "-m", "bucketwheel", *arguments]
    output = subprocess.DEVNULL if is_quiet else None
    with subprocess.Popen(command, stdout=output, start_new_session=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def main(arguments: list[str]) -> None:
    with suppress(KeyboardInterrupt), ExitStack() as started:
        folder = started.enter_context(tempfile.TemporaryDirectory(prefix="bucketwheel-demo-"))
        logging.basicConfig(filename=f"{folder}/server.log", level=logging.INFO)
        listeners = [Listener(app, port=0), Listener(teltonika.app(), port=0)]
        server = started.enter_context(Server(listeners, data_dir=folder, threads=6))
        meters_port, trackers_port = server.ports
        stopping = threading.Event()
        started.callback(stopping.set)
        for number in range(1, METERS + 1):
            work = meters_port, number, stopping
            threading.Thread(target=keep_reporting, args=work, daemon=True).start()
        misbehave(meters_port)
        fleet = f"--port={trackers_port}", f"--devices={TRACKERS}", "--seconds=7d"
        started.enter_context(running("simulate", "--protocol=teltonika", *fleet, is_quiet=True))
        first_meters = [f"meter-{number:02}" for number in range(1, 11)]
        server.jobs.submit("set_tariff", {"tariff": "day"}, ids=first_meters)
        print(f"{METERS} meters and {TRACKERS} trackers are reporting. Two frames fail on purpose.")
        print(f"Other commands reach the server with --data-dir {folder}")
        print("Ctrl-C stops it all.", flush=True)
        console = started.enter_context(running("console", f"--data-dir={folder}", *arguments))
        sys.exit(console.wait())


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    main(sys.argv[1:])
