"""The part of a device's screen that sends it a command, as `bucketwheel send` does."""

import time
from collections import deque

from nicegui import ui

from bucketwheel.clients.admin import AdminClient
from bucketwheel.clients.console.layout import Actions
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.widgets import FIELD, Note, Table, box, button

WAIT_SECONDS = 10.0
KEPT_COMMANDS = 10
HINT = (
    "Unless you say how the answer starts, it is the next frame, which may be a reading. "
    "The bytes go as typed. To have a tracker's protocol encode them, run the job named command."
)


class DeviceCommand:
    def __init__(self, monitor: Monitor, id: str) -> None:
        self._id = id
        self._sent: deque[tuple[str, str, str]] = deque(maxlen=KEPT_COMMANDS)
        with box("controls"):
            self._text = ui.input("Command").props(FIELD).classes("grow")
            self._start = ui.input("Answer starts with").props(FIELD)
        with box("controls"):
            self._button = button("Send", is_main=True).on_click(self._send)
            self._waits = ui.checkbox(f"Wait {WAIT_SECONDS:g} s for an answer", value=True)
            self._is_hex = ui.checkbox("Hex")
        for field in self._text, self._start:
            field.on("keydown.enter", self._send)
        self._start.bind_enabled_from(self._waits, "value")
        Note(text=HINT)
        self._actions = Actions(monitor, "command")
        self._actions.govern(self._button)
        self._log = Table(["Sent at", "Command", "Answer"], prose={"Command", "Answer"})
        self._log.show([])

    async def _send(self) -> None:
        if not self._button.enabled:
            return
        text, is_hex, waits = self._text.value or "", self._is_hex.value, self._waits.value
        start = (waits and self._start.value) or None
        if not text:
            self._actions.refuse("Type a command first.")
            return
        try:
            data: str | bytes = bytes.fromhex(text) if is_hex else text
            match = bytes.fromhex(start) if is_hex and start else start
        except ValueError:
            self._actions.refuse("Nothing was sent: hex is pairs of digits, such as 01ff.")
            return

        def send(admin: AdminClient) -> tuple[str, str, str]:
            sent_at = time.strftime("%H:%M:%S")
            answer = admin.send(self._id, data, wait=WAIT_SECONDS if waits else None, match=match)
            if answer is None:
                return sent_at, text, "(not awaited)"
            shown = answer.hex(" ") if is_hex else answer.decode(errors="backslashreplace")
            return sent_at, text, shown

        if row := await self._actions.run(send, "Waiting for the answer…" if waits else "Sending…"):
            self._sent.appendleft(row)
            self._log.show(self._sent)
