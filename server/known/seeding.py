"""Fill a new devices.db from the readings.db beside it, newest readings first.

Each step is one transaction that also stores how far it got, so a restart goes on from there.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from bucketwheel.server.devices.registry import OWN_DEVICE_ID
from bucketwheel.server.known.records import DeviceRecord
from bucketwheel.server.known.store import DeviceStore
from bucketwheel.server.readings.sqlite_store import SqliteReader

READINGS_A_STEP = 50_000
SUMMARY = """
SELECT json_group_array(json_array(hex(device), protocol, earliest, latest)) FROM (
    SELECT device, max({protocol}) AS protocol, min(received_at) AS earliest,
    max(received_at) AS latest FROM readings WHERE id > ? AND id <= ? GROUP BY device)
"""
NEWEST_UP_TO = "SELECT coalesce(max(id), 0) FROM readings WHERE id <= ?"


def seed(store: DeviceStore, readings: Path, apps: Sequence[str]) -> Generator[int, None, None]:
    """Yields, after each step, the id up to which readings are left. Raises StartupError."""
    if not readings.exists():
        store.seed([], 0)
        return
    with closing(SqliteReader(readings)) as reader:
        if not (newest := reader.newest_id()):
            store.seed([], 0)
        while up_to := store.left_to_seed(newest):
            after = max(up_to - READINGS_A_STEP, 0)
            query = SUMMARY.format(protocol="protocol" if reader.version >= 2 else "NULL")
            [(rows,)] = reader.rows(query, [after, up_to])
            records = [
                DeviceRecord(id, _app_of(protocol, apps), None, None, earliest, latest)
                for device, protocol, earliest, latest in msgspec.json.decode(rows)
                if (id := bytes.fromhex(device).decode(errors="replace"))
                and not OWN_DEVICE_ID.fullmatch(id)
            ]
            [(left,)] = reader.rows(NEWEST_UP_TO, [after])
            store.seed(records, left)
            yield left


def _app_of(protocol: str | None, apps: Sequence[str]) -> str | None:
    """Only the collector wrote format 1, which has no protocol."""
    if (name := protocol or "collector") in apps:
        return name
    return apps[0] if len(apps) == 1 else None
