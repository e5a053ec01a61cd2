from collections.abc import Callable
from typing import Protocol

from bucketwheel.fastcore.channel import Channel
from bucketwheel.fastcore.framing import Framer
from bucketwheel.fastcore.hub import Hub
from bucketwheel.fastcore.mailbox import Mailbox

class _StreamFilter(Protocol):
    encrypts: bool
    ready: bool
    ended: bool
    failure: str | None
    def incoming(self, data: bytes) -> bytes: ...
    def outgoing(self, data: bytes, last: bool) -> bytes: ...

class Intake:
    def __init__(
        self,
        channel: Channel,
        lobby: Mailbox,
        framer: Framer,
        *,
        logging_in: bool,
        identify: Callable[[bytes], Mailbox] | None = None,
        stream_filter: _StreamFilter | None = None,
    ) -> None: ...
    def prepare(self, framer: Framer) -> None: ...
    def admit(self, mailbox: Mailbox, first_frame: bytes | None) -> None: ...
    @property
    def channel(self) -> Channel: ...
    @property
    def lobby(self) -> Mailbox: ...
    @property
    def received(self) -> int: ...
    @property
    def thrown_away(self) -> int: ...

def take_reports(hub: Hub) -> list[tuple[Intake, int, bool]]: ...
