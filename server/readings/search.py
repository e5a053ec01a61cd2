"""Which readings a user asks for, and how to find them in readings.db. It only reads."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from operator import itemgetter
from pathlib import Path

from bucketwheel.server.globs import id_matcher, literal_prefix
from bucketwheel.server.readings.reading import Reading
from bucketwheel.server.readings.segments import IdSegment, segments
from bucketwheel.server.readings.sqlite_store import SqliteReader

PAGE_ROWS = 1000
HIGHEST_CHARACTER = "\U0010ffff"


@dataclass(frozen=True)
class Selection:
    """By default, all."""

    devices: str | None = None  # An id or, if no device has that id, a glob.
    since: float | None = None  # These two go by received_at,
    until: float | None = None  # and this one is excluded.
    kind: str | None = None
    needs_position: bool = False
    is_one_id: bool = False  # Then `devices` is never a glob.

    @cached_property
    def prefix(self) -> str:
        """What every id that matches begins with."""
        if self.is_one_id:
            return self.devices or ""
        return literal_prefix(self.devices or "")

    @cached_property
    def matches_glob(self) -> Callable[[str], bool]:
        return cache(id_matcher(self.devices or "*"))


class Search(ABC):
    """Holds one page of readings at a time, and no transaction between pages.

    A place is a reading's position in its store's order. Each method raises StartupError.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._seen = 0  # Every place up to this one has been read or passed over.

    def unread(self, last: int | None = None) -> Iterator[Reading]:
        """Yield, oldest first, the matches that no earlier call saw, or only the last few."""
        newest = self._newest_place()
        after, self._seen = self._seen, max(self._seen, newest)
        if after < newest and last != 0:
            if last is not None:
                after = self._place_before_last(last, after, newest)
            yield from map(itemgetter(1), self._between(after, newest))

    def after(self, place: int) -> Iterator[tuple[int, Reading]]:
        """Yield the later matches, each with its place, from which a new search can go on."""
        if place < (newest := self._newest_place()):
            yield from self._between(place, newest)

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _newest_place(self) -> int: ...

    @abstractmethod
    def _place_before_last(self, count: int, after: int, up_to: int) -> int:
        """That which has `count` matches behind it, or `after` if there are fewer."""

    @abstractmethod
    def _between(self, after: int, up_to: int) -> Iterator[tuple[int, Reading]]: ...


class SqliteSearch(Search):
    """It takes format 1 too, by scanning it."""

    def __init__(self, path: Path, selection: Selection, *, shares_gil: bool = True) -> None:
        super().__init__(selection)
        self._reader = SqliteReader(path, shares_gil=shares_gil)
        self._reader.define("matches_glob", selection.matches_glob)
        self._device_test = "1" if selection.devices is None else "device = :devices"
        self._values: dict[str, object] = {
            name: getattr(selection, name)
            for name in ("devices", "prefix", "since", "until", "kind")
        } | {"prefix_end": selection.prefix + HIGHEST_CHARACTER}
        if selection.devices not in (None, selection.prefix) and not self._has_exact_id():
            self._device_test = "device BETWEEN :prefix AND :prefix_end AND matches_glob(device)"

    def close(self) -> None:
        self._reader.close()

    def _has_exact_id(self) -> bool:
        return any(self._ids(segment, []) for segment in reversed(segments(self._reader)))

    def _newest_place(self) -> int:
        return self._reader.newest_id()

    def _place_before_last(self, count: int, after: int, up_to: int) -> int:
        for segment in reversed(self._segments(after)):
            ids = self._ids(segment, self._tests(), after, up_to)
            if len(ids) >= count:
                return ids[-count] - 1
            count -= len(ids)
        return after

    def _between(self, after: int, up_to: int) -> Iterator[tuple[int, Reading]]:
        for segment in self._segments(after):
            if self._selection.devices is None:
                found = self._scan(max(after, segment.first_id - 1), min(up_to, segment.last_id))
            else:
                found = self._fetch(self._ids(segment, self._tests(), after, up_to))
            yield from ((reading.id or 0, reading) for reading in found)

    def _scan(self, after: int, up_to: int) -> Iterator[Reading]:
        while after < up_to:
            where = " AND ".join([f"id > {after} AND id <= {up_to}", *self._tests()])
            if not (page := self._reader.page(where, PAGE_ROWS, self._values)):
                return
            after = page[-1].id or 0
            yield from page

    def _fetch(self, ids: list[int]) -> Iterator[Reading]:
        for start in range(0, len(ids), PAGE_ROWS):
            wanted = ids[start : start + PAGE_ROWS]
            while wanted and (page := self._reader.page(_among(wanted), PAGE_ROWS)):
                yield from page
                wanted = wanted[bisect_right(wanted, page[-1].id or 0) :]

    def _segments(self, after: int) -> list[IdSegment]:
        return segments(self._reader, after, self._selection.since, self._selection.until)

    def _tests(self) -> list[str]:
        """Those other than the device's. Format 1 has no kind and no position."""
        selection, is_format_1 = self._selection, self._reader.version < 2
        tests = [
            (selection.since is not None, "received_at >= :since"),
            (selection.until is not None, "received_at < :until"),
            (selection.kind is not None, "0" if is_format_1 else "kind = :kind"),
            (selection.needs_position, "0" if is_format_1 else "latitude + longitude NOTNULL"),
        ]
        return [test for is_wanted, test in tests if is_wanted]

    def _ids(
        self, segment: IdSegment, tests: list[str], after: int = 0, up_to: int | None = None
    ) -> list[int]:
        """Of the segment's matches, in order."""
        first = max(segment.first_id, after + 1)
        last = segment.last_id if up_to is None else min(segment.last_id, up_to)
        if segment.is_indexed and self._selection.devices is not None:
            offsets = self._numbers(
                "SELECT group_concat(offsets) FROM segment_devices "
                f"WHERE segment = {segment.number} AND {self._device_test}"
            )
            ids = [id for each in offsets if first <= (id := segment.first_id + each) <= last]
            tests = [_among(ids), *tests]
        else:
            tests = [f"id BETWEEN {first} AND {last}", *tests, self._device_test]
        return self._numbers(f"SELECT group_concat(id) FROM readings WHERE {' AND '.join(tests)}")

    def _numbers(self, query: str) -> list[int]:
        [(listed,)] = self._reader.rows(query, self._values)
        return sorted(map(int, listed.split(","))) if listed else []


def _among(ids: list[int]) -> str:
    return f"id IN ({','.join(map(str, ids))})"
