"""How long jobs take: python -m bucketwheel.loadtest.benchmarks.jobs fleet|partitions

Each measurement has a new server on loopback, with its data in a temporary folder. A job's time
runs from its submission until it has ended. Memory is read from /proc, so this needs Linux.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from bucketwheel.clients.admin import AdminClient
from bucketwheel.loadtest.launch import BUCKETWHEEL, Launched, launch_server, running
from bucketwheel.server import App

DEVICES = 10_000
FLEET_SECONDS = 20
SIZES = (10_000, 100_000)
PATIENCE_SECONDS = 120

app = App()
app.message(lambda device, frame: None)


def numbers(count: int) -> Iterator[tuple[int, dict[str, int]]]:
    return ((number, {"number": number}) for number in range(count))


@app.job(partitions=numbers, combine=sum)
def total(number: int) -> int:
    return number


def seconds_for(server: Launched, name: str, given: dict[str, object], **options: str) -> float:
    admin = AdminClient(server.scratch)
    id = admin.submit_job(name, given, **options)["id"]
    server.wait_for(lambda: bool(admin.job(id)["ended_at"]), PATIENCE_SECONDS)
    if (job := admin.job(id))["state"] != "succeeded":
        sys.exit(f"The job did not succeed: {job}")
    return float(job["ended_at"] - job["submitted_at"])


def peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) / 1024


def measure_fleet() -> None:
    load = f"--devices={DEVICES}", "--rate=0.1", f"--seconds={FLEET_SECONDS}"
    with launch_server() as server:
        admin, report = AdminClient(server.scratch), server.scratch / "fleet"
        with running([*BUCKETWHEEL, "simulate", f"--port={server.port}", *load], report) as fleet:
            server.wait_for(lambda: admin.status()["devices"] == DEVICES, PATIENCE_SECONDS)
            seconds = seconds_for(server, "command", {"text": "PING"}, devices="*")
            print(f"A command to {DEVICES:,} devices: {seconds:.1f} s. The fleet saw:")
            fleet.wait(PATIENCE_SECONDS)
        print(report.read_text())


def measure_partitions(count: int) -> None:
    with launch_server(f"{__spec__.name}:app") as server:
        admin, pid = AdminClient(server.scratch), server.process.pid
        before = peak_mib(pid)
        seconds = seconds_for(server, "total", {"count": count})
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
