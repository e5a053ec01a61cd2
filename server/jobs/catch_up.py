"""Hold a waiting command back until the frames that its device brought have been handled.

Otherwise one of those frames could pass for the answer, or the command could undo what they report.
No protocol marks the last of them, so they count as handled once the device's mailbox has stayed
idle for longer than the device needs to answer a reply with its next frame.

Any thread may call, and nothing blocks.
"""

import threading
import time
from dataclasses import dataclass

from bucketwheel.server.devices.device import Device

QUIET_SECONDS = 0.1
ROUND_TRIPS = 2  # Added to the next limit too. A mobile link's can be far above QUIET_SECONDS.
STEADY_SECONDS = 2.0  # A steady sender is never quiet. After this, an idle mailbox is enough.
LONGEST_SECONDS = 60.0  # So that a command can still reach a device whose handler is stuck.
STALE_SECONDS = 5.0  # A wait that nobody has asked about for this long was for an earlier visit.


@dataclass(slots=True)
class _Wait:
    began_at: float
    asked_at: float
    quiet_since: float
    progress: tuple[float, int] | None = None  # The arrival and the frames handled, if it is idle.


class CatchUp:
    def __init__(self) -> None:
        self._arrivals: dict[str, float] = {}  # In Unix seconds. Each use is a single operation.
        self._lock = threading.Lock()  # Guards the rest.
        self._waits: dict[str, _Wait] = {}
        self._caught_up: dict[str, float] = {}  # With which arrival.

    def note_arrival(self, id: str) -> None:
        self._arrivals[id] = time.time()

    def forget(self, id: str) -> None:
        self._arrivals.pop(id, None)
        with self._lock:
            self._waits.pop(id, None)
            self._caught_up.pop(id, None)

    def is_done(self, device: Device, waiting_since: float) -> bool:
        """Whether a command that has waited since that time may go. If not, ask again soon."""
        id, now = device.id, time.monotonic()
        if (arrival := self._arrivals.get(id, 0)) < waiting_since:
            return True
        # The frames of a new login are held until those of the one that it supersedes are read.
        is_held_up = any(each._lost_to for each in list(device._connections))
        is_idle = device._mailbox.idle and not is_held_up
        progress = (arrival, device.frames) if is_idle else None
        travel = ROUND_TRIPS * device._current._outbound.round_trip
        with self._lock:
            if self._caught_up.get(id) == arrival:
                return True
            wait = self._waits.get(id)
            if wait is None or now - wait.asked_at > STALE_SECONDS:
                wait = self._waits[id] = _Wait(now, now, now)
            if progress is None or progress != wait.progress:
                wait.quiet_since = now
            wait.asked_at, wait.progress = now, progress
            limit = STEADY_SECONDS + travel if is_idle else LONGEST_SECONDS
            if now - wait.quiet_since < QUIET_SECONDS + travel and now - wait.began_at < limit:
                return False
            del self._waits[id]
            self._caught_up[id] = arrival
            return True
