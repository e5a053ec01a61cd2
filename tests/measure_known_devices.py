"""Time the start, and questions, with no known device and with a million.

.venv/bin/python tests/measure_known_devices.py [COUNT] [FLAGS OF serve...]
"""

import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from bucketwheel.clients.admin import AdminClient, NoServer
from bucketwheel.server.known.records import DeviceRecord
from bucketwheel.server.known.store import DeviceStore

ROUNDS = 5
BATCH = 10_000
COMMAND = [sys.executable, "-m", "bucketwheel"]


def fill(folder, count):
    """One in a thousand has been silent for a day."""
    folder.mkdir()
    now = time.time()
    with closing(DeviceStore(folder / "devices.db", is_shared=False, needs_seeding=False)) as store:
        for first in range(0, count, BATCH):
            records = []
            for number in range(first, min(first + BATCH, count)):
                seen = now - (0 if number % 1000 else 86400)
                who = f"meter-{number:07}", "collector", None, "203.0.113.7:40000"
                records.append(DeviceRecord(*who, seen, seen, "eof", seen))
            store.write(records)


@contextmanager
def serving(folder, flags):
    """Yields the seconds from the launch to the admin API's first answer."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    started = time.monotonic()
    arguments = ["serve", "--data-dir", folder, "--port", str(port), *flags]
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                try:
                    AdminClient(folder).status()
                    break
                except NoServer:
                    assert server.poll() is None, "the server did not start"
                    time.sleep(0.005)
            yield time.monotonic() - started
        finally:
            server.terminate()


def timed(function):
    started = time.monotonic()
    function()
    return time.monotonic() - started


def main(count=1_000_000, *flags):
    count = int(count)
    with tempfile.TemporaryDirectory() as scratch:
        empty, full = Path(scratch, "empty"), Path(scratch, "full")
        fill(empty, 0)
        fill(full, count)
        print(f"devices.db: {(full / 'devices.db').stat().st_size / 2**20:.0f} MiB")
        starts = {empty: [], full: []}
        for folder in [empty, full] * ROUNDS:
            with serving(folder, flags) as seconds:
                starts[folder].append(seconds)
        for folder, times in starts.items():
            print(f"start, {folder.name}: {statistics.median(times):.3f} s, best {min(times):.3f}")

        admin, choose = AdminClient(full), random.Random(1).randrange
        one = [*COMMAND, "devices", "meter-0000007", "--data-dir", full]
        questions = {
            "one device": lambda: admin.device(f"meter-{choose(count):07}"),
            "one device, by the command": lambda: subprocess.check_output(one),
            "a glob with a prefix": lambda: admin.devices("meter-00001*"),
            "a glob with none": lambda: admin.devices("*-00001??"),
            "the silent ones": lambda: admin.devices(silent_for=7200),
        }
        with serving(full, flags):
            for name, ask in questions.items():
                print(f"{name}: {statistics.median(timed(ask) for _ in range(ROUNDS)):.4f} s")
            print(f"all: {timed(admin.devices):.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
