"""Frames that the server sends of its own accord, and the collector's form of them.

server:  CMD 17 interval 60
device:  ACK 17 and any result      (which gets no reply)
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

COLLECTOR_COMMAND = re.compile(rb"CMD (\d+)(?: |\Z)")


@dataclass(frozen=True)
class Commands:
    """`match` tells a command from a reply. `answer` obeys it, and returns a frame or None.

    Both run inside whichever call of the client reads the frame, so they must not call the client.
    The server must not reply to an answer.
    """

    match: Callable[[bytes], object]
    answer: Callable[[bytes], bytes | None]

    def __post_init__(self) -> None:
        if not (callable(self.match) and callable(self.answer)):
            raise TypeError("match and answer must be functions that take a frame")

    @classmethod
    def collector(cls, obey: Callable[[bytes], bytes | None]) -> Self:
        """Call obey(text) for `CMD <n> <text>`, then send `ACK <n>` and whatever it returned."""

        def answer(frame: bytes) -> bytes:
            number, _, text = frame.removeprefix(b"CMD ").partition(b" ")
            result = obey(text)
            return b"ACK %b %b" % (number, result) if result else b"ACK %b" % number

        return cls(COLLECTOR_COMMAND.match, answer)
