"""POST /send: one command to one device. It waits on the loop, and holds no thread.

Without `match`, nothing tells an answer from telemetry. So the next frame is only copied, and the
handler gets it as usual.
"""

import asyncio
import time
from typing import Annotated

import msgspec

from bucketwheel.clients.admin import LONGEST_WAIT_SECONDS, Json
from bucketwheel.clients.wire import check_frames
from bucketwheel.fastcore import Framer
from bucketwheel.server.devices import commands
from bucketwheel.server.devices.device import Device
from bucketwheel.server.errors import RequestError
from bucketwheel.server.logs import log

POLL_SECONDS = 0.01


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


def parse(framing: Framer, body: bytes) -> tuple[bytes, bytes, float | None]:
    """The frame, how its answer starts, and how long to wait for that. Raises RequestError."""
    try:
        command = msgspec.json.decode(body, type=Command)
        data, prefix = command.as_bytes(command.data), command.as_bytes(command.match or "")
        if command.match is not None and not (prefix and command.wait):
            raise ValueError("match needs wait, and cannot be empty")
        if not command.hex:
            check_frames([data], framing)
    except (ValueError, msgspec.DecodeError) as error:
        raise RequestError(f"Nothing was sent: {error}.", 400) from None
    return data, prefix, command.wait


async def send(device: Device, framing: Framer, body: bytes) -> Json:
    data, prefix, wait = parse(framing, body)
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
