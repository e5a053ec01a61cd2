"""Show devices, and send one a command, for the admin API.

The loop also accepts connections, so a walk over every device gives way after each slice. A
command waits on the loop, and holds no thread.
"""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator
from operator import itemgetter
from typing import Annotated, Any, TypeVar

import msgspec

from bucketwheel.clients.admin import LONGEST_WAIT_SECONDS, Json
from bucketwheel.clients.wire import check_frames
from bucketwheel.fastcore import Framer
from bucketwheel.server.devices import commands
from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import RequestError
from bucketwheel.server.logs import log
from bucketwheel.server.net.listeners import format_address

# Devices in a slice: a few milliseconds of work each.
DESCRIBED = 500
COUNTED = 5000

T = TypeVar("T")
POLL_SECONDS = 0.01


async def in_slices(devices: list[T], size: int) -> AsyncIterator[list[T]]:
    for start in range(0, len(devices), size):
        yield devices[start : start + size]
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
