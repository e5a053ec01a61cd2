"""The interface of a paradigm, for the four built in and for a user's own.

A paradigm decides only which thread runs each turn. Order, replies, errors and closing are inside
the turn, so it cannot get them wrong. It has one duty: to run every turn that it fetches.
"""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from bucketwheel.fastcore.dispatcher import Turns
from bucketwheel.paradigms.threads import Threads


@dataclass(frozen=True)
class Options:
    """The values of --min-threads and --objects-per-thread."""

    min_threads: int = 1
    objects_per_thread: int = 1


class Paradigm(ABC):
    """Subclass this and define run(). The other methods are told of events, and must not block."""

    default_threads: ClassVar[int] = 64
    # Without --threads, how far it may move its limit above default_threads.
    most_threads: ClassVar[int] = 0
    one_call_per_turn: ClassVar[bool] = False
    one_connection_per_turn: ClassVar[bool] = False
    # Whether, under App(ordered=False), a device may have several turns at once.
    overlaps: ClassVar[bool] = False

    def __init__(self, turns: Turns, threads: Threads, options: Options) -> None:
        self.turns = turns
        self.threads = threads
        self.options = options

    @abstractmethod
    def run(self) -> None:
        """See that turns are run until `turns` closes. Gets a thread that is outside the limit."""

    def max_logins(self) -> int:
        """How many logins may run at once. The other threads stay free for connected devices."""
        return max(1, self.threads.least // 2)

    def room_for_connections(self) -> int:
        """How many more connections to accept now. The rest wait in the OS queue."""
        return sys.maxsize

    def connection_opened(self, connection: object) -> bool:
        """Called before the connection's first turn. False means: ask again later."""
        return True

    def socket_closed(self, connection: object) -> None:  # noqa: B027
        """Its device had too many sockets. It has turns to come, but no longer counts as open."""

    def connection_closed(self, connection: object) -> None:  # noqa: B027
        """The connection has had its last turn."""

    def device_forgotten(self, device: object) -> None:  # noqa: B027
        """The device has had its last turn."""
