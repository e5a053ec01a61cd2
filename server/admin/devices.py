"""Show devices, and send one a command, for the admin API.

The loop also accepts connections, so a walk over every device gives way after each slice. A
command waits on the loop, and holds no thread.
"""

import asyncio
import heapq
import math
import time
from collections.abc import AsyncIterable, AsyncIterator, Container, Iterable
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl

import msgspec

from bucketwheel.clients.admin import LONGEST_WAIT_SECONDS, Json
from bucketwheel.clients.wire import check_frames
from bucketwheel.fastcore import Framer
from bucketwheel.server.devices import commands
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import RequestError
from bucketwheel.server.known.records import DeviceQuery, DeviceRecord, sorted_devices
from bucketwheel.server.logs import log
from bucketwheel.server.loop_calls import on_a_thread
from bucketwheel.server.net.listeners import format_address
from bucketwheel.server.runtime import Runtime

# Devices in a slice: a few milliseconds of work each.
DESCRIBED = 500
COUNTED = 5000

T = TypeVar("T")
POLL_SECONDS = 0.01


async def in_slices(devices: Iterable[T], size: int) -> AsyncIterator[list[T]]:
    rest = iter(devices)
    while some := list(islice(rest, size)):
        yield some
        await asyncio.sleep(0)


def describe(registry: Registry, device: Device, node: str | None = None) -> dict[str, Any]:
    connections, offline_seconds = registry.presence(device)
    return {
        "id": device.id,
        "app": device.app,
        "online": device.online,
        "connections": connections,
        "peer": format_address(*device.connection.peer),
        "offline_seconds": offline_seconds,
        "frames": device.frames,
        "waiting": device.waiting,
        "group": None if device.group is None else str(device.group),
        "priority": device.priority,
        "deadline": None if device.deadline == float("inf") else device.deadline,
    } | ({"node": node, "epoch": device.epoch} if node else {})


def describe_record(record: DeviceRecord, node: str | None = None) -> Json:
    """As describe(), for a device that is only on disk."""
    closed_at = record.last_close_at
    if closed_at is not None and closed_at < record.last_seen:
        closed_at = None  # It came back, and then the server crashed.
    return {
        "id": record.id,
        "app": record.app,
        "online": False,
        "connections": 0,
        "peer": record.peer,
        "offline_seconds": None if closed_at is None else max(time.time() - closed_at, 0),
        "frames": 0,
        "waiting": 0,
        "group": record.group,
        "priority": 0,
        "deadline": None,
        **({"node": node, "epoch": 0} if node else {}),
        **record.history(),
    }


def parse_query(query_string: str, others: Container[str] = ()) -> DeviceQuery:
    """That of GET /devices, which may also have the `others`. Raises RequestError."""
    try:
        pairs = parse_qsl(query_string, errors="surrogatepass")
        given = {name: value for name, value in pairs if name not in others}
        query = DeviceQuery()
        if "silent_for" in given:
            if not 0 <= (seconds := float(given.pop("silent_for"))) < math.inf:
                raise ValueError("silent_for must be 0 or more seconds")
            query = DeviceQuery.silent_for(seconds)
        return msgspec.convert({**given, "seen_before": query.seen_before}, DeviceQuery)
    except ValueError as error:
        raise RequestError(f"Give match, state or silent_for: {error}.", 400) from None


async def listing(runtime: Runtime, query: DeviceQuery) -> AsyncIterator[list[Json]]:
    """A lone server's known devices, in slices. A refusal is raised now, before the first."""
    known, registry = runtime.known, runtime.running_engine.registry
    blocking = partial(on_a_thread, calls=runtime.loop_calls)
    in_memory = registry.devices()
    await blocking(known.refresh)
    wants_stored = query.state != "online"
    first_page = await blocking(partial(known.page, query, "")) if wants_stored else ([], None)

    async def slices() -> AsyncIterator[list[Json]]:
        listed: set[str] = set()
        async for some in in_slices(in_memory, DESCRIBED):
            if chosen := [each for each in some if query.matches_id(each.id)]:
                listed.update(each.id for each in chosen)
                histories = await blocking(partial(known.histories, chosen))
                yield [describe(registry, x) | h for x, h in zip(chosen, histories, strict=True)]
        records, after = first_page
        while True:
            yield [describe_record(each) for each in records if each.id not in listed]
            if after is None:
                return
            records, after = await blocking(partial(known.page, query, after))

    return matching(slices(), query)


async def matching(
    slices: AsyncIterator[list[Json]], query: DeviceQuery
) -> AsyncIterator[list[Json]]:
    async for rows in slices:
        if chosen := list(filter(query.matches, rows)):
            yield chosen


