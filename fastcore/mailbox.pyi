from collections.abc import Callable
from typing import Any

from bucketwheel.fastcore.channel import Channel
from bucketwheel.fastcore.hub import Hub

class Mailbox:
    device: Any
    def __init__(self, hub: Hub) -> None: ...
    def post_call(self, function: Callable[[], object], channel: Channel) -> None: ...
    @property
    def idle(self) -> bool: ...
    @property
    def waiting(self) -> int: ...
