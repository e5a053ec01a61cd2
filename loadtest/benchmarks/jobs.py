"""How long jobs take: python -m bucketwheel.loadtest.benchmarks.jobs fleet|partitions

Each measurement has a new server on loopback, with its data in a temporary folder. A job's time
runs from its submission until it has ended. Memory is read from /proc, so this needs Linux.
"""

import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bucketwheel.clients.admin import AdminClient
from bucketwheel.server import App

DEVICES = 10_000
FLEET_SECONDS = 20
SIZES = (10_000, 100_000)
PATIENCE_SECONDS = 120
BUCKETWHEEL = [sys.executable, "-m", "bucketwheel"]

app = App()
app.message(lambda device, frame: None)


def numbers(count: int) -> Iterator[tuple[int, dict[str, int]]]:
    return ((number, {"number": number}) for number in range(count))


@app.job(partitions=numbers, combine=sum)
def total(number: int) -> int:
    return number


@contextmanager
def started(*arguments: str) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [*BUCKETWHEEL, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(*app: str) -> Iterator[tuple[AdminClient, str, int]]:
    """Its admin client, port and process id."""
    with (
        TemporaryDirectory() as folder,
        started("serve", *app, "--port=0", f"--data-dir={folder}") as server,
    ):
        assert server.stdout is not None
        for line in server.stdout:
            if listening := re.search(r"listening on \S+:(\d+)", line):
                yield AdminClient(folder), listening[1], server.pid
                return
        sys.exit("The server did not start.")


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up after {PATIENCE_SECONDS} s.")
        time.sleep(0.1)


def seconds_for(admin: AdminClient, name: str, given: dict[str, object], **options: str) -> float:
    id = admin.submit_job(name, given, **options)["id"]
    wait_until(lambda: admin.job(id)["ended_at"])
    if (job := admin.job(id))["state"] != "succeeded":
        sys.exit(f"The job did not succeed: {job}")
    return float(job["ended_at"] - job["submitted_at"])


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024


def measure_fleet() -> None:
    load = f"--devices={DEVICES}", "--rate=0.1", f"--seconds={FLEET_SECONDS}"
    with serving() as (admin, port, _), started("simulate", f"--port={port}", *load) as fleet:
        wait_until(lambda: admin.status()["devices"] == DEVICES)
        seconds = seconds_for(admin, "command", {"text": "PING"}, devices="*")
        print(f"A command to {DEVICES:,} devices: {seconds:.1f} s. The fleet saw:")
        print(fleet.communicate(timeout=PATIENCE_SECONDS)[0])


def measure_partitions(count: int) -> None:
    with serving(f"{__spec__.name}:app") as (admin, _, pid):
        before = peak_mib(pid)
        seconds = seconds_for(admin, "total", {"count": count})
        if admin.job(1)["result"] != sum(range(count)):
            sys.exit("The sum is wrong.")
        memory = f"peak memory {before:.0f} MiB before and {peak_mib(pid):.0f} after"
        print(f"{count:,} partitions: {seconds:.1f} s, {memory}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["fleet"]:
            measure_fleet()
        case ["partitions"]:
            for size in SIZES:
                measure_partitions(size)
        case _:
            sys.exit("Name one measurement: fleet or partitions.")
