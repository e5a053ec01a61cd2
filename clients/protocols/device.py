"""What every simulated device has: bytes to send, and the replies that they must get. No I/O."""

import random
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

from bucketwheel.clients.commands import Commands
from bucketwheel.clients.options import Keywords, Login
from bucketwheel.fastcore import Framer, Raw


class Exchange(NamedTuple):
    request: bytes  # As it goes on the wire.
    reply: bytes | None = None  # The only right one, as the device's framer gives it.


class Report(NamedTuple):
    exchanges: Sequence[Exchange]
    readings: Sequence[object]  # What the server should now hold, such as a tracker's fixes.


class SimulatedDevice(ABC):
    """Where a protocol has several forms, the device's number chooses one."""

    # It cuts what the server sends, and leaves out whatever a device cannot foresee, such as the
    # time in a reply. So a reply is checked by comparing bytes.
    framing: ClassVar[Framer]
    login_framing: ClassVar[Framer | None] = None
    has_udp: ClassVar[bool] = False
    is_answered: ClassVar[bool] = True  # False if the server never sends it a byte.
    is_named_by_address: ClassVar[bool] = False  # Its frames carry no id that the server uses.
    pipelines: ClassVar[bool] = False  # A report is one exchange, and need not await the last.

    def __init__(
        self, number: int, *, prefix: str = "sim", seed: int | None = None, udp: bool = False
    ) -> None:
        self.number = number
        self.prefix = prefix
        self.udp = udp
        self.random = random.Random(seed)
        self._serial = 0

    @cached_property
    def id(self) -> str:
        return f"{self.prefix}-{self.number}"

    def login(self) -> Exchange | None:
        """What opens each connection."""
        return None

    def accept_login(self, reply: bytes) -> bool:
        """Called on each new connection. Return whether the reply admits the device."""
        login = self.login()
        return login is not None and reply == login.reply

    @abstractmethod
    def report(self) -> Report:
        """Take a new reading. Its bytes differ from the last, which a server would drop."""

    def heartbeat(self) -> Exchange | None:
        """Only a protocol whose readings get no reply needs one."""
        return None

    def is_command(self, frame: bytes) -> bool:
        return False

    def answer(self, command: bytes) -> bytes | None:
        """Obey a command, and return the answer as it goes on the wire."""
        return None

    def confirmed_report(self) -> Report:
        """A report that ends in a reply if it can: a heartbeat's, if the reading gets none."""
        exchanges, readings = report = self.report()
        if exchanges[-1].reply is not None or (heartbeat := self.heartbeat()) is None:
            return report
        exchanges = [*exchanges, heartbeat]
        return Report(exchanges if self.udp else list(_joined(exchanges)), readings)

    def client_options(self, on_command: Callable[[], object] = lambda: None) -> Keywords:
        """The keywords with which a client speaks for this device."""

        def answer(command: bytes) -> bytes | None:
            on_command()
            return None if (data := self.answer(command)) is None else Raw(data)

        login = None
        if first := self.login():
            login = Login(Raw(first.request), reply=self.accept_login, framing=self.login_framing)
        commands = Commands(self.is_command, answer)
        return {"framing": self.framing, "login": login, "commands": commands, "udp": self.udp}

    def next_serial(self, modulus: int = 1 << 16) -> int:
        self._serial += 1
        return self._serial % modulus

    def numeric_id(self, digits: int) -> str:
        """A 9, three digits that follow from the prefix, and the device's number."""
        fleet = zlib.crc32(self.prefix.encode()) % 1000
        return f"9{fleet:03}{self.number % 10 ** (digits - 4):0{digits - 4}}"


def _joined(exchanges: Iterable[Exchange]) -> Iterator[Exchange]:
    """Put each unanswered request before the next, so that both travel on one connection."""
    unanswered = b""
    for request, reply in exchanges:
        if reply is None:
            unanswered += request
        else:
            yield Exchange(unanswered + request, reply)
            unanswered = b""
