"""What is remembered of a device, and how a listing chooses among devices. No I/O."""

import time
from math import inf
from operator import itemgetter
from typing import Any, Literal

from msgspec import Struct

from bucketwheel.server.globs import id_matcher, literal_prefix


class DeviceRecord(Struct, array_like=True, gc=False):
    """A row of devices.db. Times are Unix seconds. Only readings show a device with no peer."""

    id: str
    app: str | None
    group: str | None
    peer: str | None
    first_seen: float
    last_seen: float
    last_close: str | None = None
    last_close_at: float | None = None
    last_error: str | None = None
    last_error_at: float | None = None

    def history(self) -> dict[str, Any]:
        return {
            "first_seen": self.first_seen,
            "last_seen": self.last_seen,
            "last_close": self.last_close,
            "last_close_at": self.last_close_at,
            "last_error": self.last_error,
            "last_error_at": self.last_error_at,
        }


HISTORY = ("first_seen", "last_seen", "last_close", "last_close_at", "last_error", "last_error_at")


def merged_history(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """From two accounts of one device, either of which may lack any field."""
    both = one, other
    history = {
        "first_seen": min(filter(None, (each.get("first_seen") for each in both)), default=None),
        "last_seen": max(filter(None, (each.get("last_seen") for each in both)), default=None),
    }
    for event, when in ("last_close", "last_close_at"), ("last_error", "last_error_at"):
        latest = one if (one.get(when) or 0) >= (other.get(when) or 0) else other
        history |= {event: latest.get(event), when: latest.get(when)}
    return history


class RefusedLogin(Struct):
    """The logins from one host that were turned away for one reason."""

    at: float  # Of the latest, as is the port in `peer`.
    app: str
    peer: str
    id: str | None  # The one that it claimed, if that is known.
    reason: str
    count: int = 1


class DeviceQuery(Struct, frozen=True, forbid_unknown_fields=True):
    """By default, all."""

    match: str | None = None  # An id or a glob.
    state: Literal["online", "offline"] | None = None
    seen_before: float | None = None

    @classmethod
    def silent_for(cls, seconds: float) -> "DeviceQuery":
        return cls(seen_before=time.time() - seconds)

    @property
    def is_one_id(self) -> bool:
        return self.match is not None and literal_prefix(self.match) == self.match

    def matches_id(self, id: str) -> bool:
        return self.match is None or id_matcher(self.match)(id)

    def matches(self, row: dict[str, Any]) -> bool:
        """`row` is a device as the admin API shows it."""
        if self.state is not None and row["online"] != (self.state == "online"):
            return False
        if self.seen_before is not None and (row.get("last_seen") or inf) > self.seen_before:
            return False
        return self.matches_id(row["id"])


SORT_FIELDS = ("id", "last_seen", "first_seen", "app", "group", "frames")


def sorted_devices(
    rows: list[dict[str, Any]], field: str, *, descending: bool = False
) -> list[dict[str, Any]]:
    """Those that lack the field come last, and ties go by id."""
    rows = sorted(rows, key=itemgetter("id"))
    having = [each for each in rows if each.get(field) is not None]
    having.sort(key=itemgetter(field), reverse=descending)
    return having + [each for each in rows if each.get(field) is None]
