"""Gather the events of every node, for the streams that are open on this one.

While a stream is open, this node asks all nodes for their new events, in rounds. A node keeps
events only while it is being asked. Whatever cannot be fetched is reported as missed.

One device's events may come from several nodes, and must keep their order. Whatever happened
before an event of one round has been fetched by the end of the next. So each event waits for one
more round, and is then sorted among its device's by epoch.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from msgspec import Struct

from bucketwheel.server.cluster.records import Member
from bucketwheel.server.cluster.rpc.calls import Call, CallError
from bucketwheel.server.cluster.rpc.peers import POLL_SECONDS, Peers
from bucketwheel.server.devices.event_log import (
    MAX_EVENTS,
    PAGE_EVENTS,
    Event,
    EventLog,
    EventSource,
    missed,
)
from bucketwheel.server.loop_calls import cross
from bucketwheel.server.runtime import Runtime

ROUND_SECONDS = 0.05
ANSWER_SECONDS = 1.0  # A silent node delays each round by this.
SUBSCRIPTION_SECONDS = 5.0  # A node keeps events for this long after it was last asked.
LAST_FETCH_SECONDS = 0.5  # At a stop, for the other nodes to fetch the drain's events.


class EventPage(Struct):
    events: list[Event]
    next: int
    is_first: bool  # The node kept no events for this subscriber until now,
    knows_devices: bool  # which matters only if it has had any device.
    is_last: bool  # It has stopped, and has no more.


# A subscriber's key, and the position to read from: None at first.
FETCH = Call("events.fetch", tuple[str, int | None], EventPage, needs_lease=False)
UNSUBSCRIBE = Call("events.unsubscribe", str, type(None), needs_lease=False)


@dataclass
class _Subscription:
    reading: ExitStack
    start: int
    expiry: asyncio.TimerHandle | None = None
    has_all: bool = False


class EventPublisher:
    """Hands this node's events to the nodes that ask. It runs on the node's loop."""

    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self._runtime = runtime
        self._subscriptions: dict[str, _Subscription] = {}
        peers.answer(FETCH, self._fetch)
        peers.answer(UNSUBSCRIBE, self._unsubscribe)

    def wait_for_last_fetch(self) -> None:
        """From another thread, after the drain and before the node leaves."""
        deadline = time.monotonic() + LAST_FETCH_SECONDS
        while time.monotonic() < deadline and not all(
            each.has_all for each in self._subscriptions.copy().values()
        ):
            time.sleep(POLL_SECONDS)

    async def _fetch(self, request: tuple[str, int | None]) -> EventPage:
        key, position = request
        log, engine = self._runtime.events, self._runtime.engine
        if (subscription := self._subscriptions.get(key)) is None:
            reading, position = ExitStack(), None
            subscription = _Subscription(reading, reading.enter_context(log.reading()))
            self._subscriptions[key] = subscription
        if subscription.expiry:
            subscription.expiry.cancel()
        loop = asyncio.get_running_loop()
        subscription.expiry = loop.call_later(SUBSCRIPTION_SECONDS, self._end, key)
        has_stopped = engine is not None and engine.has_stopped
        events, end = log.read(subscription.start if position is None else position)
        subscription.has_all = has_stopped and len(events) < PAGE_EVENTS
        knows_devices = engine is not None and engine.registry.has_had_devices
        return EventPage(events, end, position is None, knows_devices, subscription.has_all)

    async def _unsubscribe(self, key: str) -> None:
        self._end(key)

    def _end(self, key: str) -> None:
        if subscription := self._subscriptions.pop(key, None):
            subscription.reading.close()


@dataclass
class _Followed:
    """How far one node has been read."""

    position: int | None = None
    is_silent: bool = False
    has_ended: bool = False


class ClusterEventSource(EventSource):
    """reading() runs on the server's loop, and the rest on the node's."""

    delay = 3 * ROUND_SECONDS

    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        super().__init__(EventLog())
        self._runtime = runtime
        self._peers = peers
        self._has_begun: asyncio.Event | None = None  # None while nothing gathers.
        self._nodes: dict[str, _Followed] = {}
        self._key = ""

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[int]:
        with self.log.reading() as position:
            await cross(self._runtime.loop_calls, self._peers.node.calls, self._begin)
            yield position

    async def _begin(self) -> None:
        if self._has_begun is None:
            self._has_begun = asyncio.Event()
            self._peers.node.spawn(self._gather(self._has_begun))
        else:
            for name in [name for name, each in self._nodes.items() if each.is_silent]:
                self.log.add(missed(None, f"node {name} does not answer"))  # For the new stream.
        await self._has_begun.wait()

    async def _gather(self, has_begun: asyncio.Event) -> None:
        self._key, self._nodes = secrets.token_hex(8), {}
        held = await self._round(is_first=True)
        has_begun.set()
        while self.log.readers:
            await asyncio.sleep(ROUND_SECONDS)
            ready, held = in_order(held, await self._round(is_first=False))
            for event in ready:
                self.log.add(event)
        self._has_begun = None
        await self._peers.ask_all(self._peers.everyone(), UNSUBSCRIBE, self._key, ANSWER_SECONDS)

    async def _round(self, *, is_first: bool) -> list[Event]:
        members = {each.name: each for each in self._peers.everyone()}
        events = [
            missed(None, f"node {name} has left without its last events")
            for name in self._nodes.keys() - members.keys()
            if not self._nodes.pop(name).has_ended
        ]
        for some in await asyncio.gather(*(self._ask(x, is_first) for x in members.values())):
            events += some
        return events

    async def _ask(self, member: Member, is_first_round: bool) -> list[Event]:
        node = self._nodes.setdefault(member.name, _Followed())
        events: list[Event] = []
        with suppress(CallError):
            while True:
                request = self._key, node.position
                page = await self._peers.call(member, FETCH, request, ANSWER_SECONDS)
                has_gap = page.is_first and (node.position is not None or page.knows_devices)
                if has_gap and not is_first_round:
                    events.append(missed(None, f"node {member.name} was not being followed"))
                events += page.events
                if node.is_silent:
                    # Its events are late, and may follow newer ones of the same devices.
                    events.append(missed(None, f"node {member.name} answers again"))
                node.position, node.is_silent, node.has_ended = page.next, False, page.is_last
                if len(page.events) < PAGE_EVENTS or len(events) >= MAX_EVENTS:
                    return events
        # A node that is starting has no devices yet, and may not answer calls.
        if not (node.is_silent or node.has_ended or member.state == "starting"):
            node.is_silent = True
            events.append(missed(None, f"node {member.name} does not answer"))
        return events


def in_order(held: list[Event], fetched: list[Event]) -> tuple[list[Event], list[Event]]:
    """From the events of two rounds: those that may go out now, and those that must wait."""
    newest: dict[str, int] = {}
    for event in held:
        if "id" in event:
            newest[event["id"]] = max(event["epoch"], newest.get(event["id"], 0))
    ready = list(held)
    waiting: list[Event] = []
    for event in fetched:
        is_earlier = "id" in event and event["epoch"] < newest.get(event["id"], 0)
        (ready if is_earlier else waiting).append(event)
    # The sort is stable, so one claim's events keep their order. Reports of gaps go last.
    ready.sort(key=lambda event: event.get("epoch", float("inf")))
    return ready, waiting
