"""Work out what to write to devices.db, with no work for each frame. No I/O.

A login or a close only queues an event. To learn who has spoken, collect() compares each connected
device's count of frames with the one that it saw last. So last_seen is never earlier than the
truth, and is later by at most the time between two sweeps.

Any thread may call the observer's methods. The caller of the others must hold one lock for all.
"""

import time
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import MAX_ID_LENGTH, Device
from bucketwheel.server.devices.registry import DeviceObserver
from bucketwheel.server.known.records import DeviceRecord, RefusedLogin
from bucketwheel.server.net.listeners import format_address

# These fill only while the disk hangs, or in a flood. Then the oldest are dropped.
MAX_EVENTS = 1_000_000
MAX_REFUSALS = 10_000
MAX_REASON_LENGTH = 200

# Why a peer that has sent something may be closed before any hook has seen a login.
FAILED_LOGINS = {
    CloseReason.TLS_ERROR: "the TLS handshake failed",
    CloseReason.PROXY_ERROR: "its PROXY header was missing or bad",
    CloseReason.LOGIN_TIMEOUT: "it sent no whole login in time",
}


@dataclass(slots=True)
class _Watched:
    first_seen: float
    last_seen: float
    activity: int
    group: Hashable = None
    connection: Connection | None = None
    close: tuple[str, float] | tuple[None, None] = (None, None)
    error: tuple[str, float] | tuple[None, None] = (None, None)
    has_left: bool = False


@dataclass
class DeviceChanges:
    """What is still to be written."""

    records: dict[str, DeviceRecord] = field(default_factory=dict)
    refusals: deque[RefusedLogin] = field(default_factory=lambda: deque(maxlen=MAX_REFUSALS))


class DeviceTracker(DeviceObserver):
    def __init__(self) -> None:
        self.unwritten = DeviceChanges()
        # A device, a time, and its activity when it came, or why it left, or its error.
        self._events: deque[tuple[Device, float, int | CloseReason | str]] = deque(
            maxlen=MAX_EVENTS
        )
        self._watched: dict[Device, _Watched] = {}
        self._leaving: set[Device] = set()

    def device_attached(self, device: Device) -> None:
        self._events.append((device, time.time(), _activity(device)))

    def device_detached(self, device: Device, reason: CloseReason) -> None:
        self._events.append((device, time.time(), reason))

    def frame_failed(self, device: Device, error: str) -> None:
        self._events.append((device, time.time(), error[:MAX_REASON_LENGTH]))

    def login_refused(self, connection: Connection, id: str | None, reason: str) -> None:
        app, peer = connection._app.name, format_address(*connection.peer)
        id = None if id is None else id[:MAX_ID_LENGTH]
        refusal = RefusedLogin(time.time(), app, peer, id, reason[:MAX_REASON_LENGTH])
        self.unwritten.refusals.append(refusal)

    def connection_closed(self, connection: Connection) -> None:
        reason = connection._outbound.reason if connection.id is None else None
        if reason is None or reason not in FAILED_LOGINS:
            return
        if reason != CloseReason.LOGIN_TIMEOUT or connection._inbound.received:
            self.login_refused(connection, None, FAILED_LOGINS[CloseReason(reason)])

    def collect(self, devices: Iterable[Device] | None) -> tuple[list[Device], float]:
        """Take the events, and sweep these devices, or with None all that are connected.

        Returns those that have only spoken, and when. Every other change goes into `unwritten`.
        """
        changed = self._take_events()
        # Before their frames are counted, since a turn adds to the count only as it ends.
        finished = [each for each in self._leaving if each._mailbox.idle]
        now, spoken = time.time(), []
        for device in self._watched if devices is None else {*devices, *changed, *self._leaving}:
            if (watched := self._watched.get(device)) is None:
                continue
            if (activity := _activity(device)) != watched.activity:
                watched.activity = activity
                watched.last_seen = (watched.has_left and watched.close[1]) or now
                if watched.has_left or watched.connection is not device._current:
                    changed[device] = None
                elif device not in changed and device._current._app.has_lasting_ids:
                    spoken.append(device)
            if device._group != watched.group:
                changed[device] = None
        self.add_unwritten(changed)
        for device in finished:
            self._leaving.remove(device)
            del self._watched[device]
        return spoken, now

    def add_unwritten(self, devices: Iterable[Device]) -> None:
        records = self.unwritten.records
        for device in devices:
            watched = self._watched[device]
            watched.group, watched.connection = device._group, device._current
            # With no login, a device ends with its connection, and a restart reuses its id.
            if watched.connection._app.has_lasting_ids:
                record = _record(device, watched)
                if earlier := records.get(device.id):
                    record.first_seen = min(record.first_seen, earlier.first_seen)
                    if record.last_close is None:
                        record.last_close = earlier.last_close
                        record.last_close_at = earlier.last_close_at
                if earlier or len(records) < MAX_EVENTS:
                    records[device.id] = record

    def record_of(self, device: Device) -> DeviceRecord | None:
        """What is known of it that may not be on disk."""
        if watched := self._watched.get(device):
            return _record(device, watched)
        return self.unwritten.records.get(device.id)

    def forget(self, id: str) -> bool:
        """Returns whether anything was still to be written of it."""
        for device in [each for each in self._leaving if each.id == id]:
            self._leaving.remove(device)
            del self._watched[device]
        return self.unwritten.records.pop(id, None) is not None

    def _take_events(self) -> dict[Device, None]:
        changed: dict[Device, None] = {}
        for _ in range(len(self._events)):
            device, at, what = self._events.popleft()
            watched = self._watched.get(device)
            if isinstance(what, int):
                if watched is None:
                    watched = self._watched[device] = _Watched(at, at, what)
                watched.last_seen, watched.activity, watched.has_left = at, what, False
                self._leaving.discard(device)
            elif watched is None:  # A failed frame of an offline device was run again.
                continue
            elif isinstance(what, CloseReason):
                watched.close, watched.has_left = (what.value, at), True
                self._leaving.add(device)
            else:
                watched.error = what, at
            changed[device] = None
        return changed


def _activity(device: Device) -> int:
    """A number that changes when the device speaks, even if its handler is stuck.

    One item that waits is left out, since that may be a device.call() and not a frame.
    """
    mailbox = device._mailbox
    waiting = mailbox.waiting
    return mailbox.frames + device._answers + (waiting - 1 if waiting else 0)


def _record(device: Device, watched: _Watched) -> DeviceRecord:
    connection, group = device._current, device._group
    return DeviceRecord(
        device.id,
        connection._app.name,
        None if group is None else str(group)[:MAX_ID_LENGTH],
        format_address(*connection.peer),
        watched.first_seen,
        watched.last_seen,
        *watched.close,
        *watched.error,
    )
