"""A pipeline where batching is the point: one commit for hundreds of alarms, not one for each.

    bucketwheel serve examples/alarms.py --strategy min-cost

    freezer-7       ->  OK      the first line is the device's id
    1 -18.5         ->  OK      sequence number and degrees: not an alarm, so not stored
    2 -3.0          ->  OK      an alarm, acknowledged once it is in alarms.db

A sensor that was offline sends hours of readings at once. A commit waits for the disk however few
rows it has, so the last stage takes all that have come through and commits once.
"""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from bucketwheel.server import Accept, App, Connection, Device, Lines, Reply, Stage

DATABASE = "alarms.db"
TOO_WARM = -15.0

app = App(framing=Lines())


class Reading(NamedTuple):
    sequence: int
    degrees: float


@app.lifespan
def make_table() -> Iterator[None]:
    with closing(sqlite3.connect(DATABASE)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute(
            "CREATE TABLE IF NOT EXISTS alarms"
            " (device TEXT, sequence INTEGER, degrees REAL, PRIMARY KEY (device, sequence))"
        )
        yield


@app.login
def login(connection: Connection, frame: bytes) -> Accept:
    return Accept(frame.decode(), reply=b"OK")


def parse(device: Device, frame: bytes) -> Reading:
    """Refuse here whatever could not be stored: a raise in store() would fail a whole batch."""
    sequence, degrees = frame.split()
    reading = Reading(int(sequence), float(degrees))
    if not (0 <= reading.sequence < 2**63 and math.isfinite(reading.degrees)):
        raise ValueError(f"{reading} is out of range")
    return reading


def keep_alarms(device: Device, reading: Reading) -> Reading | Reply:
    """The Reply waits for those of earlier alarms, so the sensor can match them by counting."""
    return reading if reading.degrees > TOO_WARM else Reply(b"OK")


def store(device: Device, alarms: list[Reading]) -> list[bytes]:
    rows = [(device.id, *alarm) for alarm in alarms]
    with closing(sqlite3.connect(DATABASE, timeout=60)) as database, database:
        # A sensor resends what it saw no OK for, and that may have been stored.
        database.executemany("INSERT OR IGNORE INTO alarms VALUES (?, ?, ?)", rows)
    return [b"OK"] * len(alarms)


@app.error
def refuse(connection: Connection, frame: bytes, error: BaseException) -> bytes:
    return b"ERR"


app.pipeline(parse, keep_alarms, Stage(store, batch=500))
