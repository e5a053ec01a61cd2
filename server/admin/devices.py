"""Devices, as the admin API shows them.

The loop also accepts connections, so a walk over every device gives way after each slice.
"""

import asyncio
import heapq
import time
from collections.abc import AsyncIterator
from operator import itemgetter
from typing import Any, TypeVar

from bucketwheel.server.devices.device import Device
from bucketwheel.server.devices.registry import Registry
from bucketwheel.server.errors import RequestError
from bucketwheel.server.net.listeners import format_address

# Devices in a slice: a few milliseconds of work each.
DESCRIBED = 500
COUNTED = 5000

T = TypeVar("T")


async def in_slices(devices: list[T], size: int) -> AsyncIterator[list[T]]:
    for start in range(0, len(devices), size):
        yield devices[start : start + size]
        await asyncio.sleep(0)


def describe(registry: Registry, device: Device, node: str | None = None) -> dict[str, Any]:
    connections, offline_seconds = registry.presence(device)
    return {
        "id": device.id,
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
