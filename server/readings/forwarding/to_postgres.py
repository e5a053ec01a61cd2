"""postgresql://: copy readings into the table `readings`, each exactly once.

forward.db can be behind the database: after a crash, or when the link was lost during a commit.
So the database has a position of its own, which is locked, read and moved in each transaction.
A transaction whose result we never heard holds that lock until it has ended one way or the other.

After a rewind that position belongs to an older epoch. And after the store was rolled back, as by a
snapshot of its disk, it names a reading that the store does not have. In either case the table
itself says which readings it has, and only those that are missing are copied.
"""

import hashlib
from itertools import groupby
from operator import attrgetter

import msgspec
from psycopg.conninfo import conninfo_to_dict

from bucketwheel.server.readings.forwarding.positions import SavedTarget
from bucketwheel.server.readings.forwarding.target import (
    ForwardedReading,
    ForwardTarget,
    LostReadings,
)
from bucketwheel.server.readings.postgres import (
    SCHEMA_LOCK,
    Database,
    PostgresStore,
    copy_readings,
    explained,
)
from bucketwheel.server.readings.reading import Reading, stored_payload
from bucketwheel.server.readings.sqlite_store import SqliteReader
from bucketwheel.server.urls import ServiceUrl

TIME_TOLERANCE_SECONDS = 1e-5  # PostgreSQL keeps microseconds.

SCHEMA = """
CREATE TABLE readings_positions (
    source text PRIMARY KEY,
    epoch bigint NOT NULL DEFAULT 0,
    position bigint NOT NULL DEFAULT 0,  -- The last id that was copied in that epoch.
    highest bigint NOT NULL DEFAULT 0,  -- The highest in any.
    digest bytea  -- Of the reading at the position.
)
"""
# If we vanish in mid-transaction, the database ends it within a minute, and frees the position.
SESSION_SETTINGS = """
SET idle_in_transaction_session_timeout = '30s';
SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
SET lock_timeout = '10s'
"""
LOCK_POSITION = """
INSERT INTO readings_positions (source) VALUES (%s)
ON CONFLICT (source) DO UPDATE SET source = excluded.source
RETURNING epoch, position, highest, digest
"""
MOVE_POSITION = """
UPDATE readings_positions
SET epoch = %(epoch)s, position = %(id)s, highest = greatest(highest, %(id)s),
    digest = %(digest)s
WHERE source = %(source)s
"""
# The times let it use the table's index.
FIND_READINGS = """
SELECT id, device, payload, extract(epoch FROM received_at)::float8 FROM readings
WHERE received_at BETWEEN to_timestamp(%s) AND to_timestamp(%s)
    AND source = %s AND id BETWEEN %s AND %s
"""


def check(url: ServiceUrl) -> None:
    with explained(url):
        conninfo_to_dict(url.without_login)


class PostgresTarget(ForwardTarget):
    batch = 10_000

    def __init__(self, url: ServiceUrl, saved: SavedTarget, reader: SqliteReader) -> None:
        self._store = PostgresStore(url)
        self._reader = reader
        self._epoch = saved.epoch
        # The highest id that the database is known to have had, by source.
        self._confirmed = {reader.source_of(saved.delivered): saved.delivered}
        self._prepared: Database | None = None

    def send(self, readings: list[ForwardedReading]) -> None:
        if self._store.open() is not self._prepared:
            with self._store.transaction() as database:
                _prepare(database)
            self._prepared = database
        with self._store.transaction() as database:
            for source, its_readings in groupby(readings, attrgetter("source")):
                self._copy_new(database, source, list(its_readings))
        last = readings[-1]
        self._confirmed[last.source] = max(self._confirmed.get(last.source, 0), last.id)

    def close(self) -> None:
        self._store.close()

    def _copy_new(self, database: Database, source: str, readings: list[ForwardedReading]) -> None:
        ((epoch, position, highest, digest),) = database.execute(LOCK_POSITION, [source])
        if highest < self._confirmed.get(source, 0):  # A restore, or a failover to a late replica.
            raise LostReadings(highest)
        if epoch == self._epoch and readings[0].id <= position and self._has(position, digest):
            readings = [each for each in readings if each.id > position]
        if not readings:
            return
        moved = {"id": readings[-1].id, "digest": _digest(readings[-1])}
        database.execute(MOVE_POSITION, moved | {"epoch": self._epoch, "source": source})
        if readings[0].id <= highest:
            readings = _missing(database, source, readings)
        if readings:
            copy_readings(database, readings, source)

    def _has(self, id: int, digest: bytes | None) -> bool:
        """Whether the store has that very reading. If so, the earlier ones are the same too."""
        return [_digest(each) for each in self._reader.after(id - 1, 1)] == [digest]


def _digest(reading: Reading) -> bytes:
    fields = reading.id, reading.device, reading.received_at, reading.payload
    return hashlib.sha256(msgspec.msgpack.encode(fields)).digest()


def _prepare(database: Database) -> None:
    database.execute(SESSION_SETTINGS)
    database.execute("SELECT pg_advisory_xact_lock(%s)", [SCHEMA_LOCK])
    # Not IF NOT EXISTS, which needs the right to create tables even when there is nothing to do.
    query = "SELECT FROM pg_class WHERE relname = 'readings_positions' AND pg_table_is_visible(oid)"
    if not database.execute(query).rowcount:
        database.execute(SCHEMA)


def _missing(
    database: Database, source: str, readings: list[ForwardedReading]
) -> list[ForwardedReading]:
    times = [each.received_at for each in readings]
    window = min(times) - 1, max(times) + 1
    missing = {each.id: each for each in readings}
    rows = database.execute(FIND_READINGS, [*window, source, readings[0].id, readings[-1].id])
    for id, device, payload, received_at in rows:
        if (
            (ours := missing.get(id))
            and (device, stored_payload(payload)) == (ours.device, stored_payload(ours.payload))
            and abs(received_at - ours.received_at) < TIME_TOLERANCE_SECONDS
        ):
            del missing[id]
    return list(missing.values())
