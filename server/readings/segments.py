"""The index of readings.db, which costs a commit nothing.

An ordinary index on `device` makes each commit write a page for every device in it. Instead, the
ids are cut into segments of 65,536, and each segment is summarised once, when it is complete:

    segments          segment 7: received from 09:30:00 to 09:41:12
    segment_devices   segment 7, meter-1: offsets 12,1013,2011 (an id is 7 * 65,536 + an offset)

The times are a true minimum and maximum, so a clock that steps back does no harm. Segments are
summarised in order, and a search scans those that are not yet. A deleted row may stay listed.
"""

from collections.abc import Iterator
from typing import NamedTuple

from bucketwheel.server.readings.inserts import inserts
from bucketwheel.server.readings.sqlite_store import SqliteReader, SqliteStore

SEGMENT_IDS = 2**16  # Part of the stored format.
FIRST_UNINDEXED_ID = f"SELECT coalesce(max(segment) + 1, 0) * {SEGMENT_IDS} FROM segments"


class IdSegment(NamedTuple):
    number: int
    is_indexed: bool

    @property
    def first_id(self) -> int:
        return self.number * SEGMENT_IDS

    @property
    def last_id(self) -> int:
        return self.first_id + SEGMENT_IDS - 1


def segments(
    reader: SqliteReader, after: int = 0, since: float | None = None, until: float | None = None
) -> list[IdSegment]:
    """Those that may hold a reading with a later id that was received in that time, in order."""
    found, unindexed = [], 0
    if reader.version >= 2:
        unindexed = reader.rows(FIRST_UNINDEXED_ID)[0][0]
        rows = reader.rows(
            "SELECT segment FROM segments WHERE segment >= ? AND segment < ? "
            "AND coalesce(latest >= ?, 1) AND coalesce(earliest < ?, 1) ORDER BY segment",
            [after // SEGMENT_IDS, unindexed // SEGMENT_IDS, since, until],
        )
        found = [IdSegment(number, is_indexed=True) for (number,) in rows]
    return found + list(_unindexed_from(reader, max(after + 1, unindexed)))


def _unindexed_from(reader: SqliteReader, id: int) -> Iterator[IdSegment]:
    query = "SELECT min(id) FROM readings WHERE id >= ?"
    while reader.version and (found := reader.rows(query, [id])[0][0]) is not None:
        yield (segment := IdSegment(found // SEGMENT_IDS, is_indexed=False))
        id = segment.last_id + 1


def next_to_index(store: SqliteStore) -> IdSegment | None:
    """The first that is complete, has a reading, and is not summarised."""
    query = (
        f"SELECT (SELECT min(id) FROM readings WHERE id >= ({FIRST_UNINDEXED_ID})), "
        "(SELECT max(id) FROM readings)"
    )
    with store.writing() as database:
        [(first, newest)] = database.execute(query).fetchall()
    if first is None or first // SEGMENT_IDS == newest // SEGMENT_IDS:
        return None
    return IdSegment(first // SEGMENT_IDS, is_indexed=False)


def index(store: SqliteStore, reader: SqliteReader, segment: IdSegment) -> None:
    """It reads and sorts without the write lock."""
    # As one row, since each row that is fetched gives up the GIL and queues for it again.
    [(earliest, latest, listed)] = reader.rows(
        "SELECT min(earliest), max(latest), group_concat(hex(device) || ':' || offsets, ';') FROM ("
        "  SELECT device, min(received_at) AS earliest, max(received_at) AS latest,"
        "  group_concat(id - ?) AS offsets FROM readings WHERE id BETWEEN ? AND ? GROUP BY device)",
        [segment.first_id, segment.first_id, segment.last_id],
    )
    if listed is None:  # Its readings have just been deleted.
        return
    values: list[object] = []
    for each in listed.split(";"):
        device, offsets = each.split(":")
        values += segment.number, bytes.fromhex(device).decode(errors="replace"), offsets
    store.commit(
        *inserts(
            "INSERT OR REPLACE INTO segment_devices", ("segment", "device", "offsets"), values
        ),
        ("INSERT OR REPLACE INTO segments VALUES (?, ?, ?)", [segment.number, earliest, latest]),
    )


def forget_if_empty(store: SqliteStore, reader: SqliteReader, segment: IdSegment) -> None:
    query = "SELECT 1 FROM readings WHERE id BETWEEN ? AND ? LIMIT 1"
    if segment.is_indexed and not reader.rows(query, [segment.first_id, segment.last_id]):
        store.commit(
            ("DELETE FROM segment_devices WHERE segment = ?", [segment.number]),
            ("DELETE FROM segments WHERE segment = ?", [segment.number]),
        )
