"""The peer in `ingest`: a Teltonika gateway for Codec 8, as an asyncio expert would write it.

    python -m bucketwheel.loadtest.benchmarks.asyncio_gateway PORT FOLDER [POSTGRESQL_URL]

It runs protocols on uvloop, and acknowledges a packet after its commit. All trackers share each
commit, and packets are decoded while the last one is under way.
"""

import asyncio
import sqlite3
import sys
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from struct import Struct
from typing import Any, Protocol, cast

import asyncpg  # type: ignore[import-untyped]
import msgspec
import uvloop
from fastcrc import crc16

FIELDS = {
    "device": "text",
    "received_at": "timestamptz",
    "protocol": "text",
    "kind": "text",
    "time": "timestamptz",
    "latitude": "float8",
    "longitude": "float8",
    "data": "jsonb",
    "payload": "bytea",
}
INDEX = "CREATE INDEX readings_by_device ON readings (device, id)"
ROWS_IN_AN_INSERT = 500  # A fixed size, so that sqlite3 reuses the compiled statement.
GPS = Struct(">QxiihHBHxx")
IO_PAIRS = Struct(">BB"), Struct(">BH"), Struct(">BI"), Struct(">BQ")
NAMED_IO = (239, "ignition", 1), (16, "odometer", 1), (66, "supply", 1000), (67, "battery", 1000)

Row = tuple[object, ...]


class Store(Protocol):
    def timestamp(self, seconds: float, /) -> object: ...
    async def commit(self, rows: list[Row]) -> None: ...


class Sqlite:
    timestamp = staticmethod(float)

    def __init__(self, folder: str) -> None:
        self._database = sqlite3.connect(Path(folder, "readings.db"), check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("PRAGMA synchronous = FULL")
        self._database.execute(
            f"CREATE TABLE readings (id INTEGER PRIMARY KEY, {','.join(FIELDS)})"
        )
        self._database.execute(INDEX)

    async def commit(self, rows: list[Row]) -> None:
        await asyncio.to_thread(self._insert, rows)

    def _insert(self, rows: list[Row]) -> None:
        one_row = f"(NULL{', ?' * len(FIELDS)})"
        with self._database:
            for first in range(0, len(rows), ROWS_IN_AN_INSERT):
                part = rows[first : first + ROWS_IN_AN_INSERT]
                sql = f"INSERT INTO readings VALUES {', '.join([one_row] * len(part))}"
                self._database.execute(sql, list(chain.from_iterable(part)))


class Postgresql:
    timestamp = staticmethod(partial(datetime.fromtimestamp, tz=UTC))

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @classmethod
    async def open(cls, url: str) -> "Postgresql":
        connection = await asyncpg.connect(url)
        columns = ", ".join(map(" ".join, FIELDS.items()))
        await connection.execute(f"CREATE TABLE readings (id bigserial PRIMARY KEY, {columns})")
        await connection.execute(INDEX)
        return cls(connection)

    async def commit(self, rows: list[Row]) -> None:
        await self._connection.copy_records_to_table("readings", records=rows, columns=[*FIELDS])


class Committer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._rows: list[Row] = []
        self._replies: list[tuple[asyncio.Transport, bytes]] = []
        self._has_work = asyncio.Event()

    def add(self, rows: Iterator[Row], transport: asyncio.Transport, reply: bytes) -> None:
        self._rows += rows
        self._replies.append((transport, reply))
        self._has_work.set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            rows, replies, self._rows, self._replies = self._rows, self._replies, [], []
            await self.store.commit(rows)
            for transport, reply in replies:
                if not transport.is_closing():
                    transport.write(reply)


class TrackerProtocol(asyncio.Protocol):
    def __init__(self, committer: Committer) -> None:
        self._committer = committer
        self._input = b""
        self._imei = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        data = self._input + data
        if not self._imei and len(data) >= (end := 2 + int.from_bytes(data[:2])):
            self._imei, data = data[2:end].decode(), data[end:]
            self._transport.write(b"\x01")
        while self._imei and len(data) >= (end := 12 + int.from_bytes(data[4:8])):
            body, crc, data = data[8 : end - 4], data[end - 4 : end], data[end:]
            if crc16.arc(body) == int.from_bytes(crc):
                self._committer.add(self._rows(body), self._transport, body[1].to_bytes(4))
        self._input = data

    def _rows(self, body: bytes) -> Iterator[Row]:
        timestamp = self._committer.store.timestamp
        common, end = (self._imei, timestamp(time.time()), "teltonika", "position"), 2
        for _ in range(body[1]):
            first, end = end, end + GPS.size
            milliseconds, east, north, altitude, course, seen, speed = GPS.unpack_from(body, first)
            values: dict[int, int] = {}
            for pair in IO_PAIRS:
                start, end = end + 1, end + 1 + pair.size * body[end]
                values.update(pair.iter_unpack(body[start:end]))
            data = {"speed": speed, "course": course, "altitude": altitude, "satellites": seen}
            for id, name, divisor in NAMED_IO:
                if id in values:
                    data[name] = values[id] / divisor
            data["io"] = values
            when, text = timestamp(milliseconds / 1000), msgspec.json.encode(data).decode()
            yield *common, when, north / 1e7, east / 1e7, text, body[first:end]


async def serve(port: str, folder: str, url: str | None = None) -> None:
    committer = Committer(await Postgresql.open(url) if url else Sqlite(folder))
    new_protocol = partial(TrackerProtocol, committer)
    loop = asyncio.get_running_loop()
    async with await loop.create_server(new_protocol, "127.0.0.1", int(port), backlog=4096):
        print("listening on", port, flush=True)
        await committer.run()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
