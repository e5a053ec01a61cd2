"""Which devices are in memory, and which connections carry each. Any thread may call it.

    connected --its last connection closes--> offline --forget_after, or too many--> forgotten

The registry is also what keeps connections and mailboxes alive while fastcore borrows them: a
connection until it has closed and nothing is left to run for it, a device until it is idle.
It finds the devices of failed frames that are run again, and notices two devices with one id.
"""

import itertools
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from bucketwheel.fastcore.hub import Hub
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.fastcore.outbound import Outbound, post_replay
from bucketwheel.fastcore.turn import Handler
from bucketwheel.server.devices import commands
from bucketwheel.server.devices.announcer import Announcer, OtherNodes
from bucketwheel.server.devices.connection import CloseReason, Connection, StandInConnection
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.event_log import EventLog
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.devices.socket_limit import MAX_SOCKETS, SocketLimit
from bucketwheel.server.devices.steps import Steps, drop_records
from bucketwheel.server.errors import Refused
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import format_address
from bucketwheel.server.settings import Settings
from bucketwheel.server.sinks.failed import FailedFrame
from bucketwheel.server.statistics import Counts

# Under identify. Past this, the device that the socket named first goes offline.
MAX_DEVICES_PER_CONNECTION = 100_000
# The most devices to examine when making room for a new one, so that the reader is not held up. The
# next search resumes there.
MAX_DEVICES_PASSED_OVER = 1000
MAX_CLOSING_SENDERS = 100_000  # Any more keep their places under the limits.
OWN_DEVICE_ID = re.compile(r"connection-\d+(@.+)?")
TAKEOVERS = 3
CALM_SECONDS = 120.0  # After this long without a takeover, the count starts again.


class DeviceObserver:
    """Override the events that you need. Most come with the registry's lock held: never block."""

    def device_arrived(self, id: str) -> None:
        """A connection has attached to the device or left it, so it may be online now."""

    def device_forgotten(self, device: Device) -> None:
        """It has had its last turn."""

    def device_attached(self, device: Device) -> None:
        """A connection has logged in as the device, or named it for the first time."""

    def device_detached(self, device: Device, reason: CloseReason) -> None:
        """Its last connection has left it."""

    def frame_failed(self, device: Device, error: str) -> None:
        """A frame of the device could not be cut or handled."""

    def login_refused(self, connection: Connection, id: str | None, reason: str) -> None:
        """So was a frame that may not name its device. `id` is the one claimed, if known."""

    def login_settled(self, connection: Connection) -> None:
        """Its login has taken effect, or has been rejected by the cluster."""

    def socket_closed(self, connection: Connection) -> None:
        """Its socket was closed early, and it still has turns to come."""

    def connection_closed(self, connection: Connection) -> None:
        """It has had its last turn."""


@dataclass(slots=True)
class _Usage:
    """What a connection is in use for."""

    devices: dict[str, Device] = field(default_factory=dict)
    count: int = 1  # Its socket, and each call that is waiting to run on its behalf.


@dataclass(eq=False)
class Replay:
    """Failed frames that are being run again, and what must stay alive until they are finished."""

    stand_ins: list[StandInConnection] = field(default_factory=list)  # One for each frame.
    devices: set[Device] = field(default_factory=set)
    borrowed: list[Connection] = field(default_factory=list)
    temporary: dict[tuple[str, tuple[str, int]], Device] = field(default_factory=dict)