async def first_in_order(
    slices: AsyncIterable[list[Json]], count: int, field: str, *, descending: bool
) -> tuple[list[Json], int]:
    """Also returns how many there were in all. It holds about twice `count` at most."""
    kept: list[Json] = []
    total = 0
    async for rows in slices:
        total += len(rows)
        kept += rows
        if len(kept) > 2 * count:
            kept = sorted_devices(kept, field, descending=descending)[:count]
    return sorted_devices(kept, field, descending=descending)[:count], total


def oldest_first(refusals: Iterable[Json]) -> list[Json]:
    return sorted(refusals, key=itemgetter("at"))


def offline(id: str) -> RequestError:
    return RequestError(f"cannot send to {id!r}: it is offline.", 409)


def unknown_node(name: str) -> RequestError:
    return RequestError(f"No node named {name!r} has left a cluster of this server's.", 404)


def unknown(id: str) -> RequestError:
    return RequestError(f"No device {id!r} is known. `bucketwheel devices` lists them.", 404)


def disconnected(id: str, connections: int, others: int) -> dict[str, Any]:
    if not connections:
        raise RequestError(f"The device {id!r} is offline already.", 409)
    return {"id": id, "connections": connections, "other_devices": others}


async def busiest(
    registry: Registry, seconds: float, limit: int, node: str | None = None
) -> list[dict[str, Any]]:
    """Count twice, that far apart. So the rates cost nothing while nobody is looking."""
    started = time.monotonic()
    before: dict[Device, int] = {}
    async for some in in_slices(registry.devices(), COUNTED):
        before.update({device: device.frames for device in some})
    await asyncio.sleep(started + seconds - time.monotonic())

    elapsed = time.monotonic() - started
    leaders: list[tuple[int, int, Device]] = []
    async for some in in_slices(registry.devices(), COUNTED):
        for device in some:
            handled, waiting = device.frames - before.get(device, 0), device.waiting
            if handled or waiting:
                leaders.append((handled, waiting, device))
        leaders = heapq.nlargest(limit, leaders, key=itemgetter(0, 1))
    return [
        describe(registry, device, node) | {"rate": handled / elapsed}
        for handled, _, device in leaders
    ]


class Command(msgspec.Struct, forbid_unknown_fields=True):
    data: str
    hex: bool = False  # For `match` too.
    wait: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_WAIT_SECONDS)] | None = None
    match: str | None = None  # How the answer starts.

    def as_bytes(self, text: str) -> bytes:
        try:
            return bytes.fromhex(text) if self.hex else text.encode()
        except ValueError:
            raise ValueError(f"{text!r:.80} is not pairs of hex digits, such as 01ff") from None


def parse(body: bytes, framing: Framer | None = None) -> tuple[bytes, bytes, float | None]:
    """The frame, how its answer starts, and how long to wait for that. Raises RequestError."""
    try:
        command = msgspec.json.decode(body, type=Command)
        data, prefix = command.as_bytes(command.data), command.as_bytes(command.match or "")
        if command.match is not None and not (prefix and command.wait):
            raise ValueError("match needs wait, and cannot be empty")
        if framing is not None and not command.hex:
            check_frames([data], framing)
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"Nothing was sent: {error}.", 400) from None
    return data, prefix, command.wait


async def send(device: Device, body: bytes) -> Json:
    """With no `match`, the next frame may be telemetry, so the handler gets it too."""
    connection = device.connection
    data, prefix, wait = parse(
        body, None if connection.transport == "udp" else connection._app.framing
    )
    log.info("admin API: sending %d bytes to %r", len(data), device.id)
    try:
        if wait is None:
            device.send(data)
            return {"id": device.id, "answer": None, "answer_hex": None}
        answer = await _ask(device, data, prefix, wait)
    except ConnectionError as error:
        raise RequestError(f"{error}.", 409) from None
    except TimeoutError as error:
        raise RequestError(f"{error}.", 504) from None
    text = answer.decode(errors="backslashreplace")
    return {"id": device.id, "answer": text, "answer_hex": answer.hex()}


async def _ask(device: Device, data: bytes, prefix: bytes, timeout: float) -> bytes:
    def match(frame: bytes) -> bool:
        return frame.startswith(prefix)

    deadline = time.monotonic() + timeout
    while True:
        try:
            with commands.asked(device, data, match, takes=bool(prefix)) as pending_command:
                # Not wrap_future: its call_soon_threadsafe can stick on free-threaded Python.
                while not pending_command.outcome.done() and time.monotonic() < deadline:
                    await asyncio.sleep(POLL_SECONDS)
                return pending_command.result_after(timeout)
        except commands.Busy:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(POLL_SECONDS)
