"""Announce that a device is online or offline: to the apps' hooks, and in the event log.

Each announcement is a turn of the device, queued under the registry's lock as its connections
change. So they run in the order of the changes, and the last one is true. In a cluster only the
node that holds the device announces it, which orders the announcements of different nodes.

With no hook and no reader of the log, nothing is queued.
"""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from bucketwheel.server.devices.connection import CloseReason, Connection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.event_log import EventLog
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.devices.socket_limit import MAX_SOCKETS
from bucketwheel.server.devices.steps import Steps, call_hook
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import format_address
from bucketwheel.server.statistics import Counts


class OtherNodes:
    """What the rest of a cluster is told. A lone server has nobody to tell. Never block."""

    def has_no_socket(self, id: str) -> None:
        """This node holds the device and has no socket for it, but another node may have one."""

    def moved(self, id: str, apps: Iterable[Handlers]) -> None:
        """Another node has the device now, so it owes these apps their disconnect hooks."""


@dataclass(slots=True)
class _Departure:
    reason: CloseReason
    app: Handlers | None  # That of the last connection, unless it was only a port probe.


class Announcer:
    def __init__(
        self,
        lock: threading.Lock,
        post_turn: Callable[[Device, Connection, Callable[[], Steps]], None],
        counts: Counts,
        events: EventLog,
        other_nodes: OtherNodes,
        node_name: str | None,
    ) -> None:
        """`lock` is the registry's. post_turn is called with it held."""
        self._lock = lock
        self._post_turn = post_turn
        self._counts = counts
        self._events = events
        self._other_nodes = other_nodes
        self._node_name = node_name
        # The lock guards these. The first two are of turns that have not begun.
        self._arrivals: dict[Device, list[Handlers]] = {}
        self._departures: dict[Device, _Departure] = {}  # Only if no arrival is queued behind it.
        self._told: dict[Device, set[Handlers]] = {}  # Apps whose last news is that it is online.

    # From any thread, without the lock

    def _is_wanted(self, app: Handlers) -> bool:
        return app.hooks.online is not None or self._events.readers > 0

    def is_arriving(self, device: Device) -> bool:
        """Whether a turn waits to announce it as online. A node must claim the device for that."""
        return device in self._arrivals

    def announce(self, device: Device, connection: Connection) -> None:
        """Call before the connection's first frame is posted."""
        if self._is_wanted(connection._app):
            with self._lock:
                if connection in device._connections:
                    self._arrive(device, connection)

    def announce_again(self, device: Device) -> None:
        """Another node may have announced it as offline. It is not, if it has a socket here."""
        with self._lock:
            if not device._connections:
                # Claimed for a failed frame. A node with a socket must hold it, to see it leave.
                self._other_nodes.has_no_socket(device.id)
            elif not self.is_arriving(device):
                for connection in {each._app: each for each in device._connections}.values():
                    if self._is_wanted(connection._app):
                        self._arrive(device, connection)

    def inherit(self, device: Device, apps: Iterable[Handlers]) -> None:
        """Take over the disconnect hooks that another node owed."""
        with self._lock:
            self._told.setdefault(device, set()).update(apps)
            if not device._connections:
                reason = device._login_close_reason or CloseReason.SUPERSEDED
                self.depart(device, device._latest, reason, was_silent=True)

    # With the lock held

    def note_named(self, device: Device, connection: Connection) -> None:
        """identify has named it on a new connection. That is news if its app has no other."""
        app = connection._app
        if self._is_wanted(app) and not any(
            each._app is app and each is not connection for each in device._connections
        ):
            self._arrive(device, connection)

    def _arrive(self, device: Device, connection: Connection) -> None:
        # Each turn keeps its connection's place, so a stuck device that keeps reconnecting must
        # not queue them without end. Those that wait already will run after this login too.
        waiting = self._arrivals.setdefault(device, [])
        if waiting.count(connection._app) < MAX_SOCKETS:
            waiting.append(connection._app)
            self._departures.pop(device, None)
            self._post_turn(device, connection, partial(self._run_arrival, device, connection))

    def depart(
        self, device: Device, connection: Connection, reason: CloseReason, was_silent: bool
    ) -> None:
        """Its last connection has gone."""
        app = None if was_silent else connection._app  # A port probe was never a device.
        is_owed = device in self._told or device in self._arrivals
        if not (is_owed or self._events.readers or (app and app.hooks.disconnect)):
            return
        last = self._departures.get(device)
        if last and last.app is app and not connection._outbound.pending:
            last.reason = reason  # No frame is behind that turn, so it can stand for this one.
            return
        departure = self._departures[device] = _Departure(reason, app)
        self._post_turn(
            device, connection, partial(self._run_departure, device, connection, departure)
        )

    def forget(self, device: Device) -> None:
        self._told.pop(device, None)

    # As a turn

    def _run_arrival(self, device: Device, connection: Connection) -> Steps:
        app: Handlers = connection._app
        with self._lock:
            self._arrivals[device].remove(app)
            if not self._arrivals[device]:
                del self._arrivals[device]
            if not device._is_held:  # The claim was lost. The next one announces it again.
                return
            if app.hooks.online:
                self._told.setdefault(device, set()).add(app)
        self._record("online", device, connection, None)
        if app.hooks.online:
            yield from self._call("online", app.hooks.online, device)

    def _run_departure(
        self, device: Device, connection: Connection, departure: _Departure
    ) -> Steps:
        with self._lock:
            if self._departures.get(device) is departure:
                del self._departures[device]
            if device._connections:
                return
            told = self._told.pop(device, set())
        if device._is_wanted_elsewhere or not device._is_held:
            if told:
                self._other_nodes.moved(device.id, told)
            return
        self._record("offline", device, connection, departure.reason)
        for app in told | {departure.app}:
            if app and app.hooks.disconnect:
                yield from self._call("disconnect", app.hooks.disconnect, device, departure.reason)
        if (told or self._events.readers) and device._shares_sockets:
            self._other_nodes.has_no_socket(device.id)

    def _record(
        self, change: str, device: Device, connection: Connection, reason: CloseReason | None
    ) -> None:
        if self._events.readers:
            event = {
                "event": change,
                "id": device.id,
                "app": connection._app.name,
                "peer": format_address(*connection.peer),
                "time": time.time(),
                "reason": reason and reason.value,
            }
            if self._node_name:
                event |= {"node": self._node_name, "epoch": device.epoch}
            self._events.add(event)

    def _call(self, name: str, hook: Callable[..., object], device: Device, *more: object) -> Steps:
        if error := (yield from call_hook(hook, device, *more)).error:
            self._counts.add("errors")
            log.error("device %r: the %s hook failed", device.id, name, exc_info=error)
