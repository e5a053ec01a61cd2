"""The taps of one process: which connections they follow, and the events that wait for each.

    reader, workers -> fastcore/tap.pyx -> Taps._pump() -> mask -> a Tap's queue -> poll()

A connection's events are held until its device is known, so that a tap sees the login too. Every
queue is bounded, and a tap is told of what was dropped. All of this runs on the loop's thread,
except for the two functions that the Recorder is given.
"""

import asyncio
import itertools
import os
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from typing import Any

import msgspec

from bucketwheel.fastcore.clock import now
from bucketwheel.fastcore.hub import Hub
from bucketwheel.fastcore.tap import Recorded, Recorder
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.handlers import Handlers
from bucketwheel.server.devices.listener import BoundListener
from bucketwheel.server.devices.masking import is_stray_secret, public_size
from bucketwheel.server.errors import RequestError
from bucketwheel.server.globs import id_matcher
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import format_address, unmapped
from bucketwheel.server.readings.reading import Reading

MAX_TAPS = 8
UNPOLLED_SECONDS = 10.0  # A tap ends by itself once nobody has polled it for this long.
# The loop gives taps at most one part in ten of its time.
PUMP_SECONDS = 0.002
REST_SECONDS = 0.018
MAX_QUEUED_BYTES = 2 << 20  # For each tap.
MAX_HELD_BYTES = 16 << 10  # For each connection that no tap has chosen yet,
MAX_ALL_HELD_BYTES = 16 << 20  # and for all of them.
EVENT_BYTES = 256  # What an event counts as, besides its data.
SEARCHED_BYTES = 256  # Of a connection that never names a device, for an id.
NAMES_BEFORE_PAUSE = 16  # Under identify: so many frames of other devices, and recording pauses.
CONNECTIONS_A_SLICE = 500
READING_FIELDS = ("protocol", "kind", "time", "latitude", "longitude", "data")
WORD = re.compile(r"[\w.-]+", re.ASCII)

Event = dict[str, Any]


class Selector:
    """Which connections a tap is for. It never changes, so any thread may use it."""

    def __init__(self, devices: str | None, peer: str | None) -> None:
        """Raises RequestError."""
        self.devices = devices
        self._matches = id_matcher(devices or "*")
        self._port = None
        if peer and (address := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):(\d{1,5})", peer)):
            peer, self._port = address[1] or address[2], int(address[3])
        try:
            host = None if peer is None else unmapped(peer.strip("[]"))
            self._network = None if host is None else ip_network(host, strict=False)
        except ValueError:
            raise RequestError(
                f"A peer is an address such as 10.0.0.7, 10.0.0.7:4100 or 10.0.0.0/24, "
                f"not {peer!r:.80}.",
                400,
            ) from None

    def takes_peer(self, peer: tuple[str, int]) -> bool:
        return self._network is None or (
            self._port in (None, peer[1]) and ip_address(peer[0]) in self._network
        )

    def takes_device(self, id: str) -> bool:
        return self._matches(id)

    def is_mentioned_in(self, data: bytes) -> bool:
        """As a word or, as trackers send their numbers, in binary-coded decimal."""
        if self.devices and self.devices.isdigit() and self.devices in data.hex():
            return True
        return any(map(self.takes_device, ["", *WORD.findall(data.decode("latin-1"))]))


@dataclass(eq=False)
class Tap:
    selector: Selector
    polled_at: float = field(default_factory=time.monotonic)
    polls: int = 0
    events: list[Event] = field(default_factory=list)
    size: int = 0
    dropped: int = 0

    def put(self, event: Event, size: int) -> None:
        if self.size >= MAX_QUEUED_BYTES:
            self.dropped += 1
        else:
            self.events.append(event)
            self.size += size


