"""`ingest`: Teltonika records a second, from packet to stored row, against an asyncio gateway.

Each round has a new server and an empty store. The server is then killed, and the store must hold
a row for every record that it acknowledged.
"""

import sqlite3
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bucketwheel.clients.protocols.teltonika import CODEC_8, Teltonika
from bucketwheel.fastcore import FixedSize
from bucketwheel.loadtest.benchmarks.contenders import PACKAGE
from bucketwheel.loadtest.benchmarks.echoes import measure_load
from bucketwheel.loadtest.benchmarks.postgres import Postgres
from bucketwheel.loadtest.benchmarks.results import Cell, Column, Round
from bucketwheel.loadtest.benchmarks.rounds import Pace, started
from bucketwheel.loadtest.launch import BUCKETWHEEL
from bucketwheel.loadtest.load import Load

OURS, PEER = "Bucketwheel", "asyncio, batched commits"
TRACKERS = 1000
SECONDS = 3.0
POSITIONS = "SELECT count(*) FROM readings WHERE latitude IS NOT NULL"


@dataclass(frozen=True)
class IngestTrial:
    store: str
    records: int  # In each packet.
    trackers: int = TRACKERS

    @property
    def title(self) -> str:
        return f"{self.store}, {self.records} a packet"


TRIALS = [IngestTrial(store, records) for store in ("PostgreSQL", "SQLite") for records in (5, 1)]


def built_in_server(protocol: str) -> list[str]:
    return [*BUCKETWHEEL, "serve", "--listen", f"{protocol}={{port}}", "--data-dir", "{scratch}"]


def count_rows(folder: Path, query: str) -> int:
    with closing(sqlite3.connect(folder / "readings.db")) as database:
        return int(database.execute(query).fetchone()[0])


def measure_ingest(trial: IngestTrial, pace: Pace) -> Column:
    def new_tracker(number: int) -> Teltonika:
        tracker = Teltonika(number, seed=number)
        tracker.codec, tracker.records = CODEC_8, trial.records
        return tracker

    load = Load(devices=trial.trackers, seconds=SECONDS * pace.scale).speaking(new_tracker)
    load = replace(load, reply_framing=FixedSize(4))  # No command comes, so it needs no Python.
    column = {OURS: Cell(), PEER: Cell()}
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres()) if trial.store == "PostgreSQL" else None
        take_turn = partial(_take_turn, load=load, records=trial.records, postgres=postgres)
        for _ in pace.each_round():
            for label, cell in column.items():
                cell.rounds.append(take_turn(_command(label, postgres)))
    return column


def _command(label: str, postgres: Postgres | None) -> list[str]:
    if label == OURS:
        return [*built_in_server("teltonika"), *(["--store", postgres.url] if postgres else [])]
    gateway = [sys.executable, "-m", f"{PACKAGE}.asyncio_gateway", "{port}", "{scratch}"]
    return [*gateway, postgres.url] if postgres else gateway


def _take_turn(command: list[str], load: Load, records: int, postgres: Postgres | None) -> Round:
    if postgres:
        postgres.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        postgres.sql("CHECKPOINT")  # Or this server would pay for the last one's writes.
    with started(command, ready="listening on") as server:
        packets, measured = measure_load(server, load)
        server.process.kill()
        server.process.wait()
        stored = (
            postgres.sql(POSITIONS)[0][0] if postgres else count_rows(server.scratch, POSITIONS)
        )
    missing = packets * records - stored
    return replace(
        measured,
        rate=measured.rate * records,
        cpu_per_reply=measured.cpu_per_reply / records,
        errors=measured.errors | ({"not stored": missing} if missing > 0 else {}),
    )
