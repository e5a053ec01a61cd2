"""Describe a load, drive it at a port on 127.0.0.1, and get back what happened.

In a closed loop each device asks again as soon as it is answered, which finds the most that a
server can do. In an open loop requests fall due at random (Poisson) times whatever the server
does, and each is timed from when it was due, so that a stall cannot hide the waits it causes.
"""

import math
import re
import ssl
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from ipaddress import IPv4Address
from statistics import fmean
from typing import Self

from bucketwheel.clients.descriptors import allow_connections
from bucketwheel.clients.protocols.device import SimulatedDevice
from bucketwheel.fastcore import Framer, FrameStream, Lines
from bucketwheel.loadtest.generator import Device, Generator, Script
from bucketwheel.loadtest.tls import TlsClient

DEVICE = re.compile(rb"\{device(?::(0\d\d?))?\}")
BUSY_SHARE = 0.85  # Of a core. Past this the generator, not the server, may set the pace.
MAX_SCRIPT_BYTES = 512 * 2**20
FRAME_OVERHEAD_BYTES = 160
SCRIPT_REPORTS = 4  # A simulated device goes round these, so no frame is the same as the last.


class Check(Enum):
    ECHO = "echo"


ECHO = Check.ECHO


@dataclass(frozen=True, kw_only=True)
class Load:
    """In `frames` and `login`, {device} stands for the device's number, from 0.

    {device:04} pads it to four digits, for a frame of a fixed size.
    """

    devices: int = 100
    seconds: float = 2.0
    warmup: float = 0.25
    timeout: float = 10.0  # For logins that make no progress, and for the last replies.
    frames: Sequence[bytes] = (b"ping",)  # Each device goes round them. Raw ones get no markers.
    framing: Framer = field(default_factory=Lines)
    reply_framing: Framer | None = None  # If it is not `framing`.
    expect: bytes | Check | None = None  # None accepts whatever does not start with ERR.
    greeting: bool = False  # The server sends a frame first.
    login: bytes | None = None
    login_framing: Framer | None = None
    login_reply: bool = True
    login_reply_framing: Framer | None = None  # And the greeting's, if not the login's.
    depth: int = 1  # Requests in flight on each connection, in a closed loop.
    rate: float | None = None  # Requests a second from all devices together: an open loop.
    reconnect: bool = False  # A new connection for each request, which is timed with it.
    tls: ssl.SSLContext | None = None
    seed: int = 0
    new_device: Callable[[int], SimulatedDevice] | None = None  # See speaking().

    def __post_init__(self) -> None:
        for name in "devices", "seconds", "timeout", "depth", "rate":
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a number above 0, not {value!r}")
        if not self.frames:
            raise ValueError("there must be at least one frame to send")
        if self.reconnect + (self.rate is not None) + (self.depth > 1) > 1:
            raise ValueError("give only one of depth, rate and reconnect")
        size = sum(len(frame) + FRAME_OVERHEAD_BYTES for frame in self.frames)
        if self.differs_by_device and size * self.devices > MAX_SCRIPT_BYTES:
            raise ValueError(
                f"a copy of the frames for each device would pass {MAX_SCRIPT_BYTES >> 20} MiB: "
                "use fewer frames or devices, or leave out {device}"
            )

    def speaking(self, new_device: Callable[[int], SimulatedDevice]) -> Self:
        """This load, with its logins, frames and right replies taken from new_device(number)."""
        first = new_device(0)
        return replace(
            self, new_device=new_device, framing=first.framing, login_framing=first.login_framing
        )

    @property
    def differs_by_device(self) -> bool:
        return any(DEVICE.search(frame) for frame in self.frames)


@dataclass(frozen=True)
class Latency:
    """In seconds. A request that was never answered counts with the time that it had waited."""

    mean: float
    p50: float
    p90: float
    p99: float
    p999: float
    max: float

    @classmethod
    def of(cls, times: Sequence[float]) -> Self | None:
        if not (times := sorted(times)):
            return None
        ranks = (int(share * (len(times) - 1)) for share in (0.5, 0.9, 0.99, 0.999, 1))
        return cls(fmean(times), *(times[rank] for rank in ranks))


