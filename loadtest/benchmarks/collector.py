"""Measure the collector's durable lines a second, on loopback and the current folder's disk.

python -m bucketwheel.loadtest.benchmarks.collector [PARADIGM ...]
"""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from bucketwheel.loadtest.launch import launch_server
from bucketwheel.loadtest.load import Load, drive
from bucketwheel.server import Reading
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, SqliteReader, SqliteStore

LINE = b"temperature=21.5 humidity=40 battery=3.71"
ROUNDS = 3


def commit_milliseconds() -> float:
    times = []
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        closing(SqliteStore(Path(folder, DATABASE_FILE))) as store,
    ):
        for _ in range(500):
            start = time.perf_counter()
            store.write([Reading("m", LINE)])
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def lines_a_second(paradigm: str, devices: int, depth: int) -> float:
    """Each device keeps `depth` lines unanswered."""
    load = Load(
        devices=devices, depth=depth, login=b"HELLO m-{device}", frames=[LINE], expect=b"OK"
    )
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        launch_server(f"--paradigm={paradigm}", folder=folder) as server,
    ):
        result = drive(server.port, load)
        with closing(SqliteReader(Path(folder, DATABASE_FILE))) as reader:
            stored = reader.rows("SELECT count(*) FROM readings")[0][0]
    if result.errors or stored < result.replies:
        raise RuntimeError(f"{result.replies:,} acknowledged, {stored:,} stored, {result.errors}")
    return result.rate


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
