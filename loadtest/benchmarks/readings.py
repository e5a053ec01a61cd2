"""Measure what a reading costs to store, and how long questions about a year of them take.

    python -m bucketwheel.loadtest.benchmarks.readings [POSTGRESQL_URL]

It needs 1.2 GB in the current folder. Give only a scratch database: its readings stay there.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

from bucketwheel.server import Reading
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, SqliteStore
from bucketwheel.server.readings.upkeep import SqliteUpkeep
from bucketwheel.server.urls import ServiceUrl

ROUNDS = 3
BATCH = 1000
TIMED_READINGS = 198_000  # Just over three segments.
YEAR_READINGS = 5_000_000
NEW_YEAR = 1_767_225_600  # 2026.
SECONDS_APART = 365 * 86_400 / YEAR_READINGS
INDEXES = {
    "the store's own": None,
    "and (id >> 16, device)": "id >> 16, device",
    "and (device)": "device",
}
QUESTIONS = {
    "nothing, so only the start": "--last 0",
    "the last 10 of a device": "m-17 --last 10",
    "of one silent since January": "silent --last 10",
    "of an unknown one": "nobody --last 10",
    "one hour of all": "--since 2026-06-01T10:00 --until 2026-06-01T11:00",
}


def batches(count: int, devices: int) -> Iterator[list[Reading]]:
    data = {"speed": 50, "course": 120, "altitude": 33, "satellites": 9, "ignition": True}

    def reading(number: int) -> Reading:
        device = "silent" if number < 100 else f"m-{number * 7919 % devices}"
        when = NEW_YEAR + number * SECONDS_APART
        return Reading(device, bytes(60), "teltonika", "position", when, 51.5, 0.1, data, when)

    for first in range(0, count, BATCH):
        yield [reading(number) for number in range(first, first + BATCH)]


@contextmanager
def new_store() -> Iterator[SqliteStore]:
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        closing(SqliteStore(Path(folder, DATABASE_FILE))) as store,
    ):
        yield store


def microseconds_to_store(devices: int, index: str | None) -> float:
    """Of processor time for each reading, with the work of the store's own index."""
    made = list(batches(TIMED_READINGS, devices))
    with new_store() as store:
        if index is not None:
            store.commit((f"CREATE INDEX added ON readings ({index})", ()))
        start = time.process_time()
        for batch in made:
            store.write(batch)
        list(SqliteUpkeep(store, keep=None).one_round())
        return (time.process_time() - start) / TIMED_READINGS * 1e6


def fill(write: Callable[[list[Reading]], None]) -> None:
    for batch in batches(YEAR_READINGS, devices=10_000):
        write(batch)


def ask(name: str, where: str) -> None:
    def seconds(flags: str) -> float:
        start = time.perf_counter()
        command = [sys.executable, "-m", "bucketwheel", "readings", where, *flags.split()]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    for question, flags in QUESTIONS.items():
        print(f"{name}, {question}: {median(seconds(flags) for _ in range(ROUNDS)):.2f} s")


def main() -> None:
    for devices in 1000, 10_000:
        for name, index in INDEXES.items():
            cost = median(microseconds_to_store(devices, index) for _ in range(ROUNDS))
            print(f"{devices:,} devices, {name} index: {cost:.1f} µs")
    with new_store() as store:
        fill(store.write)
        list(SqliteUpkeep(store, keep=None).one_round())
        ask("SQLite", f"--data-dir={store.path.parent}")
    for url in sys.argv[1:2]:
        from bucketwheel.server.readings.postgres import PostgresStore

        with closing(PostgresStore(ServiceUrl(url))) as remote:
            fill(remote.write)
        ask("PostgreSQL", f"--store={url}")


if __name__ == "__main__":
    main()
