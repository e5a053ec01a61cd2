from enum import IntEnum

from bucketwheel.fastcore.inbound import Inbound
from bucketwheel.fastcore.mailbox import Mailbox
from bucketwheel.fastcore.outbound import Outbound

class Delivered(IntEnum):
    TAKEN = 0
    NO_ROOM = 1
    TOO_LATE = 2

class DatagramPort:
    def __init__(self, fd: int, family: int) -> None: ...
    @property
    def fd(self) -> int: ...
    def receive_batch(self) -> list[tuple[bytes, bytes]]: ...

def ends_of(route: bytes) -> tuple[tuple[str, int], str]: ...

class SenderInbound(Inbound):
    def __init__(
        self, outbound: Outbound, login_mailbox: Mailbox, port: DatagramPort, route: bytes
    ) -> None: ...
    def deliver(self, datagram: bytes) -> int: ...
