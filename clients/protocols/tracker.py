"""What the simulated trackers share."""

from abc import abstractmethod
from functools import cached_property
from typing import ClassVar

from bucketwheel.clients.protocols.device import Exchange, Report, SimulatedDevice
from bucketwheel.clients.protocols.route import CITIES, Fix, Route


class Tracker(SimulatedDevice):
    id_digits: ClassVar[int] = 15  # An IMEI's.

    @cached_property
    def id(self) -> str:
        return self.numeric_id(self.id_digits)

    @cached_property
    def route(self) -> Route:
        return Route(self.random.randrange(len(CITIES)), self.random)

    def report(self) -> Report:
        fix = self.route.next_fix()
        return Report([self.position(fix)], [fix])

    @abstractmethod
    def position(self, fix: Fix) -> Exchange: ...


def result_of(command: bytes) -> bytes:
    """What a simulated tracker answers to any text command."""
    return b"Done: " + command


def in_minutes(fix: Fix) -> tuple[str, str, str, str]:
    """ddmm.mmmm, N or S, dddmm.mmmm, E or W."""

    def text(degrees: float, width: int) -> str:
        # Rounded as a whole, so that 59.99996 minutes carry into the degrees.
        whole, rest = divmod(round(abs(degrees) * 600_000), 600_000)
        return f"{whole:0{width}}{rest / 10_000:07.4f}"

    north, east = "NS"[fix.latitude < 0], "EW"[fix.longitude < 0]
    return text(fix.latitude, 2), north, text(fix.longitude, 3), east


def u8(number: float) -> bytes:
    return round(number).to_bytes(1)


def u16(number: float) -> bytes:
    return round(number).to_bytes(2)


def u32(number: float) -> bytes:
    return round(number).to_bytes(4)


def i32(number: float) -> bytes:
    return round(number).to_bytes(4, signed=True)


def io_groups(values: dict[int, bytes], id_size: int, count_size: int) -> bytes:
    """Teltonika's and Ruptela's: for values of 1, 2, 4 and 8 bytes, a count and then the pairs."""
    groups = b""
    for size in 1, 2, 4, 8:
        pairs = [id.to_bytes(id_size) + value for id, value in values.items() if len(value) == size]
        groups += len(pairs).to_bytes(count_size) + b"".join(pairs)
    return groups
