"""One device's readings from this server's store, a bounded page at a time. It blocks."""

import re
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec import Struct

from bucketwheel.server.errors import RequestError, StartupError
from bucketwheel.server.readings.reading import Reading, as_json
from bucketwheel.server.readings.search import PAGE_ROWS, Search, Selection, SqliteSearch
from bucketwheel.server.readings.sqlite_store import DATABASE_FILE
from bucketwheel.server.urls import ServiceUrl

PAYLOAD_BYTES = 2**20  # Of a page, apart from one reading. So it fits in a message between nodes.


class ReadingsQuery(Struct, frozen=True):
    device: str
    last: int | None = None  # The newest so many, or as many of those as fit in one page.
    after: int = 0  # The `next` of the page before.


class ReadingsPage(Struct):
    readings: list[dict[str, Any]]  # Oldest first.
    next: int | None = None


def read_page(store: ServiceUrl | None, folder: Path | None, query: ReadingsQuery) -> ReadingsPage:
    """Raises RequestError."""
    # No store takes an id with a lone surrogate, and PostgreSQL takes none with a NUL.
    if re.search(r"[\ud800-\udfff]", query.device) or (store and "\0" in query.device):
        return ReadingsPage([])
    try:
        if (search := _open(store, folder, Selection(query.device, is_one_id=True))) is None:
            return ReadingsPage([])
        with closing(search):
            return _first(search, query.after) if query.last is None else _last(search, query.last)
    except StartupError as error:
        raise RequestError(str(error), 503) from None


def _open(store: ServiceUrl | None, folder: Path | None, selection: Selection) -> Search | None:
    if store is not None:
        from bucketwheel.server.readings.postgres_search import PostgresSearch

        return PostgresSearch(store, selection, follows=False)
    if folder is None or not (folder / DATABASE_FILE).exists():  # The first reading makes it.
        return None
    return SqliteSearch(folder / DATABASE_FILE, selection)


def _first(search: Search, after: int) -> ReadingsPage:
    readings, size = [], 0
    for place, reading in search.after(after):
        readings.append(as_json(reading))
        size += len(reading.payload)
        if len(readings) == PAGE_ROWS or size >= PAYLOAD_BYTES:
            return ReadingsPage(readings, place)
    return ReadingsPage(readings)


def _last(search: Search, count: int) -> ReadingsPage:
    kept: deque[Reading] = deque()
    size = 0
    for reading in search.unread(count):
        kept.append(reading)
        size += len(reading.payload)
        while size - len(kept[0].payload) >= PAYLOAD_BYTES:
            size -= len(kept.popleft().payload)
    return ReadingsPage(list(map(as_json, kept)))
