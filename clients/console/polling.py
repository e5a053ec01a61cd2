"""Ask the server for a screen's data, again and again, for as long as that screen is open.

Slow answers are followed by a long rest, which bounds what a screen costs the server however large
the fleet is.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from nicegui import background_tasks, ui

from bucketwheel.clients.admin import AdminClient, AdminError, Partial, Refused
from bucketwheel.clients.console.monitor import Monitor
from bucketwheel.clients.console.widgets import Note

T = TypeVar("T")

# Times as long as the quicker of the last two answers took, so that one hiccup stalls no screen.
REST = 30
LONGEST_REST_SECONDS = 120.0
TICK_SECONDS = 0.25


def repeat(seconds: float, function: Callable[[], Awaitable[None]]) -> None:
    """A timer waits for the browser to connect, so a first call is made while the page loads."""
    background_tasks.create(function(), name="first poll", context=ui.context.slot)
    ui.timer(seconds, function)


class Poll(Generic[T]):
    """It is also a place on the page, where a refusal of the server's is shown."""

    def __init__(
        self,
        monitor: Monitor,
        fetch: Callable[[AdminClient], T],
        show: Callable[[T], None],
        *,
        seconds: float = 2.0,
    ) -> None:
        """`fetch` runs on a thread. `seconds` is the shortest rest."""
        self._monitor = monitor
        self._fetch = fetch
        self._show = show
        self._seconds = seconds
        self._due_at = 0.0
        self._took = 0.0
        self._requests = 0
        self._asking = asyncio.Lock()
        self._note = Note("problem")
        repeat(TICK_SECONDS, self._tick)

    async def refresh(self) -> None:
        """Ask now. Of the calls that wait for an answer under way, only the last asks again."""
        request = self._requests = self._requests + 1
        async with self._asking:
            if request != self._requests:
                return
            started, rest = time.monotonic(), self._seconds
            try:
                found, problem = await self._monitor.call(self._fetch), None
            except Partial as partial:
                found, problem = partial.found, str(partial)
            except AdminError as error:
                # The page's banner already tells of a server that is gone.
                self._note.say(str(error) if isinstance(error, Refused) else None)
                self._due_at = time.monotonic() + rest
                return
            before, self._took = self._took, time.monotonic() - started
            rest = max(rest, min(before * REST, self._took * REST, LONGEST_REST_SECONDS))
            self._due_at = time.monotonic() + rest
            if request == self._requests and not self._note.is_deleted:
                self._note.say(problem)
                self._show(found)

    async def _tick(self) -> None:
        if self._monitor.error is not None:
            self._due_at = 0  # So that it asks as soon as the server is back.
        elif time.monotonic() >= self._due_at and not self._asking.locked():
            await self.refresh()
