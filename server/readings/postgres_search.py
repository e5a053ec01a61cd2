"""How to find readings in PostgreSQL, in the order of `seq`. It only reads, and imports psycopg."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.nesting import decoded_data
from bucketwheel.server.readings.postgres import connect, explained, has_table
from bucketwheel.server.readings.reading import Reading, stored_payload
from bucketwheel.server.readings.search import HIGHEST_CHARACTER, PAGE_ROWS, Search, Selection
from bucketwheel.server.readings.sqlite_store import PAGE_BYTES
from bucketwheel.server.urls import ServiceUrl

WRITERS_POLL_SECONDS = 0.01
FEW = 2000  # So many rows, or look-ups in an index, take no time to speak of.

WRITERS = """
SELECT virtualtransaction FROM pg_locks
WHERE relation = 'readings'::regclass AND mode = 'RowExclusiveLock'
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
# It steps from each id to the next in the index, and so reads one entry for each device.
DEVICES = """
WITH RECURSIVE found (id) AS (
    SELECT min(device) FROM readings WHERE device >= %(prefix)s
    UNION ALL
    SELECT (SELECT min(device) FROM readings WHERE device > found.id) FROM found
    WHERE found.id <= %(prefix_end)s
) SELECT id FROM found WHERE id IS NOT NULL
"""
PLACES_OF_DEVICES = """
SELECT
    min((SELECT seq FROM readings WHERE device >= wanted ORDER BY device, seq LIMIT 1)),
    max((SELECT seq FROM readings WHERE device <= wanted ORDER BY device DESC, seq DESC LIMIT 1))
FROM unnest(%(ids)s::text[]) AS wanted
"""


class PostgresSearch(Search):
    def __init__(self, url: ServiceUrl, selection: Selection, *, follows: bool) -> None:
        """If it `follows`, it passes no place at which a reading may yet be committed."""
        super().__init__(selection)
        self._url = url
        self._follows = follows
        self._values: dict[str, object] = {
            name: getattr(selection, name)
            for name in ("devices", "prefix", "since", "until", "kind")
        } | {"prefix_end": selection.prefix + HIGHEST_CHARACTER}
        self._database = connect(url)
        with explained(url), ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._database.autocommit = True
            if not has_table(self._database, url):
                raise StartupError(f"{url} has no readings. Run bucketwheel serve --store first.")
            self._is_exact = selection.devices is not None and bool(
                selection.devices == selection.prefix
                or self._rows(
                    "SELECT 1 FROM readings WHERE device BETWEEN %(devices)s AND %(devices)s "
                    "ORDER BY device LIMIT 1"
                )
            )
            on_failure.pop_all()

    def close(self) -> None:
        self._database.close()

    def _newest_place(self) -> int:
        """Writers commit out of order, but each locks the table before it takes its first seq."""
        [(newest,)] = self._rows("SELECT coalesce(max(seq), 0) FROM readings")
        if self._follows and newest > self._seen:
            earlier = set(self._rows(WRITERS))
            while earlier:
                time.sleep(WRITERS_POLL_SECONDS)
                earlier &= set(self._rows(WRITERS))
        return int(newest)

    def _place_before_last(self, count: int, after: int, up_to: int) -> int:
        if (where := self._where(after, up_to)) is None:
            return up_to
        order = "device DESC, seq DESC" if self._is_exact else "seq DESC"
        found = self._rows(
            f"SELECT seq FROM readings WHERE {where} ORDER BY {order} OFFSET {count - 1} LIMIT 1"
        )
        return int(found[0][0]) - 1 if found else after

    def _between(self, after: int, up_to: int) -> Iterator[tuple[int, Reading]]:
        where = self._where(after, up_to)
        order = "device, seq" if self._is_exact else "seq"
        while where and (
            page := self._rows(
                "SELECT seq, device, payload, protocol, kind, date_part('epoch', time), latitude, "
                "longitude, data::text, date_part('epoch', received_at), id FROM ("
                "  SELECT *, sum(length(payload)) OVER (ORDER BY seq) - length(payload) AS before"
                f" FROM (SELECT * FROM readings WHERE seq > {after} AND {where}"
                f"       ORDER BY {order} LIMIT {PAGE_ROWS}) AS page"
                f") AS sized WHERE before < {PAGE_BYTES} ORDER BY seq"
            )
        ):
            after = page[-1][0]
            for seq, device, payload, *others, data, received_at, id in page:
                others += decoded_data(data), received_at, id
                yield seq, Reading(device, stored_payload(payload), *others)

    def _where(self, after: int, up_to: int) -> str | None:
        """None if nothing can match.

        The planner takes matches to be spread evenly, so under a LIMIT it would walk the whole
        table for those of last year. Hence each test is put so that only its own index serves.
        """
        selection = self._selection
        times = [
            test
            for limit, test in [
                (selection.since, "received_at >= to_timestamp(%(since)s)"),
                (selection.until, "received_at < to_timestamp(%(until)s)"),
            ]
            if limit is not None
        ]
        tests = list(times)
        places: tuple[int, int] | None = after + 1, up_to
        if self._is_exact:
            tests.append("device BETWEEN %(devices)s AND %(devices)s")
        else:
            if times:
                query = "SELECT min(seq + 0), max(seq + 0) FROM readings WHERE seq BETWEEN"
                places = self._span(f"{query} {after + 1} AND {up_to} AND {' AND '.join(times)}")
            if places and selection.devices is not None:
                places = self._match_glob(*places)
                tests.append("device = ANY(%(ids)s)")
        if places is None:
            return None
        tests.append(f"seq BETWEEN {places[0]} AND {places[1]}")
        if selection.kind is not None:
            tests.append("kind = %(kind)s")
        if selection.needs_position:
            tests.append("latitude IS NOT NULL AND longitude IS NOT NULL")
        return " AND ".join(tests)

    def _match_glob(self, first: int, last: int) -> tuple[int, int] | None:
        """Find the ids that match, and narrow the places to those of their readings."""
        nearby = f"SELECT DISTINCT device FROM readings WHERE seq BETWEEN {first} AND {last}"
        found = self._rows(nearby if last - first < FEW else DEVICES)
        self._values["ids"] = ids = [id for (id,) in found if self._selection.matches_glob(id)]
        if not 0 < len(ids) < FEW:
            return (first, last) if ids else None
        span = self._span(PLACES_OF_DEVICES)
        return span and (max(first, span[0]), min(last, span[1]))

    def _span(self, query: str) -> tuple[int, int] | None:
        [(first, last)] = self._rows(query)
        return None if first is None else (first, last)

    def _rows(self, query: str) -> list[Any]:
        with explained(self._url):
            return self._database.execute(query, self._values).fetchall()
