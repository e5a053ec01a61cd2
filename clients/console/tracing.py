"""Short traces for the Scheduler screen. Tabs share each one, and none is made unless one asks."""

import asyncio
import time

from bucketwheel.clients.admin import Json
from bucketwheel.clients.console.monitor import Monitor

TURNS = 300  # About as many as the lanes can show one by one.
SHORTEST_SECONDS, LONGEST_SECONDS = 0.005, 1.0
FRESH_SECONDS = 1.0
TURNS_A_SECOND = 1000  # The most that the server is asked to write, on average.


class Tracing:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._recording = asyncio.Lock()
        self._latest: Json | None = None
        self._stale_at = 0.0

    async def latest(self) -> Json:
        """Raises AdminError."""
        async with self._recording:
            if self._latest is None or time.monotonic() >= self._stale_at:
                seconds = self._window()
                self._latest = await self._monitor.call(lambda admin: admin.trace(seconds=seconds))
                rest = max(FRESH_SECONDS, len(self._latest["turns"]) / TURNS_A_SECOND)
                self._stale_at = time.monotonic() + rest
            return self._latest

    def _window(self) -> float:
        seconds = TURNS / (self._monitor.latest.get("frames") or 1)
        return float(f"{min(max(seconds, SHORTEST_SECONDS), LONGEST_SECONDS):.1g}")