class Registry:
    def __init__(
        self,
        hub: Hub,
        settings: Settings,
        counts: Counts,
        observers: Sequence[DeviceObserver],
        events: EventLog,
        other_nodes: OtherNodes,
        node_name: str | None,
        is_authenticated_elsewhere: Callable[[str], bool],
        *,
        has_own_devices: bool,
    ) -> None:
        """On a node of a cluster, a device with a lasting id starts guarded, until it is claimed.

        has_own_devices says that some app has no login, so that its connections are its devices.
        """
        self._node_name = node_name
        self._has_own_devices = has_own_devices
        self._is_authenticated_elsewhere = is_authenticated_elsewhere
        # For devices that nobody claims. From the clock, so that epochs rise across restarts.
        self._epoch = time.time_ns() // 1000
        self._hub = hub
        self._settings = settings
        self._counts = counts
        self._observers = observers
        self._duplicate_ids = DuplicateIdDetector(counts)
        self.socket_limit = SocketLimit(hub)
        self._lock = threading.Lock()  # Guards all that follows. No hook runs under it.
        self._connections: dict[Connection, _Usage] = {}
        self._devices: dict[str, Device] = {}
        self._offline: OrderedDict[Device, float] = OrderedDict()  # Since when; oldest first.
        # Connected devices that identify has named, oldest first.
        self._identified: OrderedDict[Device, None] = OrderedDict()
        self._calls: set[Future[Any]] | None = set()  # Not yet begun. None once stopped.
        self._post_call = self.post_call  # Bound once, for all devices.
        self._numbers = itertools.count(1)
        self.closing_senders: set[Connection] = set()  # Any thread may ask how many.
        self._replays: set[Replay] = set()
        self.announcer = Announcer(
            self._lock, self._post_turn, counts, events, other_nodes, node_name
        )
        self.has_had_devices = False

    def connections(self) -> list[Connection]:
        with self._lock:
            return list(self._connections)

    def devices(self) -> list[Device]:
        with self._lock:
            return list(self._devices.values())

    def find(self, id: str) -> Device | None:
        with self._lock:
            return self._devices.get(id)

    def presence(self, device: Device) -> tuple[int, float | None]:
        """How many connections carry it, and for how many seconds it has been offline, if so."""
        with self._lock:
            since = self._offline.get(device)
            return len(device._connections), None if since is None else time.monotonic() - since

    def disconnect(self, device: Device) -> tuple[int, int]:
        """Close its connections. Returns how many, and how many other devices they carry."""
        with self._lock:
            for connection in device._connections:
                connection._outbound.cut_short(CloseReason.DISCONNECTED)
            carried = set[str]().union(
                *(self._connections[each].devices for each in device._connections)
            )
            return len(device._connections), max(len(carried) - 1, 0)

    @property
    def is_empty(self) -> bool:
        """Whether every connection has closed, and nothing is left to run for any."""
        with self._lock:
            return not (self._connections or self._replays)

    @property
    def socket_count(self) -> int:
        with self._lock:
            return len(self._connections) - self.socket_limit.sockets_closed

    def sizes(self) -> dict[str, int]:
        """It looks at every connection, so that offline means here what `Device.online` means."""
        with self._lock:
            unreachable = {
                device
                for connection, usage in self._connections.items()
                if not connection._outbound.can_send
                for device in usage.devices.values()
                if not device.online
            }
            return {
                "connections": len(self._connections) - self.socket_limit.sockets_closed,
                "devices": len(self._devices),
                "offline_devices": len(self._offline) + len(unreachable),
            }

    def add(self, connection: Connection, *, is_own_device: bool) -> None:
        with self._lock:
            self._connections[connection] = _Usage()
            if is_own_device:
                id = f"connection-{next(self._numbers)}"
                id += f"@{self._node_name}" if self._node_name else ""
                device = self._new_device(
                    id, connection._inbound.login_mailbox, connection, self._epoch
                )
                self._attach(device, connection)

    def refusal(self, id: str, connection: Connection) -> str | None:
        """Why the connection may not name that device, or None if it may."""
        if self._has_own_devices and OWN_DEVICE_ID.fullmatch(id):
            return f"{id!r:.100} is how this server names the connections of an app with no login"
        if connection._is_authenticated:
            return None
        # A listener that takes a device's word for its id must not unseat one that has proved it.
        # The guard lasts while the device is in memory: devices.db is never read for a login.
        device = self._devices.get(id)
        if (device and device._is_authenticated) or self._is_authenticated_elsewhere(id):
            return f"{id!r:.100} has proved its id on another listener, and this one checks none"
        return None

    def log_in(self, id: str, connection: Connection) -> Device:
        """The newest login wins. Its frames wait until the older connection's are all posted."""
        with self._lock:
            device = self._named(id, connection)
            logged_in = device._login_connection
            if not device._trusts(connection) or (
                logged_in and _rank(logged_in) > _rank(connection)
            ):
                connection._outbound.hand_over(None)  # Its hook was slow, and another login won.
                return device
            if logged_in:
                logged_in._note_superseded_by(format_address(*connection.peer))
                logged_in._outbound.hand_over(connection._outbound)
            device._log_in(connection)
            if connection._is_authenticated:
                self._note_authenticated(device)
            return device

    def identify(self, id: str, connection: Connection) -> Mailbox:
        """Where the frame is read. Returns the mailbox of the device that it names.

        Raises Refused.
        """
        carried = self._connections[connection].devices
        device = carried.get(id)
        if device and device._is_authenticated <= connection._is_authenticated:
            return device._name_again(connection)  # The usual case needs no lock.
        with self._lock:
            if refusal := self.refusal(id, connection):
                raise Refused(refusal)
            if len(carried) >= MAX_DEVICES_PER_CONNECTION:
                first = next(each for each in carried if each != connection.id)
                self._detach(carried.pop(first), connection, CloseReason.CLOSED)
            if not carried and connection.transport != "udp":
                self.socket_limit.add_identified(id, connection)
            if self._devices.get(id) in self._identified:
                (device := self._named(id, connection))._name_again(connection)
            else:
                self._make_room_for_device()
                self._identified[device := self._named(id, connection)] = None
            if connection.transport == "udp":
                self._add_sender(device, connection)
            if connection._is_authenticated:
                self._note_authenticated(device)
            self.announcer.note_named(device, connection)
            return device._mailbox

    def note_authenticated_elsewhere(self, device: Device) -> None:
        with self._lock:
            self._note_authenticated(device)

    def note_login_settled(self, connection: Connection) -> None:
        for observer in self._observers:
            observer.login_settled(connection)

    def note_refusal(self, connection: Connection, id: str | None, reason: str) -> None:
        for observer in self._observers:
            observer.login_refused(connection, id, reason)

    def note_failure(self, device: Device, error: str) -> None:
        for observer in self._observers:
            observer.frame_failed(device, error)

    def note_read_ahead(self, connection: Connection) -> None:
        """The reader may have closed its socket while its frames still wait."""
        if self.socket_limit.note_read_ahead(connection):
            for observer in self._observers:
                observer.socket_closed(connection)

    def remove(self, connection: Connection, reason: CloseReason, *, was_silent: bool) -> None:
        """The socket has closed, and every frame that it carried has been handled."""
        usage = self._connections[connection]
        if connection.id and connection._lost_to and not connection._inbound.was_cut_off:
            device = usage.devices[connection.id]
            self._duplicate_ids.note_takeover(device, connection.peer, connection._lost_to)
        with self._lock:
            self.socket_limit.remove(connection)
            self.closing_senders.discard(connection)
            devices, usage.devices = usage.devices, {}
            for device in devices.values():
                self._detach(device, connection, reason, was_silent=was_silent)
            self._end_use(connection)
        self.forget_overdue()

    def post_call(
        self, device: Device, function: Callable[[], Any], *, after_writes: bool = False
    ) -> Future[Any]:
        """Have function() run as a turn of the device, online or not."""
        outcome: Future[Any] = Future()
        with self._lock:
            if self._calls is None or self._devices.get(device.id) is not device:
                raise ConnectionError(f"{device.id!r} is gone, and so is its state")
            self._calls.add(outcome)
            connection = device._current
            if is_open := connection in self._connections:
                self._connections[connection].count += 1  # Its thread, if any, must stay for this.
            run = partial(
                self._run_call, device, connection if is_open else None, function, outcome
            )
            device._mailbox.post_call(run, connection._outbound, after_writes=after_writes)
        return outcome

    def replay(self, frames: Sequence[tuple[FailedFrame, Handlers, Handler]]) -> Replay:
        """Post failed frames to their devices. Call end_replay() once they are all finished."""
        replay = Replay()
        with self._lock:
            if self._calls is None:
                raise ConnectionError("the server has stopped")
            self._replays.add(replay)
            for each, app, handler in frames:
                outbound = Outbound(self._hub, -1)
                stand_in = outbound.connection = StandInConnection(outbound, each, app)
                replay.stand_ins.append(stand_in)
                if app.has_lasting_ids:
                    device = self._devices.get(each.device) or self._new_offline(
                        each.device, stand_in
                    )
                else:
                    device = self._device_of_connection(each.device, stand_in, replay)
                replay.devices.add(device)
                post_replay(device._mailbox, outbound, handler, each.frame)
        return replay

    def is_replaying(self, device: Device) -> bool:
        with self._lock:
            return any(device in replay.devices for replay in self._replays)

    def end_replay(self, replay: Replay) -> None:
        with self._lock:
            self._replays.remove(replay)
            for connection in replay.borrowed:
                self._end_use(connection)
            for device in replay.temporary.values():
                for observer in self._observers:
                    observer.device_forgotten(device)

    def close(self) -> None:
        """No more turns will run, so let go of the threads that wait for one, or for an answer."""
        with self._lock:
            calls, self._calls = self._calls or (), None
            for outcome in calls:
                outcome.set_exception(ConnectionError("the server has stopped"))
            for connection, usage in self._connections.items():
                for device in usage.devices.values():
                    commands.hang_up(device, connection)

    def forget(self, device: Device) -> bool:
        """False, with nothing done, if it has a connection or work to do."""
        with self._lock:
            if self._devices.get(device.id) is not device:
                return True
            if may_forget := device in self._offline and device._mailbox.idle:
                self._forget(device)
            return may_forget

    def forget_overdue(self) -> None:
        with self._lock:
            too_many = len(self._offline) - self._settings.max_offline_devices
            too_old = time.monotonic() - self._settings.forget_after
            overdue: list[Device] = []
            for device, since in self._offline.items():
                if len(overdue) >= too_many and since > too_old:
                    break
                if device._mailbox.idle:
                    overdue.append(device)
            for device in overdue:
                self._forget(device)

    # With the lock held

    def _named(self, id: str, connection: Connection) -> Device:
        device = self._devices.get(id) or self._new_offline(id, connection)
        self._attach(device, connection)
        return device

    def _new_offline(self, id: str, connection: Connection) -> Device:
        mailbox, needs_claim = Mailbox(self._hub), self._node_name is not None
        mailbox.guard(needs_claim)
        device = self._new_device(id, mailbox, connection, 0 if needs_claim else self._epoch)
        self._offline[device] = time.monotonic()
        return device

    def _device_of_connection(self, id: str, stand_in: Connection, replay: Replay) -> Device:
        """With no login, a device ends with its connection, and a restart reuses its id."""
        if (device := self._devices.get(id)) and device._latest.peer == stand_in.peer:
            self._connections[device._latest].count += 1
            replay.borrowed.append(device._latest)
        elif (device := replay.temporary.get((id, stand_in.peer))) is None:
            mailbox = Mailbox(self._hub)
            device = Device(id, mailbox, stand_in, self._counts, self._post_call, self._epoch)
            replay.temporary[id, stand_in.peer] = mailbox.device = device
        return device

    def _new_device(self, id: str, mailbox: Mailbox, connection: Connection, epoch: int) -> Device:
        device = Device(id, mailbox, connection, self._counts, self._post_call, epoch)
        self._devices[id] = mailbox.device = device
        self.has_had_devices = True
        return device

    def _note_authenticated(self, device: Device) -> None:
        """Take it from the connections that named it before, with no proof."""
        if device._is_authenticated:
            return
        device._note_authenticated()
        for each in [each for each in device._connections if not each._is_authenticated]:
            carried = self._connections[each].devices
            if len(carried) == 1 or each.id == device.id:
                each._outbound.drain(CloseReason.SUPERSEDED)
            else:
                self._detach(carried.pop(device.id), each, CloseReason.SUPERSEDED)

    def _add_sender(self, device: Device, connection: Connection) -> None:
        """Behind a NAT, or as `logger`, a device may send each datagram from another port.

        An old sender then closes once its frames are answered. It gives up its place under the
        limits now, or one device whose frames wait would take every place.
        """
        oldest = device._add_sender(connection, MAX_SOCKETS)
        if oldest is not None and len(self._connections[oldest].devices) == 1:
            oldest._outbound.stop_reading(CloseReason.SUPERSEDED)
            if len(self.closing_senders) < MAX_CLOSING_SENDERS:
                self.closing_senders.add(oldest)
                for observer in self._observers:
                    observer.socket_closed(oldest)

    def _make_room_for_device(self) -> None:
        """Take idle devices offline, oldest first. One that has spoken again goes to the back.

        That is the second-chance form of LRU, which needs no lock for each frame.
        """
        for _ in range(min(2 * len(self._identified), MAX_DEVICES_PASSED_OVER)):
            if len(self._identified) < self._settings.max_devices:
                return
            device = next(iter(self._identified))
            if device._use_second_chance() or not _is_idle(device):
                self._identified.move_to_end(device)
            else:
                for connection in list(device._connections):
                    del self._connections[connection].devices[device.id]
                    self._detach(device, connection, CloseReason.CLOSED)

    def _attach(self, device: Device, connection: Connection) -> None:
        self._offline.pop(device, None)
        self._connections[connection].devices[device.id] = device
        device._attach(connection)
        for observer in self._observers:
            observer.device_attached(device)
        self._announce_arrival(device)

    def _announce_arrival(self, device: Device) -> None:
        for observer in self._observers:
            observer.device_arrived(device.id)

    def _detach(
        self, device: Device, connection: Connection, reason: CloseReason, was_silent: bool = False
    ) -> None:
        device._detach(connection, reason)
        if device._connections:
            self._announce_arrival(device)
            return
        for observer in self._observers:
            observer.device_detached(device, device._login_close_reason or reason)
        self._offline[device] = time.monotonic()  # It is not forgotten until its mailbox is idle.
        self._identified.pop(device, None)
        # A superseded connection may close last. Report why the newest login closed.
        self.announcer.depart(device, connection, device._login_close_reason or reason, was_silent)

    def _post_turn(
        self, device: Device, connection: Connection, steps: Callable[[], Steps]
    ) -> None:
        if is_open := connection in self._connections:
            self._connections[connection].count += 1  # Its thread, if any, must stay for this.
        run = partial(self._run_turn, connection if is_open else None, steps)
        device._mailbox.post_call(run, connection._outbound)

    def _forget(self, device: Device) -> None:
        del self._devices[device.id]
        self._offline.pop(device, None)
        device._mailbox.device = None
        self.announcer.forget(device)
        for observer in self._observers:
            observer.device_forgotten(device)

    def _end_use(self, connection: Connection) -> None:
        usage = self._connections[connection]
        usage.count -= 1
        if not usage.count:
            # A device that was only this connection cannot come back, and this was its last turn.
            if (own_device := connection._inbound.login_mailbox.device) is not None:
                self._forget(own_device)
            del self._connections[connection]
            for observer in self._observers:
                observer.connection_closed(connection)
            connection._release()

    # As a turn

    def _run_call(
        self,
        device: Device,  # Keeps its mailbox alive, even if the device is forgotten meanwhile.
        connection: Connection | None,
        function: Callable[[], Any],
        outcome: Future[Any],
    ) -> None:
        with self._lock:
            if self._calls is None:
                return
            self._calls.remove(outcome)
        try:
            outcome.set_result(function())
        except BaseException as error:
            drop_records()
            outcome.set_exception(error)
        if connection is not None:
            with self._lock:
                self._end_use(connection)

    def _run_turn(self, connection: Connection | None, steps: Callable[[], Steps]) -> Steps:
        yield from steps()
        if connection is not None:
            with self._lock:
                self._end_use(connection)


def _rank(login: Connection) -> tuple[bool, int]:
    """Of two logins with one id, the higher wins."""
    return login._is_authenticated, login._inbound.login_number


def _is_idle(device: Device) -> bool:
    has_logged_in = any(connection.id == device.id for connection in device._connections)
    return device._mailbox.idle and device._mailbox.pending_command is None and not has_logged_in


class DuplicateIdDetector:
    """Notices two devices that share an id, and so keep superseding each other. Runs on the loop.

    A device that reconnects and leaves its old socket open looks the same, once. So it takes
    several takeovers in a row, each soon after the last, of sockets that were still open.
    """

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
