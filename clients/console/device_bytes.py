"""The part of a device's screen that taps it. The tap ends when the screen is closed."""

import glob
from collections import deque
from contextlib import suppress
from itertools import islice

from nicegui import ui

from bucketwheel.clients.admin import AdminClient, AdminError, Refused
from bucketwheel.clients.console.layout import Actions
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.widgets import Note, box, shortened
from bucketwheel.clients.tap import TapEvents
from bucketwheel.clients.tap_text import event_lines

POLL_SECONDS = 0.4
KEPT_EVENTS = 100
EVENT_LINES = 34  # A heading, and 528 bytes.
WAITING = "Waiting for the device to send or be sent something…"


class DeviceBytes:
    def __init__(self, monitor: Monitor, id: str) -> None:
        self._monitor = monitor
        self._id = id
        self._tap: TapEvents | None = None
        self._events: deque[str] = deque(maxlen=KEPT_EVENTS)
        self._is_on = ui.switch("Watch its bytes")
        self._actions = Actions(monitor, "admin")
        self._actions.govern(self._is_on)
        self._hint = Note(text="Shows what it sends and is sent, with secret logins masked.")
        with box("dump").props("tabindex=0 role=log aria-label=Bytes") as self._pane:
            self._text = ui.label()
        self._pane.set_visibility(False)
        ui.timer(POLL_SECONDS, self._follow)
        ui.context.client.on_delete(self._end)

    async def _follow(self) -> None:
        if not self._is_on.value:
            await self._end()
            return
        try:
            events = await self._monitor.call(self._poll)
        except AdminError as error:
            if isinstance(error, Refused) and error.status < 500:
                self._is_on.set_value(False)
            self._actions.refuse(str(error))
            return
        self._actions.refuse("")
        self._events += events
        self._hint.say(None if self._events else WAITING)
        self._pane.set_visibility(bool(self._events))
        self._text.set_text("\n".join(self._events))

    def _poll(self, admin: AdminClient) -> list[str]:
        self._tap = tap = self._tap or admin.tap(glob.escape(self._id))
        texts = []
        for event in tap.poll()[-KEPT_EVENTS:]:
            lines = list(islice(event_lines(event), EVENT_LINES + 1))
            lines[EVENT_LINES:] = ["    …"] if len(lines) > EVENT_LINES else []
            texts.append("\n".join(map(shortened, lines)))
        return texts

    async def _end(self) -> None:
        tap, self._tap = self._tap, None
        if tap is not None:
            with suppress(AdminError):  # The tap then ends for want of polls.
                await self._monitor.call(lambda _: tap.close())
