"""The work of the loads that hold no thread: a coroutine, and a commit for many lines.

It is apart from handlers.py so that the other peers load neither asyncio nor sqlite3.
"""

import asyncio
import os
import sqlite3
from functools import cache

from bucketwheel.loadtest.benchmarks.handlers import WAIT_SECONDS


async def awaited(line: bytes) -> bytes:
    await asyncio.sleep(WAIT_SECONDS)
    return line


def commit(lines: list[bytes]) -> None:
    """Return once the lines are on disk. One thread at a time."""
    _database().execute("INSERT INTO lines VALUES " + ",".join(["(?)"] * len(lines)), lines)


@cache
def _database() -> sqlite3.Connection:
    path = os.path.join(os.environ["BENCHMARK_FOLDER"], "lines.db")
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    database.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE lines (line BLOB)"
    )
    return database
