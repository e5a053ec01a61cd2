"""What waiting jobs cost: python -m bucketwheel.loadtest.benchmarks.job_queue

Two servers run side by side on loopback. One's jobs.db has no jobs, and the other's has 100,000
that wait, four for each offline device. They take turns at a job for a device that is online, timed
from its submission to its end. Memory is read from /proc, so this needs Linux.
"""

import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing import get_context
from os import getpid
from pathlib import Path

from bucketwheel.loadtest.benchmarks.jobs import peak_mib
from bucketwheel.server import Accept, App, Device, Server
from bucketwheel.server.jobs.model import Job, JobOptions, JobState, State
from bucketwheel.server.jobs.store import Store

WAITING = 100_000
JOBS_A_DEVICE = 4
SAMPLES = 500
DAY_SECONDS = 86400.0

app = App()
app.login(lambda connection, frame: Accept(frame.decode(), reply=b"OK"))
app.message(lambda device, frame: None)
opened = ExitStack()  # In a server's process, as is the next.
servers: list[Server] = []


@app.job
def visit(device: Device) -> None:
    pass


def fill(folder: Path, count: int) -> None:
    """Through the store and with no syncing, since that many submissions would take minutes."""
    options = JobOptions(None, None, 0, DAY_SECONDS)
    with closing(Store(folder)) as store:
        store._db.execute("PRAGMA synchronous = OFF")
        for number in range(count):
            job = Job("visit", {}, options, True, time.time(), id=store.add_draft())
            store.add_partitions(job.id, 0, [(f"sleeper-{number // JOBS_A_DEVICE}", b"")])
            job.counts[State.WAITING] = 1
            store.change(job, {}, state=JobState.RUNNING, expires_at=time.time() + DAY_SECONDS)


def start(folder: Path) -> float:
    began = time.monotonic()
    servers.append(server := opened.enter_context(Server(app, port=0, data_dir=folder)))
    seconds = time.monotonic() - began
    device = opened.enter_context(socket.create_connection(("127.0.0.1", server.port)))
    device.sendall(b"awake\n")
    device.recv(16)
    return seconds


def time_a_job() -> float:
    jobs = servers[0].jobs
    id = jobs.submit("visit", ids=["awake"])["id"]
    while not (job := jobs.get(id))["ended_at"]:
        time.sleep(0.01)
    if job["state"] != "succeeded":
        sys.exit(f"The job did not succeed: {job}")
    return float(job["ended_at"] - job["submitted_at"])


def stop() -> float:
    opened.close()
    return peak_mib(getpid())


def main() -> None:
    with ExitStack() as stack:
        processes, starts = {}, {}
        for count in 0, WAITING:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            fill(folder, count)
            processes[count] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            starts[count] = processes[count].submit(start, folder).result()
        times: dict[int, list[float]] = {count: [] for count in processes}
        for _ in range(SAMPLES):
            for count, process in processes.items():
                times[count].append(process.submit(time_a_job).result() * 1000)
        for count, process in processes.items():
            cuts = statistics.quantiles(times[count], n=100)
            print(
                f"{count:,} waiting: started in {starts[count]:.2f} s; another job took "
                f"p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms; "
                f"peak memory {process.submit(stop).result():.0f} MiB"
            )


if __name__ == "__main__":
    main()
