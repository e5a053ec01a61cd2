"""How fast `bucketwheel readings` prints a whole store, in each format, less its time to start."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from bucketwheel.loadtest.benchmarks import readings
from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace
from bucketwheel.loadtest.launch import clean_environment
from bucketwheel.server import Reading
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE, SqliteStore

ROWS = 120_000
DEVICES = 10_000
# Each format's flags, and how many lines it prints beside the readings.
FORMATS = {"Text": ([], 0), "JSON": (["--json"], 0), "CSV": (["--csv"], 1)}
WITH_GEOJSON = FORMATS | {"GeoJSON": (["--geojson"], 2)}


def lines(count: int, devices: int) -> Iterator[list[Reading]]:
    for first in range(0, count, readings.BATCH):
        yield [
            Reading(f"m-{n % devices}", b"temperature=21.5 count=%d" % n, "collector", "line")
            for n in range(first, first + readings.BATCH)
        ]


STORES = {"Lines of text": (lines, FORMATS), "Positions": (readings.batches, WITH_GEOJSON)}


def measure_dumps(pace: Pace) -> dict[str, Column]:
    rows, columns = int(ROWS * pace.scale), dict[str, Column]()
    for title, (batches, formats) in STORES.items():
        column = columns[title] = {label: Cell() for label in formats}
        with tempfile.TemporaryDirectory() as folder:
            with closing(SqliteStore(Path(folder, DATABASE_FILE))) as store:
                for batch in batches(rows, DEVICES):
                    store.write(batch)
            to_start = min(_dump(folder, ["--last", "0"])[0] for _ in range(2))
            for _ in pace.each_round():
                for label, (flags, other_lines) in formats.items():
                    seconds, printed = _dump(folder, flags)
                    wrong = abs(printed - other_lines - rows)
                    errors = {"wrong": wrong} if wrong else {}
                    column[label].rounds.append(Round(rows / (seconds - to_start), errors=errors))
    return columns


def _dump(folder: str, flags: list[str]) -> tuple[float, int]:
    """The seconds that the command took to write to a file, and the lines there."""
    command = [sys.executable, "-m", "bucketwheel", "readings", "--data-dir", folder, *flags]
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=output, env=clean_environment())
        seconds = time.perf_counter() - start
        output.seek(0)
        return seconds, sum(1 for _ in output)
