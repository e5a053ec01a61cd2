"""How to find readings in PostgreSQL, in the order of `seq`. It only reads, and imports psycopg."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from bucketwheel.server.errors import StartupError
from bucketwheel.server.readings.postgres import connect, explained, has_table
from bucketwheel.server.readings.reading import Reading, stored_payload
from bucketwheel.server.readings.search import HIGHEST_CHARACTER, PAGE_ROWS, Search, Selection
from bucketwheel.server.readings.sqlite_store import PAGE_BYTES
from bucketwheel.server.urls import ServiceUrl

WRITERS_POLL_SECONDS = 0.01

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

    def _between(self, after: int, up_to: int) -> Iterator[Reading]:
        where = self._where(after, up_to)
        order = "device, seq" if self._is_exact else "seq"
        while where and (
            page := self._rows(
                "SELECT seq, device, payload, protocol, kind, date_part('epoch', time), latitude, "
                "longitude, data, date_part('epoch', received_at), id FROM ("
                "  SELECT *, sum(length(payload)) OVER (ORDER BY seq) - length(payload) AS before"
                f" FROM (SELECT * FROM readings WHERE seq > {after} AND {where}"
                f"       ORDER BY {order} LIMIT {PAGE_ROWS}) AS page"
                f") AS sized WHERE before < {PAGE_BYTES} ORDER BY seq"
            )
        ):
            after = page[-1][0]
            for _, device, payload, *others in page:
                yield Reading(device, stored_payload(payload), *others)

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
        tests = [f"seq > {after} AND seq <= {up_to}", *times]
        if self._is_exact:
            tests.append("device BETWEEN %(devices)s AND %(devices)s")
        else:
            if times:
                [(first, last)] = self._rows(
                    f"SELECT min(seq + 0), max(seq + 0) FROM readings WHERE {' AND '.join(tests)}"
                )
                if first is None:
                    return None
                tests[0] = f"seq BETWEEN {first} AND {last}"
            if selection.devices is not None:
                recent = f"SELECT DISTINCT device FROM readings WHERE {tests[0]}"
                ids = [id for (id,) in self._rows(recent if after else DEVICES)]
                self._values["ids"] = ids = list(filter(selection.matches_glob, ids))
                if not ids:
                    return None
                tests.append("device = ANY(%(ids)s)")
        if selection.kind is not None:
            tests.append("kind = %(kind)s")
        if selection.needs_position:
            tests.append("latitude IS NOT NULL AND longitude IS NOT NULL")
        return " AND ".join(tests)

    def _rows(self, query: str) -> list[Any]:
        with explained(self._url):
            return self._database.execute(query, self._values).fetchall()