@dataclass(eq=False, slots=True)
class _Stream:
    """A connection that is being recorded."""

    number: int
    connection: Connection
    device: str | None
    was_open: bool  # Before the tap began.
    started_at: float
    taps: tuple[Tap, ...] = ()  # Those that have chosen it.
    held: deque[tuple[Event, int]] | None = None
    held_size: int = 0
    unheld: int = 0  # Events that there was no room to hold.
    first_bytes: bytes = b""
    other_names: int = 0
    waiting: int = 0


class Taps:
    def __init__(
        self, hub: Hub, apps: Sequence[Handlers], connections: Callable[[], list[Connection]]
    ) -> None:
        self.is_on = False
        self._apps = apps
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._recorder = Recorder(hub, self._wants, _describe)
        self._taps: dict[str, Tap] = {}
        self._selectors: tuple[Selector, ...] = ()  # Replaced whole, since the reader uses it.
        self._streams: dict[int, _Stream] = {}
        self._stream_of: dict[Connection, _Stream] = {}
        self._numbers = itertools.count(1)
        self._held_size = 0
        self._timer: asyncio.TimerHandle | None = None

    async def poll(self, id: str, devices: str | None, peer: str | None) -> tuple[int, list[Event]]:
        """Start the tap if it is new. Returns how often it has been polled, and its new events."""
        tap = self._taps.get(id) or await self._start(id, Selector(devices, peer))
        events, tap.events, tap.size = tap.events, [], 0
        if tap.dropped:
            events.append({"kind": "dropped", "time": time.time(), "count": tap.dropped})
        tap.dropped, tap.polls, tap.polled_at = 0, tap.polls + 1, time.monotonic()
        return tap.polls, events

    def end(self, id: str) -> None:
        if (tap := self._taps.pop(id, None)) is None:
            return
        tap.events, tap.size = [], MAX_QUEUED_BYTES  # Streams may still refer to it.
        self._selectors = tuple(each.selector for each in self._taps.values())
        log.info("admin API: a tap has ended")
        if not self._taps:
            # Connections keep their numbers, which are never used again.
            self.is_on, self._streams, self._stream_of, self._held_size = False, {}, {}, 0
            self._recorder.switch(False)
            assert self._timer is not None
            self._timer.cancel()

    # While `is_on`

    def note_opened(self, connection: Connection) -> None:
        """Before the reader has it."""
        self._follow(connection, was_open=False)

    def note_closed(self, connection: Connection, reason: str) -> None:
        stream = self._stream_of.get(connection)
        if stream is None:
            return
        if not self._recorder.add(stream.number, Recorded.ENDED, reason.encode()):
            self._forget(stream)

    def note_stray(
        self, listener: BoundListener, peer: tuple[str, int], datagram: bytes, cause: str
    ) -> None:
        """A datagram that got no connection."""
        for tap in self._taps.values():
            if not tap.selector.takes_peer(peer):
                continue
            if tap.size >= MAX_QUEUED_BYTES:  # Under a flood, spare the loop the rest.
                tap.dropped += 1
            elif tap.selector.is_mentioned_in(datagram[:SEARCHED_BYTES]):
                number, at = next(self._numbers), time.time()
                shown = 0 if is_stray_secret(self._apps, datagram) else len(datagram)
                common = _origin(number, peer, None) | {"time": at}
                opened = _opening(listener.listener.name, listener.port, "udp", was_open=False)
                tap.put(common | opened, EVENT_BYTES)
                tap.put(common | _bytes("in", datagram, shown), EVENT_BYTES + len(datagram))
                tap.put(common | {"kind": "close", "reason": cause}, EVENT_BYTES)

    # Choosing connections

    async def _start(self, id: str, selector: Selector) -> Tap:
        if len(self._taps) >= MAX_TAPS:
            raise RequestError(f"{MAX_TAPS} taps are running already. End one of them.", 429)
        tap = self._taps[id] = Tap(selector)
        self._selectors += (selector,)
        log.info("admin API: tapping the devices %r", selector.devices or "*")
        if not self.is_on:
            self.is_on = True
            self._recorder.switch(True)
            self._timer = self._loop.call_later(REST_SECONDS, self._pump)
        for count, connection in enumerate(self._connections(), 1):
            if not count % CONNECTIONS_A_SLICE:
                await asyncio.sleep(0)
            if id not in self._taps:
                break
            if connection._outbound.can_receive:
                self._follow(connection, was_open=True)
        return tap

    def _follow(self, connection: Connection, *, was_open: bool) -> None:
        if (stream := self._stream_of.get(connection)) is None:
            own_device = connection._inbound.login_mailbox.device
            device = connection.id if own_device is None else own_device.id
            # Until a filter has read the PROXY header, the peer is the proxy.
            is_known = _is_settled(connection, device) and not connection._inbound.has_filter
            if is_known and not self._wants(connection, device or ""):
                connection._outbound.record_as(0)
                return
            stream = _Stream(next(self._numbers), connection, device, was_open, time.time())
            self._streams[stream.number] = self._stream_of[connection] = stream
        connection._outbound.record_as(stream.number)

    def _wants(self, connection: Connection, id: str) -> bool:
        """From any thread."""
        return any(
            each.takes_device(id) and each.takes_peer(connection.peer) for each in self._selectors
        )

    def _forget(self, stream: _Stream) -> None:
        stream.connection._outbound.record_as(0)
        del self._streams[stream.number], self._stream_of[stream.connection]
        self._held_size -= stream.held_size

    def _offer(self, stream: _Stream, *, is_last_chance: bool = False) -> None:
        """Give the stream, with what is held of it, to each tap that now turns out to want it."""
        connection, device = stream.connection, stream.device
        for tap in self._taps.values():
            selector = tap.selector
            if tap in stream.taps or not selector.takes_peer(connection.peer):
                continue
            if not (
                selector.takes_device(device or "")  # Only a tap for all takes the empty id.
                or (is_last_chance and not device and selector.is_mentioned_in(stream.first_bytes))
            ):
                continue
            stream.taps = (*(each for each in stream.taps if each in self._taps.values()), tap)
            connection._outbound.record_as(stream.number)
            name = connection._app.name if device else connection._listener.listener.name
            opened = _opening(
                name, connection.local[1], connection.transport, was_open=stream.was_open
            )
            origin = _origin(stream.number, connection.peer, device)
            tap.put(origin | opened | {"time": stream.started_at}, EVENT_BYTES)
            for event, size in stream.held or ():
                tap.put(event | origin, size)
            tap.dropped += stream.unheld

    # Turning records into events

    def _pump(self) -> None:
        self._timer = self._loop.call_later(REST_SECONDS + PUMP_SECONDS, self._pump)
        deadline, to_wall_clock = time.monotonic() + PUMP_SECONDS, time.time() - now()
        while time.monotonic() < deadline and (record := self._recorder.take()):
            number, kind, at, data, detail = record
            if stream := self._streams.get(number):
                self._handle(stream, kind, at + to_wall_clock, data, detail)
        dropped = self._recorder.take_dropped()
        for id, tap in list(self._taps.items()):
            tap.dropped += dropped
            if time.monotonic() - tap.polled_at > UNPOLLED_SECONDS:
                self.end(id)

    def _handle(
        self, stream: _Stream, kind: Recorded, at: float, data: bytes, detail: bytes
    ) -> None:
        if kind == Recorded.NAMED:
            self._note_name(stream, data.decode(errors="surrogatepass"))
            return
        connection = stream.connection
        if kind == Recorded.ENDED:
            stream.device = stream.device or connection.id  # In case its record was dropped.
        self._offer(stream, is_last_chance=kind == Recorded.ENDED)
        if event := self._event(stream, kind, data, detail):
            event["time"] = at
            size = EVENT_BYTES + len(data)
            for tap in stream.taps:
                tap.put(event | _origin(stream.number, connection.peer, stream.device), size)
            if not _is_settled(connection, stream.device):
                self._hold(stream, event, size)
            else:
                stream.was_open = True  # A later tap has missed this event.
        if kind == Recorded.ENDED or not self._may_be_wanted(stream):
            self._forget(stream)

    def _may_be_wanted(self, stream: _Stream) -> bool:
        connection = stream.connection
        if any(tap in stream.taps for tap in self._taps.values()):
            return True
        return not _is_settled(connection, stream.device) and any(
            each.takes_peer(connection.peer) for each in self._selectors
        )

    def _note_name(self, stream: _Stream, id: str) -> None:
        stream.device = id
        self._offer(stream)
        if stream.held:
            self._held_size -= stream.held_size
            stream.held, stream.held_size, stream.unheld, stream.was_open = None, 0, 0, True
        if not self._may_be_wanted(stream):
            self._forget(stream)
        elif not stream.taps:
            stream.other_names += 1
            if stream.other_names >= NAMES_BEFORE_PAUSE:
                stream.connection._outbound.record_as(-stream.number)

    def _hold(self, stream: _Stream, event: Event, size: int) -> None:
        if stream.device and event["kind"] != "in":  # It answers a frame that no tap wanted.
            return
        if stream.held_size >= MAX_HELD_BYTES or self._held_size >= MAX_ALL_HELD_BYTES:
            stream.unheld += 1
            return
        stream.held = stream.held or deque()
        stream.held.append((event, size))
        stream.held_size += size
        self._held_size += size

    def _event(self, stream: _Stream, kind: Recorded, data: bytes, detail: bytes) -> Event | None:
        match kind:
            case Recorded.SENT:
                return _bytes("out", data, len(data))
            case Recorded.DECODED:
                return {"kind": "reading", "reading": msgspec.json.decode(data)}
            case Recorded.ENDED:
                return {"kind": "close", "reason": data.decode()}
            case Recorded.WAITING:
                before, stream.waiting = stream.waiting, int(detail)
                is_news = stream.waiting != before
                return {"kind": "waiting", "count": stream.waiting} if is_news else None
            case Recorded.RECEIVED if stream.connection._app.login_is_secret:
                return _bytes("in", data, len(data)) | {"is_padding": True}
            case Recorded.UNDECIDED:
                shown = 0 if is_stray_secret(self._apps, data) else len(data)
            case _:
                app, is_logged_in = stream.connection._app, stream.device is not None
                shown = public_size(app, kind, data, detail, is_logged_in=is_logged_in)
        stream.waiting = 0
        stream.first_bytes += data[: SEARCHED_BYTES - len(stream.first_bytes)]
        is_frame = kind in (Recorded.WHOLE_FRAME, Recorded.LOGIN_FRAME)
        return _bytes("in", data, shown) | ({"is_frame": is_frame} if shown < len(data) else {})


def _is_settled(connection: Connection, device: str | None) -> bool:
    """Whether it has its device, and can never carry another."""
    app: Handlers = connection._app
    names_devices = app.identifier(connection.transport)
    return device is not None and names_devices in (None, app.hooks.identify_connection)


def _origin(number: int, peer: tuple[str, int], device: str | None) -> Event:
    connection = f"{os.getpid()}-{number}"
    return {"connection": connection, "peer": format_address(*peer), "device": device}


def _opening(app: str, port: int, transport: str, *, was_open: bool) -> Event:
    return {"kind": "open", "app": app, "port": port, "transport": transport, "was_open": was_open}


def _bytes(direction: str, data: bytes, shown: int) -> Event:
    masked = len(data) - shown
    return {"kind": direction, "hex": (data[:shown] + b"*" * masked).hex(), "masked": masked}


def _describe(record: object) -> bytes | None:
    """In a hook's turn. The payload is left out, since the tap has shown it, or masked it."""
    if not isinstance(record, Reading):
        return None
    fields = {name: getattr(record, name) for name in READING_FIELDS}
    try:
        return msgspec.json.encode({k: value for k, value in fields.items() if value is not None})
    except Exception:  # It is a bad record, which the store will report.
        return None