@dataclass(frozen=True, kw_only=True)
class Result:
    seconds: float
    replies: int  # Right ones, within `seconds`.
    latency: Latency | None
    errors: dict[str, int]  # By kind, the logins and the warm-up included.
    first_error: str | None
    starved: int  # Devices with no reply within `seconds`. Always 0 in an open loop.
    replies_by_device: tuple[int, ...]
    cpu_share: float  # The generator's, of one core.

    @property
    def rate(self) -> float:
        return self.replies / self.seconds

    @property
    def error_count(self) -> int:
        return sum(self.errors.values())

    @property
    def generator_bound(self) -> bool:
        return self.cpu_share >= BUSY_SHARE


def drive(port: int, load: Load, during: AbstractContextManager[object] | None = None) -> Result:
    """Run the load on this thread. `during` is entered for just the measured seconds."""
    allow_connections(load.devices)
    with closing(new_generator(port, load)) as generator:
        generator.join(load.timeout)
        generator.start()
        generator.run(load.warmup)
        with during or nullcontext():
            start, cpu_start = time.perf_counter(), time.thread_time()
            generator.measure()
            generator.run(load.seconds)
            seconds = max(time.perf_counter() - start, load.seconds)
            cpu_seconds = time.thread_time() - cpu_start
        generator.finish(load.timeout)
    replies = generator.replies_by_device()
    latency = generator.latency([0.5, 0.9, 0.99, 0.999, 1])
    return Result(
        seconds=seconds,
        replies=sum(replies),
        latency=Latency(*latency) if latency else None,
        errors=generator.errors(),
        first_error=generator.first_error,
        starved=0 if load.rate else replies.count(0),
        replies_by_device=replies,
        cpu_share=cpu_seconds / seconds,
    )


def for_device(template: bytes, number: int) -> bytes:
    """Fill in the device's number. A Raw template stays Raw."""
    return type(template)(
        DEVICE.sub(lambda found: b"%0*d" % (int(found[1] or 0), number), template)
    )


def own_address(number: int) -> IPv4Address:
    """A loopback address for one device, where the system has more than one."""
    return IPv4Address("127.0.0.1") + (number if sys.platform == "linux" else 0)


def new_generator(port: int, load: Load) -> Generator:
    return Generator(
        port,
        map(_scripted, map(load.new_device, range(load.devices)))
        if load.new_device
        else _devices(load),
        opening_framing=load.login_reply_framing or load.login_framing or load.framing,
        reply_framing=load.reply_framing or load.framing,
        greeting=load.greeting,
        login_reply=load.login_reply,
        depth=load.depth,
        rate=load.rate,
        reconnect=load.reconnect,
        new_tls_client=partial(TlsClient, load.tls) if load.tls else None,
        seed=load.seed,
    )


def _devices(load: Load) -> Iterator[Device]:
    shared = None if load.differs_by_device else _script(load.frames, 0, load.framing, load.expect)
    for number in range(load.devices):
        login = None
        if load.login is not None:
            login = _script([load.login], number, load.login_framing or load.framing, None)
        yield Device(shared or _script(load.frames, number, load.framing, load.expect), login)


def _scripted(device: SimulatedDevice) -> Device:
    pairs: list[tuple[bytes, bytes | None]] = []
    for _ in range(SCRIPT_REPORTS):
        for request, reply in device.confirmed_report().exchanges:
            if reply is None:  # Such as ASTM's EOT. The generator awaits a reply to each write.
                before, reply = pairs.pop()
                request = before + request
            pairs.append((request, reply))
    # A login's reply may hold a token, so any will do. A refusal shows as a lost connection.
    login = Script([(first.request, None)]) if (first := device.login()) else None
    source = int(own_address(device.number)) if device.is_named_by_address else 0
    return Device(Script(pairs), login, source)


def _script(
    templates: Sequence[bytes], number: int, framing: Framer, expect: bytes | Check | None
) -> Script:
    stream = FrameStream(framing)
    frames = (for_device(each, number) for each in templates)
    return Script(
        (bytes(stream.encode(frame)), bytes(frame) if isinstance(expect, Check) else expect)
        for frame in frames
    )
