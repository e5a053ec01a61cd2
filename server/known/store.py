"""devices.db. Any thread may call, each call blocks, and one that fails raises StartupError.

The workers of a supervisor share the file, so a write merges with the row that it finds, and the
order of two writes does not matter. Only the id has an index, since one on last_seen would be
rewritten for every busy device. Text is stored with Python's backslash escapes, since an id may
hold a NUL or a lone surrogate.

A query returns its rows as one JSON text, since each row that is fetched gives up the GIL.
"""

import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from bucketwheel.server.errors import StartupError
from bucketwheel.server.known.records import DeviceQuery, DeviceRecord, RefusedLogin
from bucketwheel.server.readings.inserts import inserts
from bucketwheel.server.storage import DatabaseFiles, explained, open_durable, write_lock

DATABASE_FILE = "devices.db"
SCHEMA_VERSION = 1
SCHEMA = """
CREATE TABLE devices (
    id TEXT PRIMARY KEY,
    app TEXT,
    "group" TEXT,
    peer TEXT,
    first_seen REAL NOT NULL,
    last_seen REAL NOT NULL,
    last_close TEXT,
    last_close_at REAL,
    last_error TEXT,
    last_error_at REAL
) WITHOUT ROWID;
CREATE TABLE refused_logins (
    at REAL NOT NULL,
    app TEXT NOT NULL,
    peer TEXT NOT NULL,
    id TEXT NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    host TEXT NOT NULL,
    PRIMARY KEY (host, app, id, reason)
) WITHOUT ROWID;
CREATE TABLE seeding (up_to INTEGER);
"""
# While `seeding` has a row, the readings up to that id are still to be read. NULL is all of them.
START_SEEDING = "INSERT INTO seeding VALUES (NULL);"

PAGE_ROWS = 1000  # Even with the longest ids, a page fits in a message between nodes.
MAX_REFUSED_LOGINS = 1000
CACHED_STATEMENTS = 32
NULL = float("nan")  # See inserts.py.
ABOVE_ASCII = "\x80"

COLUMNS = tuple(f'"{name}"' for name in DeviceRecord.__struct_fields__)
AS_JSON = f"json_group_array(json_array({','.join(COLUMNS)}))"
IS_NEWER = "iif(excluded.peer IS NULL, peer IS NULL, 1) AND excluded.last_seen >= last_seen"
MERGE = f"""
ON CONFLICT (id) DO UPDATE SET
    app = iif({IS_NEWER}, excluded.app, app),
    "group" = iif({IS_NEWER}, excluded."group", "group"),
    peer = iif({IS_NEWER}, excluded.peer, coalesce(peer, excluded.peer)),
    first_seen = min(first_seen, excluded.first_seen),
    last_seen = max(last_seen, excluded.last_seen),
    last_close = iif(
        excluded.last_close_at >= coalesce(last_close_at, 0), excluded.last_close, last_close),
    last_close_at = coalesce(
        max(last_close_at, excluded.last_close_at), last_close_at, excluded.last_close_at),
    last_error = iif(
        excluded.last_error_at >= coalesce(last_error_at, 0), excluded.last_error, last_error),
    last_error_at = coalesce(
        max(last_error_at, excluded.last_error_at), last_error_at, excluded.last_error_at)
"""
REFUSAL_COLUMNS = (*RefusedLogin.__struct_fields__, "host")
COUNT_REFUSAL = """
ON CONFLICT (host, app, id, reason) DO UPDATE SET
    at = max(at, excluded.at), peer = excluded.peer, count = count + excluded.count
"""
LISTED = "id IN (SELECT value FROM json_each(?))"

_decode_records = msgspec.json.Decoder(list[DeviceRecord]).decode


