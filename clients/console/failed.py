"""The Failed frames screen: read why each failed, and run it again or drop it."""

import base64
from collections.abc import Awaitable, Callable
from itertools import islice

from bucketwheel.clients.admin import AdminClient, Json
from bucketwheel.clients.console.layout import Actions, screen, with_status
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.polling import Poll
from bucketwheel.clients.console.widgets import (
    Confirmation,
    Note,
    Table,
    box,
    button,
    card,
    device_address,
)
from bucketwheel.clients.text import counted, local_time

PAGE_ROWS = 50
PROSE = {"Device", "Error", "Frame"}
NONE_FAILED = (
    "No frame has failed. One whose handler raises, and that no error hook answers, is kept here."
)


class FailedFrames:
    def __init__(self, monitor: Monitor) -> None:
        self._starts = [0]  # The id that each page so far comes after.
        self._last_id = 0
        with screen(monitor, "/failed"), card():
            with box("controls") as self._for_all:
                retry_all = button("Retry all", is_main=True).on_click(lambda: self._retry([]))
                drop_all = button("Drop all").on_click(lambda: self._drop([]))
                self._count = Note()
            self._actions = Actions(monitor, "admin")
            self._poll = Poll(monitor, self._fetch, self._show)
            self._table = Table(["Device", "Error", "Frame", "Failed at", ""], prose=PROSE)
            self._table.classes("stacked")
            with self._table.add_slot("body-cell-c4"), self._table.cell("c4"), box("row-buttons"):
                for name, action in ("Retry", self._retry), ("Drop", self._drop):
                    self._add_row_button(name, action)
            with box("controls") as self._pager:
                self._previous = button("Previous").on_click(lambda: self._go(self._starts[:-1]))
                self._next = button("Next")
                self._next.on_click(lambda: self._go([*self._starts, self._last_id]))
            self._actions.govern(retry_all, drop_all)
            self._confirmation = Confirmation()
            with_status(monitor, self._show_count)
        self._for_all.set_visibility(False)
        self._pager.set_visibility(False)

    def _add_row_button(self, name: str, action: Callable[[list[int]], Awaitable[None]]) -> None:
        control = button(name).props("dense padding='2px 10px'")
        control.on("click", lambda e: action([int(e.args)]), js_handler="() => emit(props.row.key)")
        self._actions.govern(control)

    def _fetch(self, admin: AdminClient) -> list[Json]:
        return list(islice(admin.failed_frames(after=self._starts[-1]), PAGE_ROWS + 1))

    def _show_count(self, status: Json) -> None:
        self._count.say(f"{counted(status['failed_frames'], 'frame')}, oldest first.")

    def _show(self, frames: list[Json]) -> None:
        has_previous, has_next = len(self._starts) > 1, len(frames) > PAGE_ROWS
        frames = frames[:PAGE_ROWS]
        self._last_id = frames[-1]["id"] if frames else 0
        self._table.show(map(_row, frames), "There are no more." if has_previous else NONE_FAILED)
        self._for_all.set_visibility(bool(frames))
        self._pager.set_visibility(has_previous or has_next)
        self._previous.set_enabled(has_previous)
        self._next.set_enabled(has_next)

    async def _go(self, starts: list[int]) -> None:
        self._starts = starts or [0]
        await self._poll.refresh()

    async def _retry(self, ids: list[int]) -> None:
        """No ids means all, here and below."""
        if counts := await self._actions.run(
            lambda admin: admin.retry_failed(ids=ids), "Retrying…"
        ):
            handled = counted(counts["handled"], "frame")
            self._actions.outcome.say(f"{handled} handled, {counts['failed']:,} failed again.")
        await self._go(self._starts if ids else [])

    async def _drop(self, ids: list[int]) -> None:
        question = "Drop this frame?" if ids else "Drop every failed frame?"
        if not await self._confirmation.ask(question, "This cannot be undone.", "Drop for good"):
            return
        count = await self._actions.run(lambda admin: admin.drop_failed(ids=ids), "Dropping…")
        if count is not None:
            self._actions.outcome.say(f"Dropped {counted(count, 'frame')}.")
        await self._go(self._starts if ids else [])


def _row(frame: Json) -> tuple[object, ...]:
    text = frame["frame"]
    if text is None:
        text = base64.b64decode(frame["frame_base64"]).hex(" ")
    device = frame["device"]
    cells = device or "-", frame["error"], text, local_time(frame["time"]), ""
    return *cells, device and device_address(device), frame["id"]
