"""Notice two devices that share an id, and so keep superseding each other. Runs on the loop.

A device that reconnects and leaves its old socket open looks the same, once. So it takes several
takeovers in a row, each soon after the last, of sockets that their peers had not closed.
"""

import time
from weakref import WeakKeyDictionary

from bucketwheel.server.devices.device import Device
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import format_address
from bucketwheel.server.statistics import Counts

TAKEOVERS = 3
CALM_SECONDS = 120.0  # After this long without a takeover, the count starts again.


class DuplicateIdDetector:
    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        # How many takeovers in a row, and when the last was.
        self._streaks: WeakKeyDictionary[Device, tuple[int, float]] = WeakKeyDictionary()

    def note_takeover(self, device: Device, loser: tuple[str, int], winner: str) -> None:
        now = time.monotonic()
        streak, last = self._streaks.get(device, (0, now))
        streak = streak + 1 if now - last < CALM_SECONDS else 1
        self._streaks[device] = streak, now
        if streak >= TAKEOVERS:
            self._counts.add("id_conflicts")
        if streak == TAKEOVERS:
            log.warning(
                "device %r: %s and %s keep replacing each other. Do two devices share this id?",
                device.id,
                format_address(*loser),
                winner,
            )