class DeviceStore:
    def __init__(self, path: Path, *, is_shared: bool, needs_seeding: bool) -> None:
        """`needs_seeding` counts only if the file is new."""
        self.path = path
        self._write_mutex = threading.Lock()
        self._read_mutex = threading.Lock()  # So a look-up never waits for another process.
        self._is_closed = False
        with ExitStack() as opened:
            self._write_lock = opened.enter_context(write_lock(path, is_shared))
            with self._write_lock:
                schema = SCHEMA + (START_SEEDING if needs_seeding else "")
                self._writer = opened.enter_context(closing(self._connect(schema)))
                self._reader = opened.enter_context(closing(self._connect(schema)))
            opened.callback(DatabaseFiles(self._writer, path).checkpoint_if_moved)
            self._opened = opened.pop_all()

    def _connect(self, schema: str) -> sqlite3.Connection:
        return open_durable(
            self.path, schema, SCHEMA_VERSION, "seeding", cached_statements=CACHED_STATEMENTS
        )

    def close(self) -> None:
        with self._write_mutex, self._read_mutex:
            self._is_closed = True
            self._opened.close()

    # Devices

    def write(self, records: Sequence[DeviceRecord]) -> None:
        with self._transaction() as database:
            _merge(database, records)

    def touch(self, ids: Sequence[str], seen_at: float) -> bool:
        """Cheaper than write(), for devices that have only spoken. False if any has no row."""
        statement = f"UPDATE devices SET last_seen = max(last_seen, ?) WHERE {LISTED}"
        with self._transaction() as database:
            return database.execute(statement, [seen_at, _listed(ids)]).rowcount == len(ids)

    def delete(self, id: str) -> bool:
        with self._transaction() as database:
            return database.execute("DELETE FROM devices WHERE id = ?", [_escaped(id)]).rowcount > 0

    def trim(self, most: int) -> int:
        """Delete those that have been silent longest. Returns how many."""
        if self.count() <= most:
            return 0
        with self._transaction() as database:
            return database.execute(
                "DELETE FROM devices WHERE id IN (SELECT id FROM devices ORDER BY last_seen "
                "LIMIT max((SELECT count(*) FROM devices) - ?, 0))",
                [most],
            ).rowcount

    def count(self, seen_before: float | None = None) -> int:
        if seen_before is None:
            return int(self._value("SELECT count(*) FROM devices"))
        return int(self._value("SELECT count(*) FROM devices WHERE last_seen <= ?", seen_before))

    def find(self, ids: Sequence[str]) -> list[DeviceRecord]:
        return _records(self._value(f"SELECT {AS_JSON} FROM devices WHERE {LISTED}", _listed(ids)))

    def page(self, query: DeviceQuery, after: str) -> tuple[list[DeviceRecord], str | None]:
        """Some that match, whatever their state, and the `after` of the next page, if any."""
        # SQLite's GLOB differs from ours in ? and [, so it only narrows the search.
        glob = re.sub(r"\[.*", "*", query.match or "*", flags=re.DOTALL).replace("?", "*")
        prefix = _escaped(glob.partition("*")[0])
        start = ">" if after and _escaped(after) >= prefix else ">="
        text = self._value(
            f"SELECT {AS_JSON} FROM (SELECT * FROM devices WHERE id {start} ? AND id < ? "
            f"AND coalesce(last_seen <= ?, 1) AND id GLOB ? ORDER BY id LIMIT {PAGE_ROWS})",
            max(_escaped(after), prefix),
            prefix + ABOVE_ASCII,
            query.seen_before,
            _escaped(glob),
        )
        records = _records(text)
        last = max((x.id for x in records), key=_escaped) if len(records) == PAGE_ROWS else None
        return [each for each in records if query.matches_id(each.id)], last

    # Seeding

    def left_to_seed(self, newest: int) -> int:
        """The id of the newest reading that is still to be read, or 0."""
        return int(self._value("SELECT total(coalesce(up_to, ?)) FROM seeding", newest))

    def seed(self, records: Sequence[DeviceRecord], left: int) -> None:
        with self._transaction() as database:
            if not database.execute("SELECT 1 FROM seeding").fetchall():
                return  # Another worker has finished, and a device may have been forgotten since.
            _merge(database, records)
            database.execute("UPDATE seeding SET up_to = min(coalesce(up_to, ?), ?)", [left, left])
            database.execute("DELETE FROM seeding WHERE up_to <= 0")

    # Refused logins

    def add_refusals(self, refusals: Sequence[RefusedLogin]) -> None:
        values: list[object] = []
        for each in refusals:
            texts = each.app, each.peer, each.id or "", each.reason
            values += each.at, *map(_escaped, texts), each.count, each.peer.rpartition(":")[0]
        with self._transaction() as database:
            for statement, some in inserts("INSERT INTO refused_logins", REFUSAL_COLUMNS, values):
                database.execute(statement + COUNT_REFUSAL, some)
            database.execute(
                "DELETE FROM refused_logins WHERE (host, app, id, reason) IN (SELECT host, app, "
                "id, reason FROM refused_logins ORDER BY at DESC LIMIT -1 OFFSET ?)",
                [MAX_REFUSED_LOGINS],
            )

    def refusals(self) -> list[RefusedLogin]:
        query = "SELECT json_group_array(json_array(at, app, peer, id, reason, count)) FROM "
        return [
            RefusedLogin(at, _unescaped(app), peer, _unescaped(id) or None, _unescaped(why), count)
            for at, app, peer, id, why, count in msgspec.json.decode(
                self._value(query + "refused_logins")
            )
        ]

    def _value(self, query: str, *values: object) -> Any:
        with self._read_mutex, explained(self.path):
            return self._reader.execute(query, values).fetchall()[0][0]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._write_mutex:
            if self._is_closed:  # The number of the lock's descriptor may be another file's now.
                raise StartupError("The server has stopped.")
            with explained(self.path), self._write_lock, self._writer:
                self._writer.execute("BEGIN IMMEDIATE")
                yield self._writer


def _merge(database: sqlite3.Connection, records: Sequence[DeviceRecord]) -> None:
    values: list[object] = [
        NULL if value is None else _escaped(value) if type(value) is str else value
        for record in records
        for value in msgspec.structs.astuple(record)
    ]
    for statement, some in inserts("INSERT INTO devices", COLUMNS, values):
        database.execute(statement + MERGE, some)


def _records(text: str) -> list[DeviceRecord]:
    records = _decode_records(text)
    if "\\" not in text:
        return records
    return [
        DeviceRecord(*(_unescaped(x) if type(x) is str else x for x in fields))  # type: ignore[arg-type]
        for fields in map(msgspec.structs.astuple, records)
    ]


def _listed(ids: Sequence[str]) -> str:
    return msgspec.json.encode(list(map(_escaped, ids))).decode()


def _escaped(text: str) -> str:
    if text.isascii() and text.isprintable() and "\\" not in text:
        return text
    return text.encode("unicode_escape").decode()


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape")
