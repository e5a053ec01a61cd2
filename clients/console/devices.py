"""The Devices screen. The server searches, sorts and pages, so a large fleet never comes here."""

import time
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal

from nicegui import ui

from bucketwheel.clients.admin import LARGEST_OFFSET, AdminClient, Json
from bucketwheel.clients.console.layout import query, screen, set_query
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.polling import Poll
from bucketwheel.clients.console.search import search_glob
from bucketwheel.clients.console.widgets import (
    FIELD,
    Note,
    Table,
    ago,
    box,
    button,
    card,
    device_address,
)
from bucketwheel.clients.text import local_time
from bucketwheel.clients.units import SECONDS_IN, quantity

PAGE_ROWS = 50
SHOWN = {
    "all": "All",
    "online": "Online",
    "offline": "Offline",
    "silent": "Silent",
    "refused": "Refused logins",
}
STATES: dict[str, Literal["online", "offline"]] = {"online": "online", "offline": "offline"}
ORDERS = {
    "id": "Id, A to Z",
    "-id": "Id, Z to A",
    "-last_seen": "Last heard",
    "last_seen": "Longest silent",
    "-frames": "Most frames",
    "-first_seen": "Newest",
    "app": "App",
    "group": "Group",
}
NO_DEVICES = "The server knows no devices yet. To see some, run: bucketwheel simulate --seconds 5m"


def _seconds(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        if (seconds := float(quantity(text, SECONDS_IN))) >= 0:
            return seconds
    return None


def _in_largest_unit(seconds: float) -> str:
    unit = next((x for x in ("d", "h", "min") if seconds and seconds % SECONDS_IN[x] == 0), "s")
    return f"{seconds / SECONDS_IN[unit]:g}{unit}"


class Devices:
    def __init__(self, monitor: Monitor) -> None:
        given = query()
        self._offset = 0
        with suppress(ValueError):
            self._offset = min(max(int(given.get("offset", 0)), 0), LARGEST_OFFSET)
        with screen(monitor, "/devices"), card():
            silent_after = monitor.capabilities.get("silent_after", 3600)
            self._lay_out_filters({"silent": _in_largest_unit(silent_after)} | given)
            self._count = Note()
            self._poll = Poll(monitor, self._fetch, self._show, seconds=5)
            with box("list") as self._known:
                self._devices = Table(
                    [
                        "Device",
                        "State",
                        "Last heard",
                        "App",
                        "Group",
                        "Peer",
                        "Frames",
                        "Last close",
                    ],
                    numbers={"Frames"},
                    prose={"Device"},
                    wide_only={"App", "Group", "Peer", "Frames", "Last close"},
                )
            with box("list") as self._refused:
                self._refusals = Table(
                    ["Claimed id", "Reason", "Latest", "Times", "Peer", "App"],
                    numbers={"Times"},
                    prose={"Claimed id", "Reason"},
                    wide_only={"Times", "App", "Latest"},
                )
            with box("controls"):
                self._previous = button("Previous").on_click(lambda: self._go(-PAGE_ROWS))
                self._next = button("Next").on_click(lambda: self._go(PAGE_ROWS))
                button("Refresh").on_click(self._poll.refresh)
        self._previous.disable()
        self._next.disable()
        self._arrange()

    def _lay_out_filters(self, given: dict[str, str]) -> None:
        def select(label: str, name: str, choices: dict[str, str]) -> ui.select:
            value = given[name] if given.get(name) in choices else next(iter(choices))
            return ui.select(choices, label=label, value=value).props(FIELD)

        with box("controls"):
            typed = given.get("search", "").encode(errors="replace").decode()
            self._search = ui.input("Search ids", value=typed).classes("grow")
            self._search.props(f"{FIELD} type=search debounce=300 autofocus")
            self._shown = select("Show", "show", SHOWN)
            self._silence = ui.input(
                "For at least",
                value=given["silent"] if given["silent"].isprintable() else "",
                validation={"Such as 10min or 2h": lambda text: _seconds(text) is not None},
            )
            self._silence.props(f"{FIELD} debounce=300 hide-bottom-space").classes("short")
            self._order = select("Sort by", "sort", ORDERS)
        for control in self._search, self._shown, self._silence, self._order:
            control.on_value_change(lambda: self._go(-self._offset))

    def _arrange(self) -> None:
        is_refused = self._shown.value == "refused"
        self._silence.set_visibility(self._shown.value == "silent")
        self._refused.set_visibility(is_refused)
        self._known.set_visibility(not is_refused)
        self._order.set_visibility(not is_refused)

    async def _go(self, rows: int) -> None:
        self._offset = min(max(self._offset + rows, 0), LARGEST_OFFSET)
        self._arrange()
        shown, order = self._shown.value, self._order.value
        set_query(
            "/devices",
            {
                "search": self._search.value,
                "show": shown != "all" and shown,
                "silent": shown == "silent" and self._silence.value,
                "sort": order != "id" and order,
                "offset": self._offset,
            },
        )
        self._count.say("Searching…")
        await self._poll.refresh()

    def _fetch(self, admin: AdminClient) -> Json | list[Json]:
        shown = self._shown.value
        if shown == "refused":
            return admin.refused()
        silent_for = _seconds(self._silence.value or "") if shown == "silent" else None
        if shown == "silent" and silent_for is None:  # The field says what is wrong with it.
            return {"devices": [], "total": 0}
        return admin.devices_page(
            search_glob(self._search.value or ""),
            state=STATES.get(shown),
            silent_for=silent_for,
            sort=self._order.value,
            offset=self._offset,
            limit=PAGE_ROWS,
        )

    def _show(self, found: Json | list[Json]) -> None:
        glob, first = search_glob(self._search.value or ""), self._offset
        if isinstance(found, list):
            matches = [x for x in reversed(found) if fnmatchcase(x["id"] or "", glob or "*")]
            rows, total = matches[first : first + PAGE_ROWS], len(matches)
            nothing = "No refused login matches." if glob else "No login has been refused lately."
            self._refusals.show(map(_refusal_row, rows), nothing)
        else:
            rows, total = found["devices"], found["total"]
            is_filtered = glob or first or self._shown.value != "all"
            self._devices.show(map(_row, rows), "No device matches." if is_filtered else NO_DEVICES)
        has_more = first + len(rows) < total
        self._previous.set_enabled(first > 0)
        self._next.set_enabled(has_more and first < LARGEST_OFFSET)
        count = f"{first + 1:,} to {first + len(rows):,} of {total:,}"
        advice = " Search or sort to see the rest." if has_more and first >= LARGEST_OFFSET else ""
        self._count.say(f"{count}, at {time.strftime('%H:%M:%S')}.{advice}" if rows else None)


def _row(device: Json) -> tuple[str, ...]:
    return (
        device["id"],
        "online" if device["online"] else "offline",
        ago(device.get("last_seen")),
        *(device[name] or "-" for name in ("app", "group", "peer")),
        f"{device['frames']:,}",
        device.get("last_close") or "-",
        device_address(device["id"]),
    )


def _refusal_row(refusal: Json) -> tuple[str, ...]:
    when, count = local_time(refusal["at"]), f"{refusal['count']:,}"
    return refusal["id"] or "-", refusal["reason"], when, count, refusal["peer"], refusal["app"]
