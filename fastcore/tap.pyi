from collections.abc import Callable
from enum import IntEnum
from typing import Any

from bucketwheel.fastcore.hub import Hub

class Recorded(IntEnum):
    RECEIVED = 0
    SENT = 1
    WHOLE_FRAME = 2
    LOGIN_FRAME = 3
    LEFTOVER = 4
    FRAGMENT = 5
    UNDECIDED = 6
    WAITING = 7
    NAMED = 8
    DECODED = 9
    ENDED = 10

class Recorder:
    def __init__(
        self,
        hub: Hub,
        wants: Callable[[Any, str], bool],
        describe: Callable[[object], bytes | None],
    ) -> None: ...
    def switch(self, is_on: bool) -> None: ...
    def add(self, stream: int, kind: Recorded, data: bytes) -> bool: ...
    def take(self) -> tuple[int, Recorded, float, bytes, bytes] | None: ...
    def take_dropped(self) -> int: ...
