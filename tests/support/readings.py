"""Put readings into a store without a server, and look at what is there."""

import sqlite3
from contextlib import closing

from bucketwheel.server import App, Reading
from bucketwheel.server.readings.sqlite_store import SqliteStore


def lines(device, *payloads, **fields):
    return [Reading(device, payload, **fields) for payload in payloads]


def opened(path, **options):
    """`with opened(path) as store:`"""
    store = SqliteStore(path, **options)
    store.open()
    return closing(store)


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def storing_app():
    """It stores each line as a reading of the device m."""
    app = App()
    app.message(lambda device, frame: app.readings.put(Reading("m", frame)) or b"OK")
    return app
