"""Receive the datagrams of the UDP listeners. Runs on the loop's thread.

The first datagram from an address opens a connection for that sender, as an accept would. UDP
cannot be paused, so a datagram for which there is no room is dropped, counted and logged.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Hashable

from bucketwheel.fastcore.datagrams import DatagramPort, Delivered, ends_of
from bucketwheel.server.acceptor import AcceptPolicy
from bucketwheel.server.devices.connection import Connection
from bucketwheel.server.devices.connections import Connections
from bucketwheel.server.devices.filters import Filters
from bucketwheel.server.devices.listener import BoundListener
from bucketwheel.server.logs import log
from bucketwheel.server.net import signatures
from bucketwheel.server.net.listeners import format_address, unmapped
from bucketwheel.server.net.proxy import ProxyError, parse_header

EMPTYING_SECONDS = 0.5  # For the kernel's queue at a stop, since senders may go on filling it.

NO_ROOM = "too many are waiting to be handled"
AT_LIMIT = "at the limit of senders: see --max-connections and --threads"


class _Dropped(Exception):
    """Its text is the cause."""


class Receiver:
    def __init__(
        self,
        listeners: list[BoundListener],
        connections: Connections,
        filters: Filters,
        *,
        has_room: Callable[[], bool],
        admit: Callable[[Connection], bool],
        policy: AcceptPolicy,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._connections = connections
        self._filters = filters
        self._has_room = has_room
        self._admit = admit
        self._policy = policy
        self._ports = {
            DatagramPort(each.fileno(), each.family): listener
            for listener in listeners
            for each in listener.sockets
        }
        self._kernel_drops = {each: each.kernel_drops for each in listeners}

    def start(self) -> None:
        for port in self._ports:
            self._loop.add_reader(port.fd, self._on_readable, port)

    def tick(self) -> None:
        for listener, before in self._kernel_drops.items():
            if (total := listener.kernel_drops) > before:
                self._kernel_drops[listener] = total
                log.warning(
                    "%s: the kernel dropped %d datagrams, for want of room: see net.core.rmem_max",
                    listener,
                    total - before,
                )

    def stop(self) -> None:
        """If the kernel's queue ends with us, take what is in it. Replies can still leave."""
        for port in self._ports:
            self._loop.remove_reader(port.fd)
        for port, batch in self._queued():
            self._deliver(port, batch)

    def close(self) -> None:
        """Count what has come since stop()."""
        late = Counter[BoundListener]()
        for port, batch in self._queued():
            late[self._ports[port]] += len(batch)
        for listener, count in late.items():
            listener.datagrams += count
            _drop(listener, count, "the server is stopping")
        self.tick()

    def _queued(self) -> list[tuple[DatagramPort, list[tuple[bytes, bytes]]]]:
        batches = []
        for port, listener in self._ports.items():
            deadline = time.monotonic() + EMPTYING_SECONDS
            if self._policy.must_empty_queue(listener) and self._policy.may_receive(listener):
                while time.monotonic() < deadline and (batch := port.receive_batch()):
                    batches.append((port, batch))
        return batches

    def _on_readable(self, port: DatagramPort) -> None:
        if self._policy.may_receive(self._ports[port]):
            self._deliver(port, port.receive_batch())
        else:
            self._loop.remove_reader(port.fd)

    def _deliver(self, port: DatagramPort, batch: list[tuple[bytes, bytes]]) -> None:
        listener = self._ports[port]
        listener.datagrams += len(batch)
        senders, dropped = listener.senders, Counter[str]()
        for route, datagram in batch:
            sender = senders.get(route)
            result = Delivered.TOO_LATE if sender is None else sender.deliver(datagram)
            if not result:  # It is TAKEN.
                continue
            try:
                if result == Delivered.TOO_LATE:
                    result = self._deliver_slowly(port, route, datagram)
                if result:
                    raise _Dropped(NO_ROOM)
            except _Dropped as cause:
                dropped[str(cause)] += 1
        for text, count in dropped.items():
            _drop(listener, count, text)

    def _deliver_slowly(self, port: DatagramPort, route: bytes, datagram: bytes) -> int:
        """Deliver a new sender's datagram, or a proxy's. Raises _Dropped."""
        listener = self._ports[port]
        (host, number), local_host = ends_of(route)
        peer = unmapped(host), number
        key: Hashable = route
        if self._filters.is_proxy(peer[0]):
            peer, datagram = _strip_header(peer, datagram)
            key = route, peer
        sender = listener.senders.get(key)
        if sender and (result := sender.deliver(datagram)) != Delivered.TOO_LATE:
            return result
        if (app := listener.listener.app_for(datagram)) is None:
            seen = signatures.recognise(datagram)
            cause = (
                f"this looks like {seen.title}, which needs TCP" if seen else "no known protocol"
            )
            self._show_to_taps(listener, peer, datagram, cause)
            raise _Dropped(f"from {format_address(*peer)}: {cause}")
        if not self._has_room():
            self._show_to_taps(listener, peer, datagram, AT_LIMIT)
            raise _Dropped(AT_LIMIT)
        connection, sender = self._connections.create_sender(
            listener, app, port, route, key, peer, local_host
        )
        if not self._admit(connection):
            raise _Dropped(AT_LIMIT)
        listener.senders[key] = sender
        self._connections.start(connection)
        return sender.deliver(datagram)

    def _show_to_taps(
        self, listener: BoundListener, peer: tuple[str, int], datagram: bytes, cause: str
    ) -> None:
        if (taps := self._connections.taps).is_on:
            taps.note_stray(listener, peer, datagram, cause)


def _strip_header(proxy: tuple[str, int], datagram: bytes) -> tuple[tuple[str, int], bytes]:
    try:
        if (header := parse_header(datagram)) is None:
            raise ProxyError("the PROXY header is cut short")
    except ProxyError as error:
        raise _Dropped(f"from {proxy[0]}: {error}") from None
    return header.peer or proxy, datagram[header.size :]


def _drop(listener: BoundListener, count: int, cause: str) -> None:
    listener.dropped_datagrams += count
    log.warning("%s: dropped %d datagrams: %s", listener, count, cause)
